/* Steps on the residual stream, a block for each row. */
#include "args/rowwise.h"
#include "portable/values.h"

KERNEL(embed, ROW_THREADS, 1, embed_args) {
    const h16 *from = a->table + (size_t)a->tokens[block_x()] * a->width;
    float *to = a->x + (size_t)block_x() * a->width;
    for (int i = thread_index() * RUN; i < a->width; i += ROW_THREADS * RUN)
        store_run_f32(to + i, load_run(from + i));
}

/* x += delta; out = normalize(x).
 * Order: thread t adds the squares of runs t, t + 256, ... ascending; then block_sum. */
KERNEL(add_norm, ROW_THREADS, 8, norm_args) {
    size_t row = (size_t)block_x() * a->width;
    float sum = 0;
    NO_UNROLL for (int i = thread_index() * RUN; i < a->width; i += ROW_THREADS * RUN) {
        struct run x = load_run_f32(a->x + row + i);
        if (a->delta) {
            struct run delta = load_run(a->delta + row + i);
            UNROLL for (int e = 0; e < RUN; e++) x.v[e] += delta.v[e];
            store_run_f32(a->x + row + i, x);
        }
        sum = add_squares(sum, x);
    }
    sum = block_sum(sum, (float *)shared_memory(), ROW_THREADS / WAVE);
    NO_UNROLL for (int i = thread_index() * RUN; i < a->width; i += ROW_THREADS * RUN) {
        struct run x = load_run_f32(a->x + row + i);
        store_run(a->out + row + i, normalize(x, sum, a->width, a->epsilon, a->weight + i),
                  a->saturated + block_x());
    }
}

/* to[i] = from[rows[i]], unless rows[i] is negative. */
KERNEL(gather_rows, ROW_THREADS, 1, gather_rows_args) {
    int row = a->rows[block_x()];
    if (row < 0) return;
    const h16 *from = a->from + (size_t)row * a->width;
    h16 *to = a->to + (size_t)block_x() * a->width;
    for (int i = thread_index() * RUN; i < a->width; i += ROW_THREADS * RUN)
        *(struct words4 *)(to + i) = run_at(from + i);
}
