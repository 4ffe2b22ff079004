#include "formats/tensor.h"

#include "formats/quant/blocks.h"
#include "formats/quant/fp8.h"

void tensor_copy_row(const struct tensor *tensor, int row, uint8_t *to) {
    const struct type_info *info = type_info(tensor->type);
    if (!tensor->split) memcpy(to, tensor_row(tensor, row), tensor_row_bytes(tensor));
    for (int i = 0; tensor->split && i < tensor->n_cols / info->block_values; i++)
        split_read_block(tensor->split, tensor->first_row + row, i, to + (size_t)i * info->block_bytes);
}

void tensor_decode_row(const struct tensor *tensor, int row, float *values) {
    const struct type_info *info = type_info(tensor->type);
    int n_blocks = tensor->n_cols / info->block_values;
    if (!tensor->split) type_decode(tensor->type, tensor_row(tensor, row), (size_t)n_blocks, values);
    for (int i = 0; tensor->split && i < n_blocks; i++) {
        uint8_t block[MAX_BLOCK_BYTES];
        split_read_block(tensor->split, tensor->first_row + row, i, block);
        type_decode(tensor->type, block, 1, values + (size_t)i * info->block_values);
    }
}

/* ---- The weights of fp8 math ---- */

bool tensor_has_row_scales(const struct tensor *tensor) {
    return tensor->type != TYPE_FP8 || (tensor->split && tensor->split->group_rows == 1);
}

bool tensor_suits_fp8(const struct tensor *tensor) {
    const struct split_matrix *split = tensor->split;
    if (tensor->n_rows % FP8_BLOCK || tensor->n_cols % FP8_BLOCK) return false;
    if (tensor->type != TYPE_FP8) return type_is_float(tensor->type);
    if (!split || split->group_rows >= split->n_rows) return true;
    if (split->group_rows == 1) return split->group_cols >= split->n_cols;
    return split->group_rows % FP8_BLOCK == 0 && tensor->first_row % FP8_BLOCK == 0;
}

static void decode_floats(const struct tensor *tensor, int row, int index, float values[FP8_BLOCK]) {
    const uint8_t *first = tensor_row(tensor, row) + type_bytes(tensor->type, (size_t)index * FP8_BLOCK);
    type_decode(tensor->type, first, FP8_BLOCK, values);
}

/* Returns the scale. */
static float copy_codes(const struct tensor *tensor, int row, int index, uint8_t codes[FP8_BLOCK]) {
    uint8_t room[MAX_BLOCK_BYTES];
    const uint8_t *block = tensor_block(tensor, row, index, room);
    memcpy(codes, block + sizeof(float), FP8_BLOCK);
    return f32_from_bits(load_u32(block));
}

float tensor_row_scale(const struct tensor *tensor, int row) {
    uint8_t codes[FP8_BLOCK];
    if (tensor->type == TYPE_FP8)
        return tensor_has_row_scales(tensor) ? copy_codes(tensor, row, 0, codes) : 1;
    uint32_t greatest = f32_to_bits(FP8_LEAST_RANGE); /* as integers, NaN comes after infinity */
    for (int index = 0; index < tensor->n_cols / FP8_BLOCK; index++) {
        float values[FP8_BLOCK];
        decode_floats(tensor, row, index, values);
        for (int i = 0; i < FP8_BLOCK; i++) greatest = MAX(greatest, f32_to_bits(fabsf(values[i])));
    }
    float range = f32_from_bits(greatest);
    return isfinite(range) ? f32_from_bits(short_scale_bits(range / FP8_MAX)) : NAN;
}

float tensor_fp8_block(const struct tensor *tensor, int row, int index, float row_scale,
                       uint8_t codes[FP8_BLOCK]) {
    if (tensor->type == TYPE_FP8) {
        float scale = copy_codes(tensor, row, index, codes);
        return tensor_has_row_scales(tensor) && !isnan(scale) ? 1 : scale;
    }
    float values[FP8_BLOCK];
    decode_floats(tensor, row, index, values);
    for (int i = 0; i < FP8_BLOCK; i++) codes[i] = fp8_from_f32(values[i] / row_scale);
    return 1;
}
