/* Random weights of any type. A quantized block is random bits, so that every code occurs, under factors that
 * are fitted to them. */
#include <math.h>

#include "base/random.h"
#include "formats/quant/blocks.h"
#include "formats/quant/fp8.h"

enum { E4M3_GREATEST = 0x7E };

static void store_u16(uint8_t *bytes, uint16_t value) { memcpy(bytes, &value, sizeof value); }
static void store_u32(uint8_t *bytes, uint32_t value) { memcpy(bytes, &value, sizeof value); }

/* Makes the block's scales d times what they are at d = 1, as nearly as the type can. The FP4 types have no
 * negative scales, and need none: their codes are symmetric. */
static void set_scale_factor(enum tensor_type type, uint8_t *block, float d) {
    if (type == TYPE_MXFP4) {
        block[0] = (uint8_t)(f32_to_bits(d * sqrtf(2)) >> 23);
    } else if (type == TYPE_NVFP4) {
        int code = 1;
        while (code < E4M3_GREATEST - 1 && nvfp4_scale(code) + nvfp4_scale(code + 1) < fabsf(d)) code++;
        for (int j = 0; j < 4; j++) block[j] = (uint8_t)(code + block[4 + j] % 3 - 1);
    } else if (type == TYPE_FP4) {
        store_u32(block, short_scale_bits(d));
        for (int j = 0; j < 8; j++) block[4 + j] %= FP8_NAN;
    } else if (type == TYPE_INT4 || type == TYPE_INT4_32) {
        store_u32(block, short_scale_bits(d) | (6 + block[4] % 4U));
    } else if (type == TYPE_IQ1_M) {
        uint16_t bits = f16_from_f32_saturated(d);
        for (int k = 0; k < 4; k++)
            block[49 + 2 * k] = (uint8_t)((block[49 + 2 * k] & 15) | bits >> 4 * k << 4);
    } else {
        store_u16(block + type_info(type)->d_at, f16_from_f32_saturated(d));
    }
}

struct moments {
    float mean, mean_square;
};

static struct moments measure(enum tensor_type type, uint8_t *block, float d, float m) {
    const struct type_info *info = type_info(type);
    set_scale_factor(type, block, d);
    if (info->m_at > 0) store_u16(block + info->m_at, f16_from_f32_saturated(m));
    float values[MAX_BLOCK_VALUES], sum = 0, squares = 0;
    type_decode(type, block, 1, values);
    for (int i = 0; i < info->block_values; i++) {
        sum += values[i];
        squares += values[i] * values[i];
    }
    return (struct moments){sum / (float)info->block_values, squares / (float)info->block_values};
}

static void randomize_block(enum tensor_type type, uint64_t key, float scale, uint8_t *block) {
    const struct type_info *info = type_info(type);
    for (int i = 0; i < info->block_bytes; i += 8) {
        uint64_t bits = random_bits(key, (uint64_t)i);
        memcpy(block + i, &bits, (size_t)MIN(8, info->block_bytes - i));
    }
    /* The offsets, if there are any, cancel the block's mean. Otherwise the random sign does so over a row.
     */
    float offset_mean = info->m_at > 0 ? measure(type, block, 0, 1).mean : 0;
    float m_over_d = offset_mean == 0 ? 0 : -measure(type, block, 1, 0).mean / offset_mean;
    float deviation = sqrtf(measure(type, block, 1, m_over_d).mean_square);
    float d = deviation == 0 ? 0 : scale / deviation * (float)(0.75 + 0.5 * random_unit(key, 1));
    if (random_bits(key, 2) & 1) d = -d;
    set_scale_factor(type, block, d);
    if (info->m_at > 0) store_u16(block + info->m_at, f16_from_f32_saturated(d * m_over_d));
}

/* Normal values, as in a real file, under one scale for all blocks, as fp8 math needs. */
static void randomize_fp8(uint64_t key, float scale, uint8_t *block) {
    static const float CODE_DEVIATION = 100;
    store_u32(block, short_scale_bits(scale / CODE_DEVIATION));
    for (int i = 0; i < FP8_BLOCK; i++)
        block[4 + i] = fp8_from_f32(CODE_DEVIATION * random_normal(key, (uint64_t)i));
}

void type_randomize(enum tensor_type type, uint64_t seed, float scale, size_t n_blocks, uint8_t *blocks) {
    size_t block_bytes = (size_t)type_info(type)->block_bytes;
    for (size_t i = 0; i < n_blocks; i++, blocks += block_bytes) {
        if (type == TYPE_FP8) randomize_fp8(random_bits(seed, i), scale, blocks);
        if (type_has_integers(type)) randomize_block(type, random_bits(seed, i), scale, blocks);
        if (!type_is_float(type)) continue;
        float value = scale * random_normal(seed, i);
        if (type == TYPE_F32)
            memcpy(blocks, &value, sizeof value);
        else
            store_u16(blocks, type == TYPE_F16 ? f16_from_f32(value) : bf16_from_f32(value));
    }
}
