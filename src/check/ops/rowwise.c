/* Checks of embed, add_norm and summarize. */
#include <math.h>
#include <string.h>

#include "check/harness/reference.h"
#include "check/ops/product.h"
#include "check/suites.h"

/* ---- embed ---- */

struct lookup {
    const struct tensor *table;
    const int32_t *tokens;
    enum tensor_type operand;
    const struct rows *x;
};

/* A back end may keep the table as stored, or rounded as for a product. */
static void judge_lookup(const void *context, int row, float *values, struct verdict *verdict) {
    const struct lookup *lookup = context;
    tensor_decode_row(lookup->table, lookup->tokens[row], values);
    for (int i = 0; i < lookup->table->n_cols; i++) {
        bool as_stored = rows_at(lookup->x, row, i) == values[i];
        verdict_add_exact(verdict, row, i, as_stored ? values[i] : round_to_type(lookup->operand, values[i]));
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
    struct batch batch = {N_ROWS, 1, tokens, &span};
    struct rows x = rows_open(trial, TYPE_F32, N_ROWS, width, GUARD_BYTE);
    backend->ops->begin_pass(backend, &batch);
    backend->ops->embed(backend, table, device_floats(&x));
    struct lookup lookup = {spec.parts, tokens, operand_type(backend), &x};
    expect_near(trial, "x", &x, (struct judging){judge_lookup, &lookup, N_ROWS, (size_t)width});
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

/* ---- summarize ---- */

enum logit_row {
    ROW_PLAIN,
    ROW_TIES,
    ROW_ZEROS, /* -0 and +0 are the best */
    ROW_RISING,
    ROW_VERY_LOW, /* exp of any of them is zero */
    ROW_NAN,
    ROW_INFINITY,
    ROW_MINUS_INFINITY,
    ROW_PEAK, /* after the spoiled rows, which must not reach it */
    N_LOGIT_ROWS
};

static void shape_logits(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) {
        if (row == ROW_TIES) values[i] = floorf(values[i]);
        if (row == ROW_ZEROS) values[i] = i % 3 == 2 ? -1.0f : i % 3 ? 0.0f : -0.0f;
        if (row == ROW_RISING) values[i] = (float)i / 1024;
        if (row == ROW_VERY_LOW) values[i] -= 1000;
        if (row == ROW_PLAIN) values[i] *= 4;
    }
    if (row == ROW_NAN) values[width - 1] = NAN;
    if (row == ROW_INFINITY) values[width / 2] = INFINITY;
    if (row == ROW_MINUS_INFINITY) values[width / 3] = -INFINITY;
    if (row == ROW_PEAK) values[width - 1] = 200;
}

static void expect_field(struct trial *trial, int row, const char *field, double got, double want,
                         double tolerance) {
    double error = fabs(got - want);
    if (!(error <= tolerance))
        trial_fail(trial, "row %d: %s is %.9g, not %.9g within %.2g", row, field, got, want, tolerance);
    trial->n_measured++;
    trial->worst_error = fmax(trial->worst_error, error);
    if (error > 0) trial->worst_share = fmax(trial->worst_share, error / tolerance);
}

static void expect_summary(struct trial *trial, const struct rows *all, int row, int target, int n_top,
                           const struct logit_summary *got) {
    if (row >= ROW_NAN && row <= ROW_MINUS_INFINITY) {
        if (!isnan(got->sum))
            trial_fail(trial, "row %d has a logit that is not finite, but its sum is %.9g", row, got->sum);
        return;
    }
    int n_vocab = all->width;
    const float *logits = host_floats(all) + (size_t)row * (size_t)row_stride(n_vocab);
    double max = logits[reference_next_best(logits, n_vocab, -1)];
    expect_field(trial, row, "max", got->max, max, 0);
    /* In the log, the error is relative: sqrt(n) roundings for the sum, and 32 for exp and its argument. */
    expect_field(trial, row, "log(sum)", log((double)got->sum), log(reference_sum_exp(logits, n_vocab, max)),
                 (sqrt(n_vocab) + 32) * unit_roundoff(TYPE_F32));
    if (target >= 0) expect_field(trial, row, "the target's logit", got->target_logit, logits[target], 0);
    for (int rank = 0, id = -1; rank < n_top; rank++) {
        id = reference_next_best(logits, n_vocab, id);
        if (got->top_ids[rank] != id || got->top_logits[rank] != logits[id])
            trial_fail(trial, "row %d: rank %d of %d is id %d with %.9g, not id %d with %.9g", row, rank,
                       n_top, got->top_ids[rank], got->top_logits[rank], id, logits[id]);
    }
}

static void run_summarize(struct trial *trial, const struct rows *logits, const int32_t *targets, int n_top,
                          struct logit_summary *summaries) {
    memset(summaries, NAN_BYTE, (size_t)logits->n_rows * sizeof *summaries);
    trial->backend->ops->summarize(trial->backend, device_floats(logits), logits->n_rows, logits->width,
                                   targets, n_top, summaries);
    trial_sync(trial);
}

static void summarize_vocabulary(struct trial *trial, const void *parameters) {
    int n_vocab = *(const int *)parameters, n_top = MIN(n_vocab, IDEM_MAX_TOP);
    trial_prepare(trial, (struct workload){.max_rows = N_LOGIT_ROWS, .max_logit_rows = N_LOGIT_ROWS});
    struct rows logits = rows_input(trial, TYPE_F32, N_LOGIT_ROWS, n_vocab, shape_logits, NULL);
    int32_t targets[N_LOGIT_ROWS] = {n_vocab - 1, -1, 0, n_vocab / 2, [ROW_PEAK] = n_vocab / 3};
    struct logit_summary together[N_LOGIT_ROWS], alone;
    run_summarize(trial, &logits, targets, n_top, together);
    for (int row = 0; row < N_LOGIT_ROWS; row++) {
        expect_summary(trial, &logits, row, targets[row], n_top, &together[row]);
        struct rows one = rows_clone(trial, &logits, row, 1);
        int n_few = MIN(n_vocab, row % 3);
        run_summarize(trial, &one, &targets[row], n_few, &alone);
        expect_summary(trial, &logits, row, targets[row], n_few, &alone);
        if (isnan(alone.sum)) continue;
        if (alone.sum != together[row].sum)
            trial_fail(trial, "row %d: the sum is %.9g alone, and %.9g among other rows", row, alone.sum,
                       together[row].sum);
        trial->n_identical++;
    }
}

void check_summarize(struct harness *harness) {
    static const int SIZES[] = {1, 7, 64, 259, 4099, 33001, 248320};
    for (size_t i = 0; i < COUNT_OF(SIZES) - !harness->full; i++)
        trial_run(harness, summarize_vocabulary, &SIZES[i], "summarize/vocabulary-%d", SIZES[i]);
}
