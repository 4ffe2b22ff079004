/* The operands and arguments of fp8 math (formats/quant/types.h). Both operands lie in memory as wgmma reads
 * them: a row's FP8_BLOCK codes are one line, whose runs of 16 are exchanged by the row's number. */
#ifndef IDEM_KERNELS_ARGS_FP8_H
#define IDEM_KERNELS_ARGS_FP8_H

#include "args/fp8_rows.h"
#include "args/grouped.h"

/* Weights come in units of 64 rows, in the order of line_row. A unit is a panel of lines for each block of
 * columns, then each panel's scale four times over, then a scale for each row. */
enum { FP8_UNIT_ROWS = 64, FP8_PANEL_BYTES = FP8_UNIT_ROWS * FP8_BLOCK, FP8_SCALE_BYTES = 16 };

ANYWHERE int fp8_scales_at(int n_blocks) { return n_blocks * FP8_PANEL_BYTES; }
ANYWHERE int fp8_row_scales_at(int n_blocks) { return n_blocks * (FP8_PANEL_BYTES + FP8_SCALE_BYTES); }
ANYWHERE int fp8_unit_bytes(int n_blocks) {
    return (fp8_row_scales_at(n_blocks) + FP8_UNIT_ROWS * (int)sizeof(float) + FP8_BLOCK - 1) & -FP8_BLOCK;
}

enum {
    FP8_MANY_ROWS = 128, /* of a tile */
    FP8_MANY_THREADS = 384,
    FP8_MANY_STAGES = 4,
    FP8_FEW_THREADS = 192,
    FP8_MAX_STAGES = 12
};

/* Those of one stage. */
struct fp8_scales {
    alignas(16) float weights[2][FP8_SCALE_BYTES / sizeof(float)];
    float rows[FP8_MANY_ROWS];
};

/* Shared memory starts with this, and then has a struct fp8_scales for each stage. The stages follow, aligned
 * to 1024: panels of weights, and then the rows' lines. */
struct fp8_barriers {
    uint64_t full[FP8_MAX_STAGES], empty[FP8_MAX_STAGES];
};

struct fp8_args {
    struct routing routing; /* if routed, its tiles are those of the rows, and a row of `out` is a pair */
    const uint8_t *const *experts; /* where each one's record lies; NULL unless routed */
    uint64_t units;                /* the address of the first; if routed, within a record */
    struct fp8_rows in;
    struct fp8_rows twin; /* unless its codes are NULL, a SwiGLU writes this in place of `out` */
    h16 *out;
    int32_t n_rows, n_outputs, stride, n_blocks;
    int32_t swiglu; /* all the gate's units come first, and then up's */
    int32_t has_row_scales;
    int32_t padding;
    int32_t n_row_tiles, n_col_tiles; /* for many rows, the first counts clusters */
    int32_t cluster_size;             /* 1 or 2 */
    int32_t n_units;                  /* of a tile: 1 or 2 for few rows, and 2 or 4 for many */
    int32_t n_stages;
};

enum { QUANTIZE_FP8_THREADS = 256 };

struct quantize_fp8_args {
    const h16 *in;
    struct fp8_rows out;
    int32_t n_rows, n_cols;
};

#endif
