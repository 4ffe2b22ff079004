/* The product of fp8 math (fp8.h) for few rows, dense or routed, which is bound by the reading of its
 * weights.
 *
 * A block takes one or two units, on the left, and a tile of rows. Several blocks share a multiprocessor.
 * Four waves multiply, one loads the weights, and one the rows. Unless the product is routed only
 * that one awaits the kernel before, so the ring fills meanwhile.
 *
 * A SwiGLU that writes a twin runs in clusters of two, which have one block of its columns. Each then
 * quantizes every other row. */
#include "hopper/fp8.h"

enum { MAX_TILES = 64 / TILE, MAX_UNITS = 2, WEIGHTS_WAVE = 4 };

struct work {
    struct group_tile tile;
    int col, stage_bytes;
};

/* In a SwiGLU the second is up's. */
DEVICE const uint8_t *own_unit(const struct fp8_args *a, struct work w, int index) {
    return find_unit(a, w.tile,
                     a->swiglu ? index * a->n_outputs / FP8_UNIT_ROWS + w.col : w.col * a->n_units + index);
}

DEVICE uint32_t panel_at(struct pipeline p, struct work w, int index) {
    return p.stages + p.stage * w.stage_bytes + index * FP8_PANEL_BYTES;
}

DEVICE void load_weights(const struct fp8_args *a, struct pipeline p, struct work w) {
    const uint8_t *units[MAX_UNITS] = {own_unit(a, w, 0), own_unit(a, w, 1)};
    bool is_read_once = a->experts || a->n_row_tiles == 1;
    NO_UNROLL for (int block = 0; block < a->n_blocks; block++, next_stage(&p, a->n_stages)) {
        uint32_t full = p.full + 8 * p.stage;
        barrier_wait(p.empty + 8 * p.stage, p.parity ^ 1);
        barrier_expect(full, a->n_units * (FP8_PANEL_BYTES + FP8_SCALE_BYTES));
        UNROLL for (int i = 0; i < MAX_UNITS; i++) {
            if (i == a->n_units) break;
            const uint8_t *from = units[i] + block * FP8_PANEL_BYTES;
            if (is_read_once)
                load_bytes_once(panel_at(p, w, i), from, FP8_PANEL_BYTES, full);
            else
                load_bytes(panel_at(p, w, i), from, FP8_PANEL_BYTES, full);
            load_panel_scale(a, p, i, units[i], block);
        }
    }
}

DEVICE void copy_rows(const struct fp8_args *a, struct pipeline p, struct work w) {
    int n_rows = (w.tile.n_rows + 3) & -4;
    await_earlier_kernels();
    NO_UNROLL for (int block = 0; block < a->n_blocks; block++, next_stage(&p, a->n_stages)) {
        barrier_wait(p.empty + 8 * p.stage, p.parity ^ 1);
        barrier_expect(p.full + 8 * p.stage, n_rows * (FP8_BLOCK + sizeof(float)));
        load_rows(a, p, panel_at(p, w, a->n_units), block, w.tile.first, n_rows);
    }
}

DEVICE void gather_rows(const struct fp8_args *a, struct pipeline p, struct work w, int tile_rows) {
    struct gathering g = plan_gathering(a, w.tile, tile_rows, WAVE);
    NO_UNROLL for (int block = 0; block < a->n_blocks; block++, next_stage(&p, a->n_stages)) {
        barrier_wait(p.empty + 8 * p.stage, p.parity ^ 1);
        gather_block(a, p, &g, panel_at(p, w, a->n_units), block, w.tile.n_rows, tile_rows, WAVE);
    }
    copy_commit();
    copy_wait(0);
}

/* A tile of sums is [line of the unit][row]. */
struct sums {
    struct acc tiles[MAX_UNITS][MAX_TILES];
};

DEVICE void start_panel(const struct fp8_args *a, struct pipeline p, struct work w, int unit, int n_units,
                        int tile_rows, struct acc *partial) {
    if (unit == 0) barrier_wait(p.full + 8 * p.stage, p.parity);
    if (unit == 0 && a->experts) publish_shared(); /* for the gatherer, who does not wait for its copies */
    pin_sums(partial, tile_rows / TILE);
    wgmma_begin();
    issue_block(partial, tile_rows, panel_at(p, w, unit), panel_at(p, w, n_units));
    wgmma_commit();
}

DEVICE void add_panel(const struct fp8_args *a, struct pipeline p, int unit, int n_units, int tile_rows,
                      struct acc *partial, struct sums *sums) {
    const struct fp8_scales *stage = stage_scales(p.stage);
    pin_sums(partial, tile_rows / TILE);
    UNROLL for (int j = 0; j < tile_rows / TILE * ACC_SIZE; j++) {
        int t = j / ACC_SIZE, e = j % ACC_SIZE;
        struct floats2 row_scales = *(const struct floats2 *)&stage->rows[t * TILE + acc_col(e & 4)];
        float *sum = &sums->tiles[unit][t].v[e];
        *sum = fmaf(partial[t].v[e], row_scales.v[e % 2] * stage->weights[unit][0], *sum);
    }
    if (unit + 1 < n_units) return;
    wave_sync();
    if (lane_index() == 0) barrier_arrive(p.empty + 8 * p.stage, cluster_rank(a));
}

/* Panels are taken two at a time, of two units or of two blocks, so that the second runs while the first is
 * added. */
DEVICE void multiply(const struct fp8_args *a, struct pipeline p, struct work w, struct sums *sums,
                     int tile_rows, int n_units) {
    struct acc first[MAX_TILES], second[MAX_TILES];
    UNROLL for (int t = 0; t < tile_rows / TILE; t++) {
        sums->tiles[0][t] = sums->tiles[1][t] = first[t] = second[t] = acc_zero();
    }
    NO_UNROLL for (int n_left = a->n_blocks * n_units / 2; n_left > 0; n_left--) {
        struct pipeline later = p;
        if (n_units == 1) next_stage(&later, a->n_stages);
        start_panel(a, p, w, 0, n_units, tile_rows, first);
        start_panel(a, later, w, n_units - 1, n_units, tile_rows, second);
        WGMMA_WAIT(1);
        add_panel(a, p, 0, n_units, tile_rows, first, sums);
        WGMMA_WAIT(0);
        add_panel(a, later, n_units - 1, n_units, tile_rows, second, sums);
        p = later;
        next_stage(&p, a->n_stages);
    }
    if (a->n_blocks * n_units % 2 == 0) return;
    start_panel(a, p, w, 0, n_units, tile_rows, first);
    WGMMA_WAIT(0);
    add_panel(a, p, 0, n_units, tile_rows, first, sums);
}

/* Where a row of the tile waits to be quantized, in block row % 2. It follows the stages. */
DEVICE uint32_t staged_row(const struct fp8_args *a, struct pipeline p, struct work w, int row) {
    return p.stages + a->n_stages * w.stage_bytes + row / 2 * FP8_BLOCK * (int)sizeof(h16);
}

/* Half a wave takes a row. */
DEVICE void store_twin(const struct fp8_args *a, struct pipeline p, struct work w, int tile_rows,
                       const int own_rows[2]) {
    enum { ROW_LANES = FP8_BLOCK / RUN };
    int col = thread_index() % ROW_LANES * RUN;
    cluster_sync();
    UNROLL for (int first = 0; first < tile_rows; first += TILE) {
        int row = first + 2 * (thread_index() / ROW_LANES) + cluster_rank(a);
        int to = lane_read(own_rows[first / WAVE], row % WAVE);
        const h16 *staged = (const h16 *)shared_pointer(staged_row(a, p, w, row));
        if (row < w.tile.n_rows)
            store_fp8_run(a->twin, to, w.col / 2 * FP8_BLOCK + col, load_run(staged + col));
    }
}

DEVICE void consume(const struct fp8_args *a, struct pipeline p, struct work w, int tile_rows, int n_units) {
    struct sums sums;
    int outputs[ACC_SLOTS];
    float scales[MAX_UNITS][ACC_SLOTS];
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        outputs[slot] = line_row(wave_index() * TILE + slot_row(slot));
        UNROLL for (int i = 0; i < n_units; i++) {
            scales[i][slot] = a->has_row_scales ? row_scales(a, own_unit(a, w, i))[outputs[slot]] : 1;
        }
    }
    int own_rows[2] = {find_row(a, w.tile, lane_index()),
                       tile_rows > WAVE ? find_row(a, w.tile, WAVE + lane_index()) : 0};
    multiply(a, p, w, &sums, tile_rows, n_units);
    bool has_twin = n_units > 1 && a->twin.codes;
    h16 *first = a->out + w.col * (a->swiglu ? 1 : n_units) * FP8_UNIT_ROWS;
    UNROLL for (int j = 0; j < tile_rows / TILE * ACC_SIZE; j++) {
        int t = j / ACC_SIZE, e = j % ACC_SIZE, row = t * TILE + acc_col(e);
        h16 *to = first + (size_t)lane_read(own_rows[t / 2], row % WAVE) * a->stride + outputs[acc_slot(e)];
        float values[MAX_UNITS];
        UNROLL for (int i = 0; i < n_units; i++) {
            values[i] = sums.tiles[i][t].v[e] * scales[i][acc_slot(e)];
        }
        if (row >= w.tile.n_rows) continue;
        h16 result = narrow(n_units > 1 && a->swiglu ? swiglu(values[0], values[1]) : values[0]);
        int twin_col = cluster_rank(a) * FP8_UNIT_ROWS + outputs[acc_slot(e)];
        if (has_twin)
            store_remote(staged_row(a, p, w, row) + twin_col * sizeof(h16), result, row % 2);
        else
            to[0] = result;
        if (n_units > 1 && !a->swiglu) to[FP8_UNIT_ROWS] = narrow(values[1]);
    }
    if (has_twin) store_twin(a, p, w, tile_rows, own_rows);
}

/* hopper_fp8_16, hopper_fp8_32, hopper_fp8_64: out = weights in, for tiles of up to that many rows.
 * Grid:   x = (units, tile of rows). A dense product's tile changes fastest, and a routed one's units.
 * Reads:  the units, perhaps while the kernel before still runs; in; the routing's tiles and lists.
 * Writes: out: h16 [row or pair][stride], or the twin.
 * Order:  that of fp8.h. */
DEVICE void multiply_few(const struct fp8_args *a, int tile_rows) {
    struct pipeline p =
        start_pipeline(a->n_stages, a->experts ? WAVE + 1 : 2, GROUP_THREADS / WAVE, a->cluster_size);
    struct work w;
    w.stage_bytes = a->n_units * FP8_PANEL_BYTES + tile_rows * FP8_BLOCK;
    if (a->experts) {
        await_earlier_kernels();
        w.tile = a->routing.tiles[block_x() / a->n_col_tiles];
        w.col = block_x() % a->n_col_tiles;
    } else {
        int cluster = block_x() >> a->cluster_size / 2;
        w.tile.expert = 0;
        w.tile.first = cluster % a->n_row_tiles * tile_rows;
        w.tile.n_rows = min(a->n_rows - w.tile.first, tile_rows);
        w.col = cluster / a->n_row_tiles * a->cluster_size + cluster_rank(a);
    }
    int wave = uniform(wave_index());
    if (uniform(w.tile.n_rows) == 0) return;
    if (wave > WEIGHTS_WAVE && a->experts)
        gather_rows(a, p, w, tile_rows);
    else if (wave < WEIGHTS_WAVE && a->n_units == 1)
        consume(a, p, w, tile_rows, 1);
    else if (wave < WEIGHTS_WAVE)
        consume(a, p, w, tile_rows, 2);
    else if (wave == WEIGHTS_WAVE && lane_index() == 0)
        load_weights(a, p, w);
    else if (lane_index() == 0)
        copy_rows(a, p, w);
}

EARLY_KERNEL(hopper_fp8_16, FP8_FEW_THREADS, 4, fp8_args) { multiply_few(a, 16); }
EARLY_KERNEL(hopper_fp8_32, FP8_FEW_THREADS, 3, fp8_args) { multiply_few(a, 32); }
EARLY_KERNEL(hopper_fp8_64, FP8_FEW_THREADS, 2, fp8_args) { multiply_few(a, 64); }

/* hopper_quantize_fp8: for activations whose own kernel has not done this.
 * Grid:   a thread for each run, in the order in which they lie.
 * Reads:  in: h16 [row][n_cols]. */
KERNEL(hopper_quantize_fp8, QUANTIZE_FP8_THREADS, 8, quantize_fp8_args) {
    unsigned run = (unsigned)block_x() * QUANTIZE_FP8_THREADS + thread_index(), row_runs = a->n_cols / RUN;
    if (run / row_runs < a->n_rows)
        store_fp8_run(a->out, run / row_runs, run % row_runs * RUN, load_run(a->in + (size_t)run * RUN));
}
