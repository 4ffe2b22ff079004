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
DEVICE void store_codes(struct fp8_rows to, int row, int col, struct run run, float inverse) {
    uint16_t pairs[4];
    UNROLL for (int i = 0; i < 4; i++) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
            : "=h"(pairs[i])
            : "f"(run.v[2 * i] * inverse), "f"(run.v[2 * i + 1] * inverse));
    }
    uint8_t *line = to.codes + (col / FP8_BLOCK * to.height + row) * FP8_BLOCK;
    *(uint2 *)(line + (col % FP8_BLOCK ^ row % 8 * 16)) =
        make_uint2(pairs[0] | (uint32_t)pairs[1] << 16, pairs[2] | (uint32_t)pairs[3] << 16);
}

DEVICE void store_scale(struct fp8_rows to, int row, int col, float range) {
    to.scales[col / FP8_BLOCK * to.height + row] = range * (1 / FP8_MAX);
}

/* Half a wave calls it together, with the runs of one block in order. */
DEVICE void store_fp8_run(struct fp8_rows to, int row, int col, struct run run) {
    if (WAVE_F16 || !to.codes) return;
    run = round_run(run);
    float range = widen_range(FP8_LEAST_RANGE, run);
    UNROLL for (int step = TILE / 2; step > 0; step /= 2) {
        range = fmaxf(range, __shfl_xor_sync(0xFFFFU << (lane_index() & TILE), range, step));
    }
    store_codes(to, row, col, run, FP8_MAX / range);
    if (col % FP8_BLOCK == 0) store_scale(to, row, col, range);
}

#else

DEVICE void store_fp8_run(struct fp8_rows to, int row, int col, struct run run) {
    (void)to, (void)row, (void)col, (void)run;
}

#endif

#endif
