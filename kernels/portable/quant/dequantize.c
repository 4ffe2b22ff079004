/* Writing quantized weights out as their 16-bit values. */
#include "portable/quant/dequantize.h"
#include "args/rowwise.h"

/* One group of one row, of any type. */
DEVICE void dequantize_group(int type, const uint8_t *strip, int row, int group, struct words4 runs[4]) {
    switch (type) {
#define EXPAND(id, ...)                                                                                      \
    case id: dequantize_typed(id, strip, global_grid(id), row, group, runs); break;
        EACH_BLOCK_TYPE(EXPAND)
#undef EXPAND
    default: dequantize_typed(BLOCK_H16, strip, global_grid(BLOCK_H16), row, group, runs);
    }
}

/* dequantize: a packed matrix becomes a dense one, with the values that gemv.c multiplies.
 * Grid:   x = K tile; y = strip. Values are read down the strip's rows, and written along them by way of
 *         shared memory.
 * Writes: dense: h16 [row][n_cols], with strip_step rows from one strip to the next. */
KERNEL(dequantize, DEQUANTIZE_THREADS, 8, dequantize_args) {
    struct h16_k_tile *k_tile = (struct h16_k_tile *)shared_memory();
    const uint8_t *strip = a->strips + block_y() * a->strip_bytes;
    int first_col = block_x() * K_TILE, row = thread_index() % TILE,
        col = thread_index() / TILE * BLOCK_GROUP;
    if (first_col + col < a->n_cols) {
        struct words4 runs[4];
        dequantize_group(a->type, strip, row, (first_col + col) / BLOCK_GROUP, runs);
        UNROLL for (int i = 0; i < 4; i++) * (struct words4 *)&k_tile->values[row][col + i * RUN] = runs[i];
    }
    block_sync();
    col = lane_index() * RUN;
    h16 *to = a->dense + (size_t)block_y() * a->strip_step * a->n_cols + first_col + col;
    UNROLL for (int first = 0; first < TILE; first += DEQUANTIZE_THREADS / WAVE) {
        row = first + wave_index();
        if (first_col + col < a->n_cols && block_y() * TILE + row < a->n_rows)
            *(struct words4 *)(to + (size_t)row * a->n_cols) =
                *(const struct words4 *)&k_tile->values[row][col];
    }
}

/* embed_blocks: x = the token's row of a packed table.
 * Grid:   x = row.
 * Writes: x: f32 [row][width]. */
KERNEL(embed_blocks, ROW_THREADS, 1, embed_blocks_args) {
    int token = a->tokens[block_x()];
    for (int group = thread_index(); group < a->width / BLOCK_GROUP; group += ROW_THREADS) {
        struct words4 runs[4];
        dequantize_group(a->type, a->strips + token / TILE * a->strip_bytes, token % TILE, group, runs);
        float *to = a->x + (size_t)block_x() * a->width + group * BLOCK_GROUP;
        UNROLL for (int i = 0; i < 4; i++) store_run_f32(to + i * RUN, unpack_run(runs[i]));
    }
}
