/* What differs between generations of cards: a table for each, from which the launchers take their kernels
 * and limits. A new generation needs its kernels and a table in kernel_set.c. */
#ifndef IDEM_BACKEND_GPU_KERNEL_SET_H
#define IDEM_BACKEND_GPU_KERNEL_SET_H

#include "args/grouped.h"
#include "backend/gpu/device/card.h"

struct gpu;
struct matrix;
struct packed_part;

/* A tiling of portable/gemm/gemm.c. */
struct gemm_tile {
    enum kernel kernel;
    int rows, cols, depth, n_stages, threads;
};

/* The range of stages that a kernel's pipeline can have. One means that the next waits in registers. */
struct stage_range {
    int least, most;
};

struct kernel_set {
    const char *name; /* in the fingerprint */
    bool uses_pdl;    /* programmatic dependent launch: a kernel may start while the one before still runs */
    bool has_bf16, has_packed_bf16, has_fp8;
    bool prefers_int8;     /* for quantized weights */
    bool has_inexact_sums; /* as in struct backend */
    int products_a_byte;   /* the same; for a card that has not run idem, from its peak rates */
    const char *notice;

    /* Products. Constant weights are not the work of a kernel that may still be running. */
    void (*gemm)(struct gpu *gpu, const struct gemm_args *args, bool weights_are_constant);
    const struct gemm_tile *gemm_tiles; /* narrow, medium and wide, if `gemm` is the portable one */
    /* Unless NULL, a product with packed weights for up to quant_gemm_rows. False if it cannot take the
     * matrix. */
    bool (*quant_gemm)(struct gpu *gpu, const struct matrix *matrix, const h16 *in, struct product_out out);
    int quant_gemm_rows;
    int gemv_min_rows; /* of a tile */
    int gemv_stages, gemv_deep_stages;
    bool shares_factors; /* gemv's loaders work them out for the multipliers */
    struct stage_range int8_stages;
    int int8_tiles;       /* of rows, in a block */
    int int8_held_pieces; /* of the input, that a lane can keep in registers; 0 if none does */

    /* The portable grouped product, and the one for routed experts, which may be the same. */
    struct stage_range grouped_stages;
    int grouped_rows;
    int (*expert_rows)(const struct gpu *gpu, const struct packed_part *first,
                       const struct packed_part *second, int n_rows);
    int expert_row_step;
    void (*multiply_experts)(struct gpu *gpu, struct grouped_args args, const struct packed_part *first,
                             const struct packed_part *second);

    /* Mixers. These launches lack their grids. */
    struct launch gdn_scan;
    bool scan_gates;                                            /* so that gdn_gate is not needed */
    bool has_mix;                                               /* hopper_mix */
    struct launch (*attention)(int head_size, bool reads_int8); /* it may be NO_KERNEL */
    int segment_keys, sparse_segment_keys;                      /* these decide the order of sums */
    int sparse_shared_bytes;
    struct launch tower_attention;
    bool turns_tower_keys; /* as in tower_heads_args */
};

struct kernel_set kernel_set_for(const struct card *card, idem_kernels choice);

#endif
