/* Checks of what `sample` reports of a row without a draw: its log-sum-exp, its targets and its best tokens.
 */
#include <math.h>

#include "check/harness/expect.h"
#include "check/harness/reference.h"
#include "check/ops/sampling.h"
#include "check/suites.h"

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

static void expect_summary(struct trial *trial, const struct rows *all, int row,
                           const struct sample_row *asked, const struct logit_summary *got) {
    if (row >= ROW_NAN && row <= ROW_MINUS_INFINITY) {
        if (!isnan(got->sum))
            trial_fail(trial, "row %d has a logit that is not finite, but its sum is %.9g", row, got->sum);
        return;
    }
    int n_vocab = all->width, n_top = asked->n_top;
    const float *logits = host_floats(all) + (size_t)row * (size_t)row_stride(n_vocab);
    double max = logits[reference_next_best(logits, n_vocab, -1)];
    expect_field(trial, row, "max", got->max, max, 0);
    /* In the log, the error is relative: sqrt(n) roundings for the sum, and 32 for exp and its argument. */
    expect_field(trial, row, "log(sum)", log((double)got->sum), log(reference_sum_exp(logits, n_vocab, max)),
                 (sqrt(n_vocab) + 32) * unit_roundoff(TYPE_F32));
    for (int i = 0; i < asked->n_targets; i++)
        expect_field(trial, row, "a target's logit", got->target_logits[i], logits[asked->targets[i]], 0);
    for (int rank = 0, id = -1; rank < n_top; rank++) {
        id = reference_next_best(logits, n_vocab, id);
        if (got->top_ids[rank] != id || got->top_logits[rank] != logits[id])
            trial_fail(trial, "row %d: rank %d of %d is id %d with %.9g, not id %d with %.9g", row, rank,
                       n_top, got->top_ids[rank], got->top_logits[rank], id, logits[id]);
    }
}

static void summarize_vocabulary(struct trial *trial, const void *parameters) {
    int n_vocab = *(const int *)parameters;
    trial_prepare(trial, (struct workload){.max_logit_rows = N_LOGIT_ROWS, .n_vocab = n_vocab});
    struct rows logits = rows_input(trial, TYPE_F32, N_LOGIT_ROWS, n_vocab, shape_logits, NULL);
    struct question questions[N_LOGIT_ROWS] = {0};
    for (int row = 0; row < N_LOGIT_ROWS; row++) {
        struct sample_row *asked = &questions[row].row;
        asked->n_top = MIN(n_vocab, IDEM_MAX_TOP);
        asked->n_targets = SUMMARY_MAX_TARGETS - row;
        for (int i = 0; i < asked->n_targets; i++)
            asked->targets[i] = i ? (int32_t)(trial_key(trial) % (uint64_t)n_vocab) : n_vocab - 1;
    }
    struct logit_summary together[N_LOGIT_ROWS], alone;
    sampling_run(trial, &logits, n_vocab, questions, together);
    for (int row = 0; row < N_LOGIT_ROWS; row++) {
        expect_summary(trial, &logits, row, &questions[row].row, &together[row]);
        struct rows one = rows_clone(trial, &logits, row, 1);
        questions[row].row.n_top = MIN(n_vocab, row % 3);
        sampling_run(trial, &one, n_vocab, &questions[row], &alone);
        expect_summary(trial, &logits, row, &questions[row].row, &alone);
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
