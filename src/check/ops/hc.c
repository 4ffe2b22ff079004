/* Checks of the hyper-connections: spreading, writing back with the norm, projecting down, and mixing. */
#include <math.h>

#include "check/harness/bounds.h"
#include "check/harness/reference.h"
#include "check/ops/product.h"
#include "check/ops/twins.h"
#include "check/suites.h"

/* Multiplications in the references of one mix. */
enum { SMALL_SAMPLE = 1 << 21, FULL_SAMPLE = 1 << 25 };

static const float NORM_EPSILON = 1e-6f;

/* ---- hc_spread ---- */

static void judge_spread(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct rows *x = context;
    rows_read(x, row, 0, x->width, scratch);
    for (int i = 0; i < HC_WIDTH * x->width; i++) verdict_add_exact(verdict, row, i, scratch[i % x->width]);
}

static void spread(struct trial *trial, const void *parameters) {
    const struct hc_shape *shape = parameters;
    int n_rows = trial->full ? 131 : 5;
    trial_prepare(trial, (struct workload){.max_rows = n_rows, .hc = *shape});
    struct rows x = rows_input(trial, TYPE_F32, n_rows, shape->width, NULL, NULL);
    struct rows streams = rows_open(trial, TYPE_F32, n_rows, HC_WIDTH * shape->width, GUARD_BYTE);
    trial->backend->ops->hc_spread(trial->backend, device_floats(&x), n_rows, device_floats(&streams));
    expect_near(trial, "streams", &streams, (struct judging){judge_spread, &x, n_rows, (size_t)x.width});
}

/* ---- hc_add_norm ---- */

/* Gates of every opening, and in some rows shut or wide open. */
static void shape_low(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) values[i] *= HC_WIDTH * (row % 8 == 7 ? 100.0f : 2.0f);
}

/* A row's streams differ: plain, zeros, dominated by epsilon, or beyond the range of f16 when squared. */
static void shape_streams(const void *context, int row, int width, float *values) {
    static const float SIZES[] = {1, 0, 5e-4f, 3000, 1};
    (void)context;
    for (int i = 0; i < width; i++)
        values[i] *= SIZES[(size_t)(row + i / (width / HC_WIDTH)) % COUNT_OF(SIZES)];
}

struct writing {
    struct hc_shape shape;
    bool adds, norms;
    struct rows before, delta, low, weight, streams, normed;
};

static void judge_sum(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct writing *w = context;
    int width = w->shape.width;
    float *before = scratch, *delta = scratch + width;
    rows_read(&w->delta, row, 0, width, delta);
    for (int s = 0; s < HC_WIDTH; s++) {
        rows_read(&w->before, row, s * width, width, before);
        double strength = 2 * reference_sigmoid((double)rows_at(&w->low, row, w->shape.rank + s) / HC_WIDTH);
        for (int i = 0; i < width; i++) {
            /* The strength's error is taken as of its range: that of a shut gate is not relative. */
            if (w->adds)
                verdict_add(verdict, row, s * width + i, before[i] + strength * delta[i],
                            function_error(delta[i]));
            else
                verdict_add_exact(verdict, row, s * width + i, before[i]);
        }
    }
}

/* The sum of squares, a random walk, gets sqrt(width) f32 roundings, and the remaining steps eight. */
static void judge_norm(const void *context, int row, float *x, struct verdict *verdict) {
    const struct writing *w = context;
    int width = w->shape.width;
    for (int first = 0; first < HC_WIDTH * width; first += width) {
        rows_read(&w->streams, row, first, width, x);
        double factor = reference_inverse_rms(x, width, NORM_EPSILON);
        for (int i = 0; i < width; i++) {
            double want = x[i] * factor * host_floats(&w->weight)[first + i];
            verdict_add(verdict, row, first + i, want, (sqrt(width) + 8) * rounding_error(TYPE_F32, want));
        }
    }
}

static void run_writing(struct trial *trial, struct writing *w, int first_row, int n_rows) {
    struct rows from = rows_slice(&w->before, first_row, n_rows);
    struct rows delta = rows_clone(trial, &w->delta, first_row, n_rows);
    struct rows low = rows_clone(trial, &w->low, first_row, n_rows);
    w->streams = rows_open(trial, TYPE_F32, n_rows, from.width, GUARD_BYTE);
    w->normed = rows_open(trial, delta.type, n_rows, from.width, GUARD_BYTE);
    rows_copy(trial, &w->streams, &from);
    trial->backend->ops->hc_add_norm(trial->backend, device_floats(&w->streams),
                                     w->adds ? delta.device : NULL, w->adds ? device_floats(&low) : NULL,
                                     w->norms ? device_floats(&w->weight) : NULL, NORM_EPSILON, n_rows,
                                     w->norms ? w->normed.device : NULL);
}

static void expect_writing(struct trial *trial, struct writing *w, bool adds, bool norms) {
    int n_rows = w->before.n_rows;
    size_t n_scratch = 2 * (size_t)w->shape.width;
    w->adds = adds;
    w->norms = norms;
    run_writing(trial, w, 0, n_rows);
    expect_near(trial, adds ? "streams + delta" : "streams", &w->streams,
                (struct judging){judge_sum, w, n_rows, n_scratch});
    if (norms) expect_near(trial, "normed", &w->normed, (struct judging){judge_norm, w, n_rows, n_scratch});
    for (int n_some = 1; n_some <= 9; n_some += 8) {
        struct writing some = *w;
        run_writing(trial, &some, 1, n_some);
        expect_same(trial, "streams of fewer rows", &some.streams, &w->streams, 1);
        if (norms) expect_same(trial, "normed of fewer rows", &some.normed, &w->normed, 1);
    }
}

static void write_back(struct trial *trial, const void *parameters) {
    struct writing w = {.shape = *(const struct hc_shape *)parameters};
    int width = w.shape.width, n_rows = trial->full ? 300 : 11;
    trial_prepare(trial, (struct workload){.max_rows = n_rows, .hc = w.shape});
    w.weight = rows_uniform(trial, HC_WIDTH * width, -2, 2);
    w.before = rows_input(trial, TYPE_F32, n_rows, HC_WIDTH * width, shape_streams, NULL);
    w.delta = rows_input(trial, trial->backend->activation_type, n_rows, width, NULL, NULL);
    w.low = rows_input(trial, TYPE_F32, n_rows, hc_low_width(&w.shape), shape_low, NULL);
    struct writing fused = w;
    expect_writing(trial, &fused, true, true);
    expect_writing(trial, &w, false, true);
    expect_writing(trial, &w, true, false);
    expect_same(trial, "streams without the norm", &w.streams, &fused.streams, 0);
}

/* ---- hc_down ---- */

struct mix_case {
    struct hc_shape shape;
    enum tensor_type type;
    int n_rows;
};

static const int FEWER[] = {1, 17, 64, 129, 300, 1000, 2098}; /* rows */

static void down(struct trial *trial, const void *parameters) {
    const struct mix_case *c = parameters;
    struct product product = {.spec = {.n_parts = 2}, .f32_out = true, .hc = c->shape};
    product.spec.parts[0] = random_tensor(trial, c->type, c->shape.rank, HC_WIDTH * c->shape.width);
    product.spec.parts[1] = random_tensor(trial, TYPE_F32, HC_WIDTH, HC_WIDTH * c->shape.width);
    product_run(trial, &product, c->n_rows, NULL);
    for (size_t i = 0; i < COUNT_OF(FEWER) && FEWER[i] + 2 <= c->n_rows; i++)
        product_rerun(trial, &product, 2, FEWER[i]);
}

static void check_down(struct harness *harness, enum tensor_type type, int width, int rank, int n_rows) {
    struct mix_case c = {{.width = width, .rank = rank, .n_streams = HC_WIDTH}, type, n_rows};
    trial_run(harness, down, &c, "streams/down/%s/width-%d/rank-%d", type_info(type)->name, width, rank);
}

/* ---- hc_mix ---- */

struct mixing {
    const struct backend *backend;
    struct hc_shape shape;
    struct matrix_spec spec;
    struct matrix *up;
    struct rows low, normed, out;
    int step; /* one in this many outputs is compared */
};

/* A gate's argument may be stored as an activation, and the sigmoid's slope is at most 1/4. */
static void judge_mix(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct mixing *m = context;
    int rank = m->shape.rank, width = m->shape.width;
    float *x = scratch, *x_errors = x + rank, *weights = x_errors + rank;
    for (int i = 0; i < rank; i++) {
        double silu = reference_silu((double)rows_at(&m->low, row, i) / HC_WIDTH);
        bounded_keep(m->backend, (struct bounded){silu, function_error(silu)}, &x[i], &x_errors[i]);
    }
    for (int column = row % m->step; column < width; column += m->step) {
        double want = 0, error = 0;
        for (int i = column; i < HC_WIDTH * width; i += width) {
            operand_weights(m->backend, m->spec.parts, i, weights);
            struct bounded sum = bounded_chain(m->backend, weights, x, x_errors, rank);
            double normed = rows_at(&m->normed, row, i);
            want += reference_sigmoid(sum.value) * normed;
            error += (sum.error + rounding_error(m->normed.type, sum.value)) / 4 * fabs(normed) +
                     function_error(normed);
        }
        verdict_add(verdict, row, column, want / HC_WIDTH, error / HC_WIDTH);
    }
}

static struct rows run_mix(struct trial *trial, const struct mixing *m, int first_row, int n_rows,
                           const struct matrix *reader) {
    struct rows low = rows_clone(trial, &m->low, first_row, n_rows);
    struct rows normed = rows_clone(trial, &m->normed, first_row, n_rows);
    struct rows out = rows_open(trial, normed.type, n_rows, m->shape.width, GUARD_BYTE);
    backend_announce(trial->backend, out.device, reader);
    trial->backend->ops->hc_mix(trial->backend, m->up, device_floats(&low), normed.device, n_rows,
                                out.device);
    return out;
}

static void expect_twins(struct trial *trial, const struct mixing *m) {
    struct twin_reader reader = twin_reader_open(trial, m->shape.width);
    int n_rows = m->out.n_rows;
    trial_prepare(trial, (struct workload){
                             .max_rows = n_rows, .matrices = &reader.spec, .n_matrices = 1, .hc = m->shape});
    struct rows want = twin_read(trial, &reader, &m->out);
    rows_fetch(trial, &want);
    for (size_t i = 0; i < COUNT_OF(FEWER) && FEWER[i] + 2 <= n_rows; i++) {
        struct rows out = run_mix(trial, m, 2, FEWER[i], reader.matrix);
        struct rows got = twin_read(trial, &reader, &out);
        expect_same(trial, "announced rows", &got, &want, 2);
    }
}

static void mix(struct trial *trial, const void *parameters) {
    const struct mix_case *c = parameters;
    int wide = HC_WIDTH * c->shape.width;
    struct mixing m = {
        .backend = trial->backend, .shape = c->shape, .spec = {.n_parts = 1, .is_hc_gate = true}};
    m.spec.parts[0] = random_tensor(trial, c->type, wide, c->shape.rank);
    trial_prepare(trial, (struct workload){
                             .max_rows = c->n_rows, .matrices = &m.spec, .n_matrices = 1, .hc = c->shape});
    m.up = trial_matrix(trial, &m.spec);
    m.low = rows_input(trial, TYPE_F32, c->n_rows, hc_low_width(&c->shape), shape_low, NULL);
    m.normed = rows_input(trial, m.backend->activation_type, c->n_rows, wide, NULL, NULL);
    m.out = run_mix(trial, &m, 0, c->n_rows, NULL);
    m.step = 1 + (int)((double)c->n_rows * wide * c->shape.rank / (trial->full ? FULL_SAMPLE : SMALL_SAMPLE));
    expect_near(trial, "all rows", &m.out,
                (struct judging){judge_mix, &m, c->n_rows, 3 * (size_t)c->shape.rank});
    for (size_t i = 0; i < COUNT_OF(FEWER) && FEWER[i] + 2 <= c->n_rows; i++) {
        struct rows out = run_mix(trial, &m, 2, FEWER[i], NULL);
        expect_same(trial, "fewer rows", &out, &m.out, 2);
    }
    if (twins_are_made(m.backend, c->shape.width)) expect_twins(trial, &m);
}

static void check_mix(struct harness *harness, enum tensor_type type, int width, int rank, int n_rows) {
    struct mix_case c = {{.width = width, .rank = rank, .n_streams = HC_WIDTH}, type, n_rows};
    trial_run(harness, mix, &c, "streams/mix/%s/width-%d/rank-%d", type_info(type)->name, width, rank);
}

void check_hc(struct harness *harness) {
    static const struct hc_shape SHAPES[] = {
        {32, 8, 0, 0, HC_WIDTH}, {160, 24, 0, 0, HC_WIDTH}, {2560, 320, 0, 0, HC_WIDTH}};
    for (const struct hc_shape *shape = SHAPES; shape < SHAPES + COUNT_OF(SHAPES); shape++) {
        trial_run(harness, spread, shape, "streams/spread/width-%d", shape->width);
        trial_run(harness, write_back, shape, "streams/write/width-%d", shape->width);
    }
    int many = harness->full ? 1063 : 170;
    check_down(harness, TYPE_BF16, 32, 8, many);
    check_down(harness, TYPE_BF16, 352, 24, many);
    check_down(harness, TYPE_Q8_0, 96, 32, many);
    if (harness->full) check_down(harness, TYPE_BF16, 2560, 320, 2100);
    check_mix(harness, TYPE_BF16, 32, 8, many);
    check_mix(harness, TYPE_F32, 160, 8, many);
    check_mix(harness, TYPE_Q8_0, 96, 32, many);
    for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++) {
        if (!type_info(type)) continue;
        int rank = 320 % type_info(type)->block_values ? MAX_BLOCK_VALUES : 320;
        check_mix(harness, type, harness->full ? 160 : 32, rank, harness->full ? 302 : 9);
        if (harness->full && rank == 320) check_mix(harness, type, 256, rank, 302);
    }
    check_mix(harness, TYPE_BF16, 2560, 320, harness->full ? 2100 : 3);
    if (harness->full) check_mix(harness, TYPE_Q8_0, 2560, 320, 2100);
}
