/* Arithmetic and 16-byte moves that several kernels share. */
#ifndef IDEM_KERNELS_PORTABLE_VALUES_H
#define IDEM_KERNELS_PORTABLE_VALUES_H

#include "wave/wave.h"

enum { RUN = 8 }; /* h16 values in 16 bytes */

struct run {
    float v[RUN];
};

/* Matrices of 64 rows that pass between kernels are stored as wgmma reads them, so that loading one is a
 * plain copy: in panels of 64 columns, the runs of each row exchanged by its number. */
enum { PANEL = 64 };

DEVICE int panel_swizzle(int row) { return (row & 7) * RUN; }
DEVICE int panel_place(int row, int col) {
    return ((col & -PANEL) + row) * PANEL + ((col & (PANEL - 1)) ^ panel_swizzle(row));
}

DEVICE float sigmoid(float x) { return fast_rcp(1 + fast_exp2(x * -LOG2_E)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

DEVICE float widen(h16 value) { return unpack_low(value); }
DEVICE h16 narrow(float value) { return (h16)pack_pair_saturated(value, 0); }

/* Flags a row of the batch if a value of this magnitude would round to infinity. So the flag is the same
 * whether a kernel tests the value before or after rounding it. */
DEVICE void note_saturation(uint8_t *flag, float magnitude) {
    if (WAVE_F16 && magnitude >= 65520.0f) *flag = 1;
}

DEVICE struct run unpack_run(struct words4 words) {
    struct run run;
    UNROLL for (int i = 0; i < 4; i++) {
        run.v[2 * i] = unpack_low(words.w[i]);
        run.v[2 * i + 1] = unpack_high(words.w[i]);
    }
    return run;
}

DEVICE struct run load_run(const h16 *from) { return unpack_run(*(const struct words4 *)from); }

DEVICE struct words4 pack_run(struct run run) {
    struct words4 words;
    UNROLL for (int i = 0; i < 4; i++) words.w[i] = pack_pair_saturated(run.v[2 * i], run.v[2 * i + 1]);
    return words;
}

DEVICE void store_run(h16 *to, struct run run, uint8_t *saturated) {
    struct words4 words = pack_run(run);
    float largest = 0;
    UNROLL for (int i = 0; i < RUN; i++) largest = fmaxf(largest, fabsf(run.v[i]));
    *(struct words4 *)to = words;
    note_saturation(saturated, largest);
}

DEVICE struct run load_run_f32(const float *from) {
    struct floats4 low = *(const struct floats4 *)from, high = *(const struct floats4 *)(from + 4);
    struct run run = {{low.v[0], low.v[1], low.v[2], low.v[3], high.v[0], high.v[1], high.v[2], high.v[3]}};
    return run;
}

DEVICE void store_run_f32(float *to, struct run run) {
    struct floats4 low = {{run.v[0], run.v[1], run.v[2], run.v[3]}};
    struct floats4 high = {{run.v[4], run.v[5], run.v[6], run.v[7]}};
    *(struct floats4 *)to = low;
    *(struct floats4 *)(to + 4) = high;
}

/* A tile of sums kept as it lies in the lanes, in TILE * TILE floats, for the same lanes of some wave to
 * take. */
DEVICE void store_lanes(float *to, struct acc tile) {
    UNROLL for (int e = 0; e < ACC_SIZE; e += 4) {
        struct floats4 four = {{tile.v[e], tile.v[e + 1], tile.v[e + 2], tile.v[e + 3]}};
        ((struct floats4 *)to)[e / 4 * WAVE + lane_index()] = four;
    }
}

DEVICE struct acc load_lanes(const float *from) {
    struct acc tile;
    UNROLL for (int first = 0; first < ACC_SIZE; first += 4) {
        struct floats4 four = ((const struct floats4 *)from)[first / 4 * WAVE + lane_index()];
        UNROLL for (int e = 0; e < 4; e++) tile.v[first + e] = four.v[e];
    }
    return tile;
}

/* Adds the squares to `sum`, ascending, one fmaf each. */
DEVICE float add_squares(float sum, struct run run) {
    UNROLL for (int i = 0; i < RUN; i++) sum = fmaf(run.v[i], run.v[i], sum);
    return sum;
}

/* From a sum of n squares. One that overflowed would give zero and so hide the overflow: it gives NaN
 * instead. */
DEVICE float inverse_rms(float sum, int n, float epsilon) {
    return fast_rsqrt(sum / (float)n + epsilon) + sum * 0;
}

/* (x * inverse_rms) * weight */
DEVICE struct run normalize(struct run x, float sum, int n, float epsilon, const float *weight) {
    float r = inverse_rms(sum, n, epsilon);
    struct run w = load_run_f32(weight);
    UNROLL for (int i = 0; i < RUN; i++) x.v[i] = x.v[i] * r * w.v[i];
    return x;
}

/* Each wave sums its lanes by halving, and then the waves' sums are summed the same way. Every thread gets
 * the total. `partials` is a float of shared memory for each wave, which must not be in use. */
DEVICE float block_sum(float value, float *partials, int n_waves) {
    value = lanes_sum(value, WAVE);
    if (lane_index() == 0) partials[wave_index()] = value;
    block_sync();
    return lanes_sum(partials[lane_index() % n_waves], n_waves);
}

#endif
