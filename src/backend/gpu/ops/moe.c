/* One layer's routed experts: a few launches, and nothing comes back to the host. */
#include "backend/gpu/matmul/fp8.h"
#include "backend/gpu/matmul/gemv.h"
#include "backend/gpu/weights/offload.h"

_Static_assert((int)MAX_CHOSEN_EXPERTS <= (int)WAVE, "a lane for each chosen expert");

enum {
    /* With up to this many rows, two seldom choose the same expert, and each pair is a tile of its own. */
    MAX_UNLISTED_ROWS = 4,
    /* With up to this many rows an expert on average, the product for few rows is the faster. */
    GEMV_EXPERT_ROWS = 16
};

/* Every expert may have one tile that is not full. */
static int most_tiles(const struct moe_shape *shape, int n_rows, int tile_rows) {
    int n_pairs = n_rows * shape->n_chosen;
    return MIN(n_pairs, shape->n_experts + n_pairs / tile_rows);
}

static int mean_rows(const struct moe_shape *shape, int n_rows) {
    return CEIL_DIV(n_rows * shape->n_chosen, shape->n_experts);
}

/* Few experts get more than twice the mean, and those get several tiles. */
static int usual_rows(const struct moe_shape *shape, int n_rows) {
    return MIN(n_rows, 2 * mean_rows(shape, n_rows));
}

/* The most rows that int8 math lays its input out in, where every tile has room for a full one. */
static int most_int8_rows(const struct moe_shape *shape, int n_rows) {
    int tile_rows = MIN(ROUND_UP(usual_rows(shape, n_rows), INT8_TILE_STEP * TILE), INT8_MAX_TILES * TILE);
    return n_rows * shape->n_chosen + MAX(shape->n_experts, MAX_UNLISTED_ROWS * shape->n_chosen) * tile_rows;
}

/* In int8 math the quantized input lies where the results will be. */
enum { LISTS, WEIGHTS, TILES, HIDDEN, RESULTS, QUANTIZED, QUANTIZED_HIDDEN, N_ARRAYS };

/* The last offset is the end. */
static void lay_out(const struct gpu *gpu, const struct moe_shape *shape, int n_rows,
                    size_t offsets[N_ARRAYS + 1]) {
    bool is_fp8 = gpu->base.math == IDEM_MATH_FP8;
    size_t n_pairs = (size_t)n_rows * (size_t)shape->n_chosen;
    int int8_rows = gpu->base.math == IDEM_MATH_INT8 && n_pairs ? most_int8_rows(shape, n_rows) : 0;
    const size_t sizes[N_ARRAYS] = {
        [LISTS] = (size_t)shape->n_experts * (size_t)n_rows * sizeof(int32_t),
        [WEIGHTS] = n_pairs * sizeof(float),
        [TILES] = (size_t)most_tiles(shape, n_rows, 1) * sizeof(struct group_tile),
        [HIDDEN] = n_pairs * (size_t)shape->ffn_size * sizeof(h16),
        [RESULTS] =
            MAX(n_pairs * (size_t)shape->width * sizeof(h16), gpu_int8_input_bytes(int8_rows, shape->width)),
        [QUANTIZED] = is_fp8 ? fp8_rows_bytes(n_rows, shape->width) : 0,
        [QUANTIZED_HIDDEN] = is_fp8 ? fp8_rows_bytes((int)n_pairs, shape->ffn_size)
                                    : gpu_int8_input_bytes(int8_rows, shape->ffn_size),
    };
    offsets[0] = 0;
    for (int i = 0; i < N_ARRAYS; i++) offsets[i + 1] = offsets[i] + ROUND_UP(sizes[i], 256);
}

size_t gpu_plan_moe(const struct gpu *gpu, const struct workload *workload) {
    size_t offsets[N_ARRAYS + 1];
    lay_out(gpu, &workload->moe, workload->max_rows, offsets);
    return offsets[N_ARRAYS];
}

/* One call of gpu_moe. */
struct mixture {
    const struct experts *experts;
    struct routing routing;
    bool has_few_rows; /* gemv multiplies, and not the grouped product */
    int row_step;
    const h16 *in;
    h16 *hidden, *results;
    uint8_t *quantized, *quantized_hidden; /* room for those */
};

static struct gemv_args list_gemv(const struct gpu *gpu, const struct mixture *m, enum gemv_form form) {
    bool is_swiglu = form == GEMV_SWIGLU;
    int n_outputs = is_swiglu ? m->experts->shape.ffn_size : m->experts->shape.width;
    struct product_out out = {is_swiglu ? m->hidden : m->results, gpu->saturated, .n_outputs = n_outputs,
                              .stride = n_outputs};
    struct gemv_args args = {.routing = m->routing, .experts = m->experts->table};
    gemv_add_experts(&args, m->experts, form, is_swiglu ? m->in : m->hidden, out);
    return args;
}

static bool takes_int8(const struct gpu *gpu, const struct packed_part *first,
                       const struct packed_part *second) {
    return gpu->base.math == IDEM_MATH_INT8 && type_has_integers(first->type) &&
           type_has_integers(second->type);
}

static int tallest_tile(const struct gpu *gpu, const struct mixture *m, const struct packed_part *first,
                        const struct packed_part *second) {
    int n_rows = m->routing.n_rows;
    if (!takes_int8(gpu, first, second)) return gpu->set.expert_rows(gpu, first, second, n_rows);
    return gpu_int8_expert_rows(gpu, first, second, usual_rows(&m->experts->shape, n_rows));
}

static void choose_tiles(const struct gpu *gpu, struct mixture *m) {
    const struct moe_shape *shape = &m->experts->shape;
    const struct packed_part *parts = m->experts->parts;
    struct routing *routing = &m->routing;
    int n_rows = routing->n_rows;
    routing->is_unlisted = n_rows <= MAX_UNLISTED_ROWS && m->experts->records;
    if (m->experts->has_units) {
        routing->tile_rows = routing->is_unlisted ? 1 : fp8_expert_rows(mean_rows(shape, n_rows));
        routing->max_tiles = most_tiles(shape, n_rows, routing->tile_rows);
        m->row_step = routing->tile_rows == FP8_MANY_ROWS ? FP8_MANY_ROWS / 2 : 1;
        return;
    }
    bool in_int8 = takes_int8(gpu, &parts[EXPERT_GATE], &parts[EXPERT_UP]);
    bool out_int8 = takes_int8(gpu, &parts[EXPERT_DOWN], &parts[EXPERT_DOWN]);
    routing->tile_rows = routing->is_unlisted ? 1 : gemv_tile_rows(gpu, usual_rows(shape, n_rows));
    struct gemv_args swiglu = list_gemv(gpu, m, GEMV_SWIGLU);
    m->has_few_rows = !in_int8 && !out_int8 && mean_rows(shape, n_rows) <= GEMV_EXPERT_ROWS &&
                      gemv_fits(gpu, &swiglu, routing->is_unlisted ? n_rows : routing->tile_rows);
    routing->is_unlisted &= m->has_few_rows || (in_int8 && out_int8);
    if (!m->has_few_rows && !routing->is_unlisted) {
        routing->tile_rows = MIN(tallest_tile(gpu, m, &parts[EXPERT_GATE], &parts[EXPERT_UP]),
                                 tallest_tile(gpu, m, &parts[EXPERT_DOWN], &parts[EXPERT_DOWN]));
    }
    routing->max_tiles = most_tiles(shape, n_rows, routing->tile_rows);
    m->row_step = m->has_few_rows ? 1 : gpu->set.expert_row_step;
}

static void multiply_units(struct gpu *gpu, const struct mixture *m) {
    const struct moe_shape *shape = &m->experts->shape;
    int n_pairs = m->routing.n_rows * shape->n_chosen;
    struct fp8_rows hidden = fp8_rows_in(m->quantized_hidden, n_pairs, shape->ffn_size);
    struct fp8_rows in = fp8_input(gpu, m->in, m->routing.n_rows, shape->width, m->quantized);
    fp8_multiply_experts(gpu, (struct fp8_args){m->routing, .in = in, .twin = hidden}, m->experts, true);
    backend_mark(&gpu->base, "experts out");
    fp8_multiply_experts(gpu, (struct fp8_args){m->routing, .in = hidden, .out = m->results}, m->experts,
                         false);
}

static void multiply_few_rows(struct gpu *gpu, const struct mixture *m, struct gemv_args swiglu,
                              int tile_rows) {
    gemv_launch(gpu, &swiglu, tile_rows);
    backend_mark(&gpu->base, "experts out");
    struct gemv_args down = list_gemv(gpu, m, GEMV_PLAIN);
    gemv_launch(gpu, &down, m->routing.tile_rows);
}

static void multiply_tiles(struct gpu *gpu, struct grouped_args args, const struct packed_part *first,
                           const struct packed_part *second, void *scratch) {
    if (takes_int8(gpu, first, second))
        gpu_int8_experts(gpu, args, first, second, scratch);
    else
        gpu->set.multiply_experts(gpu, args, first, second);
}

static void multiply_many_rows(struct gpu *gpu, const struct mixture *m) {
    const struct moe_shape *shape = &m->experts->shape;
    const struct packed_part *parts = m->experts->parts;
    struct grouped_args args = {.routing = m->routing,
                                .experts = m->experts->table,
                                .form = GROUPED_SWIGLU,
                                .in = m->in,
                                .n_cols = shape->width,
                                .out = m->hidden,
                                .n_outputs = shape->ffn_size};
    multiply_tiles(gpu, args, &parts[EXPERT_GATE], &parts[EXPERT_UP], m->results);
    args.form = GROUPED_DOWN;
    args.in = m->hidden;
    args.n_cols = shape->ffn_size;
    args.out = m->results;
    args.n_outputs = shape->width;
    backend_mark(&gpu->base, "experts out");
    multiply_tiles(gpu, args, &parts[EXPERT_DOWN], &parts[EXPERT_DOWN], m->quantized_hidden);
}

static void route(struct gpu *gpu, const struct mixture *m, const struct route_args *args) {
    int n_rows = m->routing.n_rows;
    struct launch choose = {KERNEL_route, CEIL_DIV(n_rows, ROUTE_THREADS / WAVE), .threads = ROUTE_THREADS};
    card_launch(&gpu->card, choose, args, sizeof *args);
    if (m->routing.is_unlisted) return;
    if (!m->experts->records) gpu_fetch_experts(gpu, n_rows);
    struct launch list = {KERNEL_list_tiles, 1, .threads = MAX_EXPERTS,
                          .shared_bytes = MAX_EXPERTS / WAVE * sizeof(int32_t)};
    card_launch(&gpu->card, list, args, sizeof *args);
}

void gpu_moe(struct backend *backend, const struct experts *experts, const float *routes, const void *in,
             int n_rows, void *out, const struct product_call *shared) {
    struct gpu *gpu = gpu_of(backend);
    const struct moe_shape *shape = &experts->shape;
    if (n_rows == 0) return;
    size_t offsets[N_ARRAYS + 1];
    lay_out(gpu, shape, n_rows, offsets);
    struct mixture m = {
        .experts = experts,
        .routing = {.counts = gpu->expert_counts,
                    .lists = (int32_t *)(gpu->scratch + offsets[LISTS]),
                    .weights = (float *)(gpu->scratch + offsets[WEIGHTS]),
                    .tiles = (struct group_tile *)(gpu->scratch + offsets[TILES]),
                    .n_rows = n_rows,
                    .n_experts = shape->n_experts,
                    .n_chosen = shape->n_chosen},
        .in = in,
        .hidden = (h16 *)(gpu->scratch + offsets[HIDDEN]),
        .results = (h16 *)(gpu->scratch + offsets[RESULTS]),
        .quantized = gpu->scratch + offsets[QUANTIZED],
        .quantized_hidden = gpu->scratch + offsets[QUANTIZED_HIDDEN],
    };
    choose_tiles(gpu, &m);
    /* The shared expert joins the experts' first launch, or else runs before they take over the scratch. */
    struct gemv_args swiglu = list_gemv(gpu, &m, GEMV_SWIGLU);
    int tile_rows = m.routing.is_unlisted ? n_rows : m.routing.tile_rows;
    bool may_join = m.has_few_rows && n_rows <= tile_rows;
    if (shared &&
        !(may_join && gpu_join_gemv(gpu, &swiglu, shared, n_rows) && gemv_fits(gpu, &swiglu, tile_rows))) {
        swiglu.n_jobs = 1;
        backend_multiply(backend, shared, n_rows);
    }
    struct route_args args = {
        .routing = m.routing,
        .row_step = m.row_step,
        .logits = routes,
        .results = m.results,
        .out = out,
        .saturated = gpu->saturated,
        .logit_stride = row_stride(shape->n_experts + 1),
        .width = shape->width,
        .softmax_over_all = shape->softmax_over_all,
    };
    route(gpu, &m, &args);
    backend_mark(backend, "experts in");
    if (experts->has_units)
        multiply_units(gpu, &m);
    else if (m.has_few_rows)
        multiply_few_rows(gpu, &m, swiglu, tile_rows);
    else
        multiply_many_rows(gpu, &m);
    if (!experts->records) gpu_admit_experts(gpu);
    backend_mark(backend, "experts sum");
    struct launch combine = {KERNEL_combine, n_rows, CEIL_DIV(shape->width, COMBINE_THREADS * WIDTH_MULTIPLE),
                             .threads = COMBINE_THREADS};
    card_launch(&gpu->card, combine, &args, sizeof args);
}
