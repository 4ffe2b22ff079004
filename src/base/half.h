/* 16-bit floats as bit patterns. Narrowing rounds to nearest, ties to even, and keeps a NaN a NaN. */
#ifndef IDEM_BASE_HALF_H
#define IDEM_BASE_HALF_H

#include <stdint.h>
#include <string.h>

#define F16_MAX 65504.0f
#define F16_OVERFLOW 65520.0f /* the least value that rounds to infinity */

static inline uint32_t f32_to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float f32_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static inline float bf16_to_f32(uint16_t h) { return f32_from_bits((uint32_t)h << 16); }

static inline uint16_t bf16_from_f32(float x) {
    uint32_t bits = f32_to_bits(x);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* a * b + c with one rounding. The product is exact in f32, and the sum is rounded to odd on its way. */
static inline uint16_t bf16_fma(uint16_t a, uint16_t b, uint16_t c) {
    float product = bf16_to_f32(a) * bf16_to_f32(b), addend = bf16_to_f32(c);
    float sum = product + addend, taken = sum - product;
    float lost = (product - (sum - taken)) + (addend - taken);
    uint32_t bits = f32_to_bits(sum);
    if ((lost < 0 || lost > 0) && bits % 2 == 0) bits += (lost > 0) == (sum > 0) ? 1 : UINT32_MAX;
    return bf16_from_f32(f32_from_bits(bits));
}

static inline float f16_to_f32(uint16_t h) {
    uint32_t sign = (uint32_t)(h & 0x8000) << 16, rest = h & 0x7FFFU;
    if (rest >= 0x7C00) return f32_from_bits(sign | 0x7F800000 | (rest & 0x3FF) << 13);
    if (rest < 0x400) return f32_from_bits(sign | f32_to_bits((float)rest * 0x1p-24f));
    return f32_from_bits(sign | ((rest << 13) + (112U << 23)));
}

/* Overflows to infinity. */
static inline uint16_t f16_from_f32(float x) {
    uint32_t bits = f32_to_bits(x), sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
    if (rest > 0x7F800000) return (uint16_t)(sign | 0x7E00);
    if (rest >= 0x477FF000) return (uint16_t)(sign | 0x7C00);
    /* Below 2^-14 the step is 2^-24, which is also the step of an f32 next to 0.5: let an addition round. */
    if (rest < 0x38800000) return (uint16_t)(sign | (f32_to_bits(f32_from_bits(rest) + 0.5f) - 0x3F000000));
    return (uint16_t)(sign | (rest - (112U << 23) + 0xFFF + (rest >> 13 & 1)) >> 13);
}

/* Saturates at F16_MAX, infinities included. */
static inline uint16_t f16_from_f32_saturated(float x) {
    return f16_from_f32(x > F16_MAX ? F16_MAX : x < -F16_MAX ? -F16_MAX : x);
}

#endif
