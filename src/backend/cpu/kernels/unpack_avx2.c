/* Unpacking in AVX2. formats/quant/linear.c and coded.c give the layouts and define the results. A type
 * that is missing from the table here takes those, so an entry only adds speed. */
#ifdef __x86_64__
#include "backend/cpu/kernels/lanes_avx2.h"
#include "backend/cpu/kernels/quantized.h"
#include "formats/quant/blocks.h"

/* ---- Integers: each of these gives the 32 of one block ---- */

INLINE __m256i bytes_of(int value) { return _mm256_set1_epi8((char)value); }
INLINE __m256i both_halves(const void *bytes) { return _mm256_broadcastsi128_si256(load_16_bytes(bytes)); }

INLINE void put(struct weight_chunk *out, int b, __m256i q) { _mm256_store_si256((__m256i *)out->q[b], q); }
INLINE __m256i minus(__m256i q, int bias) { return _mm256_sub_epi8(q, bytes_of(bias)); }

/* Moves n_bits of each of 32 bytes from bit `from` to bit `to`, and clears the rest. */
INLINE __m256i bits_at(const uint8_t *bytes, int from, int n_bits, int to) {
    __m256i x = load_32_bytes(bytes);
    x = from > to ? _mm256_srli_epi16(x, from - to) : _mm256_slli_epi16(x, to - from);
    return x & bytes_of(((1 << n_bits) - 1) << to);
}

/* The low nibbles of 16 bytes, then their high ones. */
INLINE __m256i nibbles(const uint8_t *bytes) {
    return _mm256_srlv_epi64(both_halves(bytes), _mm256_setr_epi64x(0, 0, 4, 4)) & bytes_of(15);
}

/* -1 for each bit that is set. */
INLINE __m256i spread_bits(uint32_t bits) {
    const int64_t each = 0x0101010101010101;
    __m256i owners =
        _mm256_shuffle_epi8(_mm256_set1_epi32((int)bits), _mm256_setr_epi64x(0, each, 2 * each, 3 * each));
    __m256i masks = _mm256_set1_epi64x((int64_t)0x8040201008040201);
    return _mm256_cmpeq_epi8(owners & masks, masks);
}

INLINE __m256i negate_where(__m256i q, uint32_t signs) {
    __m256i mask = spread_bits(signs);
    return _mm256_sub_epi8(q ^ mask, mask);
}

/* Gives each byte of 7 signs the eighth that makes their count even. */
INLINE uint32_t complete_signs(uint32_t signs) {
    uint32_t parity = signs ^ signs >> 4;
    parity ^= parity >> 2;
    return signs | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

INLINE uint32_t signs_of_word(uint32_t w) {
    return complete_signs((w & 0x7F) | (w << 1 & 0x7F00) | (w << 2 & 0x7F0000) | (w << 3 & 0x7F000000));
}

/* Entry l of four has the low byte low[l] and n_bits more from bit l * stride of `high`. */
INLINE __m256i four_entries(const uint64_t *grid, const uint8_t *low, unsigned high, int n_bits, int stride) {
    int64_t entries[4];
    UNROLL
    for (int l = 0; l < 4; l++)
        entries[l] = (int64_t)grid[low[l] | (high >> l * stride & ((1U << n_bits) - 1)) << 8];
    return _mm256_setr_epi64x(entries[0], entries[1], entries[2], entries[3]);
}

INLINE __m256i shifted_trits(__m256i trits, __m256i down) {
    return _mm256_add_epi8(_mm256_slli_epi16(trits, 3) & bytes_of(0xF8), down | bytes_of(1));
}

/* ---- Scales: each of these has a lane for each block ---- */

INLINE __m256i ints_of(int value) { return _mm256_set1_epi32(value); }
INLINE __m256i widen_bytes(const uint8_t *bytes) { return _mm256_cvtepu8_epi32(load_8_bytes(bytes)); }
INLINE vec splat_f16(uint16_t bits) { return _mm256_cvtph_ps(_mm_set1_epi16((short)bits)); }
INLINE __m256i odd(__m256i fields) { return _mm256_slli_epi32(fields, 1) | ints_of(1); }
INLINE void put_scaled(float *out, vec d, __m256i factors) {
    vec_store(out, d * _mm256_cvtepi32_ps(factors));
}

INLINE __m256i fields(uint32_t word, int n) {
    return _mm256_srlv_epi32(ints_of((int)word),
                             _mm256_setr_epi32(0, n, 2 * n, 3 * n, 4 * n, 5 * n, 6 * n, 7 * n)) &
           ints_of((1 << n) - 1);
}

/* The f16 at the start of each of eight blocks. */
INLINE vec strided_f16(const uint8_t *bytes, int stride) {
    short h[LANES];
    UNROLL
    for (int b = 0; b < LANES; b++) h[b] = (short)load_u16(bytes + b * stride);
    return _mm256_cvtph_ps(_mm_setr_epi16(h[0], h[1], h[2], h[3], h[4], h[5], h[6], h[7]));
}

INLINE void put_16_signed_scales(struct weight_chunk *out, vec d, __m128i bytes) {
    __m256i pairs = _mm256_cvtepi16_epi32(bytes);
    put_scaled(out->scales[0], d, _mm256_srai_epi32(_mm256_slli_epi32(pairs, 24), 24));
    put_scaled(out->scales[1], d, _mm256_srai_epi32(pairs, 8));
}

INLINE void put_16_odd_scales(struct weight_chunk *out, vec d, const uint8_t *bytes) {
    put_scaled(out->scales[0], d, odd(widen_bytes(bytes) & ints_of(15)));
    put_scaled(out->scales[1], d, odd(_mm256_srli_epi32(widen_bytes(bytes), 4)));
}

INLINE void put_six_bit_scales(const uint8_t *in, struct weight_chunk *out) {
    uint64_t firsts = load_u32(in + 4) | (uint64_t)load_u32(in + 8) << 32, nibble_pairs = load_u32(in + 12);
    uint64_t lasts =
        ((nibble_pairs | nibble_pairs << 28) & 0x0F0F0F0F0F0F0F0F) | (firsts >> 2 & 0x3030303030303030);
    __m128i all = _mm_unpacklo_epi32(_mm_cvtsi64_si128((int64_t)(firsts & 0x3F3F3F3F3F3F3F3F)),
                                     _mm_cvtsi64_si128((int64_t)lasts));
    put_scaled(out->scales[0], splat_f16(load_u16(in)), _mm256_cvtepu8_epi32(all));
    put_scaled(out->offsets[0], -splat_f16(load_u16(in + 2)), _mm256_cvtepu8_epi32(_mm_srli_si128(all, 8)));
}

/* ---- One chunk of each type ---- */

KERNEL void q4_0(const uint8_t *in, struct weight_chunk *out) {
    vec_store(out->scales[0], strided_f16(in, 18));
    UNROLL
    for (int b = 0; b < LANES; b++, in += 18) put(out, b, minus(nibbles(in + 2), 8));
}

KERNEL void q4_1(const uint8_t *in, struct weight_chunk *out) {
    vec_store(out->scales[0], strided_f16(in, 20));
    vec_store(out->offsets[0], strided_f16(in + 2, 20));
    UNROLL
    for (int b = 0; b < LANES; b++, in += 20) put(out, b, nibbles(in + 4));
}

KERNEL void q5_0(const uint8_t *in, struct weight_chunk *out) {
    vec_store(out->scales[0], strided_f16(in, 22));
    UNROLL
    for (int b = 0; b < LANES; b++, in += 22)
        put(out, b, nibbles(in + 6) | (~spread_bits(load_u32(in + 2)) & bytes_of(-16)));
}

KERNEL void q5_1(const uint8_t *in, struct weight_chunk *out) {
    vec_store(out->scales[0], strided_f16(in, 24));
    vec_store(out->offsets[0], strided_f16(in + 2, 24));
    UNROLL
    for (int b = 0; b < LANES; b++, in += 24)
        put(out, b, nibbles(in + 8) | (spread_bits(load_u32(in + 4)) & bytes_of(16)));
}

KERNEL void q8_0(const uint8_t *in, struct weight_chunk *out) {
    vec_store(out->scales[0], strided_f16(in, 34));
    UNROLL
    for (int b = 0; b < LANES; b++, in += 34) put(out, b, load_32_bytes(in + 2));
}

KERNEL void q2_0(const uint8_t *in, struct weight_chunk *out) {
    UNROLL
    for (int b = 0; b < LANES; b++) {
        const uint8_t *block = in + b / 2 * 18;
        out->scales[0][b] = _cvtsh_ss(load_u16(block));
        __m256i x = widen_bytes(block + 2 + b % 2 * 8);
        x |= _mm256_slli_epi32(x, 12);
        put(out, b, minus((x | _mm256_slli_epi32(x, 6)) & bytes_of(3), 1));
    }
}

KERNEL void q2_k(const uint8_t *in, struct weight_chunk *out) {
    __m256i pairs = _mm256_cvtepu16_epi32(load_16_bytes(in));
    UNROLL
    for (int g = 0; g < 2; g++) {
        put_scaled(out->scales[g], splat_f16(load_u16(in + 80)),
                   _mm256_srli_epi32(pairs, 8 * g) & ints_of(15));
        put_scaled(out->offsets[g], -splat_f16(load_u16(in + 82)),
                   _mm256_srli_epi32(pairs, 8 * g + 4) & ints_of(15));
    }
    UNROLL
    for (int b = 0; b < LANES; b++) put(out, b, bits_at(in + 16 + b / 4 * 32, b % 4 * 2, 2, 0));
}

KERNEL void q3_k(const uint8_t *in, struct weight_chunk *out) {
    __m128i low = _mm_srlv_epi64(_mm_broadcastq_epi64(load_8_bytes(in + 96)), _mm_set_epi64x(4, 0));
    __m128i high = _mm_srlv_epi32(_mm_set1_epi32((int)load_u32(in + 104)), _mm_setr_epi32(0, 2, 4, 6));
    __m128i scales = (low & _mm_set1_epi8(15)) | _mm_slli_epi32(high & _mm_set1_epi8(3), 4);
    put_16_signed_scales(out, splat_f16(load_u16(in + 108)), _mm_sub_epi8(scales, _mm_set1_epi8(32)));
    UNROLL
    for (int b = 0; b < LANES; b++)
        put(out, b, minus(bits_at(in + 32 + b / 4 * 32, b % 4 * 2, 2, 0) | bits_at(in, b, 1, 2), 4));
}

KERNEL void q4_k(const uint8_t *restrict in, struct weight_chunk *restrict out) {
    put_six_bit_scales(in, out);
    UNROLL
    for (int b = 0; b < LANES; b++) put(out, b, bits_at(in + 16 + b / 2 * 32, b % 2 * 4, 4, 0));
}

KERNEL void q5_k(const uint8_t *restrict in, struct weight_chunk *restrict out) {
    put_six_bit_scales(in, out);
    UNROLL
    for (int b = 0; b < LANES; b++)
        put(out, b, bits_at(in + 48 + b / 2 * 32, b % 2 * 4, 4, 0) | bits_at(in + 16, b, 1, 4));
}

KERNEL void q6_k(const uint8_t *restrict in, struct weight_chunk *restrict out) {
    put_16_signed_scales(out, splat_f16(load_u16(in + 208)), load_16_bytes(in + 192));
    UNROLL
    for (int b = 0; b < LANES; b++) {
        __m256i low = bits_at(in + b / 4 * 64 + b % 2 * 32, b / 2 % 2 * 4, 4, 0);
        put(out, b, minus(low | bits_at(in + 128 + b / 4 * 32, b % 4 * 2, 2, 4), 32));
    }
}

KERNEL void iq4_nl(const uint8_t *in, struct weight_chunk *out) {
    vec_store(out->scales[0], strided_f16(in, 18));
    UNROLL
    for (int b = 0; b < LANES; b++, in += 18)
        put(out, b, _mm256_shuffle_epi8(both_halves(IQ4_VALUES), nibbles(in + 2)));
}

KERNEL void iq4_xs(const uint8_t *in, struct weight_chunk *out) {
    __m256i scales = fields(load_u32(in + 4), 4) | _mm256_slli_epi32(fields(load_u16(in + 2), 2), 4);
    put_scaled(out->scales[0], splat_f16(load_u16(in)), _mm256_sub_epi32(scales, ints_of(32)));
    UNROLL
    for (int b = 0; b < LANES; b++)
        put(out, b, _mm256_shuffle_epi8(both_halves(IQ4_VALUES), nibbles(in + 8 + 16 * b)));
}

KERNEL void mxfp4(const uint8_t *in, struct weight_chunk *out) {
    for (int b = 0; b < LANES; b++, in += 17) {
        out->scales[0][b] = mxfp4_scale(in[0]);
        put(out, b, _mm256_shuffle_epi8(both_halves(FP4_VALUES), nibbles(in + 1)));
    }
}

KERNEL void nvfp4(const uint8_t *in, struct weight_chunk *out) {
    for (int b = 0; b < LANES; b++) {
        const uint8_t *block = in + b / 2 * 36;
        for (int g = 0; g < 2; g++) out->scales[g][b] = nvfp4_scale(block[b % 2 * 2 + g]);
        __m256i codes = _mm256_permute4x64_epi64(nibbles(block + 4 + b % 2 * 16), _MM_SHUFFLE(3, 1, 2, 0));
        put(out, b, _mm256_shuffle_epi8(both_halves(FP4_VALUES), codes));
    }
}

KERNEL void iq3_s(const uint8_t *in, struct weight_chunk *out) {
    put_scaled(out->scales[0], splat_f16(load_u16(in)), odd(fields(load_u32(in + 106), 4)));
    for (int b = 0; b < LANES; b++) {
        __m256i indices = widen_bytes(in + 2 + 8 * b) | _mm256_slli_epi32(fields(in[66 + b], 1), 8);
        put(out, b,
            negate_where(_mm256_i32gather_epi32((const int *)IQ3_S_GRID, indices, 4),
                         load_u32(in + 74 + 4 * b)));
    }
}

KERNEL void iq3_xxs(const uint8_t *in, struct weight_chunk *out) {
    put_scaled(out->scales[0], splat_f16(load_u16(in)) / 4,
               odd(_mm256_srli_epi32(load_32_bytes(in + 66), 28)));
    for (int b = 0; b < LANES; b++) {
        __m256i magnitudes =
            _mm256_i32gather_epi32((const int *)IQ3_XXS_GRID, widen_bytes(in + 2 + 8 * b), 4);
        put(out, b, negate_where(magnitudes, signs_of_word(load_u32(in + 66 + 4 * b))));
    }
}

KERNEL void iq2_s(const uint8_t *in, struct weight_chunk *out) {
    put_16_odd_scales(out, splat_f16(load_u16(in)) / 8, in + 74);
    for (int b = 0; b < LANES; b++)
        put(out, b,
            negate_where(four_entries(IQ2_S_GRID, in + 2 + 4 * b, in[66 + b], 2, 2),
                         load_u32(in + 34 + 4 * b)));
}

KERNEL void iq2_xs(const uint8_t *in, struct weight_chunk *out) {
    put_16_odd_scales(out, splat_f16(load_u16(in)) / 8, in + 66);
    for (int b = 0; b < LANES; b++) {
        const uint8_t *w = in + 2 + 8 * b, low[4] = {w[0], w[2], w[4], w[6]};
        uint32_t high = w[1] | w[3] << 8 | w[5] << 16 | (uint32_t)w[7] << 24;
        put(out, b,
            negate_where(four_entries(IQ2_XS_GRID, low, high, 1, 8), complete_signs(high >> 1 & 0x7F7F7F7F)));
    }
}

KERNEL void iq2_xxs(const uint8_t *in, struct weight_chunk *out) {
    float d = _cvtsh_ss(load_u16(in)) / 8;
    for (int b = 0; b < LANES; b++) {
        uint32_t word = load_u32(in + 6 + 8 * b);
        out->scales[0][b] = d * (float)(word >> 27 | 1);
        put(out, b, negate_where(four_entries(IQ2_XXS_GRID, in + 2 + 8 * b, 0, 0, 0), signs_of_word(word)));
    }
}

KERNEL void iq1_s(const uint8_t *in, struct weight_chunk *out) {
    __m256i words = _mm256_cvtepu16_epi32(load_16_bytes(in + 34));
    put_scaled(out->scales[0], splat_f16(load_u16(in)) / 8, odd(_mm256_srli_epi32(words, 12) & ints_of(7)));
    for (int b = 0; b < LANES; b++) {
        uint16_t word = load_u16(in + 34 + 2 * b);
        put(out, b,
            shifted_trits(four_entries(IQ1_GRID, in + 4 * b + 2, word, 3, 3), ints_of(-(word >> 15))));
    }
}

KERNEL void iq1_m(const uint8_t *in, struct weight_chunk *out) {
    __m128i words = load_8_bytes(in + 48);
    __m256i pairs = _mm256_srlv_epi32(_mm256_cvtepu16_epi32(_mm_unpacklo_epi16(words, words)),
                                      _mm256_set1_epi64x((int64_t)6 << 32));
    UNROLL
    for (int g = 0; g < 2; g++)
        put_scaled(out->scales[g], splat_f16(iq1_m_factor(in + 48)) / 8,
                   odd(_mm256_srli_epi32(pairs, 3 * g) & ints_of(7)));
    for (int b = 0; b < LANES; b++) {
        uint16_t high = load_u16(in + 32 + 2 * b);
        __m256i directions = _mm256_setr_epi64x(0x8, 0x80, 0x800, 0x8000);
        __m256i down = _mm256_cmpeq_epi64(_mm256_set1_epi64x(high) & directions, directions);
        put(out, b, shifted_trits(four_entries(IQ1_GRID, in + 4 * b, high, 3, 4), down));
    }
}

static void (*const UNPACKERS[TYPE_ID_LIMIT])(const uint8_t *in, struct weight_chunk *out) = {
    [TYPE_Q4_0] = q4_0,       [TYPE_Q4_1] = q4_1,   [TYPE_Q5_0] = q5_0,     [TYPE_Q5_1] = q5_1,
    [TYPE_Q8_0] = q8_0,       [TYPE_Q2_0] = q2_0,   [TYPE_Q2_K] = q2_k,     [TYPE_Q3_K] = q3_k,
    [TYPE_Q4_K] = q4_k,       [TYPE_Q5_K] = q5_k,   [TYPE_Q6_K] = q6_k,     [TYPE_IQ4_NL] = iq4_nl,
    [TYPE_IQ4_XS] = iq4_xs,   [TYPE_MXFP4] = mxfp4, [TYPE_NVFP4] = nvfp4,   [TYPE_IQ3_S] = iq3_s,
    [TYPE_IQ3_XXS] = iq3_xxs, [TYPE_IQ2_S] = iq2_s, [TYPE_IQ2_XS] = iq2_xs, [TYPE_IQ2_XXS] = iq2_xxs,
    [TYPE_IQ1_S] = iq1_s,     [TYPE_IQ1_M] = iq1_m,
};

void unpack_avx2(const struct format *format, const uint8_t *blocks, int n_cols, struct weight_chunk *out) {
    if (!UNPACKERS[format->type]) {
        unpack_portable(format, blocks, n_cols, out);
        return;
    }
    for (; n_cols >= CHUNK_COLS; n_cols -= CHUNK_COLS, blocks += format->chunk_bytes)
        UNPACKERS[format->type](blocks, out++);
    if (n_cols == 0) return;
    /* A block of zero bytes has finite scales, and meets inputs of zero. */
    uint8_t padded[MAX_CHUNK_BYTES] = {0};
    memcpy(padded, blocks, format_bytes(format, n_cols));
    UNPACKERS[format->type](padded, out);
}
#endif
