/* Quantizing activations for fp8 math, in whichever kernel makes them. Only Hopper has that mode, and
 * elsewhere this does nothing. */
#ifndef IDEM_KERNELS_PORTABLE_ROWWISE_FP8_ROWS_H
#define IDEM_KERNELS_PORTABLE_ROWWISE_FP8_ROWS_H

#include "args/fp8_rows.h"
#include "formats/quant/types.h"
#include "portable/values.h"

#if defined __CUDA_ARCH__ && __CUDA_ARCH__ == 900

/* An activation is quantized as it would be stored. */
DEVICE struct run round_run(struct run run) { return unpack_run(pack_run(run)); }

DEVICE float widen_range(float range, struct run run) {
    UNROLL for (int i = 0; i < RUN; i++) { range = fmaxf(range, fabsf(run.v[i])); }
    return range;
}

/* `inverse` is FP8_MAX over the block's range. What is not finite gets a code of NaN. */
DEVICE uint16_t encode_pair(float first, float second, float inverse) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first * inverse), "f"(second * inverse));
    return pair;
}

DEVICE uint8_t *line_of(struct fp8_rows rows, int row, int col) {
    return rows.codes + (col / FP8_BLOCK * rows.height + row) * FP8_BLOCK;
}

DEVICE int code_place(int row, int col) { return col % FP8_BLOCK ^ row % 8 * 16; }

DEVICE void store_codes(struct fp8_rows to, int row, int col, struct run run, float inverse) {
    uint32_t pairs[4];
    UNROLL for (int i = 0; i < 4; i++) { pairs[i] = encode_pair(run.v[2 * i], run.v[2 * i + 1], inverse); }
    *(uint2 *)(line_of(to, row, col) + code_place(row, col)) =
        make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
}

DEVICE void store_scale(struct fp8_rows to, int row, int col, float range) {
    to.scales[col / FP8_BLOCK * to.height + row] = range * (1 / FP8_MAX);
}

/* Of the block whose runs half a wave has. `lanes` are those that call it together. */
DEVICE float block_range(struct run run, uint32_t lanes) {
    float range = widen_range(FP8_LEAST_RANGE, run);
    UNROLL for (int step = TILE / 2; step > 0; step /= 2) {
        range = fmaxf(range, __shfl_xor_sync(lanes, range, step));
    }
    return range;
}

DEVICE void store_in_range(struct fp8_rows to, int row, int col, struct run run, float range) {
    store_codes(to, row, col, run, FP8_MAX / range);
    if (col % FP8_BLOCK == 0) store_scale(to, row, col, range);
}

/* Half a wave calls it together, with the runs of one block in order. */
DEVICE void store_fp8_run(struct fp8_rows to, int row, int col, struct run run) {
    if (WAVE_F16 || !to.codes) return;
    run = round_run(run);
    store_in_range(to, row, col, run, block_range(run, 0xFFFFU << (lane_index() & TILE)));
}

/* The lanes that hold a row of sums call it together, with the tiles of the block that starts at `col`. */
DEVICE void store_fp8_slot(struct fp8_rows to, int row, int col, const struct acc *tiles, int slot) {
    enum { PAIRS = FP8_BLOCK / RUN };
    if (WAVE_F16 || !to.codes) return;
    uint32_t pairs[PAIRS];
    float range = FP8_LEAST_RANGE;
    UNROLL for (int i = 0; i < PAIRS; i++) {
        const float *values = &tiles[i / 2].v[i % 2 * 4 + 2 * slot];
        pairs[i] = pack_pair(values[0], values[1]);
        range = fmaxf(range, fmaxf(fabsf(unpack_low(pairs[i])), fabsf(unpack_high(pairs[i]))));
    }
    UNROLL for (int step = 2; step > 0; step /= 2) {
        range = fmaxf(range, __shfl_xor_sync(0xFU << (lane_index() & ~3), range, step));
    }
    uint8_t *line = line_of(to, row, col) + acc_col(0);
    UNROLL for (int i = 0; i < PAIRS; i++) {
        *(uint16_t *)(line + code_place(row, i * RUN)) =
            encode_pair(unpack_low(pairs[i]), unpack_high(pairs[i]), FP8_MAX / range);
    }
    if (acc_col(0) == 0) store_scale(to, row, col, range);
}

#else

DEVICE void store_fp8_run(struct fp8_rows to, int row, int col, struct run run) {
    (void)to, (void)row, (void)col, (void)run;
}

DEVICE void store_fp8_slot(struct fp8_rows to, int row, int col, const struct acc *tiles, int slot) {
    (void)to, (void)row, (void)col, (void)tiles, (void)slot;
}

#endif

#endif
