/* Decoding a whole group of one row in one lane, which shares its scales among most values. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_DEQUANTIZE_H
#define IDEM_KERNELS_PORTABLE_QUANT_DEQUANTIZE_H

#include "portable/quant/dequant.h"

/* As four runs of 8 values. `type` must be a constant. */
DEVICE void dequantize_typed(int type, const uint8_t *strip, struct grid grid, int row, int group,
                             struct words4 runs[4]) {
    UNROLL for (int quad = 0; quad < 4; quad++) {
        uint32_t pairs[2][2];
        decode_pairs(type, strip, grid, row, group, quad, pairs);
        UNROLL for (int i = 0; i < 4; i++) {
            struct pair_place place = place_pair(quad, i / 2, i % 2);
            runs[place.run].w[place.word] = pairs[i / 2][i % 2];
        }
    }
}

#endif
