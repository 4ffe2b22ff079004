/* Steps on the residual stream, a block for each row. */
#include "args/rowwise.h"
#include "portable/rowwise/norm.h"

/* embed: x = the token's row of a table of 16-bit values.
 * Grid:   x = row.
 * Writes: x: f32 [row][width]. */
KERNEL(embed, ROW_THREADS, 1, embed_args) {
    const h16 *from = a->table + (size_t)a->tokens[block_x()] * a->width;
    float *to = a->x + (size_t)block_x() * a->width;
    for (int i = thread_index() * RUN; i < a->width; i += ROW_THREADS * RUN)
        store_run_f32(to + i, load_run(from + i));
}

/* add_norm: x += delta; out = normalize(x).
 * Grid:   x = row.
 * Reads:  x: f32 [row][width]; delta: h16, or NULL; weight, while the kernel before may still run.
 * Writes: x; out: h16 [row][width], and any twin; the row's flag if it saturates.
 * Order:  thread t adds the squares of runs t, t + 256, ... ascending; then block_sum. */
EARLY_KERNEL(add_norm, ROW_THREADS, 3, norm_args) {
    size_t row = (size_t)block_x() * a->width;
    struct norm_row r = {a->x + row,
                         a->delta ? a->delta + row : NULL,
                         a->weight,
                         a->out + row,
                         a->saturated + block_x(),
                         a->width,
                         a->epsilon,
                         a->twin};
    struct held_row held = hold_weights(r, ROW_THREADS);
    await_earlier_kernels();
    add_and_normalize(r, held, 1, ROW_THREADS);
}

/* gather_rows: to[i] = from[rows[i]], unless rows[i] is negative.
 * Grid:   x = i. */
KERNEL(gather_rows, ROW_THREADS, 1, gather_rows_args) {
    int row = a->rows[block_x()];
    if (row < 0) return;
    const h16 *from = a->from + (size_t)row * a->width;
    h16 *to = a->to + (size_t)block_x() * a->width;
    for (int i = thread_index() * RUN; i < a->width; i += ROW_THREADS * RUN)
        *(struct words4 *)(to + i) = run_at(from + i);
}
