/* Shaping the products of fp8 math (kernels/hopper/fp8.h). */
#include "backend/gpu/matmul/fp8.h"

enum {
    ALIGNMENT = 1024,
    RESERVED_BYTES = 1024, /* of shared memory, which the card adds to each block's */
    /* Cycles for one block of columns: of half a tile of many rows, and at least of one of few. */
    HALF_CYCLES = 700,
    FEW_CYCLES = 380,
    L2_BYTES_A_CYCLE = 46, /* of each multiprocessor, when all read */
    MIN_ODD_CLUSTERED = 9  /* tiles of rows, from which an idle partner costs less than the sharing gains */
};

static const struct few_kernel {
    enum kernel id;
    int tile_rows, most_resident;
} FEW_KERNELS[] = {
    {KERNEL_hopper_fp8_16, 16, 4}, {KERNEL_hopper_fp8_32, 32, 3}, {KERNEL_hopper_fp8_64, 64, 2}};

static const struct few_kernel *few_kernel(int n_rows) {
    const struct few_kernel *kernel = FEW_KERNELS;
    while (kernel->tile_rows < n_rows && kernel + 1 < FEW_KERNELS + COUNT_OF(FEW_KERNELS)) kernel++;
    return kernel;
}

static int shared_bytes(int n_stages, int stage_bytes) {
    return (int)sizeof(struct fp8_barriers) + ALIGNMENT +
           n_stages * (stage_bytes + (int)sizeof(struct fp8_scales));
}

/* ---- Few rows ---- */

static int few_stage_bytes(const struct fp8_args *args, const struct few_kernel *kernel) {
    return args->n_units * FP8_PANEL_BYTES + kernel->tile_rows * FP8_BLOCK;
}

/* Blocks take two units only if they would otherwise not all run at once. Returns how many there are. */
static int cut_for_few(const struct gpu *gpu, struct fp8_args *args, const struct few_kernel *kernel) {
    int n_units = args->n_outputs / FP8_UNIT_ROWS;
    args->n_row_tiles = args->experts ? args->routing.max_tiles : CEIL_DIV(args->n_rows, kernel->tile_rows);
    bool is_crowded = n_units * args->n_row_tiles > kernel->most_resident * gpu->card.n_processors;
    args->n_units = args->swiglu || is_crowded ? 2 : 1;
    args->n_col_tiles = args->swiglu ? n_units : n_units / args->n_units;
    return args->n_row_tiles * args->n_col_tiles;
}

/* A block takes all its share of shared memory, or else blocks that start early would gather on a few
 * multiprocessors. */
static void launch_few(struct gpu *gpu, struct fp8_args *args, const struct few_kernel *kernel) {
    int n_blocks = cut_for_few(gpu, args, kernel), stage_bytes = few_stage_bytes(args, kernel);
    int n_resident = MIN(CEIL_DIV(n_blocks, gpu->card.n_processors), kernel->most_resident);
    int all = gpu->card.shared_bytes + RESERVED_BYTES, share = all / n_resident - RESERVED_BYTES;
    args->n_stages = MIN(FP8_MAX_STAGES, args->n_blocks);
    args->cluster_size = args->twin.codes ? 2 : 1;
    int staging_bytes = args->twin.codes ? kernel->tile_rows / 2 * FP8_BLOCK * (int)sizeof(h16) : 0;
    while (shared_bytes(args->n_stages, stage_bytes) + staging_bytes > share) args->n_stages--;
    struct launch launch = {kernel->id, n_blocks, .threads = FP8_FEW_THREADS,
                            .shared_bytes = MAX(shared_bytes(args->n_stages, stage_bytes) + staging_bytes,
                                                all / (n_resident + 1)),
                            .cluster_size = args->cluster_size};
    card_launch(&gpu->card, launch, args, sizeof *args);
}

static int few_cycles(const struct gpu *gpu, struct fp8_args args) {
    const struct few_kernel *kernel = few_kernel(args.n_rows);
    int n_turns = CEIL_DIV(cut_for_few(gpu, &args, kernel), gpu->card.n_processors);
    return MAX(n_turns * few_stage_bytes(&args, kernel) / L2_BYTES_A_CYCLE, FEW_CYCLES);
}

/* ---- Many rows ---- */

/* Returns the blocks that the tiles would take. */
static int cut_for_many(struct fp8_args *args) {
    int n_tiles = args->experts ? args->routing.max_tiles : CEIL_DIV(args->n_rows, FP8_MANY_ROWS);
    args->cluster_size = !args->experts && (n_tiles % 2 == 0 || n_tiles >= MIN_ODD_CLUSTERED) ? 2 : 1;
    args->n_row_tiles = CEIL_DIV(n_tiles, args->cluster_size);
    args->n_col_tiles = CEIL_DIV(args->n_outputs * (args->swiglu ? 2 : 1), args->n_units * FP8_UNIT_ROWS);
    return args->n_row_tiles * args->n_col_tiles * args->cluster_size;
}

static void launch_many(struct gpu *gpu, struct fp8_args *args) {
    int n_blocks = cut_for_many(args);
    struct launch launch = {
        args->experts ? KERNEL_hopper_fp8_routed : KERNEL_hopper_fp8_dense,
        MIN(n_blocks, gpu->card.n_processors / args->cluster_size * args->cluster_size),
        .threads = FP8_MANY_THREADS,
        .shared_bytes = shared_bytes(FP8_MANY_STAGES, 4 * FP8_PANEL_BYTES + FP8_MANY_ROWS * FP8_BLOCK),
        .cluster_size = args->cluster_size};
    card_launch(&gpu->card, launch, args, sizeof *args);
}

/* A tile of one half takes a fifth longer for its size. */
static int many_cycles(const struct gpu *gpu, struct fp8_args args, int n_halves) {
    args.n_units = 2 * n_halves;
    return CEIL_DIV(cut_for_many(&args), gpu->card.n_processors) * HALF_CYCLES * (n_halves == 1 ? 12 : 20) /
           10;
}

/* ---- Products ---- */

void fp8_multiply(struct gpu *gpu, const struct matrix *matrix, const h16 *in, int n_rows, h16 *out) {
    struct fp8_args args = {
        .units = (uintptr_t)(matrix->data + matrix->fp8.offset),
        .in = fp8_input(gpu, in, n_rows, matrix->n_cols, gpu->scratch),
        .n_rows = n_rows,
        .n_outputs = matrix->fp8.n_outputs,
        .stride = row_stride(matrix_outputs(matrix)),
        .n_blocks = matrix->n_cols / FP8_BLOCK,
        .swiglu = matrix->swiglu,
        .has_row_scales = matrix->fp8.has_row_scales,
    };
    args.out = out;
    int n_halves = args.swiglu || many_cycles(gpu, args, 2) <= many_cycles(gpu, args, 1) ? 2 : 1;
    args.n_units = 2 * n_halves;
    bool few =
        n_rows <= few_kernel(n_rows)->tile_rows || few_cycles(gpu, args) < many_cycles(gpu, args, n_halves);
    if (matrix->swiglu) args.twin = fp8_twin_to_write(gpu, out, n_rows, args.n_outputs);
    if (few)
        launch_few(gpu, &args, few_kernel(n_rows));
    else
        launch_many(gpu, &args);
}

/* Few experts get more than one and a half times the mean, and those get several tiles. */
int fp8_expert_rows(int mean_rows) {
    int likely = mean_rows * 3 / 2 + 2, few = few_kernel(likely)->tile_rows;
    return mean_rows < few ? few : FP8_MANY_ROWS;
}

void fp8_multiply_experts(struct gpu *gpu, struct fp8_args args, const struct experts *experts, bool swiglu) {
    const struct moe_shape *shape = &experts->shape;
    args.experts = experts->table;
    args.units = experts->parts[swiglu ? EXPERT_GATE : EXPERT_DOWN].offset;
    args.n_outputs = args.stride = swiglu ? shape->ffn_size : shape->width;
    args.n_blocks = (swiglu ? shape->width : shape->ffn_size) / FP8_BLOCK;
    args.swiglu = swiglu;
    args.has_row_scales = experts->has_row_scales;
    args.n_units = 4;
    if (args.routing.tile_rows == FP8_MANY_ROWS)
        launch_many(gpu, &args);
    else
        launch_few(gpu, &args, few_kernel(args.routing.tile_rows));
}
