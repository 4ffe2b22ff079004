/* Choosing the tiles of kernels/hopper/hopper_gemm.cu. They change speed, never a bit. */
#include <math.h>
#include <string.h>

#include "backend/gpu/weights/matrix.h"

static const struct hopper_kernel {
    enum kernel id;
    int left_rows, max_right_rows, threads;
} KERNELS[] = {
    {KERNEL_hopper_gemm_64, HOPPER_64, 192},
    {KERNEL_hopper_gemm_128, HOPPER_128, 320},
    {KERNEL_hopper_gemm_192, HOPPER_192, 448},
    {KERNEL_hopper_gemm_256, HOPPER_256, 384},
};

/* Left and right tiles of a cluster. */
static const int CLUSTERS[][2] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

enum { MAX_PANELS = 8, MIN_STAGES = 3, BAND_ROWS = 2048 };

/* The cost model, in cycles. It is fitted to an H100's timings of 16 shapes at 14 row counts, where its
 * choice is on average 1% slower than the best tiling. */
static const struct {
    /* For one panel. */
    double matrix_outputs_a_cycle;
    double shared_read_row, shared_write_row;
    double l2_input_row, l2_weight_row;
    double memory_weight_row;
    double issue_chain;
    /* For one stage. */
    double barrier, load_latency;
    /* For one output of a tile; with the weights on the left, the store has to transpose it. */
    double store, transposed_store;
    /* For a launch. */
    double clusters;
} COST = {.matrix_outputs_a_cycle = 32,
          .shared_read_row = 0.75,
          .shared_write_row = 0.24,
          .l2_input_row = 1.69,
          .l2_weight_row = 3.33,
          .memory_weight_row = 10.4,
          .issue_chain = 165,
          .barrier = 113,
          .load_latency = 2210,
          .store = 0.029,
          .transposed_store = 0.088,
          .clusters = 1060};

static struct hopper_operand cut_operand(int n_rows, int tile_rows, int cluster_tiles) {
    return (struct hopper_operand){.n_rows = n_rows,
                                   .tile_rows = tile_rows,
                                   .box_rows = MIN(n_rows, tile_rows),
                                   .cluster_tiles = cluster_tiles,
                                   .n_clusters = CEIL_DIV(n_rows, tile_rows * cluster_tiles)};
}

/* Shared memory besides the stages. The last panel's warpgroups read all their rows, loaded or not. */
static int other_bytes(const struct hopper_gemm_args *h, struct tiling t) {
    int overhang = h->left.tile_rows * HOPPER_LINE_BYTES - h->panel_bytes;
    return MAX((t.kernel->threads / WAVE - 2) * STORE_BYTES, overhang) + HOPPER_SHARED_EXTRA;
}

/* Fills in the kernel's arguments, except for the operands' tensor maps. */
static void describe(const struct gpu *gpu, const struct gemm_args *args, struct tiling t,
                     struct hopper_gemm_args *h) {
    int n_rows = args->out.n_rows, n_weight_rows = ROUND_UP(args->n_weight_rows, TILE);
    h->left = cut_operand(t.weights_are_left ? n_weight_rows : n_rows, t.kernel->left_rows, t.cluster[0]);
    h->right = cut_operand(t.weights_are_left ? n_rows : n_weight_rows, t.right_rows, t.cluster[1]);
    const struct hopper_operand *in = t.weights_are_left ? &h->right : &h->left;
    h->out = args->out;
    h->weights_are_left = t.weights_are_left;
    h->band = CEIL_DIV(BAND_ROWS, in->tile_rows * in->cluster_tiles);
    h->n_steps = CEIL_DIV(args->n_cols, t.n_panels * HOPPER_DEPTH);
    h->n_panels = t.n_panels;
    h->panel_bytes = (ROUND_UP(h->left.box_rows, 8) + t.right_rows) * HOPPER_LINE_BYTES;
    h->n_stages =
        MIN((gpu->card.shared_bytes - other_bytes(h, t)) / (t.n_panels * h->panel_bytes), HOPPER_MAX_STAGES);
}

static int cluster_size(const struct hopper_gemm_args *h) {
    return h->left.cluster_tiles * h->right.cluster_tiles;
}

/* A cluster lies within one group of processors, whose sizes are even and differ from card to card. */
static int running_clusters(const struct gpu *gpu, const struct hopper_gemm_args *h) {
    int most =
        cluster_size(h) == 4 ? gpu->tilings.n_large_clusters : gpu->card.n_processors / cluster_size(h);
    return MIN(h->left.n_clusters * h->right.n_clusters, most);
}

void gpu_map_rows(struct gpu *gpu, struct tensor_map *map, const h16 *data, int n_rows, int n_cols,
                  int stride, int box_rows) {
    if (!card_current(&gpu->card)) return;
    enum { AS_UINT16 = 1, SWIZZLE_128_BYTES = 3, PROMOTE_256_BYTES = 3 };
    uint64_t sizes[] = {(uint64_t)n_cols, (uint64_t)n_rows}, strides[] = {(uint64_t)stride * sizeof *data};
    uint32_t box[] = {HOPPER_DEPTH, (uint32_t)box_rows}, steps[] = {1, 1};
    card_ok(&gpu->card,
            gpu->card.driver.tensor_map(map, AS_UINT16, 2, data, sizes, strides, box, steps, 0,
                                        SWIZZLE_128_BYTES, PROMOTE_256_BYTES, 0),
            "describing a matrix");
}

static void launch_tiling(struct gpu *gpu, const struct gemm_args *args, bool weights_are_constant,
                          struct tiling t) {
    struct hopper_gemm_args h;
    memset(&h, 0, sizeof h); /* its padding too */
    describe(gpu, args, t, &h);
    struct hopper_operand *in = t.weights_are_left ? &h.right : &h.left;
    struct hopper_operand *weights = t.weights_are_left ? &h.left : &h.right;
    gpu_map_rows(gpu, &in->map, args->in, args->out.n_rows, args->n_cols, args->stride, in->box_rows);
    gpu_map_rows(gpu, &weights->map, args->weights, args->n_weight_rows, args->n_cols, args->stride,
                 weights->box_rows);
    weights->is_constant = weights_are_constant;
    struct launch launch = {
        .kernel = t.kernel->id,
        .grid_x = running_clusters(gpu, &h) * cluster_size(&h),
        .threads = t.kernel->threads,
        .shared_bytes = h.n_stages * h.n_panels * h.panel_bytes + other_bytes(&h, t),
        .cluster_size = cluster_size(&h),
    };
    card_launch(&gpu->card, launch, &h, sizeof h);
}

/* Cycles until the last block ends. A panel takes the 4-norm of its limits, a little over the slowest. */
static double estimate(const struct gpu *gpu, const struct gemm_args *args, struct tiling t) {
    struct hopper_gemm_args h;
    describe(gpu, args, t, &h);
    int n_panels = CEIL_DIV(args->n_cols, HOPPER_DEPTH);
    if (h.n_stages < MIN_STAGES || n_panels % t.n_panels != 0) return INFINITY;
    const struct hopper_operand *in = t.weights_are_left ? &h.right : &h.left;
    const struct hopper_operand *weights = t.weights_are_left ? &h.left : &h.right;
    int n_clusters = h.left.n_clusters * h.right.n_clusters;
    int n_rounds = CEIL_DIV(n_clusters, running_clusters(gpu, &h));
    double area = h.left.tile_rows * h.right.tile_rows;
    double share = 1.0 / n_rounds / gpu->card.n_processors; /* of the card's total time */
    double shared_reads = h.left.tile_rows + area / 64; /* in rows: each 64 left rows read all right rows */
    double cluster_l2 = COST.l2_input_row * in->box_rows * in->cluster_tiles +
                        COST.l2_weight_row * weights->box_rows * weights->cluster_tiles;
    const double limits[] = {
        area / COST.matrix_outputs_a_cycle,
        COST.shared_read_row * shared_reads + COST.shared_write_row * (in->box_rows + weights->box_rows),
        cluster_l2 * n_clusters * share,
        COST.memory_weight_row * weights->n_rows * share,
        COST.issue_chain + COST.barrier / t.n_panels,
        COST.load_latency / ((h.n_stages - 1) * t.n_panels),
    };
    double sum = 0;
    for (size_t i = 0; i < COUNT_OF(limits); i++) sum += limits[i] * limits[i] * (limits[i] * limits[i]);
    double stores = (t.weights_are_left ? COST.transposed_store : COST.store) * area;
    return n_rounds * (sqrt(sqrt(sum)) * n_panels + stores) + (cluster_size(&h) > 1 ? COST.clusters : 0);
}

struct search {
    struct tiling best;
    double cycles;
};

/* Tries every cluster and depth of stage for one tile. */
static void try_tile(const struct gpu *gpu, const struct gemm_args *args, struct tiling t,
                     struct search *search) {
    for (t.n_panels = 1; t.n_panels <= MAX_PANELS; t.n_panels *= 2) {
        for (size_t i = 0; i < COUNT_OF(CLUSTERS); i++) {
            t.cluster = CLUSTERS[i];
            double cycles = estimate(gpu, args, t);
            if (cycles < search->cycles) *search = (struct search){t, cycles};
        }
    }
}

static struct tiling search(const struct gpu *gpu, const struct gemm_args *args) {
    struct search search = {.cycles = INFINITY};
    for (int side = 0; side < (args->out.is_f32 ? 1 : 2); side++) {
        struct tiling t = {.weights_are_left = side};
        int step = args->out.swiglu && !t.weights_are_left ? 2 * TILE : TILE;
        int most =
            t.weights_are_left ? ROUND_UP(args->out.n_rows, TILE) : ROUND_UP(args->n_weight_rows, step);
        for (t.kernel = KERNELS; t.kernel < KERNELS + COUNT_OF(KERNELS); t.kernel++)
            for (t.right_rows = step; t.right_rows <= MIN(t.kernel->max_right_rows, most);
                 t.right_rows += step)
                try_tile(gpu, args, t, &search);
    }
    return search.best;
}

/* Remembers recent choices: a search takes longer than a short product, and a pass has few shapes. */
static struct tiling choose_tiling(struct gpu *gpu, const struct gemm_args *args) {
    struct tilings *recent = &gpu->tilings;
    int key[] = {args->out.n_rows, args->n_weight_rows, args->n_cols,
                 args->out.swiglu + 2 * args->out.is_f32};
    for (int i = 0; i < N_TILINGS; i++)
        if (memcmp(recent->keys[i], key, sizeof key) == 0) return recent->choices[i];
    struct launch large = {KERNELS->id, .threads = KERNELS->threads, .shared_bytes = gpu->card.shared_bytes,
                           .cluster_size = 4};
    if (!recent->n_large_clusters) recent->n_large_clusters = card_count_clusters(&gpu->card, large);
    int oldest = recent->next;
    recent->next = (oldest + 1) % N_TILINGS;
    memcpy(recent->keys[oldest], key, sizeof key);
    recent->choices[oldest] = search(gpu, args);
    return recent->choices[oldest];
}

void gpu_hopper_gemm(struct gpu *gpu, const struct gemm_args *args, bool weights_are_constant) {
    launch_tiling(gpu, args, weights_are_constant, choose_tiling(gpu, args));
}
