/* RDNA2's products in int8 math (see dots.h). The arithmetic is that of multiply_tile. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_DOTS_INT8_H
#define IDEM_KERNELS_PORTABLE_QUANT_DOTS_INT8_H

#include "portable/gemm/dots.h"
#include "portable/quant/dequant.h"

/* A group of one row of weights. */
struct int8_row {
    struct words4 codes[2];
    float scale[2], offset[2];
};

DEVICE float dot_group(struct block_type type, float sum, const struct int8_row *w,
                       const struct int8_k_tile *in, int row, int group) {
    bool two_scales = type.scale_values == TILE;
    int32_t n = MAGIC_BITS;
    UNROLL for (int h = 0; h < 2; h++) {
        n = dot_run_int8(w->codes[h], run_at(&in->codes[row][group * BLOCK_GROUP + h * TILE]), n);
        if (h == 0 && !two_scales) continue;
        sum = fmaf(unshift(bits_to_float((uint32_t)n), w->scale[two_scales ? h : 0]), in->scales[group][row],
                   sum);
        n = MAGIC_BITS;
    }
    if (!type.has_offsets) return sum;
    sum = fmaf(w->offset[1], in->sums[group][0][row], sum);
    return two_scales ? fmaf(w->offset[0] - w->offset[1], in->sums[group][1][row], sum) : sum;
}

/* Up to one tile of input rows. */
DEVICE void dot_few_rows(struct block_type type, struct acc *sums, const struct int8_group *g,
                         const struct int8_k_tile *in, int group, int n_rows) {
    struct frag_a codes = lean_to_a_int8(g->codes);
    struct int8_row w = {{operand_run(codes, 0), operand_run(codes, 1)},
                         {g->scale[0][0], g->scale[1][0]},
                         {g->offset[0][0], g->offset[1][0]}};
    UNROLL for (int lot = 0; lot < DOT_LOTS; lot++) {
        if (!lot_is_needed(lot, n_rows)) break;
        UNROLL for (int e = lot_start(lot); e < lot_start(lot + 1); e++) {
            sums->v[e] = dot_group(type, sums->v[e], &w, in, acc_col(e), group);
        }
        settle(sums);
    }
}

/* With more, one row of weights to a lane would leave the dots waiting for shared memory. So each four
 * neighbours pool their rows, and each takes a quarter of their columns: element 2j + i of lane q of the four
 * is element q + 4i of lane j, until unpool_sums. */
enum { POOL = 4 };

DEVICE int pool_lane(int member) { return (lane_index() & -POOL) + member; }

DEVICE struct int8_row pooled_row(struct block_type type, const struct int8_group *g, int member) {
    struct int8_row w;
    int lane = pool_lane(member) % TILE;
    UNROLL for (int h = 0; h < 2; h++) {
        UNROLL for (int quad = 0; quad < 4; quad++) {
            w.codes[h].w[quad] = lane_read(g->codes.r[2 * h + quad % 2], lane + quad / 2 * TILE);
        }
        bool repeats = h == 1 && type.scale_values != TILE;
        w.scale[h] = repeats ? w.scale[0] : lane_read_float(g->scale[h][0], lane);
        w.offset[h] = !type.has_offsets ? 0 : repeats ? w.offset[0] : lane_read_float(g->offset[h][0], lane);
    }
    return w;
}

DEVICE void dot_many_rows(struct block_type type, struct acc *sums, const struct int8_group *g,
                          const struct int8_k_tile *in, int group, int n_tiles) {
    struct int8_row w[POOL];
    UNROLL for (int j = 0; j < POOL; j++) w[j] = pooled_row(type, g, j);
    UNROLL for (int t = 0; t < RDNA_INT8_TILES; t++) {
        if (t >= n_tiles) continue;
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            int row = acc_col(e % 2 * POOL) + lane_index() % POOL;
            sums[t].v[e] = dot_group(type, sums[t].v[e], &w[e / 2], in + t, row, group);
        }
        settle(&sums[t]);
    }
}

DEVICE struct acc unpool_sums(struct acc pooled) {
    struct acc sums = acc_zero();
    UNROLL for (int e = 0; e < ACC_SIZE; e++) {
        UNROLL for (int j = 0; j < POOL; j++) {
            float value = lane_read_float(pooled.v[2 * j + e / POOL], pool_lane(e % POOL));
            sums.v[e] = j == lane_index() % POOL ? value : sums.v[e];
        }
    }
    return sums;
}

#endif
