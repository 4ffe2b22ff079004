/* One layer's routed experts: a few launches, and nothing comes back to the host. */
#include "backend/gpu/weights/offload.h"

_Static_assert((int)MAX_CHOSEN_EXPERTS <= (int)WAVE, "a lane for each chosen expert");

/* Every expert may have one tile that is not full. */
static int most_tiles(const struct moe_shape *shape, int n_rows, int tile_rows) {
    int n_pairs = n_rows * shape->n_chosen;
    return MIN(n_pairs, shape->n_experts + n_pairs / tile_rows);
}

enum { LISTS, WEIGHTS, TILES, HIDDEN, RESULTS, N_ARRAYS };

/* The last offset is the end. */
static void lay_out(const struct moe_shape *shape, int n_rows, size_t offsets[N_ARRAYS + 1]) {
    size_t n_pairs = (size_t)n_rows * (size_t)shape->n_chosen;
    const size_t sizes[N_ARRAYS] = {
        [LISTS] = (size_t)shape->n_experts * (size_t)n_rows * sizeof(int32_t),
        [WEIGHTS] = n_pairs * sizeof(float),
        [TILES] = (size_t)most_tiles(shape, n_rows, GROUPED_ROW_STEP) * sizeof(struct group_tile),
        [HIDDEN] = n_pairs * (size_t)shape->ffn_size * sizeof(h16),
        [RESULTS] = n_pairs * (size_t)shape->width * sizeof(h16),
    };
    offsets[0] = 0;
    for (int i = 0; i < N_ARRAYS; i++) offsets[i + 1] = offsets[i] + ROUND_UP(sizes[i], 256);
}

size_t gpu_plan_moe(const struct workload *workload) {
    size_t offsets[N_ARRAYS + 1];
    lay_out(&workload->moe, workload->max_rows, offsets);
    return offsets[N_ARRAYS];
}

static void multiply_form(struct gpu *gpu, struct grouped_args args, const struct packed_part *first,
                          const struct packed_part *second) {
    if (gpu->hopper)
        gpu_hopper_grouped(gpu, args, first, second);
    else
        gpu_multiply_grouped(gpu, args, first, second, args.routing.max_tiles);
}

static int choose_tile_rows(const struct gpu *gpu, const struct packed_part *parts, int n_rows) {
    if (gpu->hopper) return MIN(ROUND_UP(n_rows, GROUPED_ROW_STEP), HOPPER_GROUPED_ROWS);
    return MIN(gpu_grouped_rows(gpu, &parts[EXPERT_GATE], &parts[EXPERT_UP], n_rows),
               gpu_grouped_rows(gpu, &parts[EXPERT_DOWN], &parts[EXPERT_DOWN], n_rows));
}

static void multiply(struct gpu *gpu, const struct experts *experts, struct routing routing, const h16 *in,
                     h16 *hidden, h16 *results) {
    const struct packed_part *parts = experts->parts;
    struct grouped_args args = {.routing = routing,
                                .experts = experts->table,
                                .form = GROUPED_SWIGLU,
                                .in = in,
                                .n_cols = experts->shape.width,
                                .out = hidden,
                                .n_outputs = experts->shape.ffn_size};
    backend_mark(&gpu->base, "experts in");
    multiply_form(gpu, args, &parts[EXPERT_GATE], &parts[EXPERT_UP]);
    args.form = GROUPED_DOWN;
    args.in = hidden;
    args.n_cols = experts->shape.ffn_size;
    args.out = results;
    args.n_outputs = experts->shape.width;
    backend_mark(&gpu->base, "experts out");
    multiply_form(gpu, args, &parts[EXPERT_DOWN], &parts[EXPERT_DOWN]);
}

void gpu_moe(struct backend *backend, const struct experts *experts, const float *routes, const void *in,
             int n_rows, void *out) {
    struct gpu *gpu = gpu_of(backend);
    const struct moe_shape *shape = &experts->shape;
    if (n_rows == 0) return;
    size_t offsets[N_ARRAYS + 1];
    lay_out(shape, n_rows, offsets);
    int tile_rows = choose_tile_rows(gpu, experts->parts, n_rows);
    h16 *results = (h16 *)(gpu->scratch + offsets[RESULTS]);
    struct route_args args = {
        .routing = {gpu->expert_counts, (int32_t *)(gpu->scratch + offsets[LISTS]),
                    (float *)(gpu->scratch + offsets[WEIGHTS]),
                    (struct group_tile *)(gpu->scratch + offsets[TILES]), n_rows, shape->n_experts,
                    shape->n_chosen, tile_rows, most_tiles(shape, n_rows, tile_rows)},
        .row_step = gpu->hopper ? TILE : GROUPED_ROW_STEP,
        .logits = routes,
        .results = results,
        .out = out,
        .saturated = gpu->saturated,
        .logit_stride = row_stride(shape->n_experts + 1),
        .width = shape->width,
        .softmax_over_all = shape->softmax_over_all,
    };
    struct launch route = {"route:route", CEIL_DIV(n_rows, ROUTE_THREADS / WAVE), .threads = ROUTE_THREADS};
    card_launch(&gpu->card, route, &args);
    if (!experts->records) gpu_fetch_experts(gpu, n_rows);
    struct launch list = {"route:list_tiles", 1, .threads = MAX_EXPERTS,
                          .shared_bytes = MAX_EXPERTS / WAVE * sizeof(int32_t)};
    card_launch(&gpu->card, list, &args);
    multiply(gpu, experts, args.routing, in, (h16 *)(gpu->scratch + offsets[HIDDEN]), results);
    if (!experts->records) gpu_admit_experts(gpu);
    backend_mark(backend, "experts sum");
    struct launch combine = {"route:combine", n_rows,
                             CEIL_DIV(shape->width, COMBINE_THREADS * WIDTH_MULTIPLE),
                             .threads = COMBINE_THREADS};
    card_launch(&gpu->card, combine, &args);
}
