/* Shaping the blocks of the product in int8 math (kernels/portable/quant/quant_gemm_int8.c). */
#include "backend/gpu/weights/experts.h"

static void add_part(struct strip_args *args, int type, size_t offset, int n_rows, int first_output) {
    int k_tile_bytes = (int)block_strip_bytes(type, K_TILE);
    struct strip_part *part = &args->parts[args->n_parts++];
    *part = (struct strip_part){
        .offset = offset,
        .type = type,
        .n_rows = n_rows,
        .first_output = first_output,
        .k_tile_bytes = k_tile_bytes,
        .slot_bytes = k_tile_bytes,
        .grid_bytes = block_type(type).grid_bytes,
    };
    if (!args->out.swiglu || args->n_parts < 2) return;
    /* Only in a SwiGLU does a block have two parts. */
    part->grid_offset = args->parts[0].grid_bytes;
    part->slot_bytes = MAX(k_tile_bytes, args->parts[0].k_tile_bytes);
    args->parts[0].slot_bytes = part->slot_bytes;
}

/* The shared memory that the codebooks leave for the stages. */
static int stage_room(const struct gpu *gpu, const struct strip_args *args) {
    int grid_bytes = 0;
    for (int i = 0; i < args->n_parts; i++)
        grid_bytes = MAX(grid_bytes, args->parts[i].grid_offset + args->parts[i].grid_bytes);
    return gpu->card.shared_bytes - grid_bytes;
}

/* The tiles of rows that a block takes: enough for n_rows, if they fit. */
static int choose_tiles(const struct gpu *gpu, const struct strip_args *args, int n_rows) {
    int widest = 0, room = stage_room(gpu, args) / gpu->set.int8_stages.least;
    for (int i = 0; i < args->n_parts; i++) widest = MAX(widest, args->parts[i].slot_bytes);
    int n_tiles = MIN(ROUND_UP(CEIL_DIV(n_rows, TILE), INT8_TILE_STEP), gpu->set.int8_tiles);
    while (n_tiles > INT8_TILE_STEP &&
           n_tiles * (int)sizeof(struct int8_k_tile) + STRIP_MIN_WAVES * widest > room)
        n_tiles -= INT8_TILE_STEP;
    return n_tiles;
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

static void quantize_input(struct gpu *gpu, const struct strip_args *product, const h16 *in, void *scratch) {
    int pairs_a_row = product->out.swiglu ? product->routing.n_chosen : 1;
    struct quantize_args args = {
        in, scratch, product->routing, product->out.n_rows, product->n_cols, product->n_tiles, pairs_a_row};
    struct launch launch = {KERNEL_quantize_rows, CEIL_DIV(args.n_cols, K_TILE), CEIL_DIV(args.n_rows, TILE),
                            .threads = K_TILE};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

/* `args` has its parts and n_tiles. */
static void multiply(struct gpu *gpu, struct strip_args args, const h16 *in, void *scratch) {
    const struct kernel_set *set = &gpu->set;
    quantize_input(gpu, &args, in, scratch);
    args.in = scratch;
    args.in_bytes = args.n_tiles * (int)sizeof(struct int8_k_tile);
    int room = stage_room(gpu, &args), grid_y = CEIL_DIV(args.out.n_rows, args.n_tiles * TILE);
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
                            .shared_bytes = args.n_stages * args.stage_bytes + gpu->card.shared_bytes - room};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

size_t gpu_int8_input_bytes(int n_rows, int n_cols) {
    return (size_t)CEIL_DIV(n_rows, TILE) * (size_t)CEIL_DIV(n_cols, K_TILE) * sizeof(struct int8_k_tile);
}

void gpu_multiply_int8(struct gpu *gpu, const struct matrix *matrix, unsigned parts, const h16 *in,
                       struct product_out out) {
    struct strip_args args = {.matrix = matrix->data, .out = out, .n_cols = matrix->n_cols};
    for (int i = 0; i < matrix->n_parts; i++) {
        if (parts >> i & 1)
            add_part(&args, matrix->parts[i].type, matrix->parts[i].offset, matrix->parts[i].n_rows,
                     matrix->parts[i].first_output);
    }
    args.n_tiles = choose_tiles(gpu, &args, out.n_rows);
    multiply(gpu, args, in, gpu->scratch);
}

/* ---- Routed experts ---- */

static struct strip_args list_experts(const struct packed_part *first, const struct packed_part *second) {
    struct strip_args args = {.out.swiglu = first != second, .n_cols = first->n_cols};
    add_part(&args, first->type, first->offset, first->n_strips * TILE, 0);
    if (args.out.swiglu) add_part(&args, second->type, second->offset, second->n_strips * TILE, 0);
    return args;
}

int gpu_int8_expert_rows(const struct gpu *gpu, const struct packed_part *first,
                         const struct packed_part *second, int n_rows) {
    struct strip_args args = list_experts(first, second);
    return choose_tiles(gpu, &args, n_rows) * TILE;
}

void gpu_int8_experts(struct gpu *gpu, struct grouped_args given, const struct packed_part *first,
                      const struct packed_part *second, void *scratch) {
    struct strip_args args = list_experts(first, second);
    args.experts = given.experts;
    args.routing = given.routing;
    args.n_tiles = ROUND_UP(CEIL_DIV(given.routing.tile_rows, TILE), INT8_TILE_STEP);
    args.out =
        (struct product_out){given.out,       gpu->saturated,  given.routing.max_tiles * args.n_tiles * TILE,
                             given.n_outputs, given.n_outputs, .swiglu = args.out.swiglu};
    multiply(gpu, args, given.in, scratch);
}
