/* Choosing the tiles of the portable product with 16-bit weights. The choice decides speed only, never a bit.
 */

#include "backend/gpu/weights/matrix.h"

static const struct portable_tile {
    const char *kernel;
    int rows, cols, depth, n_stages, threads;
} PORTABLE_TILES[] = {
    {"gemm:gemm_narrow", GEMM_NARROW},
    {"gemm:gemm_medium", GEMM_MEDIUM},
    {"gemm:gemm_wide", GEMM_WIDE},
};

static const struct portable_tile RDNA_TILES[] = {
    {"gemm:gemm_narrow", RDNA_GEMM_NARROW},
    {"gemm:gemm_medium", RDNA_GEMM_MEDIUM},
    {"gemm:gemm_wide", RDNA_GEMM_WIDE},
};

static int count_tiles(const struct gemm_args *args, int rows, int cols) {
    return CEIL_DIV(args->out.n_rows, rows) * CEIL_DIV(args->n_weight_rows, cols);
}

static void launch_portable(struct gpu *gpu, const struct gemm_args *args, const struct portable_tile *tile) {
    struct launch launch = {
        .kernel = tile->kernel,
        .grid_x = count_tiles(args, tile->rows, tile->cols),
        .threads = tile->threads,
        .shared_bytes = tile->n_stages * (tile->rows + tile->cols) * tile->depth * (int)sizeof(h16),
    };
    card_launch(&gpu->card, launch, args);
}

static const struct portable_tile *choose_portable(const struct gpu *gpu, const struct gemm_args *args) {
    const struct portable_tile *narrow = gpu->card.rdna ? RDNA_TILES : PORTABLE_TILES;
    const struct portable_tile *medium = narrow + 1, *wide = narrow + 2;
    if (args->out.n_rows <= 2 * narrow->rows) return narrow;
    bool fills_card = 2 * count_tiles(args, wide->rows, wide->cols) > gpu->card.n_processors;
    return fills_card && args->out.n_rows > medium->rows ? wide : medium;
}

void gpu_portable_gemm(struct gpu *gpu, const struct gemm_args *args) {
    launch_portable(gpu, args, choose_portable(gpu, args));
}
