/* The 8-bit float E4M3: a sign, 4 bits of exponent with a bias of 7, and 3 of fraction. Its greatest value is
 * 448; it has a NaN and no infinity. */
#ifndef IDEM_FORMATS_QUANT_FP8_H
#define IDEM_FORMATS_QUANT_FP8_H

#include <math.h>

#include "base/half.h"
#include "formats/quant/types.h"

#define FP8_NAME "F8_E4M3" /* in safetensors and in GGUF */

enum { FP8_NAN = 0x7F };

static inline bool fp8_is_nan(uint8_t code) { return (code & 0x7F) == FP8_NAN; }

/* A code's bits, moved up by 7, are those of an f16 that is 256 times smaller. The NaN reads as 480. */
static inline float fp8_value(uint8_t code) {
    return 256 * f16_to_f32((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7));
}

static inline float fp8_to_f32(uint8_t code) { return fp8_is_nan(code) ? NAN : fp8_value(code); }

/* To the nearest, ties to even. It saturates. */
static inline uint8_t fp8_from_f32(float value) {
    float magnitude = fabsf(value) > FP8_MAX ? FP8_MAX : fabsf(value);
    uint32_t bits = f32_to_bits(magnitude);
    uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
    uint32_t subnormal = f32_to_bits(magnitude + 0x1p14f) & 15; /* there floats are 2^-9 apart */
    uint32_t code = isnan(value) ? FP8_NAN : magnitude < 0x1p-6f ? subnormal : normal;
    return (uint8_t)(code | (f32_to_bits(value) >> 24 & 0x80));
}

/* Replaces whole blocks of activations by the values that fp8 math multiplies (types.h). */
static inline void fp8_round_input(float *values, int n_values) {
    for (float *block = values; block < values + n_values; block += FP8_BLOCK) {
        float greatest = FP8_LEAST_RANGE;
        for (int i = 0; i < FP8_BLOCK; i++) greatest = MAX(greatest, fabsf(block[i]));
        float inverse = FP8_MAX / greatest, scale = greatest * (1 / FP8_MAX);
        for (int i = 0; i < FP8_BLOCK; i++) block[i] = fp8_to_f32(fp8_from_f32(block[i] * inverse)) * scale;
    }
}

#endif
