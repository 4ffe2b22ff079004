/* A read-only view of a matrix of weights in host memory. */
#ifndef IDEM_FORMATS_TENSOR_H
#define IDEM_FORMATS_TENSOR_H

#include "base/random.h"
#include "formats/quant/types.h"

struct tensor {
    enum tensor_type type;
    int n_rows, n_cols;  /* outputs, inputs */
    const uint8_t *data; /* rows end to end, with no alignment; NULL for a tensor that the model lacks */
    /* A random tensor is never stored. With n_windows above zero, `data` is a small pool of random blocks,
     * and each row is the window of it that starts at a block chosen by `seed`, below n_windows. */
    uint32_t n_windows;
    uint64_t seed;
};

static inline size_t tensor_row_bytes(const struct tensor *tensor) {
    return type_bytes(tensor->type, (size_t)tensor->n_cols);
}

static inline size_t tensor_bytes(const struct tensor *tensor) {
    return (size_t)tensor->n_rows * tensor_row_bytes(tensor);
}

static inline const uint8_t *tensor_row(const struct tensor *tensor, int row) {
    if (!tensor->n_windows) return tensor->data + (size_t)row * tensor_row_bytes(tensor);
    size_t block = random_bits(tensor->seed, (uint64_t)row) % tensor->n_windows;
    return tensor->data + block * (size_t)type_info(tensor->type)->block_bytes;
}

static inline void tensor_decode_row(const struct tensor *tensor, int row, float *values) {
    const struct type_info *info = type_info(tensor->type);
    type_decode(tensor->type, tensor_row(tensor, row), (size_t)(tensor->n_cols / info->block_values), values);
}

#endif
