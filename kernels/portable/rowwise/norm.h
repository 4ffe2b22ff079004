/* Adding a block's output to a row of the residual, and norming the row, by one block of threads. In a decode
 * step its time is that of its trips to memory, so a thread loads its first runs together and keeps them. */
#ifndef IDEM_KERNELS_PORTABLE_ROWWISE_NORM_H
#define IDEM_KERNELS_PORTABLE_ROWWISE_NORM_H

#include "portable/rowwise/fp8_rows.h"

enum { HELD_RUNS = 3 }; /* of a thread */

struct norm_row {
    float *x;
    const h16 *delta; /* NULL for none */
    const float *weight;
    h16 *out; /* NULL if the row is not to be normed */
    uint8_t *saturated;
    int width;
    float epsilon;
    struct fp8_rows twin; /* of which this is row block_x() */
};

struct held_row {
    struct run weights[HELD_RUNS];
};

/* The first column of a thread's run number `turn`. */
DEVICE int held_col(int turn, int n_threads) { return (turn * n_threads + thread_index()) * RUN; }

DEVICE struct held_row hold_weights(struct norm_row r, int n_threads) {
    struct held_row held = {{{{0}}}};
    UNROLL for (int turn = 0; turn < HELD_RUNS; turn++) {
        if (r.out && held_col(turn, n_threads) < r.width)
            held.weights[turn] = load_run_f32(r.weight + held_col(turn, n_threads));
    }
    return held;
}

DEVICE struct run add_scaled(struct run x, float strength, struct words4 delta) {
    struct run values = unpack_run(delta);
    UNROLL for (int e = 0; e < RUN; e++) { x.v[e] = fmaf(strength, values.v[e], x.v[e]); }
    return x;
}

DEVICE struct run scale_run(struct run x, float inverse, struct run weights) {
    UNROLL for (int e = 0; e < RUN; e++) { x.v[e] = x.v[e] * inverse * weights.v[e]; }
    return x;
}

DEVICE void store_normed(struct norm_row r, int col, struct run normed) {
    store_run(r.out + col, normed, r.saturated);
    store_fp8_run(r.twin, block_x(), col, normed);
}

/* x += strength * delta; out = (x * inverse_rms) * weight. It takes a float of shared memory for each wave.
 * Order: thread t adds the squares of runs t, t + n_threads, ... ascending; then block_sum. */
DEVICE void add_and_normalize(struct norm_row r, struct held_row held, float strength, int n_threads) {
    struct run x[HELD_RUNS] = {{{0}}};
    struct words4 deltas[HELD_RUNS] = {{{0}}};
    UNROLL for (int turn = 0; turn < HELD_RUNS; turn++) {
        if (held_col(turn, n_threads) >= r.width) continue;
        x[turn] = load_run_f32(r.x + held_col(turn, n_threads));
        if (r.delta) deltas[turn] = run_at(r.delta + held_col(turn, n_threads));
    }
    float sum = 0;
    UNROLL for (int turn = 0; turn < HELD_RUNS; turn++) {
        if (held_col(turn, n_threads) >= r.width) continue;
        if (r.delta) {
            x[turn] = add_scaled(x[turn], strength, deltas[turn]);
            store_run_f32(r.x + held_col(turn, n_threads), x[turn]);
        }
        sum = add_squares(sum, x[turn]);
    }
    int first_other = held_col(HELD_RUNS, n_threads);
    NO_UNROLL for (int col = first_other; col < r.width; col += n_threads * RUN) {
        struct run other = load_run_f32(r.x + col);
        if (r.delta) {
            other = add_scaled(other, strength, run_at(r.delta + col));
            store_run_f32(r.x + col, other);
        }
        sum = add_squares(sum, other);
    }
    if (!r.out) return;
    float inverse =
        inverse_rms(block_sum(sum, (float *)shared_memory(), n_threads / WAVE), r.width, r.epsilon);
    UNROLL for (int turn = 0; turn < HELD_RUNS; turn++) {
        if (held_col(turn, n_threads) < r.width)
            store_normed(r, held_col(turn, n_threads), scale_run(x[turn], inverse, held.weights[turn]));
    }
    NO_UNROLL for (int col = first_other; col < r.width; col += n_threads * RUN) {
        store_normed(r, col, scale_run(load_run_f32(r.x + col), inverse, load_run_f32(r.weight + col)));
    }
}

#endif
