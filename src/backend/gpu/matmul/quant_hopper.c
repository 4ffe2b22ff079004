/* Shaping Hopper's product with quantized weights (kernels/hopper/hopper_quant_gemm.cu). It decides speed
 * only. */
#include <math.h>
#include <string.h>

#include "args/quant_wgmma.h"
#include "backend/gpu/weights/matrix.h"

enum { ALIGNMENT = 1024, MIN_SLOTS = 2, MIN_STAGES = 3, GOOD_STAGES = 4 };

/* On an H200 a block takes K_TILE_NS for a K tile, and its tile's group_ns more for each warpgroup. */
enum { K_TILE_NS = 170 };

static const struct tile {
    enum kernel kernel;
    int rows, most_groups, group_ns;
} TILES[] = {
    {KERNEL_hopper_quant_gemm_32, 32, WGMMA_MAX_GROUPS, 440},
    {KERNEL_hopper_quant_gemm_64, 64, WGMMA_MAX_GROUPS, 510},
    {KERNEL_hopper_quant_gemm_128, 128, WGMMA_MAX_GROUPS, 735},
    {KERNEL_hopper_quant_gemm_256, 256, WGMMA_TALL_GROUPS, 1230},
};

/* The kernel stores whole runs of 16 bytes, and takes whole K tiles. The waves of a warpgroup must issue the
 * very same wgmma, so they cannot take a gate and an up of different types. */
static bool is_regular(const struct matrix *matrix, const struct product_out *out) {
    for (int i = 0; i < matrix->n_parts; i++)
        if (matrix->parts[i].first_output % WIDTH_MULTIPLE) return false;
    if (matrix->swiglu && (out->is_f32 || matrix->parts[0].type != matrix->parts[1].type)) return false;
    return matrix->n_cols % K_TILE == 0;
}

static void list_parts(const struct matrix *matrix, struct wgmma_args *args) {
    int factor_bytes = 0;
    args->ring_offset = sizeof(struct wgmma_shared);
    for (int i = 0; i < matrix->n_parts; i++) {
        int type = matrix->parts[i].type, n_strips = CEIL_DIV(matrix->parts[i].n_rows, TILE);
        struct wgmma_part *part = &args->parts[i];
        *part = (struct wgmma_part){.strips = matrix->data + matrix->parts[i].offset,
                                    .type = type,
                                    .n_rows = matrix->parts[i].n_rows,
                                    .first_output = matrix->parts[i].first_output,
                                    .first_group = matrix->swiglu ? 0 : args->n_all_groups,
                                    .grid_offset = args->ring_offset,
                                    .grid_bytes = block_type(type).grid_bytes};
        args->n_all_groups =
            part->first_group + CEIL_DIV(n_strips * (matrix->swiglu ? 2 : 1), WGMMA_GROUP_STRIPS);
        args->ring_offset += part->grid_bytes;
        args->slot_bytes = MAX(args->slot_bytes, (int)block_strip_bytes(type, K_TILE));
        factor_bytes = MAX(factor_bytes, factor_words(type) * GEMV_FACTOR_BYTES);
    }
    args->n_parts = matrix->n_parts;
    args->ring_bytes = factor_bytes;
}

static int rings_end(const struct wgmma_args *args) {
    return args->ring_offset + args->n_groups * WGMMA_GROUP_STRIPS * args->ring_bytes + ALIGNMENT;
}

/* Shares the memory out between the rings of weights and the stages of input. Their ring_bytes were the
 * factors' alone. */
static void share_memory(const struct gpu *gpu, struct wgmma_args *args, int stage_bytes) {
    int room = gpu->card.shared_bytes - rings_end(args) - GOOD_STAGES * stage_bytes;
    int n_slots = room / (args->n_groups * WGMMA_GROUP_STRIPS * args->slot_bytes);
    args->n_slots = MIN(MAX(n_slots, MIN_SLOTS), WGMMA_MAX_SLOTS);
    args->ring_bytes += args->n_slots * args->slot_bytes;
    args->n_stages = MIN((gpu->card.shared_bytes - rings_end(args)) / stage_bytes, WGMMA_MAX_STAGES);
}

static int count_blocks(const struct wgmma_args *args) {
    return CEIL_DIV(args->n_all_groups, args->n_groups) * args->n_row_tiles;
}

bool gpu_hopper_quant_gemm(struct gpu *gpu, const struct matrix *matrix, const h16 *in,
                           struct product_out out) {
    if (!is_regular(matrix, &out)) return false;
    struct wgmma_args listed, args, best;
    memset(&listed, 0, sizeof listed); /* its padding too */
    listed.out = out;
    listed.n_cols = matrix->n_cols;
    list_parts(matrix, &listed);
    const struct tile *best_tile = NULL;
    int least = INT32_MAX;
    for (const struct tile *tile = TILES; tile < TILES + COUNT_OF(TILES); tile++) {
        for (int n_groups = 1; n_groups <= tile->most_groups; n_groups++) {
            memcpy(&args, &listed, sizeof args);
            args.n_groups = n_groups;
            args.n_row_tiles = CEIL_DIV(out.n_rows, tile->rows);
            args.box_rows = MIN(out.n_rows, tile->rows);
            share_memory(gpu, &args, wgmma_stage_bytes(tile->rows));
            int ns = CEIL_DIV(count_blocks(&args), gpu->card.n_processors) *
                     (K_TILE_NS + n_groups * tile->group_ns);
            if (args.n_stages < MIN_STAGES || ns >= least) continue;
            least = ns;
            best_tile = tile;
            memcpy(&best, &args, sizeof best);
        }
    }
    if (!best_tile) return false;
    gpu_map_rows(gpu, &best.in, in, out.n_rows, matrix->n_cols, matrix->n_cols, best.box_rows);
    struct launch launch = {best_tile->kernel, count_blocks(&best), .threads = wgmma_threads(best.n_groups),
                            .shared_bytes =
                                rings_end(&best) + best.n_stages * wgmma_stage_bytes(best_tile->rows),
                            .cluster_size = 1};
    card_launch(&gpu->card, launch, &best, sizeof best);
    return true;
}
