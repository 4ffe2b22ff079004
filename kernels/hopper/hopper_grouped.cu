/* The experts' products of portable/moe/grouped.c on wgmma, in the same order and so with the same bits.
 *
 * Blocks are persistent, and take (tile of rows, 8 strips) in turn. Eight waves produce: they gather the
 * tile's rows, and each decodes one strip into the stage, a lane taking a whole group of 32 values. Two
 * warpgroups multiply, with the weights on the left, so that a tile may have any multiple of 16 rows. */
#include "args/grouped.h"
#include "hopper/columns.h"
#include "hopper/pipeline.h"
#include "hopper/wgmma.h"
#include "portable/quant/dequantize.h"

enum {
    N_STRIPS = GROUPED_COLS / TILE, /* and as many waves produce, after as many that multiply */
    PRODUCERS = N_STRIPS * WAVE,
    MAX_TILES = HOPPER_GROUPED_ROWS / TILE,
    ROW_LANES = GROUPED_DEPTH / RUN,
    PASS_ROWS = PRODUCERS / ROW_LANES,
    PASSES = HOPPER_GROUPED_ROWS / PASS_ROWS,
    WEIGHT_BYTES = GROUPED_COLS * HOPPER_LINE_BYTES /* of a stage; the input's lines follow */
};

DEVICE struct hopper_grouped_shared *fixed_shared(void) {
    return (struct hopper_grouped_shared *)shared_memory();
}

DEVICE int stage_bytes(const struct grouped_args *a) {
    return WEIGHT_BYTES + a->routing.tile_rows * HOPPER_LINE_BYTES;
}

DEVICE int column_blocks(const struct grouped_args *a) {
    return (a->n_outputs * (a->form == GROUPED_SWIGLU ? 2 : 1) + GROUPED_COLS - 1) / GROUPED_COLS;
}

/* It has no rows once the work is done. */
DEVICE struct group_tile find_tile(const struct grouped_args *a, int index) {
    struct group_tile none = {0, 0, 0};
    return index / column_blocks(a) < a->routing.max_tiles ? a->routing.tiles[index / column_blocks(a)]
                                                           : none;
}

/* Rows past the tile's last repeat it. */
DEVICE int find_pair(const struct grouped_args *a, struct group_tile tile, int row) {
    return a->routing.lists[(size_t)tile.expert * a->routing.n_rows + tile.first + min(row, tile.n_rows - 1)];
}

/* ---- Producing ---- */

/* What a producer keeps from tile to tile. */
struct producer {
    struct pipeline pipeline;
    int wave;
    uint32_t slots, landed; /* addresses of its ring, and of the first slot's barrier */
    uint32_t parities;      /* a bit for each slot */
};

/* A strip, and this thread's rows of the input. */
struct sources {
    const uint8_t *strip;
    const h16 *rows[PASSES];
    int strip_bytes, n_rows;
};

DEVICE void fill_slot(int type, const struct producer *p, const struct sources *from, int slot,
                      int first_byte) {
    int n_bytes = min(hopper_slot_bytes(type), from->strip_bytes - first_byte);
    if (lane_index() > 0 || n_bytes <= 0) return;
    barrier_expect(p->landed + 8 * slot, n_bytes);
    load_bytes(p->slots + slot * hopper_slot_bytes(type), from->strip + first_byte, n_bytes,
               p->landed + 8 * slot);
}

/* The stage counts this thread's arrival when its copies have landed. */
DEVICE void gather_panel(const struct sources *from, h16 *lines, int col, bool is_whole, uint32_t full) {
    int row = thread_index() % PRODUCERS / ROW_LANES, run = thread_index() % ROW_LANES * RUN;
    h16 *to = lines + row * GROUPED_DEPTH + (run ^ panel_swizzle(row));
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        if (pass * PASS_ROWS + row < from->n_rows)
            copy_async(to + pass * PASS_ROWS * GROUPED_DEPTH, from->rows[pass] + col,
                       is_whole || run < BLOCK_GROUP);
    }
    barrier_arrive_after_copies(full);
}

/* Zeros take the place of a last half panel. */
DEVICE void store_group(struct words4 runs[4], bool is_whole, h16 *lines) {
    int row = lane_index() % TILE, col = lane_index() / TILE * BLOCK_GROUP;
    UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int w = 0; w < 4; w++) runs[i].w[w] = is_whole || col == 0 ? runs[i].w[w] : 0;
        store_shared(lines + row * GROUPED_DEPTH + ((col + i * RUN) ^ panel_swizzle(row)), runs[i]);
    }
}

/* A panel is decoded before its stage is waited for. */
DEVICE void produce_typed(int type, const struct grouped_args *a, struct producer *p,
                          const struct sources *from, const uint8_t *grid) {
    struct pipeline *line = &p->pipeline;
    int asked = 0; /* bytes of the strip */
    UNROLL for (int slot = 0; slot < hopper_ring_slots(type); slot++, asked += hopper_slot_bytes(type))
        fill_slot(type, p, from, slot, asked);
    NO_UNROLL for (int col = 0, slot = 0; col < a->n_cols; asked += hopper_slot_bytes(type)) {
        const uint8_t *blocks = (const uint8_t *)shared_pointer(p->slots + slot * hopper_slot_bytes(type));
        barrier_wait(p->landed + 8 * slot, p->parities >> slot & 1);
        p->parities ^= 1 << slot;
        NO_UNROLL for (int group = 0; group < hopper_slot_cols(type) / BLOCK_GROUP && col < a->n_cols;
                       group += 2) {
            bool is_whole = block_type(type).values > BLOCK_GROUP || col + GROUPED_DEPTH <= a->n_cols;
            struct words4 runs[4];
            __builtin_assume(group >= 0);
            dequantize_typed(type, blocks, grid, lane_index() % TILE, group + lane_index() / TILE, runs);
            h16 *stage = (h16 *)shared_pointer(line->stages + line->stage * stage_bytes(a));
            barrier_wait(line->empty + 8 * line->stage, line->parity ^ 1);
            gather_panel(from, stage + WEIGHT_BYTES / 2, col, is_whole, line->full + 8 * line->stage);
            store_group(runs, is_whole, stage + p->wave * TILE * GROUPED_DEPTH);
            wave_sync();
            if (lane_index() == 0) barrier_arrive(line->full + 8 * line->stage, 0);
            next_stage(line, a->n_stages);
            col += GROUPED_DEPTH;
        }
        fill_slot(type, p, from, slot, asked);
        slot = slot + 1 == hopper_ring_slots(type) ? 0 : slot + 1;
    }
}

DEVICE void produce_tile(const struct grouped_args *a, struct producer *p, struct group_tile tile,
                         int column_block) {
    const struct grouped_part *part = &a->parts[p->wave % GROUPED_STRIPS];
    bool is_swiglu = a->form == GROUPED_SWIGLU;
    int strip = min((column_block * N_STRIPS + p->wave) >> is_swiglu, a->n_outputs / TILE - 1);
    struct sources from;
    from.strip = a->experts[tile.expert] + part->offset + (size_t)strip * part->strip_bytes;
    from.strip_bytes = part->strip_bytes;
    from.n_rows = tile.n_rows;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        uint32_t pair = find_pair(a, tile, pass * PASS_ROWS + thread_index() % PRODUCERS / ROW_LANES);
        from.rows[pass] = a->in + (size_t)(is_swiglu ? pair / a->routing.n_chosen : pair) * a->n_cols +
                          thread_index() % ROW_LANES * RUN;
        asm("" : "+l"(from.rows[pass])); /* or it is computed again for each panel */
    }
    const uint8_t *grid = (uint8_t *)shared_memory() + part->grid_offset;
    switch (part->type) {
#define PRODUCE(id, ...)                                                                                     \
    case id: produce_typed(id, a, p, &from, grid); break;
        EACH_BLOCK_TYPE(PRODUCE)
#undef PRODUCE
    default: produce_typed(BLOCK_H16, a, p, &from, grid);
    }
}

/* ---- Multiplying ---- */

/* Lines past the tile's rows are stale, and reach only sums that are never stored. */
DEVICE void multiply_tile(const struct grouped_args *a, struct pipeline *p, int group, struct acc *sums,
                          int n_rows) {
    int previous = -1;
    pin_sums(sums, n_rows / TILE);
    NO_UNROLL for (int col = 0; col < a->n_cols; col += GROUPED_DEPTH, next_stage(p, a->n_stages)) {
        uint32_t address = p->stages + p->stage * stage_bytes(a);
        uint64_t weights = tile_descriptor(address + group * GROUP_ROWS * HOPPER_LINE_BYTES);
        uint64_t in = tile_descriptor(address + WEIGHT_BYTES);
        barrier_wait(p->full + 8 * p->stage, p->parity);
        publish_shared(); /* for the producers, who do not wait for their copies */
        wgmma_begin();
        UNROLL for (int k = 0; k < GROUPED_DEPTH / TILE; k++)
            wgmma_step(sums, n_rows, weights + 2 * k, in + 2 * k);
        wgmma_commit();
        WGMMA_WAIT(1);
        if (previous >= 0 && lane_index() == 0) barrier_arrive(p->empty + 8 * previous, 0);
        previous = p->stage;
    }
    WGMMA_WAIT(0);
    pin_sums(sums, n_rows / TILE);
    if (lane_index() == 0) barrier_arrive(p->empty + 8 * previous, 0);
}

DEVICE void consume_tile(const struct grouped_args *a, struct pipeline *p, struct group_tile tile,
                         int column_block) {
    int group = uniform(wave_index()) / 4, thread = thread_index() % GROUP_THREADS,
        n_rows = uniform(tile.n_rows);
    int pairs[2] = {find_pair(a, tile, thread), find_pair(a, tile, thread + GROUP_THREADS)};
    struct acc sums[MAX_TILES];
    UNROLL for (int t = 0; t < MAX_TILES; t++) sums[t] = acc_zero();
    switch ((n_rows + TILE - 1) & -TILE) {
#define MULTIPLY(rows)                                                                                       \
    case rows:                                                                                               \
        if ((rows) <= HOPPER_GROUPED_ROWS) multiply_tile(a, p, group, sums, rows);                           \
        break;
        EACH_WIDTH(MULTIPLY)
    }
    struct hopper_grouped_shared *shared = fixed_shared();
    UNROLL for (int i = 0; i < 2; i++) shared->pairs[group][thread + i * GROUP_THREADS] = pairs[i];
    struct product_out out = {
        a->out, a->saturated, 0, a->n_outputs, a->n_outputs, false, a->form == GROUPED_SWIGLU};
    struct columns columns = {shared->staging[group],
                              column_block * GROUPED_COLS + group * GROUP_ROWS,
                              n_rows,
                              0,
                              shared->pairs[group],
                              a->routing.n_chosen};
    store_columns_as_rows(&out, columns, sums, MAX_TILES);
}

DEVICE void take_tiles(const struct grouped_args *a, struct pipeline p, bool produces) {
    int wave = uniform(wave_index()) % N_STRIPS;
    const struct grouped_part *part = &a->parts[wave % GROUPED_STRIPS];
    struct producer producer = {p, wave,
                                shared_address(shared_memory()) + part->ring_offset +
                                    wave / GROUPED_STRIPS * part->ring_bytes,
                                shared_address(fixed_shared()->landed[wave]), 0};
    struct group_tile tile = find_tile(a, block_x());
    for (int index = block_x(); tile.n_rows > 0; index += gridDim.x) {
        struct group_tile next = find_tile(a, index + gridDim.x);
        if (produces)
            produce_tile(a, &producer, tile, index % column_blocks(a));
        else
            consume_tile(a, &p, tile, index % column_blocks(a));
        tile = next;
    }
}

/* hopper_grouped: as `grouped`, in the forms GROUPED_SWIGLU and GROUPED_DOWN.
 * Grid:   x = block, which takes every gridDim.x-th (tile of rows, 8 strips) until a tile is empty.
 * Reads:  the routing's tiles and lists; in: h16 [row or pair][n_cols]; the tiles' experts.
 * Writes: out: h16 [pair][n_outputs]; the flags of saturated rows.
 * Order:  that of portable/quant/gemv.c. */
EARLY_KERNEL(hopper_grouped, HOPPER_GROUPED_THREADS, 1, grouped_args) {
    struct hopper_grouped_shared *shared = fixed_shared();
    struct pipeline p = {(shared_address(shared + 1) + 1023) / 1024 * 1024, shared_address(shared->full),
                         shared_address(shared->empty), 0, 0};
    if (thread_index() < a->n_stages) {
        barrier_init(p.full + 8 * thread_index(), PRODUCERS + N_STRIPS);
        barrier_init(p.empty + 8 * thread_index(), N_STRIPS);
    }
    if (thread_index() < N_STRIPS * HOPPER_GROUPED_SLOTS)
        barrier_init(shared_address(shared->landed) + 8 * thread_index(), 1);
    UNROLL for (int i = 0; i < GROUPED_STRIPS; i++)
        copy_grid(a->parts[i].type, a->parts[i].grid_bytes, a->parts[i].grid_offset, HOPPER_GROUPED_THREADS);
    publish_barriers(1);
    await_earlier_kernels();
    if (uniform(wave_index()) < N_STRIPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        take_tiles(a, p, false);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
        take_tiles(a, p, true);
    }
}
