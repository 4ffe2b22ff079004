/* A K tile of packed weights on AMD cards, for quant/gemv.c and quant/quant_gemm_int8.c. In the latter the
 * next K tile waits in registers, as in held.h. */
#ifndef IDEM_KERNELS_PORTABLE_GEMM_K_TILES_RDNA_H
#define IDEM_KERNELS_PORTABLE_GEMM_K_TILES_RDNA_H

#include "portable/gemm/held.h"
#include "portable/gemm/operands_rdna.h"
#include "portable/quant/quant_gemm.h"

#if WAVE_RDNA == 2
#include "portable/quant/dots_int8.h"
#endif

enum {
    HELD_INT8 = 9,     /* pieces of a lane in a K tile of the widest type, Q8_0 */
    GROUPS_AT_ONCE = 2 /* decoded together, so that their reads overlap */
};

DEVICE void hold_strip(struct words4 *held, int n_held, struct strip s, int k_tile) {
    int first = k_tile * s.k_tile_bytes;
    hold_bytes(held, n_held, s.bytes + first, s.exists ? s.k_tile_bytes : 0, s.n_bytes - first, lane_index(),
               WAVE);
}

DEVICE void land_strip(uint8_t *stage, const struct words4 *held, int n_held, struct strip s) {
    land_bytes(stage + s.slot, held, n_held, s.exists ? s.k_tile_bytes : 0, lane_index(), WAVE);
}

/* A K tile of a strip with the first n_rows, of n_tiles (a constant). */
DEVICE void multiply_k_tile(int type, const uint8_t *slot, struct grid grid, const struct h16_k_tile *in,
                            int n_rows, int n_tiles, struct acc *sums) {
    enum { STEPS = 2 * GROUPS_AT_ONCE, STRIDE = K_TILE + SHARED_PAD };
    NO_UNROLL for (int group = 0; group < K_TILE / BLOCK_GROUP; group += GROUPS_AT_ONCE) {
        struct frag_a weights[STEPS];
        if (type == BLOCK_DENSE) {
            UNROLL for (int h = 0; h < STEPS; h++) {
                weights[h] = load_a((const h16 *)slot + group * BLOCK_GROUP + h * TILE, STRIDE);
            }
        } else {
            decode_steps(type, slot, grid, group, GROUPS_AT_ONCE, weights);
        }
        UNROLL for (int t = 0; t < n_tiles; t++) {
            if (t > 0 && t * TILE >= n_rows) continue;
            const h16 *values = &in[t].values[0][group * BLOCK_GROUP];
#if WAVE_RDNA == 2
            dot_steps(&sums[t], 1, weights, STEPS, values, STRIDE, -1, n_rows - t * TILE);
#else
            UNROLL for (int h = 0; h < STEPS; h++) {
                acc_step(&sums[t], weights[h], load_b(values + h * TILE, STRIDE));
            }
#endif
        }
    }
}

DEVICE void multiply_group(struct block_type type, struct acc *sums, const struct int8_group *g,
                           const struct int8_k_tile *in, int group, int n_rows) {
#if WAVE_RDNA == 2
    if (n_rows <= TILE) dot_few_rows(type, sums, g, in, group, n_rows);
    if (afresh(n_rows) > TILE) dot_many_rows(type, sums, g, in, group, (n_rows + TILE - 1) / TILE);
#else
    struct frag_a codes = lean_to_a_int8(g->codes);
    struct acc_int magic = magic_sums();
    pin_sums(magic.v); /* made once, and not again for each tile */
    /* Tiles go in pairs, so that their steps overlap, but one row should not pay for two. */
    UNROLL for (int first = 0; first < RDNA_INT8_TILES;
                first += first < INT8_TILE_STEP ? 1 : INT8_TILE_STEP) {
        if (first > 0 && first * TILE >= n_rows) continue;
        UNROLL for (int t = first; t < first + (first < INT8_TILE_STEP ? 1 : INT8_TILE_STEP); t++) {
            multiply_tile(type, &sums[t], magic, codes, g, in + t, group);
            settle(&sums[t]);
        }
    }
#endif
}

/* Types multiply alike if they have as many scales and offsets. */
DEVICE bool is_like(int type, int like) {
    struct block_type other = block_type(like);
    uint64_t types = 0;
#define LIST(id, ...)                                                                                        \
    types |= (uint64_t)(block_type(id).scale_values == other.scale_values &&                                 \
                        block_type(id).has_offsets == other.has_offsets)                                     \
             << (id);
    EACH_INTEGER_TYPE(LIST)
#undef LIST
    return types >> type & 1;
}

DEVICE void multiply_groups(int like, int type, const uint8_t *slot, struct grid grid,
                            const struct int8_k_tile *in, int n_rows, struct acc *sums) {
    NO_UNROLL for (int group = 0; group < K_TILE / BLOCK_GROUP; group++) {
        struct int8_group g;
        switch (type) {
#define DECODE(id, ...)                                                                                      \
    case id:                                                                                                 \
        if (!is_like(id, like)) __builtin_unreachable();                                                     \
        g = decode_int8(id, slot, grid, group);                                                              \
        break;
            EACH_INTEGER_TYPE(DECODE)
#undef DECODE
        default: __builtin_unreachable();
        }
        multiply_group(block_type(like), sums, &g, in, group, n_rows);
    }
}

/* multiply_k_tile in int8 math, for at most RDNA_INT8_TILES. The sums need finish_int8. */
DEVICE void multiply_k_tile_int8(int type, const uint8_t *slot, struct grid grid,
                                 const struct int8_k_tile *in, int n_rows, struct acc *sums) {
    /* As alternatives, the branches would each get a copy of the sums. */
    if (is_like(afresh(type), TYPE_Q2_K)) multiply_groups(TYPE_Q2_K, type, slot, grid, in, n_rows, sums);
    if (is_like(afresh(type), TYPE_Q6_K)) multiply_groups(TYPE_Q6_K, type, slot, grid, in, n_rows, sums);
    if (is_like(afresh(type), TYPE_Q4_K)) multiply_groups(TYPE_Q4_K, type, slot, grid, in, n_rows, sums);
    if (is_like(afresh(type), TYPE_Q8_0)) multiply_groups(TYPE_Q8_0, type, slot, grid, in, n_rows, sums);
}

DEVICE struct acc finish_int8(struct acc sums, int n_rows) {
#if WAVE_RDNA == 2
    if (n_rows > TILE) return unpool_sums(sums);
#endif
    (void)n_rows;
    return sums;
}

#endif
