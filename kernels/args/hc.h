/* The arguments of the kernels for hyper-connections and the n-gram embedding. */
#ifndef IDEM_KERNELS_ARGS_HC_H
#define IDEM_KERNELS_ARGS_HC_H

#include "args/batch.h"

enum { HC_THREADS = 128, HC_WAVES = HC_THREADS / WAVE };

struct hc_args {
    float *streams;
    const float *x, *low, *weight;
    const h16 *delta;
    h16 *out;
    uint8_t *saturated;
    int32_t width, rank, low_stride;
    float epsilon;
};

struct shares_args {
    const float *shares;
    float *sums;
    int32_t n_rows, stride;
};

enum { PLE_SUMS = 4 }; /* that a block of ple_gate reduces */

struct ple_args {
    struct batch_info batch;
    h16 *in;
    float *streams;
    const float *key_norm, *query_norm, *conv_norm, *conv;
    uint8_t *states;
    uint64_t slot_bytes;
    int32_t width, n_taps, dilation;
    float epsilon;
};

#endif
