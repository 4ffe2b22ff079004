/* The arguments of the products with 16-bit weights. */
#ifndef IDEM_KERNELS_ARGS_GEMM_H
#define IDEM_KERNELS_ARGS_GEMM_H

#include "args/batch.h"

struct product_out {
    void *values; /* h16, or f32 if is_f32 */
    uint8_t *saturated;
    int32_t n_rows, n_outputs, stride;
    int32_t is_f32;
    int32_t swiglu; /* weight rows alternate: TILE of the gate, then the same TILE of up */
    int32_t padding;
};

struct gemm_args {
    const h16 *in;      /* [n_rows][stride] */
    const h16 *weights; /* [n_weight_rows][stride] */
    struct product_out out;
    int32_t n_weight_rows, n_cols, stride;
    int32_t padding;
};

/* A wave passes its results through this many bytes of shared memory, to store whole sectors. */
enum { STORE_COLS = 32, STORE_BYTES = TILE * (STORE_COLS + SHARED_PAD) * 2 };

/* Portable tiles: rows, weight rows, depth of a stage (whole lines of 128 bytes), stages, threads. */
#define GEMM_NARROW 16, 32, 128, 7, 128
#define GEMM_MEDIUM 64, 64, 64, 6, 128
#define GEMM_WIDE 128, 256, 64, 2, 256
/* On AMD the next stage waits in registers. */
#define RDNA_GEMM_NARROW 16, 32, 256, 1, 128
#define RDNA_GEMM_MEDIUM 64, 64, 64, 1, 128
#define RDNA_GEMM_WIDE 128, 256, 64, 1, 256

/* Hopper's product has a left operand, which a tile takes in multiples of 64 rows, and a right one, which it
 * takes in multiples of 16. Either may be the input. A stage is one or more panels. A panel is 64 deep, one
 * swizzled 128-byte line for each row: the left's, padded to a multiple of 8, then the right's. */
enum { HOPPER_DEPTH = 64, HOPPER_LINE_BYTES = 2 * HOPPER_DEPTH, HOPPER_MAX_STAGES = 16 };

/* An order of weights, which gives the row that a line holds and also the line of a row. With such weights on
 * the right, a lane has the sums of 8 adjacent outputs. */
ANYWHERE int line_row(int line) { return (line & ~30) | (line & 6) << 2 | (line & 24) >> 2; }

/* Left rows of a tile, and the most right rows for which its sums fit the registers. */
#define HOPPER_64 64, 256
#define HOPPER_128 128, 256
#define HOPPER_192 192, 192
#define HOPPER_256 256, 192

struct tensor_map {
    alignas(64) uint64_t opaque[16];
};

struct hopper_operand {
    struct tensor_map map; /* a box is what a panel holds of it */
    int32_t n_rows;        /* weights: rounded up to whole strips */
    int32_t tile_rows;     /* a SwiGLU's weights: a multiple of 32 */
    int32_t box_rows;      /* a tile's, or fewer if there are no more */
    int32_t cluster_tiles; /* different tiles of it in one cluster */
    int32_t n_clusters;    /* that it takes to cover its rows */
    int32_t is_constant;   /* no kernel that may still be running wrote it */
};

struct hopper_gemm_args {
    struct hopper_operand left, right;
    struct product_out out;
    int32_t weights_are_left;
    int32_t band; /* as place_tile takes it */
    int32_t n_steps, n_stages, n_panels, panel_bytes;
};

/* After the stages come STORE_BYTES for each wave that multiplies, then barriers. The start is aligned by
 * hand. */
enum { HOPPER_SHARED_EXTRA = 2 * HOPPER_MAX_STAGES * 8 + 1024 };

#endif
