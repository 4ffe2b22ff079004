/* The arguments of the kernel that makes the draft layer's input. */
#ifndef IDEM_KERNELS_ARGS_DRAFT_H
#define IDEM_KERNELS_ARGS_DRAFT_H

#include "args/batch.h"

enum { PAIR_THREADS = 256, PAIR_WAVES = PAIR_THREADS / WAVE };

struct pair_args {
    struct batch_info batch;
    const float *embeddings; /* [row][width] */
    const void *hidden;      /* f32 with several streams, and else h16: [row][n_streams * width]; or NULL */
    const float *token_norm, *hidden_norm;
    h16 *out;        /* [row][stream][2][width] */
    uint8_t *states; /* NULL if a row takes its own hidden row */
    uint64_t slot_bytes;
    int32_t width, n_streams;
    float epsilon;
    int32_t padding;
};

#endif
