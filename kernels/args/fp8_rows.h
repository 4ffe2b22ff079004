/* Activations as fp8 math multiplies them (args/fp8.h). */
#ifndef IDEM_KERNELS_ARGS_FP8_ROWS_H
#define IDEM_KERNELS_ARGS_FP8_ROWS_H

#include "args/batch.h"

struct fp8_rows {
    uint8_t *codes; /* [block of columns][height][FP8_BLOCK]; NULL if none are wanted */
    float *scales;  /* [block of columns][height] */
    int64_t height; /* the rows, rounded up to whole tiles */
};

#endif
