/* Eight f32 lanes in plain C. This file defines what each step means; lanes_avx2.h mirrors it. */
#ifndef IDEM_BACKEND_CPU_KERNELS_LANES_PORTABLE_H
#define IDEM_BACKEND_CPU_KERNELS_LANES_PORTABLE_H

#include <math.h>

#include "backend/cpu/kernels/kernels.h"
#include "base/half.h"
#include "formats/quant/fp8.h"

#define KERNEL static
#define INLINE static inline

typedef struct {
    float lane[LANES];
} vec;

INLINE vec vec_splat(float x) { return (vec){{x, x, x, x, x, x, x, x}}; }

INLINE vec vec_load(const void *from) {
    vec a;
    memcpy(&a, from, sizeof a);
    return a;
}

INLINE void vec_store(float *to, vec a) { memcpy(to, &a, sizeof a); }

INLINE vec vec_load_f16(const uint8_t *from) {
    vec a;
    for (int i = 0; i < LANES; i++) a.lane[i] = f16_to_f32((uint16_t)(from[2 * i] | from[2 * i + 1] << 8));
    return a;
}

/* The codes' values over 256. */
INLINE vec vec_load_fp8(const uint8_t *from) {
    vec a;
    for (int i = 0; i < LANES; i++) a.lane[i] = fp8_value(from[i]) / 256;
    return a;
}

INLINE vec vec_load_bf16(const uint8_t *from) {
    vec a;
    for (int i = 0; i < LANES; i++) a.lane[i] = bf16_to_f32((uint16_t)(from[2 * i] | from[2 * i + 1] << 8));
    return a;
}

INLINE vec vec_load_i8(const int8_t *from) {
    vec a;
    for (int i = 0; i < LANES; i++) a.lane[i] = from[i];
    return a;
}

INLINE vec vec_round_f16(vec a) {
    for (int i = 0; i < LANES; i++) a.lane[i] = f16_to_f32(f16_from_f32(a.lane[i]));
    return a;
}

INLINE vec vec_round_bf16(vec a) {
    for (int i = 0; i < LANES; i++) a.lane[i] = bf16_to_f32(bf16_from_f32(a.lane[i]));
    return a;
}

INLINE vec vec_add(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a.lane[i] += b.lane[i];
    return a;
}

INLINE vec vec_sub(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a.lane[i] -= b.lane[i];
    return a;
}

INLINE vec vec_mul(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a.lane[i] *= b.lane[i];
    return a;
}

INLINE vec vec_div(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a.lane[i] /= b.lane[i];
    return a;
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    for (int i = 0; i < LANES; i++) c.lane[i] = fmaf(a.lane[i], b.lane[i], c.lane[i]);
    return c;
}

/* These two give b if either is a NaN. */
INLINE vec vec_max(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a.lane[i] = MAX(a.lane[i], b.lane[i]);
    return a;
}

INLINE vec vec_min(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a.lane[i] = MIN(a.lane[i], b.lane[i]);
    return a;
}

/* Moves the low nine bits of each lane into the sign and the exponent. */
INLINE vec vec_low_bits_to_exponent(vec a) {
    for (int i = 0; i < LANES; i++) a.lane[i] = f32_from_bits(f32_to_bits(a.lane[i]) << 23);
    return a;
}

INLINE float vec_first(vec a) { return a.lane[0]; }

INLINE float vec_sum(vec a) {
    const float *s = a.lane;
    return ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
}

/* totals[i] += vec_sum(a[i]) */
INLINE void vec_add_four_sums(const vec a[4], float *totals) {
    for (int i = 0; i < 4; i++) totals[i] += vec_sum(a[i]);
}

#endif
