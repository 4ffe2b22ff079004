/* Products of gathered rows with packed weights, which are decoded into the registers of the matrix step.
 *
 * A wave takes two strips and all the tile's rows, so each decoded weight meets
 * up to 128 rows and each loaded input two strips. A tile of sums is [output][row]; the sums go through
 * shared memory to become rows again. */
#include "args/grouped.h"
#include "portable/gemm/product.h"
#include "portable/quant/dequant.h"

#if WAVE_RDNA
#include "portable/gemm/held.h"
#include "portable/gemm/operands_rdna.h"
#endif
#if WAVE_RDNA == 2
#include "portable/gemm/dots.h"
#endif

enum {
    MAX_ROWS = WAVE_RDNA ? RDNA_GROUPED_ROWS : GROUPED_MAX_ROWS,
    ROW_TILES = MAX_ROWS / TILE,
    STEPS = GROUPED_DEPTH / TILE,
    ROW_LANES = GROUPED_DEPTH / RUN,
    PASS_ROWS = GROUPED_THREADS / ROW_LANES, /* that the block loads with one instruction */
    PASSES = MAX_ROWS / PASS_ROWS,
    SUM_STRIDE = GROUPED_COLS + SHARED_PAD
};

DEVICE int32_t *tile_pairs(void) { return (int32_t *)shared_memory(); }
DEVICE h16 *after_pairs(void) { return (h16 *)(tile_pairs() + GROUPED_MAX_ROWS); }

DEVICE uint8_t *ring_slot(const struct grouped_part *part, int offset) {
    return (uint8_t *)shared_memory() + part->ring_offset + wave_index() * part->ring_bytes + offset;
}

/* A wave past the last output repeats the last strip. */
DEVICE int strip_index(const struct grouped_args *a, int i) {
    int n_strips = a->n_outputs / TILE, wave = block_x() * GROUPED_WAVES + wave_index();
    if (a->form == GROUPED_MIX) return wave_index() * n_strips + block_x() * GROUPED_STRIPS + i;
    return min_int(a->form == GROUPED_SWIGLU ? wave : wave * GROUPED_STRIPS + i, n_strips - 1);
}

/* This thread's rows of the input, as offsets in runs. */
DEVICE void find_sources(const struct grouped_args *a, uint32_t sources[PASSES]) {
    uint32_t pairs_a_row = a->form == GROUPED_SWIGLU ? (uint32_t)a->routing.n_chosen : 1;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        uint32_t pair = (uint32_t)tile_pairs()[pass * PASS_ROWS + thread_index() / ROW_LANES];
        sources[pass] = pair / pairs_a_row * (uint32_t)(a->n_cols / RUN);
    }
}

#if WAVE_RDNA

/* The next panel waits in registers (held.h), and so does the next slot of each ring, which has only one. */
enum { HELD_SLOT = 7 /* pieces of a lane in the largest slot: Q6_K's */ };

struct held_panel {
    struct words4 input[PASSES], weights[GROUPED_STRIPS][HELD_SLOT];
};

/* The bytes of weights that arrive with a panel. */
DEVICE int new_bytes(const struct grouped_part *part, int panel) {
    return panel & ((1 << part->slot_shift) - 1) ? 0 : part->slot_bytes;
}

DEVICE void hold_panel(const struct grouped_args *a, struct held_panel *held, const uint8_t *group,
                       const uint32_t sources[PASSES], int n_rows, int panel) {
    int col = panel * GROUPED_DEPTH + thread_index() % ROW_LANES * RUN;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        if (pass * PASS_ROWS < n_rows)
            held->input[pass] = load_or_zeros(a->in + col + (size_t)sources[pass] * RUN, col < a->n_cols);
    }
    UNROLL for (int i = 0; i < GROUPED_STRIPS; i++) {
        const struct grouped_part *part = &a->parts[i];
        if (new_bytes(part, panel) == 0) continue;
        int first = (panel >> part->slot_shift) * part->slot_bytes;
        hold_bytes(held->weights[i], HELD_SLOT,
                   group + part->offset + (size_t)strip_index(a, i) * part->strip_bytes + first,
                   part->slot_bytes, part->strip_bytes - first, lane_index(), WAVE);
    }
}

DEVICE void land_panel(const struct grouped_args *a, const struct held_panel *held, int panel) {
    land_rows(after_pairs(), held->input, MAX_ROWS, GROUPED_DEPTH, GROUPED_THREADS);
    UNROLL for (int i = 0; i < GROUPED_STRIPS; i++) {
        const struct grouped_part *part = &a->parts[i];
        if (new_bytes(part, panel))
            land_bytes(ring_slot(part, 0), held->weights[i], HELD_SLOT, part->slot_bytes, lane_index(), WAVE);
    }
}

/* One of a panel's two groups. */
DEVICE void multiply_group(const struct grouped_args *a, struct acc sums[ROW_TILES][GROUPED_STRIPS],
                           int panel, int half, int n_rows) {
    struct frag_a weights[GROUPED_STRIPS * 2];
    UNROLL for (int i = 0; i < GROUPED_STRIPS; i++) {
        const struct grouped_part *part = &a->parts[i];
        decode_steps(part->type, ring_slot(part, 0), shared_grid(part->grid_offset),
                     (panel & ((1 << part->slot_shift) - 1)) * 2 + half, 1, weights + 2 * i);
    }
    UNROLL for (int t = 0; t < ROW_TILES; t++) {
        if (t > 0 && t * TILE >= n_rows) continue;
        const h16 *tile = after_pairs() + t * TILE * GROUPED_DEPTH;
#if WAVE_RDNA == 2
        dot_steps(sums[t], GROUPED_STRIPS, weights, 2, tile, GROUPED_DEPTH, half * BLOCK_GROUP,
                  t ? TILE : n_rows);
#else
        UNROLL for (int h = 0; h < 2; h++) {
            struct frag_b in = load_b_swizzled(tile, half * BLOCK_GROUP + h * TILE);
            UNROLL for (int i = 0; i < GROUPED_STRIPS; i++) acc_step(&sums[t][i], weights[2 * i + h], in);
        }
#endif
    }
}

DEVICE void multiply(const struct grouped_args *a, const uint8_t *group, int n_rows,
                     struct acc sums[ROW_TILES][GROUPED_STRIPS]) {
    struct held_panel held = {{{{0}}}, {{{{0}}}}};
    uint32_t sources[PASSES];
    find_sources(a, sources);
    NO_UNROLL for (int panel = -1; panel * GROUPED_DEPTH < a->n_cols; panel++) {
        if (panel >= 0) {
            block_sync();
            land_panel(a, &held, panel);
            block_sync();
        }
        if ((panel + 1) * GROUPED_DEPTH < a->n_cols) hold_panel(a, &held, group, sources, n_rows, panel + 1);
        NO_UNROLL for (int half = 0; panel >= 0 && half < 2; half++)
            multiply_group(a, sums, panel, half, n_rows);
    }
}

#else

DEVICE h16 *input_stage(const struct grouped_args *a, int stage) {
    return after_pairs() + stage * a->routing.tile_rows * GROUPED_DEPTH;
}

/* One of a wave's strips on its way through its ring. */
struct ring {
    const uint8_t *strip;
    int filled, read; /* offsets of the next slot to load, and of the one in use */
};

DEVICE int next_slot(const struct grouped_part *part, int offset) {
    return offset + part->slot_bytes == part->ring_bytes ? 0 : offset + part->slot_bytes;
}

/* Past the end of the strip come zeros, which every type reads as weights of zero. */
DEVICE void load_weights(const struct grouped_part *part, struct ring *ring, int panel) {
    if (panel & ((1 << part->slot_shift) - 1)) return;
    int first = (panel >> part->slot_shift) * part->slot_bytes;
    uint8_t *to = ring_slot(part, ring->filled);
    NO_UNROLL for (int i = lane_index() * PIECE; i < part->slot_bytes; i += WAVE * PIECE)
        copy_async(to + i, ring->strip + first + i, first + i < part->strip_bytes);
    ring->filled = next_slot(part, ring->filled);
}

DEVICE void load_input(const struct grouped_args *a, h16 *stage, const uint32_t sources[PASSES], int n_rows,
                       int panel) {
    int row = thread_index() / ROW_LANES, col = thread_index() % ROW_LANES * RUN;
    h16 *to = stage + row * GROUPED_DEPTH + (col ^ panel_swizzle(row));
    col += panel * GROUPED_DEPTH;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        if (pass * PASS_ROWS / GROUPED_ROW_STEP * GROUPED_ROW_STEP >= n_rows) break;
        copy_async(to + pass * PASS_ROWS * GROUPED_DEPTH, a->in + col + (size_t)sources[pass] * RUN,
                   col < a->n_cols);
    }
}

DEVICE void decode_typed(int type, const uint8_t *slot, struct grid grid, int panel,
                         struct frag_a weights[STEPS]) {
    int first_group = block_type(type).values > GROUPED_DEPTH
                          ? (panel & (block_type(type).values / GROUPED_DEPTH - 1)) * 2
                          : 0;
    UNROLL for (int group = 0; group < 2; group++)
        decode_operands(type, slot, grid, first_group + group, weights + 2 * group);
}

DEVICE void decode_panel(const struct grouped_part *part, struct ring *ring, int panel,
                         struct frag_a weights[STEPS]) {
    const uint8_t *slot = ring_slot(part, ring->read);
    struct grid grid = shared_grid(part->grid_offset);
    switch (part->type) {
#define DECODE(id, ...)                                                                                      \
    case id:                                                                                                 \
        decode_typed(id, slot, grid, panel, weights);                                                        \
        break;
        EACH_BLOCK_TYPE(DECODE)
#undef DECODE
    default: decode_typed(BLOCK_H16, slot, grid, panel, weights);
    }
    if (((panel + 1) & ((1 << part->slot_shift) - 1)) == 0) ring->read = next_slot(part, ring->read);
}

DEVICE void multiply_panel(struct acc sums[ROW_TILES][GROUPED_STRIPS],
                           struct frag_a weights[GROUPED_STRIPS][STEPS], const h16 *stage, int n_rows) {
    UNROLL for (int first = 0; first < ROW_TILES; first += GROUPED_ROW_STEP / TILE) {
        if (first * TILE >= n_rows) break;
        UNROLL for (int k = 0; k < STEPS; k++) {
            UNROLL for (int t = first; t < first + GROUPED_ROW_STEP / TILE; t++) {
                struct frag_b in = load_b_swizzled(stage + t * TILE * GROUPED_DEPTH, k * TILE);
                UNROLL for (int i = 0; i < GROUPED_STRIPS; i++) acc_step(&sums[t][i], weights[i][k], in);
            }
        }
    }
}

DEVICE void multiply(const struct grouped_args *a, const uint8_t *group, int n_rows,
                     struct acc sums[ROW_TILES][GROUPED_STRIPS]) {
    struct ring rings[GROUPED_STRIPS];
    UNROLL for (int i = 0; i < GROUPED_STRIPS; i++) {
        const struct grouped_part *part = &a->parts[i];
        struct ring ring = {group + part->offset + (size_t)strip_index(a, i) * part->strip_bytes, 0, 0};
        rings[i] = ring;
    }
    uint32_t sources[PASSES];
    find_sources(a, sources);
    int n_panels = (a->n_cols + GROUPED_DEPTH - 1) / GROUPED_DEPTH, stage = 0;
    NO_UNROLL for (int panel = 1 - a->n_stages, ahead = 0; panel < n_panels; panel++, ahead++) {
        if (panel >= 0) {
            if (a->n_stages == 2)
                copy_wait(0);
            else
                copy_wait(1);
            block_sync();
        }
        if (ahead < n_panels) {
            load_input(a, input_stage(a, stage), sources, n_rows, ahead);
            UNROLL for (int i = 0; i < GROUPED_STRIPS; i++) load_weights(&a->parts[i], &rings[i], ahead);
        }
        copy_commit();
        stage = stage + 1 == a->n_stages ? 0 : stage + 1;
        if (panel < 0) continue;
        struct frag_a weights[GROUPED_STRIPS][STEPS];
        UNROLL for (int i = 0; i < GROUPED_STRIPS; i++)
            decode_panel(&a->parts[i], &rings[i], panel, weights[i]);
        multiply_panel(sums, weights, input_stage(a, stage), n_rows);
    }
}

#endif

/* Rounds without saturating, which store_run does, and reports, later. */
DEVICE void stage_tile(struct acc sums, int first_row, int first_col) {
    UNROLL for (int e = 0; e < ACC_SIZE; e++) {
        after_pairs()[(first_row + acc_col(e)) * SUM_STRIDE + first_col + acc_row(e)] =
            (h16)pack_pair(sums.v[e], 0);
    }
}

DEVICE void store_pairs(const struct grouped_args *a, int n_rows, int n_cols) {
    int lanes = n_cols / RUN, col = thread_index() % lanes * RUN, output = block_x() * n_cols + col;
    for (int row = thread_index() / lanes; row < n_rows && output < a->n_outputs;
         row += GROUPED_THREADS / lanes) {
        int pair = tile_pairs()[row];
        store_run(a->out + (size_t)pair * a->n_outputs + output,
                  load_run(after_pairs() + row * SUM_STRIDE + col),
                  a->saturated + pair / a->routing.n_chosen);
    }
}

/* Order: from zero, one fmaf for each stream, ascending; then the division by their number. */
DEVICE void store_mix(const struct grouped_args *a, int first_row, int n_rows) {
    enum { COLS = GROUPED_STRIPS * TILE, LANES = COLS / RUN, ROWS = GROUPED_THREADS / LANES };
    enum { TURNS = MAX_ROWS / ROWS };
    int col = thread_index() % LANES * RUN, output = block_x() * COLS + col;
    struct words4 streams[TURNS][GROUPED_WAVES];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        size_t row = (size_t)first_row + min_int(turn * ROWS + thread_index() / LANES, n_rows - 1);
        UNROLL for (int s = 0; s < GROUPED_WAVES; s++) {
            streams[turn][s] =
                *(const struct words4 *)(a->streams + (row * GROUPED_WAVES + s) * a->n_outputs + output);
        }
    }
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        int row = turn * ROWS + thread_index() / LANES;
        if (row >= n_rows) break;
        struct run mix = {{0}};
        UNROLL for (int s = 0; s < GROUPED_WAVES; s++) {
            struct run gate = load_run(after_pairs() + row * SUM_STRIDE + s * COLS + col);
            struct run stream = unpack_run(streams[turn][s]);
            UNROLL for (int e = 0; e < RUN; e++) mix.v[e] = fmaf(sigmoid(gate.v[e]), stream.v[e], mix.v[e]);
        }
        UNROLL for (int e = 0; e < RUN; e++) mix.v[e] *= 1.0f / GROUPED_WAVES;
        store_run(a->out + (size_t)(first_row + row) * a->n_outputs + output, mix,
                  a->saturated + first_row + row);
    }
}

/* Lists the tile's pairs, repeating the last to fill it, and copies the codebooks. */
DEVICE void start_tile(const struct grouped_args *a, struct group_tile tile) {
    if (thread_index() < GROUPED_MAX_ROWS) {
        int entry = tile.first + min_int(thread_index(), tile.n_rows - 1);
        tile_pairs()[thread_index()] =
            a->form == GROUPED_MIX ? entry
                                   : a->routing.lists[(size_t)tile.expert * a->routing.n_rows + entry];
    }
    UNROLL for (int i = 0; i < GROUPED_STRIPS; i++)
        copy_grid(a->parts[i].type, a->parts[i].grid_bytes, a->parts[i].grid_offset, GROUPED_THREADS);
    block_sync();
}

/* grouped: each tile of rows times its expert's weights, or in GROUPED_MIX the gates that mix the streams.
 * Grid:   x = block of strips; y = tile of rows.
 * Reads:  the routing's tiles and lists; in: h16 [row or pair][n_cols]; the weights; the streams, to mix.
 * Writes: out: h16 [pair or row][n_outputs]; the flags of saturated rows.
 * Order:  that of quant/gemv.c, whatever the tile that a row falls in. */
KERNEL(grouped, GROUPED_THREADS, 2, grouped_args) {
    int first_row = block_y() * a->routing.tile_rows;
    struct group_tile tile = {0, first_row, min_int(a->routing.tile_rows, a->routing.n_rows - first_row)};
    if (a->form != GROUPED_MIX) tile = a->routing.tiles[block_y()];
    int n_rows = uniform(tile.n_rows);
    if (n_rows == 0) return;
    const uint8_t *group = a->form == GROUPED_MIX ? a->gates : a->experts[tile.expert];
    start_tile(a, tile);
    struct acc sums[ROW_TILES][GROUPED_STRIPS];
    UNROLL for (int t = 0; t < ROW_TILES; t++) sums[t][0] = sums[t][1] = acc_zero();
    multiply(a, group, n_rows, sums);
    block_sync();
    UNROLL for (int t = 0; t < ROW_TILES; t++) {
        if (t * TILE >= n_rows) break;
        if (a->form == GROUPED_SWIGLU) {
            stage_tile(swiglu_tile(sums[t][0], sums[t][1]), t * TILE, wave_index() * TILE);
            continue;
        }
        UNROLL for (int i = 0; i < GROUPED_STRIPS; i++)
            stage_tile(sums[t][i], t * TILE, (wave_index() * GROUPED_STRIPS + i) * TILE);
    }
    block_sync();
    if (a->form == GROUPED_MIX)
        store_mix(a, first_row, n_rows);
    else if (a->form == GROUPED_SWIGLU)
        store_pairs(a, n_rows, GROUPED_COLS / 2);
    else
        store_pairs(a, n_rows, GROUPED_COLS);
}
