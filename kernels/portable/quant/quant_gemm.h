/* The parts of the product in int8 math: which strip a wave takes, the pipeline of its bytes, and its stores.
 * The weights are the A operand, so a tile of sums is [output][input row].
 *
 * Block (strips, tiles of rows). A stage holds one K tile: the block's tiles of input, then a slot for each
 * wave's weights. Codebooks follow the stages. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_QUANT_GEMM_H
#define IDEM_KERNELS_PORTABLE_QUANT_QUANT_GEMM_H

#include "portable/gemm/product.h"
#include "portable/quant/dequant.h"

struct strip {
    bool exists; /* waves without one only help to load the input */
    int type;
    const uint8_t *bytes;
    int n_bytes, k_tile_bytes;
    int slot; /* its offset in a stage */
    struct grid grid;
    int first_output, n_outputs;
};

DEVICE uint8_t *stage_at(const struct strip_args *a, int stage) {
    return (uint8_t *)shared_memory() + stage * a->stage_bytes;
}

/* The rows that this block multiplies, from its first tile of input. */
DEVICE int block_rows(const struct strip_args *a) {
    int most = a->n_tiles * TILE;
    return uniform(a->matrix ? min_int(most, a->out.n_rows - block_y() * most)
                             : a->routing.tiles[block_y()].n_rows);
}

/* Also copies the block's codebooks to shared memory, ready by the next barrier. */
DEVICE struct strip find_strip(const struct strip_args *a) {
    const uint8_t *weights = a->matrix ? a->matrix : a->experts[a->routing.tiles[block_y()].expert];
    int first_part = 0, n_parts = a->out.swiglu ? 2 : 1;
    while (!a->out.swiglu && first_part + 1 < a->n_parts && block_x() >= a->parts[first_part + 1].first_block)
        first_part++;
    for (const struct strip_part *part = &a->parts[first_part]; part < &a->parts[first_part + n_parts];
         part++)
        copy_grid(part->type, part->grid_bytes, a->n_stages * a->stage_bytes + part->grid_offset,
                  a->n_threads);
    const struct strip_part *part = &a->parts[first_part + wave_index() % n_parts];
    int index = ((block_x() - part->first_block) * part->n_waves + wave_index()) / n_parts;
    struct strip s;
    s.exists = uniform(wave_index() < part->n_waves && index * TILE < part->n_rows);
    s.type = uniform(part->type);
    s.k_tile_bytes = part->k_tile_bytes;
    s.n_bytes = a->n_cols / BLOCK_GROUP * part->k_tile_bytes / (K_TILE / BLOCK_GROUP);
    s.bytes = weights + part->offset + (size_t)index * s.n_bytes;
    s.slot = a->in_bytes + wave_index() * part->slot_bytes;
    s.grid = shared_grid(a->n_stages * a->stage_bytes + uniform(part->grid_offset));
    s.first_output = part->first_output + index * TILE;
    s.n_outputs = part->n_rows - index * TILE;
    return s;
}

/* Past the end of the strip come zeros, which every type reads as weights of zero. */
DEVICE void load_strip(int type, struct strip s, uint8_t *stage, int k_tile) {
    int k_tile_bytes = (int)block_strip_bytes(type, K_TILE),
        first = k_tile * k_tile_bytes + lane_index() * PIECE;
    uint8_t *to = stage + s.slot + lane_index() * PIECE;
    UNROLL for (int i = 0; i < k_tile_bytes; i += WAVE * PIECE) {
        if (i + WAVE * PIECE <= k_tile_bytes || i + lane_index() * PIECE < k_tile_bytes)
            copy_async(to + i, s.bytes + first + i, i < s.n_bytes - first);
    }
}

/* A block's way through the K tiles. The first n_stages - 1 turns only load; each later one loads into the
 * stage that the turn before it read. */
struct turn {
    int k_tile, n_k_tiles, ahead; /* `ahead` is the K tile to load, if it is below n_k_tiles */
    uint8_t *to;
    const uint8_t *from;
};

DEVICE struct turn before_turns(const struct strip_args *a) {
    struct turn t = {-a->n_stages, (a->n_cols + K_TILE - 1) / K_TILE, -1, NULL, stage_at(a, 0)};
    return t;
}

/* Waits for the next turn's K tile, or returns false after the last. The turn must commit one group of
 * copies.
 */
DEVICE bool next_turn(const struct strip_args *a, struct turn *t) {
    if (++t->k_tile == t->n_k_tiles) return false;
    t->ahead++;
    t->to = (uint8_t *)t->from;
    t->from += a->stage_bytes;
    if (t->from == stage_at(a, a->n_stages)) t->from = stage_at(a, 0);
    if (t->k_tile < 0) return true;
    if (a->n_stages == 2)
        copy_wait(0);
    else
        copy_wait(1);
    block_sync_apart(); /* a SwiGLU's waves may be in the loops of two types */
    return true;
}

/* Integer sums that start so are floats when they end, as `unshift` takes them. */
DEVICE struct acc_int magic_sums(void) {
    struct acc_int n;
    UNROLL for (int e = 0; e < ACC_SIZE; e++) n.v[e] = MAGIC_BITS;
    return n;
}

/* A group in int8 math with one tile of input. `weights` is lean_to_a_int8 of its codes. */
DEVICE void multiply_tile(struct block_type type, struct acc *sums, struct acc_int magic,
                          struct frag_a weights, const struct int8_group *g, const struct int8_k_tile *in,
                          int group) {
    bool two_scales = type.scale_values == TILE;
    struct frag_b codes = load_b_int8(&in->codes[0][group * BLOCK_GROUP], sizeof in->codes[0]);
    struct acc d = load_columns(in->scales[group]);
    UNROLL for (int h = 0; h < (two_scales ? 2 : 1); h++) {
        struct acc_int n = magic;
        acc_step_int8(&n, weights, codes, two_scales ? h : -1);
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            sums->v[e] =
                fmaf(unshift(bits_to_float((uint32_t)n.v[e]), g->scale[h][acc_slot(e)]), d.v[e], sums->v[e]);
        }
    }
    UNROLL for (int h = 0; h < (type.has_offsets ? 1 + two_scales : 0); h++) {
        struct acc totals = load_columns(in->sums[group][h]);
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            float first = g->offset[0][acc_slot(e)], second = g->offset[1][acc_slot(e)];
            sums->v[e] = fmaf(h ? first - second : second, totals.v[e], sums->v[e]);
        }
    }
}

DEVICE int listed_pair(const struct routing *routing, struct group_tile tile, int row) {
    return routing->lists[(size_t)tile.expert * routing->n_rows + tile.first + row];
}

/* Every wave of the block must call it, once for each tile. Rows count from the block's first. */
DEVICE void store_strip(const struct strip_args *a, struct strip s, struct acc sums, int first_row,
                        int n_rows) {
    const struct product_out *out = &a->out;
    if (out->swiglu) {
        struct acc *ups = (struct acc *)shared_memory() + wave_index() / 2 * WAVE + lane_index();
        block_sync();
        if (wave_index() % 2) *ups = sums;
        block_sync();
        if (wave_index() % 2 || !s.exists) return;
        sums = swiglu_tile(sums, *ups);
    }
    UNROLL for (int e = 0; e < ACC_SIZE; e++) {
        int row = first_row + acc_col(e);
        if (!s.exists || row >= n_rows || acc_row(e) >= s.n_outputs) continue;
        int to = a->matrix ? block_y() * a->n_tiles * TILE + row
                           : listed_pair(&a->routing, a->routing.tiles[block_y()], row);
        store_output(out, to, a->matrix ? to : to / a->routing.n_chosen, s.first_output + acc_row(e),
                     sums.v[e]);
    }
}

#endif
