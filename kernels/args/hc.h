/* The arguments of the kernels for hyper-connections and the n-gram embedding. */
#ifndef IDEM_KERNELS_ARGS_HC_H
#define IDEM_KERNELS_ARGS_HC_H

#include "args/fp8_rows.h"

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

/* Hopper's mix is for one rank, since a row's activations fill its registers. */
enum { MIX_RANK = 320, MIX_COLS = 64, MIX_THREADS = HC_WIDTH * MIX_COLS, MIX_TILE_ROWS = 64 };

struct mix_args {
    const float *low;
    h16 *activated; /* scratch */
    const uint8_t *gates;
    const h16 *streams;
    h16 *out;
    struct fp8_rows twin;
    uint8_t *saturated;
    int32_t type, n_rows, width, low_stride;
};

/* It is aligned by hand. */
struct mix_shared {
    alignas(1024)
        h16 weights[2][MIX_RANK / 64][HC_WIDTH * MIX_COLS / 2][64]; /* [half of the outputs][panel][line] */
    float ranges[2][2][MIX_TILE_ROWS / 2][4];                       /* [warpgroup][mailbox][quad of lanes] */
    uint64_t received[2][2];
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
