/* What the products of fp8 math share, so that the number of rows cannot show in their results.
 *
 * Order: for each block of columns, ascending, four steps of wgmma from zero give a partial sum; then
 * sum = fmaf(partial, the input's scale * the panel's scale, sum). The sum is then multiplied by its weights'
 * row scale. wgmma keeps fewer bits than f32, and mma.sync would give other ones, so it takes a lone row too.
 *
 * A stage's `full` barrier completes when its copies have landed, and its `empty` one when every multiplying
 * wave has read it. */
#ifndef IDEM_KERNELS_HOPPER_FP8_H
#define IDEM_KERNELS_HOPPER_FP8_H

#include "args/fp8.h"
#include "hopper/pipeline.h"
#include "hopper/wgmma.h"
#include "portable/gemm/product.h"
#include "portable/rowwise/fp8_rows.h"

enum { LINE_LANES = FP8_BLOCK / PIECE, FP8_STEPS = 4 };

DEVICE struct fp8_scales *stage_scales(int stage) {
    return (struct fp8_scales *)((struct fp8_barriers *)shared_memory() + 1) + stage;
}

/* Every thread calls it. */
DEVICE struct pipeline start_pipeline(int n_stages, int n_producers, int n_consumers, int cluster_size) {
    struct fp8_barriers *barriers = (struct fp8_barriers *)shared_memory();
    struct pipeline p = {(shared_address(stage_scales(n_stages)) + 1023) / 1024 * 1024,
                         shared_address(barriers->full), shared_address(barriers->empty), 0, 0};
    if (thread_index() < n_stages) {
        barrier_init(p.full + 8 * thread_index(), n_producers);
        barrier_init(p.empty + 8 * thread_index(), n_consumers);
    }
    publish_barriers(cluster_size);
    return p;
}

DEVICE int cluster_rank(const struct fp8_args *a) { return block_x() & (a->cluster_size - 1); }

DEVICE const uint8_t *find_unit(const struct fp8_args *a, struct group_tile tile, int unit) {
    uint64_t record = a->experts ? (uint64_t)a->experts[tile.expert] : 0;
    return (const uint8_t *)(record + a->units + (uint64_t)unit * fp8_unit_bytes(a->n_blocks));
}

DEVICE const float *row_scales(const struct fp8_args *a, const uint8_t *unit) {
    return (const float *)(unit + fp8_row_scales_at(a->n_blocks));
}

/* Of the output. Rows past the tile's last repeat it. */
DEVICE int find_row(const struct fp8_args *a, struct group_tile tile, int row) {
    int place = tile.first + min(row, tile.n_rows - 1);
    return a->experts ? a->routing.lists[(size_t)tile.expert * a->routing.n_rows + place] : place;
}

DEVICE void load_panel_scale(const struct fp8_args *a, struct pipeline p, int index, const uint8_t *unit,
                             int block) {
    load_bytes(shared_address(stage_scales(p.stage)->weights[index]),
               unit + fp8_scales_at(a->n_blocks) + block * FP8_SCALE_BYTES, FP8_SCALE_BYTES,
               p.full + 8 * p.stage);
}

/* Of a dense tile: n_rows is a multiple of 4. The caller has told the stage of these bytes. */
DEVICE void load_rows(const struct fp8_args *a, struct pipeline p, uint32_t lines, int block, int first_row,
                      int n_rows) {
    int64_t first = block * a->in.height + first_row;
    load_bytes(lines, a->in.codes + first * FP8_BLOCK, n_rows * FP8_BLOCK, p.full + 8 * p.stage);
    load_bytes(shared_address(stage_scales(p.stage)->rows), a->in.scales + first, n_rows * sizeof(float),
               p.full + 8 * p.stage);
}

/* ---- Gathering a routed tile's rows, by n_threads together ---- */

enum { MAX_PASSES = 16, MAX_SCALE_PASSES = 2 };

/* Where this thread's pieces and scales lie among those of one block of columns. */
struct gathering {
    uint32_t pieces[MAX_PASSES], scales[MAX_SCALE_PASSES];
};

DEVICE uint32_t input_row(const struct fp8_args *a, struct group_tile tile, int row) {
    uint32_t pair = find_row(a, tile, row);
    return a->swiglu ? row_of_pair(&a->routing, pair) : pair;
}

DEVICE struct gathering plan_gathering(const struct fp8_args *a, struct group_tile tile, int tile_rows,
                                       int n_threads) {
    struct gathering g;
    int thread = thread_index() % n_threads, pass_rows = n_threads / LINE_LANES;
    UNROLL for (int pass = 0; pass < tile_rows / pass_rows; pass++) {
        uint32_t row = input_row(a, tile, pass * pass_rows + thread / LINE_LANES);
        g.pieces[pass] = row * FP8_BLOCK + (thread % LINE_LANES ^ row % 8) * PIECE;
    }
    UNROLL for (int pass = 0; pass * n_threads < tile_rows; pass++) {
        g.scales[pass] = input_row(a, tile, pass * n_threads + thread);
    }
    return g;
}

/* The stage counts this thread's arrival when its copies have landed. The lines past the last row stay stale,
 * and reach only sums that are never stored. */
DEVICE void gather_block(const struct fp8_args *a, struct pipeline p, const struct gathering *g,
                         uint32_t lines, int block, int n_rows, int tile_rows, int n_threads) {
    int thread = thread_index() % n_threads, pass_rows = n_threads / LINE_LANES;
    const uint8_t *codes = a->in.codes + block * a->in.height * FP8_BLOCK;
    UNROLL for (int pass = 0; pass < tile_rows / pass_rows; pass++) {
        int row = pass * pass_rows + thread / LINE_LANES;
        uint32_t to = lines + row * FP8_BLOCK + (thread % LINE_LANES ^ row % 8) * PIECE;
        if (row < n_rows) copy_async(shared_pointer(to), codes + g->pieces[pass], true);
    }
    UNROLL for (int pass = 0; pass * n_threads < tile_rows; pass++) {
        int row = pass * n_threads + thread;
        if (row < n_rows)
            copy_word_async(&stage_scales(p.stage)->rows[row],
                            a->in.scales + block * a->in.height + g->scales[pass]);
    }
    barrier_arrive_after_copies(p.full + 8 * p.stage);
}

/* Starts the partial sums of one block: left[64][FP8_BLOCK] right[n_cols][FP8_BLOCK]'. */
DEVICE void issue_block(struct acc *partial, int n_cols, uint32_t left, uint32_t right) {
    UNROLL for (int k = 0; k < FP8_STEPS; k++) {
        wgmma_fp8_step(partial, n_cols, tile_descriptor(left) + 2 * k, tile_descriptor(right) + 2 * k, k > 0);
    }
}

#endif
