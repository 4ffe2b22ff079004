/* Checks of embed, gather_rows and add_norm. */
#include <math.h>
#include <string.h>

#include "check/harness/bounds.h"
#include "check/harness/reference.h"
#include "check/ops/product.h"
#include "check/suites.h"

/* ---- embed ---- */

struct lookup {
    const struct tensor *table;
    const int32_t *tokens;
    const struct backend *backend;
    const struct rows *x;
};

/* A back end may keep the table as stored, or rounded as for a product. */
static void judge_lookup(const void *context, int row, float *values, struct verdict *verdict) {
    const struct lookup *lookup = context;
    float *operands = values + lookup->table->n_cols;
    tensor_decode_row(lookup->table, lookup->tokens[row], values);
    rounded_weights(lookup->backend, lookup->table, lookup->tokens[row], operands);
    for (int i = 0; i < lookup->table->n_cols; i++) {
        bool as_stored = rows_at(lookup->x, row, i) == values[i];
        verdict_add_exact(verdict, row, i, as_stored ? values[i] : operands[i]);
    }
}

static void embed_width(struct trial *trial, enum tensor_type type, int width) {
    enum { N_VOCAB = 101, N_ROWS = 37 };
    struct backend *backend = trial->backend;
    struct matrix_spec spec = {.parts = {random_tensor(trial, type, N_VOCAB, width)}, .n_parts = 1};
    trial_prepare(trial, (struct workload){.max_rows = N_ROWS, .max_context = N_ROWS});
    struct matrix *table = trial_matrix(trial, &spec);

    int32_t tokens[N_ROWS] = {N_VOCAB - 1, 0, 0}, page = 0;
    for (int row = 3; row < N_ROWS; row++) tokens[row] = (int32_t)(trial_key(trial) % N_VOCAB);
    struct span span = {.n_rows = N_ROWS, .pages = &page};
    struct batch batch = {N_ROWS, 1, tokens, .spans = &span};
    struct rows x = rows_open(trial, TYPE_F32, N_ROWS, width, GUARD_BYTE);
    backend->ops->begin_pass(backend, &batch);
    backend->ops->embed(backend, table, NULL, device_floats(&x));
    struct lookup lookup = {spec.parts, tokens, backend, &x};
    expect_near(trial, "x", &x, (struct judging){judge_lookup, &lookup, N_ROWS, 2 * (size_t)width});

    int32_t *device_tokens = trial_device(trial, sizeof tokens, NAN_BYTE);
    backend->ops->upload(backend, device_tokens, tokens, sizeof tokens);
    struct rows again = rows_open(trial, TYPE_F32, N_ROWS, width, GUARD_BYTE);
    struct batch without_tokens = {N_ROWS, 1, NULL, .spans = &span};
    backend->ops->begin_pass(backend, &without_tokens);
    backend->ops->embed(backend, table, device_tokens, device_floats(&again));
    expect_same(trial, "from tokens on the device", &again, &x, 0);
}

static void gather(struct trial *trial, const void *parameters) {
    enum { N_ROWS = 6, WIDTH = 2568 };
    static const int32_t CHOSEN[N_ROWS] = {5, 0, -1, 3, 3, 1};
    struct backend *backend = trial->backend;
    (void)parameters;
    trial_prepare(trial, (struct workload){.max_rows = N_ROWS});
    struct rows from = rows_input(trial, backend->activation_type, N_ROWS, WIDTH, NULL, NULL);
    struct rows to = rows_clone(trial, &from, 0, N_ROWS);
    int32_t *chosen = trial_device(trial, sizeof CHOSEN, NAN_BYTE);
    backend->ops->upload(backend, chosen, CHOSEN, sizeof CHOSEN);
    backend->ops->gather_rows(backend, from.device, chosen, N_ROWS, WIDTH, to.device);
    for (int i = 0; i < N_ROWS; i++) {
        struct rows row = rows_slice(&to, i, 1);
        expect_same(trial, "a gathered row", &row, &from, CHOSEN[i] < 0 ? i : CHOSEN[i]);
    }
}

static void embed_type(struct trial *trial, const void *parameters) {
    enum tensor_type type = *(const enum tensor_type *)parameters;
    int block = type_info(type)->block_values;
    embed_width(trial, type, ROUND_UP(72, block));
    embed_width(trial, type, ROUND_UP(2568, block));
}

void check_embed(struct harness *harness) {
    for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++)
        if (type_info(type)) trial_run(harness, embed_type, &type, "embed/%s", type_info(type)->name);
    trial_run(harness, gather, NULL, "embed/gather");
}

/* ---- add_norm ---- */

static const float NORM_EPSILON = 1e-6f;

struct norming {
    struct rows before, delta, weight, x, out; /* delta.device is NULL for no delta */
};

/* Rows of zeros, rows that epsilon dominates, rows beyond the range of f16 when squared, and plain ones. */
static void shape_residual(const void *context, int row, int width, float *values) {
    static const float SIZES[] = {1, 0, 5e-4f, 3000, 1};
    (void)context;
    for (int i = 0; i < width; i++) values[i] *= SIZES[(size_t)row % COUNT_OF(SIZES)];
}

static void judge_sum(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct norming *n = context;
    (void)scratch;
    for (int i = 0; i < n->x.width; i++) {
        float delta = n->delta.device ? rows_at(&n->delta, row, i) : 0;
        verdict_add_exact(verdict, row, i, rows_at(&n->before, row, i) + delta);
    }
}

/* The sum of squares, a random walk, gets sqrt(width) f32 roundings, and the remaining steps eight. */
static void judge_norm(const void *context, int row, float *x, struct verdict *verdict) {
    const struct norming *n = context;
    int width = n->x.width;
    rows_read(&n->x, row, 0, width, x);
    double factor = reference_inverse_rms(x, width, NORM_EPSILON);
    for (int i = 0; i < width; i++) {
        double want = x[i] * factor * host_floats(&n->weight)[i];
        verdict_add(verdict, row, i, want, (sqrt(width) + 8) * rounding_error(TYPE_F32, want));
    }
}

static void run_norm(struct trial *trial, struct norming *n, int first_row, int n_rows) {
    struct backend *backend = trial->backend;
    int width = n->before.width;
    struct rows from = rows_slice(&n->before, first_row, n_rows);
    const void *delta = n->delta.device ? rows_clone(trial, &n->delta, first_row, n_rows).device : NULL;
    n->x = rows_open(trial, TYPE_F32, n_rows, width, GUARD_BYTE);
    n->out = rows_open(trial, backend->activation_type, n_rows, width, GUARD_BYTE);
    rows_copy(trial, &n->x, &from);
    backend->ops->add_norm(backend, device_floats(&n->x), delta, device_floats(&n->weight), NORM_EPSILON,
                           n_rows, width, n->out.device);
}

static void add_norm_width(struct trial *trial, const void *parameters) {
    int width = *(const int *)parameters, n_rows = trial->full ? 1063 : 19;
    trial_prepare(trial, (struct workload){.max_rows = n_rows});
    struct norming all = {.weight = rows_uniform(trial, width, -2, 2)};
    all.before = rows_input(trial, TYPE_F32, n_rows, width, shape_residual, NULL);
    for (int with_delta = 0; with_delta < 2; with_delta++) {
        if (with_delta)
            all.delta =
                rows_input(trial, trial->backend->activation_type, n_rows, width, shape_residual, NULL);
        run_norm(trial, &all, 0, n_rows);
        expect_near(trial, with_delta ? "x + delta" : "x", &all.x,
                    (struct judging){judge_sum, &all, n_rows, 0});
        expect_near(trial, "out", &all.out, (struct judging){judge_norm, &all, n_rows, (size_t)width});
        for (int n_some = 1; n_some <= 9; n_some += 8) {
            struct norming some = all;
            run_norm(trial, &some, 5, n_some);
            expect_same(trial, "out of fewer rows", &some.out, &all.out, 5);
        }
    }
}

void check_add_norm(struct harness *harness) {
    static const int WIDTHS[] = {8, 72, 576, 1024, 4096, 5120, 8200};
    for (size_t i = 0; i < COUNT_OF(WIDTHS); i++)
        trial_run(harness, add_norm_width, &WIDTHS[i], "add_norm/width-%d", WIDTHS[i]);
}
