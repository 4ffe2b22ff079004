/* The arguments of the kernels that take one row at a time. */
#ifndef IDEM_KERNELS_ARGS_ROWWISE_H
#define IDEM_KERNELS_ARGS_ROWWISE_H

#include "args/batch.h"
#include "args/summary.h"

enum { ROW_THREADS = 256 };

struct norm_args {
    float *x;
    const h16 *delta;
    const float *weight;
    h16 *out;
    uint8_t *saturated;
    int32_t width;
    float epsilon;
};

struct embed_args {
    const h16 *table;
    const int32_t *tokens;
    float *x;
    int32_t width;
};

enum { SUMMARY_THREADS = 1024 };

struct summarize_args {
    const float *logits;
    const int32_t *targets;
    struct logit_summary *summaries;
    int32_t stride, n_vocab, n_top;
};

#endif
