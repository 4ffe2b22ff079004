/* Storing a warpgroup's sums when the weights were its left operand, so that a tile is [output][input row].
 * They become rows again in shared memory, two tiles at a time, and leave as whole lines. */
#ifndef IDEM_KERNELS_HOPPER_COLUMNS_H
#define IDEM_KERNELS_HOPPER_COLUMNS_H

#include "hopper/hopper.h"
#include "portable/gemm/product.h"

enum { SLICE_ROWS = 2 * TILE, SLICE_STRIDE = GROUP_ROWS + SHARED_PAD };

struct columns {
    h16 *staging; /* the warpgroup's own 4 * STORE_BYTES */
    int first_weight_row, n_rows;
    int first_row;        /* where input row 0 goes, unless there are `pairs` */
    const int32_t *pairs; /* where each goes */
    int pairs_a_row;      /* of the batch */
};

DEVICE void group_sync(void) { named_sync(1 + wave_index() / 4, GROUP_THREADS); }

/* Rounds without saturating, which store_run does, and reports, later. */
DEVICE void stage_tile(struct columns c, struct acc sums, int tile, int strip) {
    store_transposed(c.staging + (tile * TILE + named_row()) * SLICE_STRIDE + strip * TILE + named_col(),
                     acc_to_a(sums));
}

/* A wave with a gate and the next, with its up, exchange one of two tiles, and each finishes the other. */
DEVICE struct acc finish_swiglu(struct columns c, struct acc first, struct acc second) {
    int wave = wave_index() % 4;
    bool is_up = wave % 2;
    float *exchange = (float *)c.staging;
    struct acc given;
    UNROLL for (int e = 0; e < ACC_SIZE; e++) given.v[e] = is_up ? first.v[e] : second.v[e];
    store_lanes(exchange + wave * TILE * TILE, given);
    group_sync();
    struct acc taken = load_lanes(exchange + (wave ^ 1) * TILE * TILE);
    UNROLL for (int e = 0; e < ACC_SIZE; e++) first.v[e] =
        swiglu(is_up ? taken.v[e] : first.v[e], is_up ? second.v[e] : taken.v[e]);
    group_sync();
    return first;
}

/* Only the loads lie between the barriers, and they go together, as shared memory is busy. */
DEVICE void store_slice(const struct product_out *out, struct columns c, int first, int first_output,
                        int n_cols) {
    enum { MAX_PASSES = SLICE_ROWS * GROUP_ROWS / RUN / GROUP_THREADS };
    int lanes = n_cols / RUN, thread = thread_index() % GROUP_THREADS, col = thread % lanes * RUN;
    int pass_rows = GROUP_THREADS / lanes, rows[MAX_PASSES];
    struct words4 runs[MAX_PASSES];
    group_sync();
    UNROLL for (int pass = 0; pass < SLICE_ROWS / pass_rows; pass++) {
        int row = pass * pass_rows + thread / lanes;
        rows[pass] = c.pairs ? c.pairs[first + row] : c.first_row + first + row;
        runs[pass] = run_at(c.staging + row * SLICE_STRIDE + col);
    }
    group_sync();
    UNROLL for (int pass = 0; pass < SLICE_ROWS / pass_rows; pass++) {
        if (first + pass * pass_rows + thread / lanes >= c.n_rows || first_output + col >= out->n_outputs)
            continue;
        int to = rows[pass];
        struct words4 run = runs[pass];
        h16 *place = (h16 *)out->values + (size_t)to * out->stride + first_output + col;
        /* The top bit of a half becomes 1 if it is an infinity or a NaN in f16. */
        uint32_t bits = 0;
        UNROLL for (int i = 0; i < 4; i++) bits |= (run.w[i] & 0x7FFF7FFF) + 0x04000400;
        if (WAVE_F16 && bits & 0x80008000)
            store_run(place, unpack_run(run), out->saturated + to / c.pairs_a_row);
        else
            *(struct words4 *)place = run;
    }
}

/* The outputs are 16-bit. max_tiles is a constant, and even. */
DEVICE void store_columns_as_rows(const struct product_out *out, struct columns c, const struct acc *sums,
                                  int max_tiles) {
    int wave = wave_index() % 4;
    if (out->swiglu) {
        UNROLL for (int t = 0; t < max_tiles; t += 2) {
            if (t * TILE >= c.n_rows) break;
            stage_tile(c, finish_swiglu(c, sums[t], sums[t + 1]), wave % 2, wave / 2);
            store_slice(out, c, t * TILE, c.first_weight_row / 2, GROUP_ROWS / 2);
        }
        return;
    }
    UNROLL for (int t = 0; t < max_tiles; t += 2) {
        if (t * TILE >= c.n_rows) break;
        UNROLL for (int i = 0; i < 2; i++) stage_tile(c, sums[t + i], i, wave);
        store_slice(out, c, t * TILE, c.first_weight_row, GROUP_ROWS);
    }
}

#endif
