/* The arguments of Hopper's product with quantized weights for some tens to some hundreds of rows. */
#ifndef IDEM_KERNELS_ARGS_QUANT_WGMMA_H
#define IDEM_KERNELS_ARGS_QUANT_WGMMA_H

#include "args/gemv.h"

enum {
    WGMMA_GROUP_STRIPS = 4, /* of a warpgroup: one for each wave */
    WGMMA_MAX_GROUPS = 3,
    WGMMA_TALL_GROUPS = 2, /* that have registers for a tile of 256 rows */
    WGMMA_MAX_WAVES = WGMMA_MAX_GROUPS * WGMMA_GROUP_STRIPS,
    WGMMA_STAGE_LINES = 256,
    WGMMA_MAX_STAGES = 6,
    WGMMA_MAX_SLOTS = 4 /* K tiles in a wave's ring of weights */
};

/* A stage of input has as many panels of the tile's rows as fit in its lines, up to a K tile's. */
ANYWHERE int wgmma_stage_panels(int tile_rows) {
    int n_panels = WGMMA_STAGE_LINES / tile_rows;
    return n_panels < K_TILE / HOPPER_DEPTH ? n_panels : K_TILE / HOPPER_DEPTH;
}
ANYWHERE int wgmma_stage_bytes(int tile_rows) {
    return wgmma_stage_panels(tile_rows) * tile_rows * HOPPER_LINE_BYTES;
}

/* One thread feeds the input. It has a warpgroup, which gives its registers to the others. */
ANYWHERE int wgmma_threads(int n_groups) { return (n_groups + 1) * WGMMA_GROUP_STRIPS * WAVE; }

struct wgmma_part {
    const uint8_t *strips;
    int32_t type, n_rows, first_output;
    int32_t first_group; /* warpgroups are numbered through the parts; those of a SwiGLU take both */
    int32_t grid_offset, grid_bytes;
};

/* Shared memory starts with this. The codebooks, the rings and the stages, aligned to 1024, follow. */
struct wgmma_shared {
    uint64_t full[WGMMA_MAX_STAGES], empty[WGMMA_MAX_STAGES];
    uint64_t landed[WGMMA_MAX_WAVES][WGMMA_MAX_SLOTS];
};

struct wgmma_args {
    struct tensor_map in; /* a box is a panel of the tile's rows */
    struct product_out out;
    struct wgmma_part parts[MATRIX_MAX_PARTS];
    int32_t n_parts, n_cols;
    int32_t n_groups, n_all_groups; /* of a block, and of a tile of rows */
    int32_t n_row_tiles, box_rows;
    int32_t ring_offset, ring_bytes; /* a ring is n_slots slots, and then the factors of one */
    int32_t n_slots, slot_bytes;
    int32_t n_stages;
};

#endif
