/* The table of types, and a weight's value from its parts. */
#include "formats/quant/types.h"

#include "formats/quant/blocks.h"
#include "formats/quant/fp8.h"

static const struct type_info TYPES[TYPE_ID_LIMIT] = {
    [TYPE_F32] = {"F32", 1, 4, NULL, 0, 0, 0, -1, -1, false},
    [TYPE_F16] = {"F16", 1, 2, NULL, 0, 0, 0, -1, -1, false},
    [TYPE_BF16] = {"BF16", 1, 2, NULL, 0, 0, 0, -1, -1, false},
    [TYPE_Q4_0] = {"Q4_0", 32, 18, unpack_q4_0, 32, -8, 7, 0, -1, false},
    [TYPE_Q4_1] = {"Q4_1", 32, 20, unpack_q4_1, 32, 0, 15, 0, 2, true},
    [TYPE_Q5_0] = {"Q5_0", 32, 22, unpack_q5_0, 32, -16, 15, 0, -1, false},
    [TYPE_Q5_1] = {"Q5_1", 32, 24, unpack_q5_1, 32, 0, 31, 0, 2, true},
    [TYPE_Q8_0] = {"Q8_0", 32, 34, unpack_q8_0, 32, -128, 127, 0, -1, false},
    [TYPE_Q2_0] = {"Q2_0", 64, 18, unpack_q2_0, 32, -1, 2, 0, -1, false},
    [TYPE_Q2_K] = {"Q2_K", 256, 84, unpack_q2_k, 16, 0, 3, 80, 82, true},
    [TYPE_Q3_K] = {"Q3_K", 256, 110, unpack_q3_k, 16, -4, 3, 108, -1, false},
    [TYPE_Q4_K] = {"Q4_K", 256, 144, unpack_q4_k, 32, 0, 15, 0, 2, true},
    [TYPE_Q5_K] = {"Q5_K", 256, 176, unpack_q5_k, 32, 0, 31, 0, 2, true},
    [TYPE_Q6_K] = {"Q6_K", 256, 210, unpack_q6_k, 16, -32, 31, 208, -1, false},
    [TYPE_IQ4_NL] = {"IQ4_NL", 32, 18, unpack_iq4_nl, 32, -127, 113, 0, -1, false},
    [TYPE_IQ4_XS] = {"IQ4_XS", 256, 136, unpack_iq4_xs, 32, -127, 113, 0, -1, false},
    [TYPE_MXFP4] = {"MXFP4", 32, 17, unpack_mxfp4, 32, -12, 12, -1, -1, false},
    [TYPE_NVFP4] = {"NVFP4", 64, 36, unpack_nvfp4, 16, -12, 12, -1, -1, false},
    [TYPE_IQ3_S] = {"IQ3_S", 256, 110, unpack_iq3_s, 32, -15, 15, 0, -1, false},
    [TYPE_IQ3_XXS] = {"IQ3_XXS", 256, 98, unpack_iq3_xxs, 32, -62, 62, 0, -1, false},
    [TYPE_IQ2_S] = {"IQ2_S", 256, 82, unpack_iq2_s, 16, -43, 43, 0, -1, false},
    [TYPE_IQ2_XS] = {"IQ2_XS", 256, 74, unpack_iq2_xs, 16, -43, 43, 0, -1, false},
    [TYPE_IQ2_XXS] = {"IQ2_XXS", 256, 66, unpack_iq2_xxs, 32, -43, 43, 0, -1, false},
    [TYPE_IQ1_S] = {"IQ1_S", 256, 50, unpack_iq1_s, 32, -9, 9, 0, -1, false},
    [TYPE_IQ1_M] = {"IQ1_M", 256, 56, unpack_iq1_m, 16, -9, 9, -1, -1, false},
    [TYPE_FP8] = {"FP8", 128, 132, unpack_fp8, 32, 0, 0, -1, -1, false},
    [TYPE_INT4] = {"INT4", 128, 68, unpack_int4, 32, 0, 15, -1, -1, true},
    [TYPE_INT4_32] = {"INT4_32", 32, 20, unpack_int4_32, 32, 0, 15, -1, -1, true},
    [TYPE_FP4] = {"FP4", 128, 76, unpack_fp4, 16, -12, 12, -1, -1, false},
};

const struct type_info *type_info(uint32_t id) {
    return id < TYPE_ID_LIMIT && TYPES[id].name ? &TYPES[id] : NULL;
}

static void decode_block(const struct type_info *info, const uint8_t *block, float *values) {
    int8_t q[MAX_BLOCK_VALUES];
    float scales[MAX_BLOCK_VALUES / MIN_GROUP_VALUES], offsets[MAX_BLOCK_VALUES / MIN_GROUP_VALUES];
    info->unpack(block, (struct block_parts){q, scales, offsets});
    for (int first = 0; first < info->block_values; first += MIN_GROUP_VALUES) {
        int group = first / info->group_values;
        /* Adding -0 changes nothing, not even a zero's sign. */
        float scale = scales[group], offset = info->has_offsets ? offsets[group] : -0.0f;
        for (int i = 0; i < MIN_GROUP_VALUES; i++) values[first + i] = scale * (float)q[first + i] + offset;
    }
}

static void decode_fp8(const uint8_t *block, float *values) {
    float scale = f32_from_bits(load_u32(block));
    for (int i = 0; i < FP8_BLOCK; i++) values[i] = scale * fp8_value(block[sizeof scale + i]);
}

void type_decode(enum tensor_type type, const uint8_t *blocks, size_t n_blocks, float *values) {
    const struct type_info *info = &TYPES[type];
    if (type == TYPE_F32) {
        memcpy(values, blocks, n_blocks * sizeof *values);
    } else if (type == TYPE_F16) {
        for (size_t i = 0; i < n_blocks; i++) values[i] = load_f16(blocks + 2 * i);
    } else if (type == TYPE_BF16) {
        for (size_t i = 0; i < n_blocks; i++) values[i] = bf16_to_f32(load_u16(blocks + 2 * i));
    } else if (type == TYPE_FP8) {
        for (size_t i = 0; i < n_blocks; i++)
            decode_fp8(blocks + i * info->block_bytes, values + i * FP8_BLOCK);
    } else {
        for (size_t i = 0; i < n_blocks; i++)
            decode_block(info, blocks + i * info->block_bytes, values + i * info->block_values);
    }
}
