/* Reading the quantized types (args/quant.h), for every kernel. The values are those of
 * src/formats/quant/types.h.
 *
 * The unit is one quad (wave/wave.h) of each of the two steps in a group of 32 values. Most types keep
 * value i in a byte whose place in its piece is i % 16, so a quad's four codes are worked on together, a byte
 * each. `type` must be a constant wherever these functions are inlined. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_DEQUANT_H
#define IDEM_KERNELS_PORTABLE_QUANT_DEQUANT_H

#include "formats/quant/codebooks.h"

#if WAVE_RDNA
#include "portable/quant/quads_rdna.h"
#else
#include "portable/quant/quads_nvidia.h"
#endif

/* 1.5 * 2^23, where floats are one apart: adding an integer to it or to its bits comes to the same. */
#define MAGIC 12582912.0f
#define MAGIC_BITS 0x4B400000U

/* (shifted - MAGIC) * scale in one step. MAGIC * scale is exact, as a scale has at most 22 significant bits.
 */
DEVICE float unshift(float shifted, float scale) { return fmaf(shifted, scale, -MAGIC * scale); }

/* value = scale * (code - bias) + offset */
struct quads {
    uint32_t codes[2];
    float scale[2], offset[2];
    uint32_t nibbles; /* of TYPE_FP4, as they are stored */
};

DEVICE_TABLE uint32_t GRID_IQ3_S[] = {CODEBOOK_IQ3_S}, GRID_IQ3_XXS[] = {CODEBOOK_IQ3_XXS};
DEVICE_TABLE uint64_t GRID_IQ2_S[] = {CODEBOOK_IQ2_S}, GRID_IQ2_XS[] = {CODEBOOK_IQ2_XS};
DEVICE_TABLE uint64_t GRID_IQ2_XXS[] = {CODEBOOK_IQ2_XXS}, GRID_IQ1[] = {CODEBOOK_IQ1};

DEVICE const void *grid_table(int type) {
    switch (type) {
    case TYPE_IQ3_S: return GRID_IQ3_S;
    case TYPE_IQ3_XXS: return GRID_IQ3_XXS;
    case TYPE_IQ2_S: return GRID_IQ2_S;
    case TYPE_IQ2_XS: return GRID_IQ2_XS;
    case TYPE_IQ2_XXS: return GRID_IQ2_XXS;
    default: return GRID_IQ1;
    }
}

DEVICE struct grid global_grid(int type) {
    struct grid grid = {(const uint8_t *)grid_table(type), 0};
    return grid;
}

DEVICE struct grid shared_grid(int offset) {
    struct grid grid = {(const uint8_t *)shared_memory(), (uint32_t)offset};
    return grid;
}

/* Copies n_bytes of a codebook to this offset in shared memory, ready by the next barrier. */
DEVICE void copy_grid(int type, int n_bytes, int offset, int n_threads) {
    if (n_bytes == 0) return;
    uint32_t *to = (uint32_t *)((uint8_t *)shared_memory() + offset);
    const uint32_t *from = (const uint32_t *)grid_table(type);
    for (int i = thread_index(); i < n_bytes / 4; i += n_threads) to[i] = from[i];
}

/* The two-bit field that K-quants keep for group j in 64 bytes at `offset`. */
DEVICE uint32_t two_bits_at(struct block_reader b, int offset, int j, int step) {
    return bits_of_bytes(quad_at(b, offset + j / 4 * 32 + 16 * step), j % 4 * 2, 2);
}

/* Magnitudes from 1 to 63 become codes biased by 64. The signs are half h of a word. */
DEVICE uint32_t apply_signs(struct block_reader b, uint32_t magnitudes, uint32_t signs, int h) {
    uint32_t negative = quad_bits(b, signs, h);
    return (magnitudes ^ (negative & 0x7F7F7F7F) ^ 0x40404040) + (negative & 0x01010101);
}

/* The same for odd magnitudes, whose negation carries nothing. */
DEVICE uint32_t apply_signs_odd(struct block_reader b, uint32_t magnitudes, uint32_t signs, int h) {
    return magnitudes ^ (quad_bits(b, signs, h) & 0x7E7E7E7E) ^ 0x40404040;
}

/* Completes a group's four runs of 7 signs, a byte each, so that each has an even count of ones. */
DEVICE uint32_t even_signs(uint32_t runs) {
    uint32_t parity = runs ^ runs >> 4;
    parity ^= parity >> 2;
    return runs | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

/* The four lowest fields of `width` bits, a byte each. */
DEVICE uint32_t spread_fields(uint32_t word, int width) {
    uint32_t bytes = 0;
    UNROLL for (int i = 0; i < 4; i++) bytes |= word << (8 - width) * i & ((1U << width) - 1) << 8 * i;
    return bytes;
}

/* 8g + 1, or 8g - 1 in the halves marked `lower`, for g of -1, 0 or 1; biased by 9. */
DEVICE uint32_t ternary_codes(struct block_reader b, uint32_t g, uint32_t first_lower,
                              uint32_t second_lower) {
    return lower_halves(b, (((g & 0x03030303) + 0x01010101) & 0x03030303) * 8 + 0x02020202, first_lower,
                        second_lower);
}

/* d * (byte i of a word - bias) */
DEVICE float byte_scale(float d, uint32_t bytes, int i, uint32_t bias) {
    return unshift(bits_to_float(dot_bytes(bytes, 1U << 8 * i, MAGIC_BITS - bias)), d);
}

DEVICE float odd_scale(float d, uint32_t n) { return unshift(bits_to_float(2 * n + 1 + MAGIC_BITS), d); }

/* odd_scale of nibble i of a word. */
DEVICE float nibble_scale(float d, uint32_t nibbles, int i) {
    return byte_scale(d, bits_of_bytes(nibbles, i % 2 * 4, 4) * 2 + 0x01010101, i / 2, 0);
}

DEVICE float half_e4m3(uint32_t byte) {
    uint32_t exponent = bits_of(byte, 3, 4), fraction = byte % 8;
    if (byte == 0x7F) return 0;
    return exponent ? bits_to_float((exponent + 119) << 23 | fraction << 20) : (float)(int)fraction / 1024;
}

/* Q4_K and Q5_K: eight 6-bit scales, and as many minimums. */
DEVICE void k_scale(struct block_reader b, int j, float *scale, float *offset) {
    struct words4 head = *(const struct words4 *)byte_at(b, 0);
    uint32_t scales =
        j < 4 ? head.w[1] & 0x3F3F3F3F : (head.w[3] & 0x0F0F0F0F) | (head.w[1] >> 2 & 0x30303030);
    uint32_t mins =
        j < 4 ? head.w[2] & 0x3F3F3F3F : (head.w[3] >> 4 & 0x0F0F0F0F) | (head.w[2] >> 2 & 0x30303030);
    *scale = byte_scale(f16_bits_to_float((uint16_t)head.w[0]), scales, j % 4, 0);
    *offset = byte_scale(-f16_bits_to_float((uint16_t)(head.w[0] >> 16)), mins, j % 4, 0);
}

/* Step h of group j of a block; s numbers the block's steps. */
DEVICE void decode_step(int type, struct block_reader b, int j, int h, struct quads *q) {
    const int8_t iq4[16] = {CODEBOOK_IQ4}, fp4[16] = {CODEBOOK_FP4};
    int s = 2 * j + h;
    uint32_t codes = 0, w, x;
    float scale = 0, offset = 0;
    switch (type) {
    case TYPE_Q4_0:
    case TYPE_Q4_1:
    case TYPE_Q5_0:
    case TYPE_Q5_1:
        codes = bits_of_bytes(quad_at(b, b.type.head), 4 * h, 4);
        if (type == TYPE_Q5_0 || type == TYPE_Q5_1)
            codes |= quad_bits(b, u16_at(b, b.type.head - 4 + 2 * h), 0) & 0x10101010;
        scale = f16_at(b, 0);
        if (b.type.has_offsets) offset = f16_at(b, 2);
        break;
    case TYPE_Q8_0:
        codes = quad_at(b, 2 + 16 * h) ^ 0x80808080;
        scale = f16_at(b, 0);
        break;
    case TYPE_Q2_0:
        codes = quad_fields(b, u32_at(b, 2 + 4 * s));
        scale = f16_at(b, 0);
        break;
    case TYPE_Q2_K:
        codes = two_bits_at(b, 16, j, h);
        w = u32_at(b, j / 2 * 4);
        scale = byte_scale(f16_at(b, 80), bits_of_bytes(w, 0, 4), s % 4, 0);
        offset = byte_scale(-f16_at(b, 82), bits_of_bytes(w, 4, 4), s % 4, 0);
        break;
    case TYPE_Q3_K:
        codes = two_bits_at(b, 32, j, h) + bits_of_bytes(quad_at(b, 16 * h), j, 1) * 4;
        w = bits_of(u16_at(b, 96 + j % 4 * 2), 8 * h + j / 4 * 4, 4) +
            bits_of(u16_at(b, 104 + j % 2 * 2), 8 * h + j / 2 * 2, 2) * 16;
        scale = f16_at(b, 108) * (float)((int)w - 32);
        break;
    case TYPE_Q4_K:
    case TYPE_Q5_K:
        codes = bits_of_bytes(quad_at(b, b.type.bytes - 128 + j / 2 * 32 + 16 * h), j % 2 * 4, 4);
        if (type == TYPE_Q5_K) codes += bits_of_bytes(quad_at(b, 16 + 16 * h), j, 1) * 16;
        k_scale(b, j, &scale, &offset);
        break;
    case TYPE_Q6_K:
        codes = bits_of_bytes(quad_at(b, j / 4 * 64 + j % 2 * 32 + 16 * h), j / 2 % 2 * 4, 4) +
                two_bits_at(b, 128, j, h) * 16;
        scale = byte_scale(f16_at(b, 208), u32_at(b, 192 + j / 2 * 4) ^ 0x80808080, s % 4, 128);
        break;
    case TYPE_IQ4_NL:
        codes = look_up_piece(iq4, b, 2, h);
        scale = f16_at(b, 0);
        break;
    case TYPE_IQ4_XS:
        codes = look_up_piece(iq4, b, 8 + 16 * j, h);
        /* The scales of the even groups, or of the odd ones, a byte each. */
        x = u16_at(b, 2) >> j % 2 * 2;
        w = bits_of_bytes(u32_at(b, 4), j % 2 * 4, 4) | (select_bytes(x << 4, x, 0x5140) & 0x30303030);
        scale = byte_scale(f16_at(b, 0), w, j / 2, 32);
        break;
    case TYPE_MXFP4: /* the table holds twice each value */
        codes = look_up_piece(fp4, b, 1, h);
        w = u8_at(b, 0);
        scale = bits_to_float(w < 2 ? 0x00200000U << w : (w - 1) << 23);
        break;
    case TYPE_NVFP4:
        codes = look_up_step(fp4, b, 4 + 8 * s);
        scale = half_e4m3(u8_at(b, s));
        break;
    case TYPE_FP4:
        codes = look_up_quad(fp4, b, 12 + 16 * j, h);
        q->nibbles = quad_at(b, 12 + 16 * j);
        w = bits_of(u32_at(b, 4 + j / 2 * 4), s % 4 * 8, 8);
        scale = bits_to_float(u32_at(b, 0)) * 128 * f16_bits_to_float((uint16_t)(w << 7));
        break;
    case TYPE_INT4:
    case TYPE_INT4_32:
        codes = bits_of_bytes(quad_at(b, 4 + 16 * j), 4 * h, 4);
        scale = bits_to_float(u32_at(b, 0) & ~SCALE_SPARE_BITS);
        offset = -(float)(u32_at(b, 0) & SCALE_SPARE_BITS) * scale;
        break;
    case TYPE_FP8:
        codes = quad_at(b, 4 + 16 * s);
        scale = bits_to_float(u32_at(b, 0));
        break;
    case TYPE_IQ3_S:
        codes = narrow_grid_quad(b, 2 + 8 * j, u32_at(b, 66 + j / 4 * 4) >> j % 4 * 8, h);
        codes = apply_signs_odd(b, codes, u32_at(b, 74 + 4 * j), h);
        scale = nibble_scale(f16_at(b, 0), u32_at(b, 106), j);
        break;
    case TYPE_IQ3_XXS:
        w = u32_at(b, 66 + 4 * j);
        codes = apply_signs(b, narrow_grid_quad(b, 2 + 8 * j, 0, h), even_signs(spread_fields(w, 7)), h);
        scale = odd_scale(f16_at(b, 0) * 0.25f, w >> 28);
        break;
    case TYPE_IQ2_S:
        x = spread_fields(u32_at(b, 66 + j / 4 * 4) >> j % 4 * 8, 2) * 16;
        codes = apply_signs(b, grid_quad(b, 8, u32_at(b, 2 + 4 * j), x, h), u32_at(b, 34 + 4 * j), h);
        scale = nibble_scale(f16_at(b, 0) * 0.125f, u32_at(b, 74 + j / 4 * 4), s % 8);
        break;
    case TYPE_IQ2_XS:
        w = select_bytes(u32_at(b, 2 + 8 * j), u32_at(b, 6 + 8 * j), 0x6420);
        x = select_bytes(u32_at(b, 2 + 8 * j), u32_at(b, 6 + 8 * j), 0x7531);
        codes = grid_quad(b, 8, w, bits_of_bytes(x, 0, 1) * 16, h);
        codes = apply_signs(b, codes, even_signs(bits_of_bytes(x, 1, 7)), h);
        scale = nibble_scale(f16_at(b, 0) * 0.125f, u32_at(b, 66 + j / 4 * 4), s % 8);
        break;
    case TYPE_IQ2_XXS:
        w = u32_at(b, 6 + 8 * j);
        codes =
            apply_signs(b, grid_quad(b, 8, u32_at(b, 2 + 8 * j), 0, h), even_signs(spread_fields(w, 7)), h);
        scale = odd_scale(f16_at(b, 0) * 0.125f, w >> 28);
        break;
    case TYPE_IQ1_S:
        w = u16_at(b, 34 + 2 * j);
        codes = ternary_codes(b, grid_quad(b, 8, u32_at(b, 2 + 4 * j), spread_fields(w, 3) * 16, h), w >> 15,
                              w >> 15);
        scale = odd_scale(f16_at(b, 0) * 0.125f, bits_of(w, 12, 3));
        break;
    default: /* TYPE_IQ1_M, whose d is spread over the top nibbles of its four scale words */
        x = spread_fields(u16_at(b, 32 + 2 * j), 4);
        codes = grid_quad(b, 8, u32_at(b, 4 * j), bits_of_bytes(x, 0, 3) * 16, h);
        codes = ternary_codes(b, codes, bits_of(x, 16 * h + 3, 1), bits_of(x, 16 * h + 11, 1));
        w = 0;
        UNROLL for (int i = 0; i < 4; i++) w |= u16_at(b, 48 + 2 * i) >> 12 << 4 * i;
        scale = odd_scale(f16_bits_to_float((uint16_t)w) * 0.125f,
                          bits_of(u16_at(b, 48 + j / 2 * 2), s % 4 * 3, 3));
        break;
    }
    q->codes[h] = codes;
    q->scale[h] = scale;
    q->offset[h] = offset;
}

/* Reads one quad of each step of a group of one row. `strip` is its first tile, and groups count from there.
 */
DEVICE struct quads decode_group(int type, const uint8_t *strip, struct grid grid, int row, int group,
                                 int quad) {
    struct block_reader b = {block_type(type), strip, grid, row, quad};
    unsigned groups_a_block = (unsigned)b.type.values / BLOCK_GROUP;
    b.tile += (unsigned)group / groups_a_block * (unsigned)(TILE * b.type.bytes);
    struct quads q;
    q.nibbles = 0;
    UNROLL for (int h = 0; h < 2; h++) decode_step(type, b, (int)((unsigned)group % groups_a_block), h, &q);
    return q;
}

/* Value i of a step's quad. Its integer is added to the bits of MAGIC, which makes it a float at once;
 * AMD has an instruction for that. */
DEVICE float quad_value(int type, struct quads q, int step, int i) {
    struct block_type t = block_type(type);
    int word = has_paired_codes(type) ? i / 2 : step, byte = has_paired_codes(type) ? i % 2 * 2 + step : i;
    if (type == TYPE_FP8) { /* its bits make an f16 that is 256 times smaller */
        uint32_t code = bits_of(q.codes[step], 8 * i, 8);
        return f16_bits_to_float((uint16_t)((code + (code & 0x80)) << 7)) * (256 * q.scale[step]);
    }
    if (WAVE_RDNA)
        return fmaf(q.scale[step], (float)bits_of(q.codes[word], 8 * byte, 8),
                    t.has_offsets ? q.offset[step] : (float)-t.bias * q.scale[step]);
    float shifted = bits_to_float(dot_bytes(q.codes[word], 1U << 8 * byte, MAGIC_BITS - (uint32_t)t.bias));
    return t.has_offsets ? fmaf(q.scale[step], shifted - MAGIC, q.offset[step])
                         : unshift(shifted, q.scale[step]);
}

/* A step's quad as signed bytes. */
DEVICE uint32_t quad_integers(int type, struct quads q, int step) {
    uint32_t codes =
        has_paired_codes(type) ? select_bytes(q.codes[0], q.codes[1], step ? 0x7531 : 0x6420) : q.codes[step];
    return (codes + (uint32_t)(128 - block_type(type).bias) * 0x01010101) ^ 0x80808080;
}

/* Where a pair of a step's quad lies among the four runs of a group's 16-bit values. */
struct pair_place {
    int run, word;
};

DEVICE struct pair_place place_pair(int quad, int step, int pair) {
    struct pair_place place = {2 * step + (WAVE_RDNA ? quad / 2 : pair),
                               WAVE_RDNA ? quad % 2 * 2 + pair : quad};
    return place;
}

/* A weight's 16-bit value is its f32 value rounded, but for FP8, FP4 and codes of up to 7 bits on a card with
 * packed bf16 arithmetic, which takes fewer instructions. formats/quant/types.h has the values that it gives.
 */
DEVICE bool is_packed(int type) {
    return HAS_PACKED_MATH && (block_type(type).bias < 128 || type == TYPE_FP4);
}

/* From here to twice as much, bf16 counts in ones. */
#define BF16_COUNTS_FROM 128.0f

DEVICE float rounded_to_bf16(float value) { return bits_to_float(pack_pair(0, value)); }

/* A group's scales and offsets, ready for use. The first factor_words hold the scale of each step that has
 * its own, each followed by any offset: in f32, or as two bf16 if is_packed. */
struct factors {
    uint32_t w[4];
};

/* The scale as a sum of two. */
DEVICE uint32_t pack_scale(float scale) { return pack_pair(scale, scale - rounded_to_bf16(scale)); }

/* The value of the centre, and what takes a shifted code to its distance from there. */
DEVICE uint32_t pack_offset(float scale, float offset) {
    float shifted = fmaf(-offset, bits_to_float(ROUGH_RECIPROCAL - float_to_bits(scale)), BF16_COUNTS_FROM);
    shifted = rounded_to_bf16(fminf(fmaxf(shifted, BF16_COUNTS_FROM), 2 * BF16_COUNTS_FROM - 1));
    return pack_pair(fmaf(shifted - BF16_COUNTS_FROM, scale, offset), -shifted);
}

DEVICE struct factors factors_of(int type, struct quads q) {
    struct block_type t = block_type(type);
    struct factors f = {{0}};
    UNROLL for (int h = 0; h < 2; h++) {
        if (type == TYPE_FP8 && is_packed(type)) q.scale[h] *= 0x1p120f; /* see float_codes */
        if (type == TYPE_FP4 && is_packed(type)) q.scale[h] *= 0x1p127f;
        f.w[h * (1 + t.has_offsets)] = is_packed(type) ? pack_scale(q.scale[h]) : float_to_bits(q.scale[h]);
        if (t.has_offsets)
            f.w[2 * h + 1] =
                is_packed(type) ? pack_offset(q.scale[h], q.offset[h]) : float_to_bits(q.offset[h]);
    }
    return f;
}

#if HAS_PACKED_MATH
/* A pair's bits, moved to the sign and to the bottom of the exponent, make bf16 that are smaller than their
 * values by a power of two, subnormals too. */
DEVICE uint32_t float_codes(int type, struct quads q, int step, int pair) {
    if (type == TYPE_FP8) return select_bytes(q.codes[step], 0, pair ? 0xB3A2 : 0x9180) << 4 & 0x87F087F0;
    uint32_t nibbles = select_bytes(q.nibbles, 0, pair ? 0x4342 : 0x4140) & 0x000F000FU << 4 * step;
    return nibbles * (0x1040U >> 4 * step) & 0x81C081C0;
}
#endif

/* One pair of a step's quad. */
DEVICE uint32_t dequantize_pair(int type, struct quads q, struct factors f, int step, int pair) {
    struct block_type t = block_type(type);
    int own = t.scale_values == TILE ? step : 0; /* the step whose factors it takes */
    uint32_t scale = f.w[own * (1 + t.has_offsets)], offset = f.w[2 * own + 1];
#if HAS_PACKED_MATH
    if (is_packed(type)) {
        enum { ONES = 0x3F803F80, MINUS_ZERO = 0x8000, MINUS_128 = 0xC300 };
        if (type == TYPE_FP8 || type == TYPE_FP4) {
            uint32_t small = float_codes(type, q, step, pair);
            return fma_pairs(small, both_low(scale),
                             fma_pairs(small, both_high(scale), MINUS_ZERO * 0x10001U));
        }
        if (!t.has_offsets) offset = (MINUS_128 + (uint32_t)t.bias) << 16 | MINUS_ZERO;
        /* A byte of 0x43 above a code makes 128 + code. */
        uint32_t shifted = select_bytes(0x43434343, q.codes[step], pair ? 0x0706 : 0x0504);
        uint32_t centred = fma_pairs(shifted, ONES, both_high(offset));
        uint32_t rest = fma_pairs(centred, both_high(scale), both_low(offset));
        return fma_pairs(centred, both_low(scale), rest);
    }
#endif
    q.scale[step] = bits_to_float(scale);
    q.offset[step] = bits_to_float(offset);
    return pack_pair_saturated(quad_value(type, q, step, 2 * pair), quad_value(type, q, step, 2 * pair + 1));
}

/* The 16-bit values of the same quads, also for BLOCK_H16: pairs[step][first or second pair]. */
DEVICE void decode_pairs(int type, const uint8_t *strip, struct grid grid, int row, int group, int quad,
                         uint32_t pairs[2][2]) {
    if (type == BLOCK_H16) {
        const uint32_t *words = (const uint32_t *)(strip + (4 * group * TILE + row) * PIECE);
        UNROLL for (int i = 0; i < 4; i++) {
            struct pair_place place = place_pair(quad, i / 2, i % 2);
            pairs[i / 2][i % 2] = (words + place.word)[place.run * TILE * PIECE / 4];
        }
        return;
    }
    struct quads q = decode_group(type, strip, grid, row, group, quad);
    struct factors f = factors_of(type, q);
    UNROLL for (int i = 0; i < 4; i++) { pairs[i / 2][i % 2] = dequantize_pair(type, q, f, i / 2, i % 2); }
}

/* A group of the strip's 16 rows as the A operands of two steps, but for lean_to_a. */
DEVICE void decode_operands(int type, const uint8_t *strip, struct grid grid, int group,
                            struct lean_a steps[2]) {
    UNROLL for (int which = 0; which < LANE_QUADS; which++) {
        uint32_t pairs[2][2];
        decode_pairs(type, strip, grid, quad_row(which), group, quad_number(which), pairs);
        UNROLL for (int h = 0; h < 2; h++) set_quad(&steps[h], which, pairs[h][0], pairs[h][1]);
    }
}

/* The same in int8, with the scales and offsets of each step of this lane's rows. */
struct int8_group {
    struct lean_a codes;
    float scale[2][ACC_SLOTS], offset[2][ACC_SLOTS];
};

DEVICE struct int8_group decode_int8(int type, const uint8_t *strip, struct grid grid, int group) {
    struct int8_group g;
    UNROLL for (int which = 0; which < LANE_QUADS; which++) {
        struct quads q = decode_group(type, strip, grid, quad_row(which), group, quad_number(which));
        UNROLL for (int h = 0; h < 2; h++) {
            set_quad_int8(&g.codes, which, h, quad_integers(type, q, h));
            g.scale[h][which % ACC_SLOTS] = q.scale[h];
            g.offset[h][which % ACC_SLOTS] = q.offset[h];
        }
    }
    return g;
}

#endif
