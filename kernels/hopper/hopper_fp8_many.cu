/* The product of fp8 math (fp8.h) for many rows, dense or routed.
 *
 * Blocks are persistent. A tile is 128 rows by two halves of 128 weight rows, or by one where that fills the
 * card better. In a SwiGLU they are the gate and up. Each of two warpgroups takes 64 rows, on the left, so a
 * lane needs only two scales for a half, and has 8 adjacent outputs. While one warpgroup adds its partial
 * sums, the tensor cores work for the other. A third warpgroup loads. The two blocks of a cluster take
 * adjacent tiles of rows, and each loads half the weights for both. */
#include "hopper/fp8.h"
#include "hopper/runs.h"

enum {
    HALF_TILES = FP8_BLOCK / TILE,
    HALF_BYTES = 2 * FP8_PANEL_BYTES,
    HALF_RUNS = FP8_BLOCK / (4 * RUN), /* of a lane, in one row */
    STAGE_BYTES = 2 * HALF_BYTES + FP8_MANY_ROWS * FP8_BLOCK,
    CONSUMER_WAVES = FP8_MANY_ROWS / TILE,
    BAND = 8 /* as place_tile takes it */
};

struct work {
    struct group_tile tile;
    int col;
};

/* After the last its column is negative. A dense tile that only completes its cluster has no rows. */
DEVICE struct work find_work(const struct fp8_args *a, int turn, bool is_routed) {
    int index = (block_x() + turn * (int)gridDim.x) >> (is_routed ? 0 : a->cluster_size / 2);
    struct work w = {{0, 0, 0}, -1};
    if (index >= a->n_row_tiles * a->n_col_tiles) return w;
    if (is_routed) {
        w.tile = a->routing.tiles[index / a->n_col_tiles];
        w.col = index % a->n_col_tiles;
        return w;
    }
    struct tile_place place = place_tile(index, a->n_row_tiles, a->n_col_tiles, BAND);
    int first = (place.row * a->cluster_size + cluster_rank(a)) * FP8_MANY_ROWS;
    w.tile.first = first < a->n_rows ? first : 0;
    w.tile.n_rows = min(a->n_rows - first, FP8_MANY_ROWS);
    w.col = place.col;
    return w;
}

DEVICE bool is_over(struct work w, bool is_routed) { return is_routed ? w.tile.n_rows == 0 : w.col < 0; }

/* Its first unit. A half past the last output repeats the last. */
DEVICE const uint8_t *find_half(const struct fp8_args *a, struct work w, int half) {
    int n_units = a->n_outputs / FP8_UNIT_ROWS;
    return find_unit(
        a, w.tile, a->swiglu ? half * n_units + 2 * w.col : min(a->n_units * w.col + 2 * half, n_units - 2));
}

/* ---- Loading ---- */

DEVICE int weight_bytes(const struct fp8_args *a) { return a->n_units / 2 * (HALF_BYTES + FP8_SCALE_BYTES); }

DEVICE void load_weights(const struct fp8_args *a, struct pipeline p, const uint8_t *const halves[2],
                         int block) {
    UNROLL for (int half = 0; half < 2; half++) {
        if (2 * half == a->n_units) break;
        load_panel_scale(a, p, half, halves[half], block);
        UNROLL for (int unit = 0; unit < 2; unit++) {
            uint32_t to = p.stages + p.stage * STAGE_BYTES + half * HALF_BYTES + unit * FP8_PANEL_BYTES;
            const uint8_t *from = halves[half] + unit * fp8_unit_bytes(a->n_blocks) + block * FP8_PANEL_BYTES;
            if (a->cluster_size == 1)
                load_bytes(to, from, FP8_PANEL_BYTES, p.full + 8 * p.stage);
            else if (unit == cluster_rank(a))
                load_bytes_for_both(to, from, FP8_PANEL_BYTES, p.full + 8 * p.stage);
        }
    }
}

DEVICE void load_dense(const struct fp8_args *a, struct pipeline *p, struct work w) {
    const uint8_t *halves[2] = {find_half(a, w, 0), find_half(a, w, 1)};
    NO_UNROLL for (int block = 0; block < a->n_blocks; block++, next_stage(p, FP8_MANY_STAGES)) {
        barrier_wait(p->empty + 8 * p->stage, p->parity ^ 1);
        barrier_expect(p->full + 8 * p->stage, weight_bytes(a) + FP8_MANY_ROWS * (FP8_BLOCK + sizeof(float)));
        load_weights(a, *p, halves, block);
        load_rows(a, *p, p->stages + p->stage * STAGE_BYTES + 2 * HALF_BYTES, block, w.tile.first,
                  FP8_MANY_ROWS);
    }
}

DEVICE void load_routed(const struct fp8_args *a, struct pipeline *p, struct work w) {
    const uint8_t *halves[2] = {find_half(a, w, 0), find_half(a, w, 1)};
    struct gathering g = plan_gathering(a, w.tile, FP8_MANY_ROWS, GROUP_THREADS);
    NO_UNROLL for (int block = 0; block < a->n_blocks; block++, next_stage(p, FP8_MANY_STAGES)) {
        barrier_wait(p->empty + 8 * p->stage, p->parity ^ 1);
        if (thread_index() % GROUP_THREADS == 0) {
            barrier_expect(p->full + 8 * p->stage, weight_bytes(a));
            load_weights(a, *p, halves, block);
        }
        gather_block(a, *p, &g, p->stages + p->stage * STAGE_BYTES + 2 * HALF_BYTES, block, w.tile.n_rows,
                     FP8_MANY_ROWS, GROUP_THREADS);
    }
}

/* ---- Multiplying ---- */

struct sums {
    struct acc tiles[2][HALF_TILES];
};

DEVICE int tile_row(int slot) { return wave_index() * TILE + slot_row(slot); }

DEVICE void release_stage(const struct fp8_args *a, struct pipeline p) {
    if (lane_index() < a->cluster_size) barrier_arrive(p.empty + 8 * p.stage, lane_index());
}

DEVICE void multiply_tile(const struct fp8_args *a, struct pipeline *p, int group, struct sums *sums,
                          int n_halves, bool is_routed) {
    struct acc partial[HALF_TILES];
    UNROLL for (int t = 0; t < HALF_TILES; t++) {
        sums->tiles[0][t] = sums->tiles[1][t] = partial[t] = acc_zero();
    }
    NO_UNROLL for (int block = 0; block < a->n_blocks; block++, next_stage(p, FP8_MANY_STAGES)) {
        uint32_t weights = p->stages + p->stage * STAGE_BYTES;
        uint32_t lines = weights + 2 * HALF_BYTES + group * GROUP_ROWS * FP8_BLOCK;
        const struct fp8_scales *stage = stage_scales(p->stage);
        barrier_wait(p->full + 8 * p->stage, p->parity);
        if (is_routed) publish_shared(); /* for the gatherers, who do not wait for their copies */
        UNROLL for (int half = 0; half < n_halves; half++) {
            pin_sums(partial, HALF_TILES);
            wgmma_begin();
            issue_block(partial, FP8_BLOCK, lines, weights + half * HALF_BYTES);
            wgmma_commit();
            float scales[ACC_SLOTS];
            UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
                scales[slot] = stage->rows[tile_row(slot)] * stage->weights[half][0];
                asm volatile("" : "+f"(scales[slot])); /* so it is read before the stage is released */
            }
            WGMMA_WAIT(0);
            pin_sums(partial, HALF_TILES);
            if (half + 1 == n_halves) release_stage(a, *p);
            UNROLL for (int i = 0; i < HALF_TILES * ACC_SIZE; i++) {
                float *sum = &sums->tiles[half][i / ACC_SIZE].v[i % ACC_SIZE];
                *sum = fmaf(partial[i / ACC_SIZE].v[i % ACC_SIZE], scales[acc_slot(i % ACC_SIZE)], *sum);
            }
        }
    }
}

/* For a warpgroup that has no rows. */
DEVICE void pass_over_tile(const struct fp8_args *a, struct pipeline *p) {
    NO_UNROLL for (int block = 0; block < a->n_blocks; block++, next_stage(p, FP8_MANY_STAGES)) {
        barrier_wait(p->full + 8 * p->stage, p->parity);
        wave_sync();
        release_stage(a, *p);
    }
}

/* ---- Storing ---- */

DEVICE void scale_outputs(const struct fp8_args *a, const uint8_t *first_unit, struct acc *half) {
    UNROLL for (int run = 0; run < HALF_RUNS; run++) {
        const uint8_t *unit = first_unit + run / 2 * fp8_unit_bytes(a->n_blocks);
        struct run scales = load_run_f32(row_scales(a, unit) + run_start(run % 2));
        UNROLL for (int i = 0; i < ACC_SLOTS * RUN; i++) {
            *run_value(half, i / RUN, run, i % RUN) *= scales.v[i % RUN];
        }
    }
}

/* A row that is negative is not stored. */
DEVICE void store_half(const struct fp8_args *a, struct acc *half, const int rows[ACC_SLOTS],
                       int first_output) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        if (rows[slot] < 0 || first_output >= a->n_outputs) continue;
        h16 *to = a->out + (size_t)rows[slot] * a->stride + first_output;
        UNROLL for (int run = 0; run < HALF_RUNS; run++) {
            *(struct words4 *)(to + run_start(run)) = pack_run(take_run(half, slot, run));
        }
    }
}

/* A half is one block of the next product's input, and four lanes have a row of it. */
DEVICE void store_twin(const struct fp8_args *a, struct acc *half, const int rows[ACC_SLOTS],
                       int first_output) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        struct run runs[HALF_RUNS];
        float range = FP8_LEAST_RANGE;
        UNROLL for (int run = 0; run < HALF_RUNS; run++) {
            runs[run] = round_run(take_run(half, slot, run));
            range = widen_range(range, runs[run]);
        }
        range = row_max(range);
        if (rows[slot] < 0) continue;
        float inverse = FP8_MAX / range;
        UNROLL for (int run = 0; run < HALF_RUNS; run++) {
            store_codes(a->twin, rows[slot], first_output + run_start(run), runs[run], inverse);
        }
        if (lane_index() % 4 == 0) store_scale(a->twin, rows[slot], first_output, range);
    }
}

DEVICE void consume_tile(const struct fp8_args *a, struct pipeline *p, struct work w, bool is_routed) {
    int group = uniform(wave_index()) / 4, rows[ACC_SLOTS];
    if (group * GROUP_ROWS >= uniform(w.tile.n_rows)) {
        pass_over_tile(a, p);
        return;
    }
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        rows[slot] = tile_row(slot) < w.tile.n_rows ? find_row(a, w.tile, tile_row(slot)) : -1;
    }
    struct sums sums;
    if (!is_routed && a->n_units == 2) {
        multiply_tile(a, p, group, &sums, 1, false);
        if (a->has_row_scales) scale_outputs(a, find_half(a, w, 0), sums.tiles[0]);
        store_half(a, sums.tiles[0], rows, w.col * FP8_BLOCK);
        return;
    }
    multiply_tile(a, p, group, &sums, 2, is_routed);
    UNROLL for (int half = 0; half < 2; half++) {
        if (a->has_row_scales) scale_outputs(a, find_half(a, w, half), sums.tiles[half]);
    }
    if (!a->swiglu) {
        UNROLL for (int half = 0; half < 2; half++) {
            store_half(a, sums.tiles[half], rows, (2 * w.col + half) * FP8_BLOCK);
        }
        return;
    }
    UNROLL for (int t = 0; t < HALF_TILES; t++) {
        sums.tiles[0][t] = swiglu_tile(sums.tiles[0][t], sums.tiles[1][t]);
    }
    if (a->twin.codes)
        store_twin(a, sums.tiles[0], rows, w.col * FP8_BLOCK);
    else
        store_half(a, sums.tiles[0], rows, w.col * FP8_BLOCK);
}

DEVICE void take_tiles(const struct fp8_args *a, struct pipeline p, bool loads, bool is_routed) {
    struct work w = find_work(a, 0, is_routed);
    NO_UNROLL for (int turn = 1; !is_over(w, is_routed); turn++) {
        struct work next = find_work(a, turn, is_routed);
        if (!loads)
            consume_tile(a, &p, w, is_routed);
        else if (is_routed)
            load_routed(a, &p, w);
        else
            load_dense(a, &p, w);
        w = next;
    }
}

/* hopper_fp8_dense, hopper_fp8_routed: out = weights in.
 * Grid:   x = as many whole clusters as run at once; routed blocks have no partner.
 * Reads:  in; the units; the routing's tiles and lists.
 * Writes: out: h16 [row or pair][stride], or the twin.
 * Order:  that of fp8.h. */
EARLY_KERNEL(hopper_fp8_dense, FP8_MANY_THREADS, 1, fp8_args) {
    struct pipeline p = start_pipeline(FP8_MANY_STAGES, 1, CONSUMER_WAVES * a->cluster_size, a->cluster_size);
    await_earlier_kernels();
    if (uniform(wave_index()) < CONSUMER_WAVES) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        take_tiles(a, p, false, false);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (thread_index() == CONSUMER_WAVES * WAVE) take_tiles(a, p, true, false);
    }
    /* A block's shared memory must outlive its partner's last arrivals there. */
    if (a->cluster_size > 1) cluster_sync();
}

EARLY_KERNEL(hopper_fp8_routed, FP8_MANY_THREADS, 1, fp8_args) {
    struct pipeline p = start_pipeline(FP8_MANY_STAGES, GROUP_THREADS + 1, CONSUMER_WAVES, 1);
    await_earlier_kernels();
    if (uniform(wave_index()) < CONSUMER_WAVES) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        take_tiles(a, p, false, true);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        take_tiles(a, p, true, true);
    }
}
