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
    /* A stage has the weights as a strip has 16-bit ones, a piece of every row at a time. The input's lines
     * follow. */
    PIECES_BYTES = GROUPED_COLS * PIECE,
    WEIGHT_BYTES = ROW_LANES * PIECES_BYTES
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

/* ---- Producing. It sets the pace, so it never waits for the memory between two tiles. ---- */

/* The index of the work that this lane looks up, so that one trip to memory serves the block's next 32 turns.
 */
DEVICE int lane_work(int turn) { return block_x() + (turn + lane_index()) * gridDim.x; }

/* A wave's strips, one for each turn, on their way through its ring. */
struct ring {
    const struct grouped_part *part;
    uint32_t slots, landed; /* addresses of the first slot, and of its barrier */
    int slot, parity;
    uint64_t lane_strip; /* of lane_work, or 0 */
    int turn;            /* of the next strip */
    const uint8_t *next; /* bytes to ask for, or NULL after the last */
    int n_left;
};

DEVICE const uint8_t *take_strip(const struct grouped_args *a, struct ring *r) {
    if (r->turn % WAVE == 0) {
        int index = lane_work(r->turn), strip = index % column_blocks(a) * N_STRIPS + wave_index() % N_STRIPS;
        struct group_tile tile = find_tile(a, index);
        size_t number = min(strip >> (a->form == GROUPED_SWIGLU), a->n_outputs / TILE - 1);
        r->lane_strip = 0;
        if (tile.n_rows > 0)
            r->lane_strip =
                (uint64_t)a->experts[tile.expert] + r->part->offset + number * r->part->strip_bytes;
    }
    return (const uint8_t *)__shfl_sync(~0U, r->lane_strip, r->turn++ % WAVE);
}

DEVICE void fill_slot(const struct grouped_args *a, struct ring *r, int slot) {
    if (r->n_left == 0) {
        r->next = take_strip(a, r);
        r->n_left = r->part->strip_bytes;
    }
    if (!r->next) return;
    int n_bytes = min(r->part->slot_bytes, r->n_left);
    if (lane_index() == 0) {
        barrier_expect(r->landed + 8 * slot, n_bytes);
        load_bytes(r->slots + slot * r->part->slot_bytes, r->next, n_bytes, r->landed + 8 * slot);
    }
    r->next += n_bytes;
    r->n_left -= n_bytes;
}

/* This thread's part of a tile's rows: a run of each panel, in one row of each pass. */
struct gathering {
    const h16 *rows[PASSES];
    int n_rows;
};

DEVICE int gathered_row(void) { return thread_index() % PRODUCERS / ROW_LANES; }
DEVICE int gathered_col(void) { return thread_index() % ROW_LANES * RUN; }

/* The stage counts this thread's arrival when all its copies have landed. Zeros complete a last half panel.
 */
DEVICE void gather_panel(struct gathering *g, uint32_t stage, int col, int n_cols, uint32_t full) {
    uint32_t to = stage + WEIGHT_BYTES + panel_place(gathered_row(), gathered_col()) * sizeof(h16);
    asm("" : "+r"(to)); /* an address that is computed for one copy waits until the last has read its own */
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        if (pass * PASS_ROWS < g->n_rows)
            copy_async(shared_pointer(to + pass * PASS_ROWS * HOPPER_LINE_BYTES), g->rows[pass] + col,
                       gathered_col() < n_cols);
    }
    barrier_arrive_after_copies(full);
}

DEVICE void advance_rows(struct gathering *g, int n_cols) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        g->rows[pass] += n_cols;
        asm("" : "+l"(g->rows[pass]));
    }
}

/* A lane has one group of one row of its wave's strip. */
DEVICE int own_col(void) { return lane_index() / TILE * BLOCK_GROUP; }

DEVICE uint32_t strip_pieces(uint32_t stage, int piece) {
    return stage + piece * PIECES_BYTES + wave_index() % N_STRIPS * TILE * PIECE;
}

DEVICE void store_group(uint32_t stage, const struct words4 runs[4]) {
    uint32_t to = strip_pieces(stage, own_col() / RUN) + lane_index() % TILE * PIECE;
    UNROLL for (int i = 0; i < 4; i++) { store_shared(shared_pointer(to + i * PIECES_BYTES), runs[i]); }
}

/* For the rest of a last half panel. */
DEVICE void store_zeros(uint32_t stage) {
    const struct words4 zeros[4] = {{{0}}};
    store_group(stage, zeros);
}

DEVICE uint32_t await_stage(const struct grouped_args *a, const struct pipeline *p) {
    barrier_wait(p->empty + 8 * p->stage, p->parity ^ 1);
    return p->stages + p->stage * stage_bytes(a);
}

DEVICE void leave_stage(const struct grouped_args *a, struct pipeline *p) {
    wave_sync();
    if (lane_index() == 0) barrier_arrive(p->full + 8 * p->stage, 0);
    next_stage(p, a->n_stages);
}

/* Values of 16 bits go straight to the stage. */
DEVICE void copy_tile(const struct grouped_args *a, struct pipeline *p, struct ring *r, struct gathering g) {
    const uint8_t *from = take_strip(a, r);
    NO_UNROLL for (int n_left = a->n_cols; n_left > 0; n_left -= GROUPED_DEPTH) {
        uint32_t stage = await_stage(a, p), full = p->full + 8 * p->stage;
        int n_pieces = min(n_left, GROUPED_DEPTH) / RUN;
        if (own_col() >= n_left) store_zeros(stage);
        wave_sync();
        if (lane_index() == 0) {
            barrier_expect(full, n_pieces * TILE * PIECE);
            UNROLL for (int i = 0; i < ROW_LANES; i++) {
                if (i < n_pieces)
                    load_bytes(strip_pieces(stage, i), from + i * TILE * PIECE, TILE * PIECE, full);
            }
        }
        from += TILE * HOPPER_LINE_BYTES;
        gather_panel(&g, stage, 0, n_left, full);
        next_stage(p, a->n_stages);
        advance_rows(&g, GROUPED_DEPTH);
    }
}

/* A panel is decoded before its stage is waited for. */
DEVICE void decode_tile(int type, const struct grouped_args *a, struct pipeline *p, struct ring *r,
                        struct gathering g) {
    struct grid grid = shared_grid(r->part->grid_offset);
    NO_UNROLL for (int n_left = a->n_cols; n_left > 0; n_left -= hopper_slot_cols(type)) {
        const uint8_t *blocks = (const uint8_t *)__builtin_assume_aligned(
            shared_pointer(r->slots + r->slot * hopper_slot_bytes(type)), PIECE);
        barrier_wait(r->landed + 8 * r->slot, r->parity);
        UNROLL for (int panel = 0; panel < hopper_slot_cols(type) / GROUPED_DEPTH; panel++) {
            int col = panel * GROUPED_DEPTH;
            if (col % block_type(type).values == 0 && col > 0 && col >= n_left) break;
            struct words4 runs[4];
            dequantize_typed(type, blocks, grid, lane_index() % TILE, 2 * panel + lane_index() / TILE, runs);
            uint32_t stage = await_stage(a, p);
            int n_cols = block_type(type).values > BLOCK_GROUP ? GROUPED_DEPTH : n_left - col;
            if (own_col() < n_cols) store_group(stage, runs);
            if (own_col() >= n_cols) store_zeros(stage);
            gather_panel(&g, stage, col, n_cols, p->full + 8 * p->stage);
            leave_stage(a, p);
        }
        advance_rows(&g, hopper_slot_cols(type));
        fill_slot(a, r, r->slot);
        if (++r->slot < hopper_ring_slots(type)) continue;
        r->slot = 0;
        r->parity ^= 1;
    }
}

/* The next tile, whose pairs are loaded a turn ahead. */
struct lookahead {
    struct group_tile lane_tile; /* of lane_work */
    int n_rows;
    uint32_t pairs[PASSES];
};

DEVICE void look_ahead(const struct grouped_args *a, struct lookahead *next, int turn) {
    if (turn % WAVE == 0) next->lane_tile = find_tile(a, lane_work(turn));
    struct group_tile tile = {(int)lane_read(next->lane_tile.expert, turn % WAVE),
                              (int)lane_read(next->lane_tile.first, turn % WAVE),
                              (int)lane_read(next->lane_tile.n_rows, turn % WAVE)};
    next->n_rows = tile.n_rows;
    if (tile.n_rows == 0) return;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        next->pairs[pass] = find_pair(a, tile, pass * PASS_ROWS + gathered_row());
    }
}

DEVICE struct gathering plan_gathering(const struct grouped_args *a, const struct lookahead *next) {
    struct gathering g;
    g.n_rows = next->n_rows;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        uint32_t pair = next->pairs[pass];
        size_t row = a->form == GROUPED_SWIGLU ? row_of_pair(&a->routing, pair) : pair;
        g.rows[pass] = a->in + row * a->n_cols + gathered_col();
    }
    return g;
}

DEVICE void produce(const struct grouped_args *a, struct pipeline p) {
    int wave = uniform(wave_index()) % N_STRIPS;
    struct ring r = {&a->parts[wave % GROUPED_STRIPS]};
    r.slots =
        shared_address(shared_memory()) + r.part->ring_offset + wave / GROUPED_STRIPS * r.part->ring_bytes;
    r.landed = shared_address(fixed_shared()->landed[wave]);
    NO_UNROLL for (int slot = 0; slot < hopper_ring_slots(r.part->type); slot++) { fill_slot(a, &r, slot); }
    struct lookahead next;
    look_ahead(a, &next, 0);
    NO_UNROLL for (int turn = 1; next.n_rows > 0; turn++) {
        struct gathering g = plan_gathering(a, &next);
        look_ahead(a, &next, turn);
        switch (r.part->type) {
#define DECODE(id, ...)                                                                                      \
    case id: decode_tile(id, a, &p, &r, g); break;
            EACH_BLOCK_TYPE(DECODE)
#undef DECODE
        default: copy_tile(a, &p, &r, g);
        }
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
        uint64_t weights = pieces_descriptor(address + group * GROUP_ROWS * PIECE, PIECES_BYTES);
        uint64_t in = tile_descriptor(address + WEIGHT_BYTES);
        barrier_wait(p->full + 8 * p->stage, p->parity);
        publish_shared(); /* for the producers, who do not wait for their copies */
        wgmma_begin();
        UNROLL for (int k = 0; k < GROUPED_DEPTH / TILE; k++)
            wgmma_step(sums, n_rows, weights + 2 * k * (PIECES_BYTES >> 4), in + 2 * k);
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

DEVICE void consume(const struct grouped_args *a, struct pipeline p) {
    struct group_tile tile = find_tile(a, block_x());
    for (int index = block_x(); tile.n_rows > 0; index += gridDim.x) {
        struct group_tile next = find_tile(a, index + gridDim.x);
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
        asm volatile("setmaxnreg.inc.sync.aligned.u32 144;");
        consume(a, p);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 112;");
        produce(a, p);
    }
}
