/* Shaping the blocks of the product in int8 math (kernels/portable/quant/quant_gemm_int8.c). */
#include "backend/gpu/weights/matrix.h"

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

static void quantize_input(struct gpu *gpu, const h16 *in, int n_rows, int n_cols) {
    struct quantize_args args = {in, (struct int8_k_tile *)gpu->scratch, n_rows, n_cols};
    struct launch launch = {KERNEL_quantize_rows, CEIL_DIV(n_cols, K_TILE), CEIL_DIV(n_rows, TILE),
                            .threads = K_TILE};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

void gpu_multiply_int8(struct gpu *gpu, const struct matrix *matrix, unsigned parts, const h16 *in,
                       struct product_out out) {
    const struct kernel_set *set = &gpu->set;
    quantize_input(gpu, in, out.n_rows, matrix->n_cols);
    struct strip_args args = {
        .in = (const struct int8_k_tile *)gpu->scratch, .out = out, .n_cols = matrix->n_cols};
    int room = gpu->card.shared_bytes - list_parts(matrix, parts, &args);
    int grid_bytes = gpu->card.shared_bytes - room, tile_bytes = sizeof(struct int8_k_tile), widest = 0;
    for (int i = 0; i < args.n_parts; i++) widest = MAX(widest, args.parts[i].slot_bytes);

    args.n_tiles = MIN(ROUND_UP(CEIL_DIV(out.n_rows, TILE), INT8_TILE_STEP), set->int8_tiles);
    while (args.n_tiles > INT8_TILE_STEP &&
           set->int8_stages.least * (args.n_tiles * tile_bytes + STRIP_MIN_WAVES * widest) > room)
        args.n_tiles -= INT8_TILE_STEP;
    args.in_bytes = args.n_tiles * tile_bytes;
    int grid_y = CEIL_DIV(out.n_rows, args.n_tiles * TILE);
    int weight_bytes = room / set->int8_stages.least - args.in_bytes;
    int n_waves = choose_waves(gpu, &args, STRIP_MAX_WAVES, weight_bytes, grid_y);
    int n_blocks = deal_strips(&args, n_waves, weight_bytes);

    for (int i = 0; i < args.n_parts; i++)
        args.stage_bytes =
            MAX(args.stage_bytes, args.in_bytes + args.parts[i].n_waves * args.parts[i].slot_bytes);
    args.n_stages = MIN(room / args.stage_bytes, set->int8_stages.most);
    if (set->int8_held_pieces)
        n_waves = MAX(n_waves, CEIL_DIV(args.in_bytes, set->int8_held_pieces * WAVE * PIECE));
    args.n_threads = ROUND_UP(MAX(n_waves, STRIP_MIN_WAVES), 2) * WAVE;
    struct launch launch = {KERNEL_quant_gemm_int8, n_blocks, grid_y, args.n_threads,
                            .shared_bytes = args.n_stages * args.stage_bytes + grid_bytes};
    card_launch(&gpu->card, launch, &args, sizeof args);
}
