/* Checks of the routed experts. */
#include <math.h>
#include <stdio.h>

#include "check/harness/bounds.h"
#include "check/harness/reference.h"
#include "check/ops/product.h"
#include "check/suites.h"

/* Multiplications in the references of one check. */
static const double SMALL_SAMPLE = 4e6, FULL_SAMPLE = 5e7;

enum routing {
    ROUTE_SPREAD,
    ROUTE_SAME,    /* every row takes the last experts */
    ROUTE_AWKWARD, /* ties, signed zeros, and logits whose exp is zero or infinite */
    ROUTE_COUNTS   /* expert e gets COUNTS[e] rows, and the last expert gets every row */
};

static const int COUNTS[] = {0, 1, 15, 16, 17, 127, 128, 129, 0, 31, 32, 33, 63, 64, 65, 255, 256, 257, 700};
enum { SMALL_COUNTS_ROWS = 433, FULL_COUNTS_ROWS = 2189 }; /* the sum of the first nine, and of all */

struct moe_case {
    const char *name;
    struct moe_shape shape;
    int n_rows;
    enum routing routing;
    enum tensor_type gate, up, down;
    bool every_count; /* of rows, around each size of a tile */
};

static float awkward_logit(int row, int expert, float noise) {
    switch (row % 6) {
    case 0: return floorf(noise);
    case 1: return 3;
    case 2: return noise < -0.5f ? -1.0f : (expert + row / 6) % 2 ? 0.0f : -0.0f;
    case 3: return noise + 1000;
    case 4: return noise - 1000;
    default: return noise * 100;
    }
}

static void shape_routes(const void *context, int row, int width, float *values) {
    const struct moe_case *c = context;
    int n_experts = width - 1;
    for (int e = 0; e < n_experts; e++) {
        if (c->routing == ROUTE_SAME && e < n_experts - c->shape.n_chosen) values[e] -= 8;
        if (c->routing == ROUTE_AWKWARD) values[e] = awkward_logit(row, e, values[e]);
        if (c->routing == ROUTE_COUNTS) values[e] /= 8;
    }
    if (c->routing == ROUTE_AWKWARD && row % 5 < 2) values[n_experts] = row % 5 ? 200 : -200;
    if (c->routing != ROUTE_COUNTS) return;
    int expert = 0;
    /* A prime scatters each expert's rows. */
    for (int place = row * 7919 % c->n_rows; place >= COUNTS[expert]; expert++) place -= COUNTS[expert];
    values[expert] += 1;
    values[n_experts - 1] += 1;
}

struct mixture {
    const struct backend *backend;
    struct experts_spec spec;
    struct experts *experts;
    struct rows routes, in, shared, out;
    int n_judged; /* rows */
};

/* The weights of the chosen experts are exp(logit - the best) over this. */
static double route(const struct moe_shape *shape, const float *logits, int *chosen) {
    double total = 0;
    for (int i = 0; i < shape->n_chosen; i++) {
        chosen[i] = reference_next_best(logits, shape->n_experts, i ? chosen[i - 1] : -1);
        total += exp((double)logits[chosen[i]] - logits[chosen[0]]);
    }
    return shape->softmax_over_all ? reference_sum_exp(logits, shape->n_experts, logits[chosen[0]]) : total;
}

static size_t judge_scratch(const struct moe_shape *shape) {
    int n_floats = shape->width + MAX(shape->width, shape->ffn_size) + 2 * shape->n_chosen * shape->ffn_size;
    return (size_t)n_floats;
}

/* The experts err independently, so their errors add in squares. Each one's result may be stored as an
 * activation before the sum. */
static void judge_row(const void *context, int index, float *scratch, struct verdict *verdict) {
    const struct mixture *m = context;
    const struct backend *backend = m->backend;
    const struct moe_shape *shape = &m->spec.shape;
    int width = shape->width, ffn = shape->ffn_size, chosen[MAX_CHOSEN_EXPERTS] = {0};
    int first = index * m->in.n_rows / m->n_judged, end = (index + 1) * m->in.n_rows / m->n_judged;
    int row = first + (int)(random_bits(0, (uint64_t)index) % (uint64_t)(end - first));
    float *x = scratch, *weights = x + width, *hidden = weights + MAX(width, ffn);
    float *hidden_errors = hidden + shape->n_chosen * ffn;
    const float *logits = host_floats(&m->routes) + (size_t)row * (size_t)row_stride(m->routes.width);
    double total = route(shape, logits, chosen);

    operand_inputs(backend, &m->in, row, x);
    for (int i = 0; i < shape->n_chosen * ffn; i++) {
        operand_weights(backend, &m->spec.gate[chosen[i / ffn]], i % ffn, weights);
        struct bounded gate = bounded_sum(backend, weights, x, width);
        operand_weights(backend, &m->spec.up[chosen[i / ffn]], i % ffn, weights);
        struct bounded up = bounded_sum(backend, weights, x, width);
        bounded_keep(backend, bounded_swiglu(gate, up), &hidden[i], &hidden_errors[i]);
    }
    for (int column = 0; column < width; column++) {
        double want = reference_sigmoid(logits[shape->n_experts]) * rows_at(&m->shared, row, column);
        double squares = 0, roundings = function_error(want);
        for (int i = 0; i < shape->n_chosen; i++) {
            operand_weights(backend, &m->spec.down[chosen[i]], column, weights);
            struct bounded y =
                bounded_chain(backend, weights, hidden + i * ffn, hidden_errors + i * ffn, ffn);
            double weight = exp((double)logits[chosen[i]] - logits[chosen[0]]) / total,
                   term = weight * y.value;
            want += term;
            squares += weight * y.error * weight * y.error;
            roundings += rounding_error(backend->activation_type, term) + function_error(term);
        }
        verdict_add(verdict, row, column, want, sqrt(squares) + roundings);
    }
}

static struct rows run_rows(struct trial *trial, const struct mixture *m, int first_row, int n_rows) {
    struct rows routes = rows_clone(trial, &m->routes, first_row, n_rows);
    struct rows in = rows_clone(trial, &m->in, first_row, n_rows);
    struct rows shared = rows_slice(&m->shared, first_row, n_rows);
    struct rows out = rows_open(trial, in.type, n_rows, in.width, GUARD_BYTE);
    rows_copy(trial, &out, &shared);
    trial->backend->ops->moe(trial->backend, m->experts, device_floats(&routes), in.device, n_rows,
                             out.device, NULL);
    return out;
}

static void rerun(struct trial *trial, const struct mixture *m, int first_row, int n_rows) {
    if (first_row + n_rows > m->in.n_rows) return;
    const struct holding *mark = trial->holdings;
    struct rows out = run_rows(trial, m, first_row, n_rows);
    char what[48];
    snprintf(what, sizeof what, "%d rows from row %d", n_rows, first_row);
    expect_same(trial, what, &out, &m->out, first_row);
    trial_release(trial, mark);
}

static void run_case(struct trial *trial, const void *parameters) {
    const struct moe_case *c = parameters;
    const struct moe_shape *shape = &c->shape;
    struct mixture m = {.backend = trial->backend, .spec.shape = *shape};
    m.spec.gate = random_experts(trial, c->gate, shape->n_experts, shape->ffn_size, shape->width);
    m.spec.up = random_experts(trial, c->up, shape->n_experts, shape->ffn_size, shape->width);
    m.spec.down = random_experts(trial, c->down, shape->n_experts, shape->width, shape->ffn_size);
    trial_prepare(trial, (struct workload){.max_rows = c->n_rows, .moe = *shape});
    m.experts = trial_experts(trial, &m.spec);
    m.routes = rows_input(trial, TYPE_F32, c->n_rows, shape->n_experts + 1, shape_routes, c);
    m.in = rows_input(trial, m.backend->activation_type, c->n_rows, shape->width, NULL, NULL);
    m.shared = rows_input(trial, m.backend->activation_type, c->n_rows, shape->width, NULL, NULL);
    m.out = run_rows(trial, &m, 0, c->n_rows);

    double row_products = 3.0 * shape->n_chosen * shape->width * shape->ffn_size;
    int affordable = (int)((trial->full ? FULL_SAMPLE : SMALL_SAMPLE) / row_products);
    m.n_judged = MIN(c->n_rows, MAX(affordable, trial->full ? 16 : 4));
    expect_near(trial, "all rows", &m.out, (struct judging){judge_row, &m, m.n_judged, judge_scratch(shape)});

    rerun(trial, &m, 2, 1);
    if (trial->full || c->every_count) {
        rerun(trial, &m, 5, 6);
        rerun(trial, &m, 37, c->n_rows - 37);
    }
    for (int tile = 16; c->every_count && tile <= (trial->full ? 1024 : 128); tile *= 2)
        for (int n_rows = tile - 1; n_rows <= tile + 1; n_rows++) rerun(trial, &m, n_rows % 37, n_rows);
    if (c->routing != ROUTE_AWKWARD) return;
    m.routes = rows_spoil(trial, &m.routes, shape->n_experts);
    struct rows out = run_rows(trial, &m, 0, c->n_rows);
    expect_spoilt(trial, "with logits that are not finite", &out, &m.out, 0);
}

/* The least width from `width` up that the type allows. */
static int fit(enum tensor_type type, int width) { return ROUND_UP(width, type_info(type)->block_values); }

/* With 1063 rows an expert gets many, and with the reruns few. */
static void check_types(struct harness *harness, enum tensor_type gate, enum tensor_type up,
                        enum tensor_type down) {
    struct moe_case c = {.n_rows = harness->full ? 1063 : 11, .gate = gate, .up = up, .down = down};
    c.shape = (struct moe_shape){3, 2, fit(gate, fit(up, harness->full ? 320 : 64)), fit(down, 96), false};
    if (gate == up)
        trial_run(harness, run_case, &c, "moe/%s/one-type", type_info(gate)->name);
    else
        trial_run(harness, run_case, &c, "moe/%s/with-%s-and-%s", type_info(gate)->name, type_info(up)->name,
                  type_info(down)->name);
}

#define FLOATS TYPE_BF16, TYPE_BF16, TYPE_BF16
#define BLOCKS TYPE_Q8_0, TYPE_Q4_0, TYPE_IQ4_NL

static const struct moe_case SMALL[] = {
    {"router/experts-1", {1, 1, 32, 32, false}, 30, ROUTE_AWKWARD, FLOATS, false},
    {"router/experts-7", {7, 7, 32, 32, false}, 30, ROUTE_AWKWARD, FLOATS, false},
    {"router/experts-40", {40, 4, 32, 32, false}, 60, ROUTE_AWKWARD, FLOATS, false},
    {"router/experts-512", {512, 16, 32, 32, false}, 30, ROUTE_AWKWARD, FLOATS, false},
    {"router/softmax-over-all", {40, 4, 32, 32, true}, 60, ROUTE_AWKWARD, FLOATS, false},
    {"same-experts", {8, 2, 64, 32, false}, 150, ROUTE_SAME, BLOCKS, true},
    {"spread", {512, 10, 32, 32, false}, 40, ROUTE_SPREAD, BLOCKS, false},
    {"counts/floats", {10, 2, 32, 64, false}, SMALL_COUNTS_ROWS, ROUTE_COUNTS, FLOATS, true},
    {"counts/blocks", {10, 2, 64, 32, false}, SMALL_COUNTS_ROWS, ROUTE_COUNTS, BLOCKS, false},
    {"widths-640", {2, 1, 640, 64, false}, 20, ROUTE_SPREAD, BLOCKS, false},
    {"widths-2560", {2, 1, 2560, 640, false}, 3, ROUTE_SAME, TYPE_IQ3_S, TYPE_IQ4_XS, TYPE_IQ4_NL, false},
};

static const struct moe_case FULL[] = {
    {"router/experts-1", {1, 1, 32, 32, false}, 300, ROUTE_AWKWARD, FLOATS, false},
    {"router/experts-7", {7, 7, 32, 32, false}, 300, ROUTE_AWKWARD, FLOATS, false},
    {"router/experts-256", {256, 8, 32, 32, false}, 1063, ROUTE_AWKWARD, FLOATS, false},
    {"router/experts-512", {512, 16, 32, 32, false}, 1063, ROUTE_AWKWARD, FLOATS, false},
    {"router/softmax-over-all", {500, 10, 32, 32, true}, 1063, ROUTE_AWKWARD, FLOATS, false},
    {"same-experts", {512, 10, 64, 32, false}, 4200, ROUTE_SAME, BLOCKS, true},
    {"spread", {512, 10, 64, 64, false}, MAX_CHUNK, ROUTE_SPREAD, BLOCKS, true},
    {"counts/floats", {20, 2, 32, 64, false}, FULL_COUNTS_ROWS, ROUTE_COUNTS, FLOATS, true},
    {"counts/blocks", {20, 2, 64, 32, false}, FULL_COUNTS_ROWS, ROUTE_COUNTS, BLOCKS, true},
    {"widths-640", {20, 2, 640, 640, false}, FULL_COUNTS_ROWS, ROUTE_COUNTS, BLOCKS, true},
    {"widths-2560", {20, 2, 2560, 640, false}, FULL_COUNTS_ROWS, ROUTE_COUNTS, FLOATS, true},
    {"35b-a3b", {256, 8, 2048, 512, false}, 4200, ROUTE_SPREAD, TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K, true},
    {"flash-next",
     {512, 10, 2560, 640, false},
     4200,
     ROUTE_SPREAD,
     TYPE_IQ3_S,
     TYPE_IQ4_XS,
     TYPE_IQ4_NL,
     true},
};

void check_moe(struct harness *harness) {
    const struct moe_case *cases = harness->full ? FULL : SMALL;
    size_t n_cases = harness->full ? COUNT_OF(FULL) : COUNT_OF(SMALL);
    for (size_t i = 0; i < n_cases; i++) trial_run(harness, run_case, &cases[i], "moe/%s", cases[i].name);
    for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++) {
        if (!type_info(type)) continue;
        check_types(harness, type, type, type);
        check_types(harness, type, next_type(type), next_type(next_type(type)));
    }
}
