/* The product with quantized weights in 16-bit math, for few rows: weights are decoded into the registers of
 * the matrix step. Values and order are those of expand followed by gemm, and so are the bits. */
#if WAVE_RDNA
#include "portable/gemm/k_tiles_rdna.h"
#else
#include "portable/quant/quant_gemm.h"
#endif

enum { K_TILE_STRIDE = K_TILE + SHARED_PAD };

#if WAVE_RDNA

/* A wave loads every n_waves-th row of the input. */
KERNEL(quant_gemm_h16, STRIP_MAX_THREADS, 1, strip_args) {
    enum { OWN_ROWS = DECODE_MAX_TILES * TILE / STRIP_MIN_WAVES };
    struct strip s = find_strip(a);
    int first_row = block_y() * a->n_tiles * TILE,
        n_rows = min_int(a->n_tiles * TILE, a->out.n_rows - first_row);
    int n_waves = a->n_threads / WAVE, col = lane_index() * RUN;
    const h16 *in = (const h16 *)a->in + (size_t)first_row * a->n_cols;
    uint8_t *stage = stage_at(a, 0);
    struct words4 weights[HELD_H16] = {{{0}}}, input[OWN_ROWS] = {{{0}}};
    struct acc sums[DECODE_MAX_TILES] = {acc_zero(), acc_zero()};
    for (int k_tile = -1; k_tile * K_TILE < a->n_cols; k_tile++) {
        if (k_tile >= 0) {
            block_sync();
            land_strip(stage, weights, HELD_H16, s);
            UNROLL for (int i = 0; i < OWN_ROWS; i++) {
                int row = wave_index() + i * n_waves;
                if (row < n_rows) *(struct words4 *)((h16 *)stage + row * K_TILE_STRIDE + col) = input[i];
            }
            block_sync();
        }
        int next = (k_tile + 1) * K_TILE;
        if (next < a->n_cols) {
            hold_strip(weights, HELD_H16, s, k_tile + 1);
            UNROLL for (int i = 0; i < OWN_ROWS; i++) {
                int row = wave_index() + i * n_waves;
                if (row < n_rows)
                    input[i] = load_or_zeros(in + row * a->n_cols + next + col, next + col < a->n_cols);
            }
        }
        if (k_tile >= 0 && s.exists)
            multiply_k_tile(s.type, stage + s.slot, s.grid, (const struct h16_k_tile *)stage, n_rows, sums);
    }
    store_strip(a, s, sums[0], first_row);
    if (n_rows > TILE) store_strip(a, s, sums[1], first_row + TILE);
}

#else

DEVICE void load_input(const struct strip_args *a, struct turn t, int first_row, int n_rows) {
    int col = t.ahead * K_TILE + lane_index() * RUN, n_waves = a->n_threads / WAVE;
    const h16 *from = (const h16 *)a->in + (size_t)first_row * a->n_cols + col;
    NO_UNROLL for (int row = wave_index(); row < n_rows; row += n_waves) copy_async(
        (h16 *)t.to + row * K_TILE_STRIDE + lane_index() * RUN, from + row * a->n_cols, col < a->n_cols);
}

DEVICE void multiply_k_tile(int type, struct strip s, const uint8_t *stage, int n_tiles, struct acc *sums) {
    UNROLL for (int group = 0; group < K_TILE / BLOCK_GROUP; group++) {
        struct lean_a weights[2];
        decode_operands(type, stage + s.slot, s.grid, group, weights);
        UNROLL for (int h = 0; h < 2; h++) {
            const h16 *in = (const h16 *)stage + group * BLOCK_GROUP + h * TILE;
            acc_step(&sums[0], weights[h], load_b(in, K_TILE_STRIDE));
            if (n_tiles > 1) acc_step(&sums[1], weights[h], load_b(in + TILE * K_TILE_STRIDE, K_TILE_STRIDE));
        }
    }
}

DEVICE void multiply_strip(int type, const struct strip_args *a, struct strip s, int first_row, int n_rows,
                           struct acc *sums) {
    for (struct turn t = before_turns(a); next_turn(a, &t);) {
        if (t.ahead < t.n_k_tiles) {
            if (s.exists) load_strip(type, s, t.to, t.ahead);
            load_input(a, t, first_row, n_rows);
        }
        copy_commit();
        if (t.k_tile < 0 || !s.exists) continue;
        if (n_rows > TILE)
            multiply_k_tile(type, s, t.from, 2, sums);
        else
            multiply_k_tile(type, s, t.from, 1, sums);
    }
}

KERNEL(quant_gemm_h16, STRIP_MAX_THREADS, 1, strip_args) {
    struct strip s = find_strip(a);
    int first_row = block_y() * a->n_tiles * TILE,
        n_rows = min_int(a->n_tiles * TILE, a->out.n_rows - first_row);
    struct acc sums[DECODE_MAX_TILES] = {acc_zero(), acc_zero()};
    switch (s.type) {
#define MULTIPLY(id, ...)                                                                                    \
    case id:                                                                                                 \
        multiply_strip(id, a, s, first_row, n_rows, sums);                                                   \
        break;
        EACH_BLOCK_TYPE(MULTIPLY)
#undef MULTIPLY
    default: multiply_strip(BLOCK_H16, a, s, first_row, n_rows, sums);
    }
    store_strip(a, s, sums[0], first_row);
    if (n_rows > TILE) store_strip(a, s, sums[1], first_row + TILE);
}

#endif
