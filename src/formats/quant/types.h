/* The types in which weights are stored, and their reference decoding.
 *
 * In every quantized type a weight is a small integer q, and each group of 16 or 32 has an f32 scale and
 * perhaps an f32 offset. Its f32 value is `scale * q`, or `scale * q + offset`. A scale is an f16 times small
 * integers, and those products and scale * q are all exact in f32 (at most 23 significant bits). So the
 * factors may be taken in any order, the addition is the only rounding, and a fused multiply-add gives the
 * same bits as an unfused one. A weight's 16-bit value is its f32 value rounded to nearest, ties to even; f16
 * saturates. TYPE_FP8 alone has no integers: its q is a code of fp8.h, and its value that code's times the
 * scale.
 *
 * A back end with packed bf16 arithmetic makes an exception of FP8, and of the types whose integers span less
 * than 128. Their value is fma(q - c, high, fma(q - c, low, scale * c + offset)), all in bf16, where high is
 * the scale rounded and low is what that leaves. The centre c is 0 without offsets, and otherwise an integer
 * from 0 to 127 near -offset / scale. So the inner term is small, and the error's variance is within 5% of
 * one rounding's.
 *
 * fp8 math multiplies codes of FP8. Each FP8_BLOCK of a row's inputs is rounded to bf16 and has a range r:
 * its greatest magnitude, or FP8_LEAST_RANGE if that is more. Its codes are x * (448 / r), rounded, and its
 * scale is r * (1 / 448). */
#ifndef IDEM_FORMATS_QUANT_TYPES_H
#define IDEM_FORMATS_QUANT_TYPES_H

#include "base/common.h"

/* This, less the bits of a float, gives the bits of its reciprocal within 6%. It chooses c. */
#define ROUGH_RECIPROCAL 0x7EF311C7U

#define FP8_MAX 448.0f
#define FP8_LEAST_RANGE 1e-10f

/* The f32 scales of idem's own types have 18 significant bits, so that their products are exact too. These
 * bits are clear, or hold a zero point. Packed arithmetic needs them to be below the limit, and
 * FP4's factor times its greatest scale to be below another. */
#define SCALE_SPARE_BITS 63U
#define SCALE_LIMIT 128.0f
#define FP4_SCALE_LIMIT 3.0f

/* Values are GGUF's type ids, and then idem's own. The fingerprint covers them. */
enum tensor_type {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    TYPE_Q2_0 = 42,
    GGUF_TYPE_LIMIT = 43,
    TYPE_FP8 = 43,
    TYPE_INT4 = 44,    /* a scale and a zero point for 128 values */
    TYPE_INT4_32 = 45, /* the same for 32 */
    TYPE_FP4 = 46,     /* NVFP4 with its global scale */
    TYPE_ID_LIMIT = 47
};

enum { MAX_BLOCK_VALUES = 256, MAX_BLOCK_BYTES = 210, MIN_GROUP_VALUES = 16, FP8_BLOCK = 128 };

/* Where the parts of one quantized block go. */
struct block_parts {
    int8_t *q;               /* [block_values] */
    float *scales, *offsets; /* [block_values / group_values]; offsets only if the type has them */
};

struct type_info {
    const char *name; /* "Q8_0" */
    int block_values, block_bytes;
    /* The rest is for quantized types. */
    void (*unpack)(const uint8_t *block, struct block_parts out);
    int group_values;
    int min_q, max_q;
    int d_at, m_at; /* bytes before the f16 factor of the scales and that of the offsets; -1 for none */
    bool has_offsets;
};

/* NULL for an id that idem cannot run. Loop over ids below TYPE_ID_LIMIT to visit every type. */
const struct type_info *type_info(uint32_t id);

/* Defines the f32 value of each weight. `blocks` need not be aligned. */
void type_decode(enum tensor_type type, const uint8_t *blocks, size_t n_blocks, float *values);
/* Makes seeded blocks whose values have mean near 0 and a deviation near `scale`. */
void type_randomize(enum tensor_type type, uint64_t seed, float scale, size_t n_blocks, uint8_t *blocks);

static inline bool type_is_float(enum tensor_type type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16;
}

static inline bool type_has_integers(enum tensor_type type) {
    return !type_is_float(type) && type != TYPE_FP8;
}

/* n_values is a multiple of the type's block_values. */
static inline size_t type_bytes(enum tensor_type type, size_t n_values) {
    const struct type_info *info = type_info(type);
    return n_values / (size_t)info->block_values * (size_t)info->block_bytes;
}

#endif
