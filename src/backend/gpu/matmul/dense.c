/* Choosing the tiles of the portable product with 16-bit weights. The choice decides speed only, never a bit.
 */

#include "backend/gpu/weights/matrix.h"

static int count_tiles(const struct gemm_args *args, int rows, int cols) {
    return CEIL_DIV(args->out.n_rows, rows) * CEIL_DIV(args->n_weight_rows, cols);
}

static void launch_portable(struct gpu *gpu, const struct gemm_args *args, const struct gemm_tile *tile) {
    struct launch launch = {
        .kernel = tile->kernel,
        .grid_x = count_tiles(args, tile->rows, tile->cols),
        .threads = tile->threads,
        .shared_bytes = tile->n_stages * (tile->rows + tile->cols) * tile->depth * (int)sizeof(h16),
    };
    card_launch(&gpu->card, launch, args, sizeof *args);
}

static const struct gemm_tile *choose_portable(const struct gpu *gpu, const struct gemm_args *args) {
    const struct gemm_tile *narrow = gpu->set.gemm_tiles;
    const struct gemm_tile *medium = narrow + 1, *wide = narrow + 2;
    if (args->out.n_rows <= 2 * narrow->rows) return narrow;
    bool fills_card = 2 * count_tiles(args, wide->rows, wide->cols) > gpu->card.n_processors;
    return fills_card && args->out.n_rows > medium->rows ? wide : medium;
}

void gpu_portable_gemm(struct gpu *gpu, const struct gemm_args *args, bool weights_are_constant) {
    (void)weights_are_constant;
    launch_portable(gpu, args, choose_portable(gpu, args));
}
