/* The arguments of the kernels that take one row at a time. */
#ifndef IDEM_KERNELS_ARGS_ROWWISE_H
#define IDEM_KERNELS_ARGS_ROWWISE_H

#include "args/fp8_rows.h"

enum { ROW_THREADS = 256 };

struct norm_args {
    float *x;
    const h16 *delta;
    const float *weight;
    h16 *out;
    uint8_t *saturated;
    int32_t width;
    float epsilon;
    struct fp8_rows twin;
};

struct embed_args {
    const h16 *table;
    const int32_t *tokens;
    float *x;
    int32_t width;
    int32_t padding;
};

struct gather_rows_args {
    const h16 *from;
    const int32_t *rows;
    h16 *to;
    int64_t width;
};

#endif
