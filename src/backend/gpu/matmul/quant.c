/* Shaping the blocks of a product that reads quantized weights directly
 * (kernels/portable/quant/quant_gemm.h). */
#include "backend/gpu/weights/matrix.h"

/* What a vendor's kernels can take. */
struct strip_limits {
    int min_stages, max_stages, int8_tiles;
};

static const struct strip_limits NVIDIA_LIMITS = {2, 3, INT8_MAX_TILES},
                                 RDNA_LIMITS = {1, 1, RDNA_INT8_TILES};

/* Lists the parts, and returns the bytes of shared memory that their codebooks take. */
static int list_parts(const struct matrix *matrix, unsigned parts, struct strip_args *args) {
    int grid_bytes = 0;
    for (int i = 0; i < matrix->n_parts; i++) {
        if (!(parts >> i & 1)) continue;
        int type = matrix->parts[i].type, k_tile_bytes = (int)block_strip_bytes(type, K_TILE);
        struct strip_part *part = &args->parts[args->n_parts++];
        *part = (struct strip_part){
            .strips = matrix->data + matrix->parts[i].offset,
            .type = type,
            .n_rows = matrix->parts[i].n_rows,
            .first_output = matrix->parts[i].first_output,
            .k_tile_bytes = k_tile_bytes,
            .slot_bytes = k_tile_bytes,
            .grid_offset = matrix->swiglu ? grid_bytes : 0, /* otherwise a block has only one part */
            .grid_bytes = block_type(type).grid_bytes,
        };
        grid_bytes = MAX(grid_bytes, part->grid_offset + part->grid_bytes);
    }
    if (matrix->swiglu)
        args->parts[0].slot_bytes = args->parts[1].slot_bytes =
            MAX(args->parts[0].k_tile_bytes, args->parts[1].k_tile_bytes);
    return grid_bytes;
}

/* Gives each part up to n_waves waves a block, within weight_bytes a stage. Returns the number of blocks. */
static int deal_strips(struct strip_args *args, int n_waves, int weight_bytes) {
    int n_blocks = 0, together = args->out.swiglu ? 2 : 1;
    for (int i = 0; i < args->n_parts; i++) {
        struct strip_part *part = &args->parts[i];
        part->n_waves = MIN(n_waves, weight_bytes / part->slot_bytes) / together * together;
        part->first_block = args->out.swiglu ? 0 : n_blocks;
        n_blocks = part->first_block + CEIL_DIV(CEIL_DIV(part->n_rows, TILE) * together, part->n_waves);
    }
    return n_blocks;
}

/* The waves a block, up to `most`, with which the card ends soonest. A processor runs one block at a time,
 * four of its waves at once, and a block has a fixed cost of about two waves' work. */
static int choose_waves(const struct gpu *gpu, struct strip_args *args, int most, int weight_bytes,
                        int grid_y) {
    int best = 2, best_cost = INT32_MAX;
    for (int n_waves = 2; n_waves <= most; n_waves++) {
        int n_rounds = CEIL_DIV(deal_strips(args, n_waves, weight_bytes) * grid_y, gpu->card.n_processors);
        int cost = n_rounds * (n_waves + ROUND_UP(n_waves, 4) + 4);
        if (cost >= best_cost) continue;
        best = n_waves;
        best_cost = cost;
    }
    return best;
}

void gpu_multiply_strips(struct gpu *gpu, const struct matrix *matrix, unsigned parts, const void *in,
                         bool int8, struct product_out out) {
    struct strip_args args = {.in = in, .out = out, .n_cols = matrix->n_cols};
    int grid_bytes = list_parts(matrix, parts, &args), room = gpu->card.shared_bytes - grid_bytes;
    if (args.n_parts == 0) return;
    int tile_bytes = int8 ? sizeof(struct int8_k_tile) : sizeof(struct h16_k_tile), widest = 0;
    for (int i = 0; i < args.n_parts; i++) widest = MAX(widest, args.parts[i].slot_bytes);

    struct strip_limits limits = gpu->card.rdna ? RDNA_LIMITS : NVIDIA_LIMITS;
    int step = int8 ? INT8_TILE_STEP : 1;
    args.n_tiles =
        MIN(ROUND_UP(CEIL_DIV(out.n_rows, TILE), step), int8 ? limits.int8_tiles : DECODE_MAX_TILES);
    while (args.n_tiles > step &&
           limits.min_stages * (args.n_tiles * tile_bytes + STRIP_MIN_WAVES * widest) > room)
        args.n_tiles -= step;
    int in_bytes = args.in_bytes = args.n_tiles * tile_bytes,
        grid_y = CEIL_DIV(out.n_rows, args.n_tiles * TILE);
    /* With few rows the product waits for memory, and needs a third stage more than it needs more waves. */
    bool deep = !int8 && limits.max_stages * (in_bytes + STRIP_MIN_WAVES * widest) <= room;
    int weight_bytes = room / (deep ? limits.max_stages : limits.min_stages) - in_bytes;
    int n_waves = choose_waves(gpu, &args, STRIP_MAX_WAVES, weight_bytes, grid_y);
    int n_blocks = deal_strips(&args, n_waves, weight_bytes);

    for (int i = 0; i < args.n_parts; i++)
        args.stage_bytes = MAX(args.stage_bytes, in_bytes + args.parts[i].n_waves * args.parts[i].slot_bytes);
    args.n_stages = MIN(room / args.stage_bytes, limits.max_stages);
    if (gpu->card.rdna && int8) n_waves = MAX(n_waves, CEIL_DIV(in_bytes, RDNA_HELD_INPUT * WAVE * PIECE));
    args.n_threads = ROUND_UP(MAX(n_waves, STRIP_MIN_WAVES), 2) * WAVE;
    struct launch launch = {int8 ? "quant_gemm_int8:quant_gemm_int8" : "quant_gemm_h16:quant_gemm_h16",
                            n_blocks, grid_y, args.n_threads,
                            .shared_bytes = args.n_stages * args.stage_bytes + grid_bytes};
    card_launch(&gpu->card, launch, &args);
}
