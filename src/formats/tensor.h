/* A read-only view of a matrix of weights in host memory. */
#ifndef IDEM_FORMATS_TENSOR_H
#define IDEM_FORMATS_TENSOR_H

#include "base/random.h"
#include "formats/split.h"

struct tensor {
    enum tensor_type type;
    int n_rows, n_cols;  /* outputs, inputs */
    const uint8_t *data; /* rows end to end, with no alignment; NULL for a tensor that the model lacks */
    /* A random tensor is never stored. With n_windows above zero, `data` is a small pool of random blocks,
     * and each row is the window of it that starts at a block chosen by `seed`, below n_windows. */
    uint32_t n_windows;
    uint64_t seed;
    /* Unless NULL, the rows are not at `data`, but are read from this, from first_row on. */
    const struct split_matrix *split;
    int first_row;
};

static inline size_t tensor_row_bytes(const struct tensor *tensor) {
    return type_bytes(tensor->type, (size_t)tensor->n_cols);
}

static inline size_t tensor_bytes(const struct tensor *tensor) {
    return (size_t)tensor->n_rows * tensor_row_bytes(tensor);
}

/* Not of a split tensor. */
static inline const uint8_t *tensor_row(const struct tensor *tensor, int row) {
    if (!tensor->n_windows) return tensor->data + (size_t)row * tensor_row_bytes(tensor);
    size_t block = random_bits(tensor->seed, (uint64_t)row) % tensor->n_windows;
    return tensor->data + block * (size_t)type_info(tensor->type)->block_bytes;
}

/* Where it lies, or else in `room`. A transposed tensor is quickest read down some rows, then across. */
static inline const uint8_t *tensor_block(const struct tensor *tensor, int row, int index,
                                          uint8_t room[MAX_BLOCK_BYTES]) {
    if (!tensor->split) return tensor_row(tensor, row) + (size_t)index * type_info(tensor->type)->block_bytes;
    split_read_block(tensor->split, tensor->first_row + row, index, room);
    return room;
}

void tensor_copy_row(const struct tensor *tensor, int row, uint8_t *to);
void tensor_decode_row(const struct tensor *tensor, int row, float *values);

/* In fp8 math a weight is a code, times a scale of its FP8_BLOCK x FP8_BLOCK, times one of its row. One of
 * the two scales is 1. FP8 weights keep their values, and floats are quantized with a scale for each row. */
bool tensor_suits_fp8(const struct tensor *tensor);
bool tensor_has_row_scales(const struct tensor *tensor);
float tensor_row_scale(const struct tensor *tensor, int row);
/* Returns the block's scale. */
float tensor_fp8_block(const struct tensor *tensor, int row, int index, float row_scale,
                       uint8_t codes[FP8_BLOCK]);

#endif
