/* The steps of lanes_portable.h, in AVX2. */
#ifndef IDEM_BACKEND_CPU_KERNELS_LANES_AVX2_H
#define IDEM_BACKEND_CPU_KERNELS_LANES_AVX2_H

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"

#define KERNEL static __attribute__((target("avx2,fma,f16c")))
#define INLINE KERNEL inline __attribute__((always_inline))

typedef __m256 vec;

INLINE __m128i load_8_bytes(const void *from) { return _mm_loadl_epi64((const __m128i_u *)from); }
INLINE __m128i load_16_bytes(const void *from) { return _mm_loadu_si128((const __m128i_u *)from); }
INLINE __m256i load_32_bytes(const void *from) { return _mm256_loadu_si256((const __m256i_u *)from); }

INLINE vec vec_splat(float x) { return _mm256_set1_ps(x); }
INLINE vec vec_load(const void *from) { return _mm256_castsi256_ps(load_32_bytes(from)); }
INLINE void vec_store(float *to, vec a) { _mm256_storeu_ps(to, a); }
INLINE vec vec_load_f16(const uint8_t *from) { return _mm256_cvtph_ps(load_16_bytes(from)); }

/* The codes' values over 256. */
INLINE vec vec_load_fp8(const uint8_t *from) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(load_8_bytes(from)), 7) &
                           _mm_set1_epi16(~0x4000));
}

INLINE vec vec_load_bf16(const uint8_t *from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(from)), 16));
}

INLINE vec vec_load_i8(const int8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_8_bytes(from)));
}

INLINE vec vec_round_f16(vec a) { return _mm256_cvtph_ps(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }

INLINE vec vec_round_bf16(vec a) {
    __m256i bits = _mm256_castps_si256(a), odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
    bits =
        _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF))) & _mm256_set1_epi32(~0xFFFF);
    return _mm256_or_ps(_mm256_castsi256_ps(bits), _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
}

INLINE vec vec_add(vec a, vec b) { return _mm256_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm256_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm256_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm256_div_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }

INLINE vec vec_low_bits_to_exponent(vec a) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
}

INLINE float vec_first(vec a) { return _mm256_cvtss_f32(a); }

INLINE __m128 four_sums(vec a, vec b, vec c, vec d) {
    vec halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
}

INLINE float vec_sum(vec a) { return _mm_cvtss_f32(four_sums(a, a, a, a)); }

INLINE void vec_add_four_sums(const vec a[4], float *totals) {
    _mm_storeu_ps(totals, _mm_add_ps(_mm_loadu_ps(totals), four_sums(a[0], a[1], a[2], a[3])));
}

#endif
