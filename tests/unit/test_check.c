/* The self-test passes on the CPU, and fails on a CPU whose operations are made to misbehave. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "check/suites.h"
#include "unit.h"

struct tally {
    int n_passed, n_skipped;
};

static void count(void *user, const char *name, idem_outcome outcome, const char *detail) {
    struct tally *tally = user;
    tally->n_passed += outcome == IDEM_CHECK_PASSED;
    tally->n_skipped += outcome == IDEM_CHECK_SKIPPED;
    if (outcome != IDEM_CHECK_PASSED) print_message("%s: %s\n", name, detail);
}

static const idem_engine_options CPU = {.device = "cpu"};

static void the_cpu_passes(void **state) {
    (void)state;
    struct tally tally = {0};
    idem_check_options options = {.on_result = count, .user = &tally};
    assert_int_equal(idem_check(NULL, &CPU, &options, NULL), IDEM_OK);
    assert_true(tally.n_passed > 200);
    assert_int_equal(tally.n_skipped, 0);
}

static void a_given_model_is_checked(void **state) {
    (void)state;
    idem_model *model;
    assert_int_equal(idem_model_open_random("tiny-plain:q8_0", NULL, &model, NULL), IDEM_OK);
    struct tally tally = {0};
    idem_check_options options = {.only = "promise/model/chunk-6", .on_result = count, .user = &tally};
    assert_int_equal(idem_check(model, &CPU, &options, NULL), IDEM_OK);
    assert_int_equal(tally.n_passed, 3);
    idem_model_close(model);
}

static void bad_options_are_refused(void **state) {
    (void)state;
    idem_error err;
    assert_int_equal(idem_check(NULL, &CPU, &(idem_check_options){.only = "nonesuch"}, &err),
                     IDEM_ERR_ARGUMENT);
    assert_non_null(strstr(err.message, "nonesuch"));
    assert_int_equal(idem_check(NULL, &CPU, &(idem_check_options){.size = 3}, NULL), IDEM_ERR_ARGUMENT);
    assert_int_equal(idem_check(NULL, &(idem_engine_options){.n_threads = -1}, NULL, NULL),
                     IDEM_ERR_ARGUMENT);
}

/* ---- Faults ---- */

enum fault {
    SKIPS_LAST_ROW,
    WRITES_AFTER,
    WRITES_BEFORE,
    READS_AFTER,
    LAST_BIT_OF_ONE_ROW, /* as another order of summation would */
    SLIGHTLY_OFF,
    WRONG_EPSILON,
    FORGETS_STATE,
    TRUSTS_STALE_STATE,
    IGNORES_PAGE_STRIDE,
    DROPS_NORMS,
    TIES_TO_HIGHER_ID,
    HIDES_NAN,
    IGNORES_LISTS,
    GATES_BY_SILU,
    REFUSES_TYPE,
    DEVICE_FAILS
};

/* Replaces a back end's table. */
struct faulty {
    struct backend_ops ops;
    const struct backend_ops *real;
    enum fault fault;
    bool spares_matmul; /* where it serves as a reference */
    struct span span;   /* of a pass that has one */
    struct batch batch;
    struct workload workload;
};

static struct faulty *faulty_of(struct backend *backend) { return (struct faulty *)backend->ops; }

static void faulty_add_norm(struct backend *backend, float *x, const void *delta, const float *weight,
                            float epsilon, int n_rows, int width, void *out) {
    const struct faulty *f = faulty_of(backend);
    float *values = out;
    f->real->add_norm(backend, x, delta, weight, f->fault == WRONG_EPSILON ? 2 * epsilon : epsilon,
                      n_rows - (f->fault == SKIPS_LAST_ROW), width, out);
    if (f->fault == WRITES_AFTER) values[n_rows * width] = 0;
    if (f->fault == WRITES_BEFORE) values[-1] = 0;
    if (f->fault == READS_AFTER) values[0] += 0 * weight[width];
}

static void spoil_output(const struct faulty *f, int n_rows, float *values) {
    if (f->fault == LAST_BIT_OF_ONE_ROW && n_rows == 1) values[2] = f32_from_bits(f32_to_bits(values[2]) ^ 1);
    if (f->fault == SLIGHTLY_OFF) values[0] += 1e-4f;
}

static void faulty_matmul(struct backend *backend, const struct matrix *matrix, const void *in, int n_rows,
                          void *out, bool f32_out) {
    const struct faulty *f = faulty_of(backend);
    f->real->matmul(backend, matrix, in, n_rows - (f->fault == SKIPS_LAST_ROW), out, f32_out);
    if (!f->spares_matmul) spoil_output(f, n_rows, out);
}

static void faulty_begin_pass(struct backend *backend, const struct batch *batch) {
    struct faulty *f = faulty_of(backend);
    f->batch = *batch;
    if (batch->n_spans == 1) {
        f->span = batch->spans[0];
        f->batch.spans = &f->span;
        if (f->fault == FORGETS_STATE) f->span.position = 0;
        if (f->fault == TRUSTS_STALE_STATE) f->span.position++;
    }
    f->real->begin_pass(backend, &f->batch);
}

static void faulty_attention(struct backend *backend, const struct attention_layer *layer, const void *in,
                             void *out) {
    const struct faulty *f = faulty_of(backend);
    struct attention_layer changed = *layer;
    if (f->fault == DROPS_NORMS) changed.q_norm = changed.k_norm = NULL;
    if (f->fault == IGNORES_LISTS) changed.selected = NULL;
    if (f->fault == IGNORES_PAGE_STRIDE) changed.page_bytes -= 256;
    f->real->attention(backend, &changed, in, out);
}

static idem_status faulty_prepare(struct backend *backend, const struct workload *workload, idem_error *err) {
    struct faulty *f = faulty_of(backend);
    f->workload = *workload;
    if (f->fault == GATES_BY_SILU) f->workload.gdn.sigmoid_gate = false;
    return f->real->prepare(backend, &f->workload, err);
}

static void faulty_moe(struct backend *backend, const struct experts *experts, const float *routes,
                       const void *in, int n_rows, void *out, const struct product_call *shared) {
    const struct faulty *f = faulty_of(backend);
    float *logits = (float *)routes;
    int stride = row_stride(f->workload.moe.n_experts + 1);
    for (int i = 0; i < n_rows * stride; i++) {
        if (f->fault == TIES_TO_HIGHER_ID && f32_to_bits(logits[i]) == 0) logits[i] = 1e-30f; /* above -0 */
        if (f->fault == HIDES_NAN && logits[i] == -INFINITY) logits[i] = -1000;
    }
    f->real->moe(backend, experts, routes, in, n_rows - (f->fault == SKIPS_LAST_ROW), out, shared);
    spoil_output(f, n_rows, out);
}

static void faulty_hc_add_norm(struct backend *backend, float *streams, const void *delta, const float *low,
                               const float *weight, float epsilon, int n_rows, void *normed) {
    const struct faulty *f = faulty_of(backend);
    f->real->hc_add_norm(backend, streams, delta, low, weight,
                         f->fault == WRONG_EPSILON ? 2 * epsilon : epsilon, n_rows, normed);
    spoil_output(f, n_rows, streams);
}

static void faulty_hc_mix(struct backend *backend, const struct matrix *up, const float *low,
                          const void *normed, int n_rows, void *out) {
    faulty_of(backend)->real->hc_mix(backend, up, low, normed, n_rows, out);
    spoil_output(faulty_of(backend), n_rows, out);
}

static void faulty_ple(struct backend *backend, const struct ple_layer *layer, void *in, float *streams) {
    const struct faulty *f = faulty_of(backend);
    struct ple_layer changed = *layer;
    if (f->fault == WRONG_EPSILON) changed.epsilon *= 2;
    f->real->ple(backend, &changed, in, streams);
    spoil_output(f, f->batch.n_rows, streams);
}

static void faulty_index(struct backend *backend, const struct index_layer *layer, void *in) {
    const struct faulty *f = faulty_of(backend);
    struct index_layer changed = *layer;
    if (f->fault == DROPS_NORMS) changed.k_norm = changed.q_norm;
    f->real->index(backend, &changed, in);
    spoil_output(f, f->batch.n_rows, in);
}

static void faulty_select_blocks(struct backend *backend, const struct index_layer *layer,
                                 const void *queries, int32_t *selected, float *scores, int score_stride) {
    const struct faulty *f = faulty_of(backend);
    int n_kept = f->workload.attention.n_kept_blocks;
    f->real->select_blocks(backend, layer, queries, selected, scores, score_stride);
    if (scores) spoil_output(f, f->batch.n_rows, scores);
    if (f->fault == TIES_TO_HIGHER_ID) selected[n_kept - 1]++;
    for (int i = 0; f->fault == HIDES_NAN && i < f->batch.n_rows * n_kept; i++)
        if (selected[i] == QSA_SPOILT) selected[i] = 0;
}

static void faulty_sample(struct backend *backend, const struct sample_batch *batch, bool has_top) {
    const struct faulty *f = faulty_of(backend);
    for (struct sample_row *row = batch->lists; row < batch->lists + batch->n_rows; row++) {
        if (f->fault == SLIGHTLY_OFF) row->temperature *= 1.1f;
        if (f->fault == IGNORES_LISTS) row->mask_offset = 0;
    }
    f->real->sample(backend, batch, has_top);
    for (int i = 0; f->fault == TIES_TO_HIGHER_ID && i < batch->n_rows; i++) {
        struct logit_summary *s = &batch->summaries[i];
        if (batch->lists[i].n_top > 1 && s->top_logits[0] == s->top_logits[1]) s->top_ids[0] = s->top_ids[1];
    }
}

static idem_status faulty_matrix_open(struct backend *backend, const struct matrix_spec *spec,
                                      struct matrix **out, idem_error *err) {
    const struct faulty *f = faulty_of(backend);
    if (f->fault == REFUSES_TYPE) return FAIL(err, IDEM_ERR_UNSUPPORTED, "no such type here");
    return f->real->matrix_open(backend, spec, out, err);
}

static idem_status faulty_sync(struct backend *backend, idem_error *err) {
    const struct faulty *f = faulty_of(backend);
    return f->fault == DEVICE_FAILS ? FAIL(err, IDEM_ERR_DEVICE, "fell over") : f->real->sync(backend, err);
}

struct report {
    int n_results;
    idem_outcome outcome;
    char detail[1024];
};

static void keep(void *user, const char *name, idem_outcome outcome, const char *detail) {
    struct report *report = user;
    (void)name;
    report->n_results++;
    report->outcome = outcome;
    snprintf(report->detail, sizeof report->detail, "%s", detail);
}

static struct report run_faulty(enum fault fault, void (*suite)(struct harness *), const char *only) {
    struct report report = {0};
    struct harness harness = {.options = {.only = only, .on_result = keep, .user = &report}};
    assert_int_equal(backend_open(&CPU, (struct weight_kind){.type = TYPE_F32}, &harness.backend, NULL),
                     IDEM_OK);
    struct faulty faulty = {.ops = *harness.backend->ops, .real = harness.backend->ops, .fault = fault};
    faulty.spares_matmul = suite != check_matmul;
    faulty.ops.prepare = faulty_prepare;
    faulty.ops.moe = faulty_moe;
    faulty.ops.hc_add_norm = faulty_hc_add_norm;
    faulty.ops.hc_mix = faulty_hc_mix;
    faulty.ops.ple = faulty_ple;
    faulty.ops.index = faulty_index;
    faulty.ops.select_blocks = faulty_select_blocks;
    faulty.ops.add_norm = faulty_add_norm;
    faulty.ops.matmul = faulty_matmul;
    faulty.ops.begin_pass = faulty_begin_pass;
    faulty.ops.attention = faulty_attention;
    faulty.ops.sample = faulty_sample;
    faulty.ops.matrix_open = faulty_matrix_open;
    faulty.ops.sync = faulty_sync;
    harness.backend->ops = &faulty.ops;
    suite(&harness);
    harness.backend->ops = faulty.real;
    backend_close(harness.backend);
    return report;
}

static void each_fault_is_named(void **state) {
    (void)state;
    static const struct {
        enum fault fault;
        void (*suite)(struct harness *);
        const char *only, *phrase;
    } CASES[] = {
        {SKIPS_LAST_ROW, check_add_norm, "width-72", "row 18, column 0 is -nan"},
        {WRITES_AFTER, check_add_norm, "width-72", "a write outside"},
        {WRITES_BEFORE, check_add_norm, "width-72", "byte -4 is 0x00"},
        {READS_AFTER, check_add_norm, "width-72", "row 0, column 0 is"},
        {WRONG_EPSILON, check_add_norm, "width-72", "row 2, column 0 is"},
        {SKIPS_LAST_ROW, check_matmul, "Q4_K/row-counts", "row 299, column"},
        {LAST_BIT_OF_ONE_ROW, check_matmul, "Q4_K/row-counts", "the bits moved: row 0, column 2"},
        {SLIGHTLY_OFF, check_matmul, "BF16/row-counts", "row 0, column 0 is"},
        {FORGETS_STATE, check_gdn, "chunks", "in chunks of 64: the bits moved: row 64, column 0"},
        {TRUSTS_STALE_STATE, check_gdn, "length-2", "row 0, column 0 is"},
        {IGNORES_PAGE_STRIDE, check_attention, "head-64/group-1", "a stray write"},
        {DROPS_NORMS, check_attention, "head-64/group-1", "whole: row 1,"},
        {TIES_TO_HIGHER_ID, check_summarize, "vocabulary-64", "rank 0"},
        {SLIGHTLY_OFF, check_sample, "sample/vocabulary-4099", "drew id"},
        {IGNORES_LISTS, check_sample, "sample/vocabulary-259", "drew id"},
        {SLIGHTLY_OFF, check_sample, "sample/distribution/plain", "chi-square"},
        {GATES_BY_SILU, check_gdn, "sigmoid-gate", "whole: row 0, column 0 is"},
        {SKIPS_LAST_ROW, check_moe, "counts/floats", "row 432, column 0 is"},
        {SLIGHTLY_OFF, check_moe, "counts/floats", "row 0, column 0 is"},
        {LAST_BIT_OF_ONE_ROW, check_moe, "Q4_K/one-type", "the bits moved: row 2, column 2"},
        {TIES_TO_HIGHER_ID, check_moe, "experts-40", "row 2, column 0 is"},
        {HIDES_NAN, check_moe, "experts-40", "spoilt row 17, column 0 is"},
        {WRONG_EPSILON, check_hc, "write/width-32", "normed: row"},
        {SLIGHTLY_OFF, check_hc, "write/width-32", "streams + delta: row 0, column 0 is"},
        {SLIGHTLY_OFF, check_hc, "mix/BF16/width-32/rank-8", "row 0, column 0 is"},
        {LAST_BIT_OF_ONE_ROW, check_hc, "mix/Q4_0", "the bits moved: row 2, column 2"},
        {WRONG_EPSILON, check_ple, "chunks", "whole: row"},
        {SLIGHTLY_OFF, check_ple, "chunks", "whole: row 0, column 0 is"},
        {FORGETS_STATE, check_ple, "chunks", "in chunks of 64: the bits moved: row 64, column 0"},
        {TRUSTS_STALE_STATE, check_ple, "chunks", "whole: row 2, column 0 is"},
        {DROPS_NORMS, check_index, "chunks", "whole: row 3, column 512 is"},
        {LAST_BIT_OF_ONE_ROW, check_index, "chunks", "the bits moved"},
        {LAST_BIT_OF_ONE_ROW, check_select_blocks, "context-1330", "1 queries from row 69"},
        {TRUSTS_STALE_STATE, check_select_blocks, "context-1330", "in the naive form"},
        {TIES_TO_HIGHER_ID, check_select_blocks, "equal", "entry 19 of the list is block 20"},
        {HIDES_NAN, check_select_blocks, "not-finite", "is NaN, but its list starts with block 0"},
        {IGNORES_LISTS, check_sparse_attention, "group-2/chunks", "whole: row 19,"},
        {DEVICE_FAILS, check_add_norm, NULL, "fell over"}, /* and the other widths are not tried */
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        struct report report = run_faulty(CASES[i].fault, CASES[i].suite, CASES[i].only);
        if (report.n_results != 1 || report.outcome != IDEM_CHECK_FAILED ||
            !strstr(report.detail, CASES[i].phrase))
            fail_msg("case %zu: %d results, the last: %s", i, report.n_results, report.detail);
    }
}

/* Charges 1000 s to a stage of its own, as a GPU's operations mark theirs. */
static void staged_gdn(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out) {
    faulty_of(backend)->real->gdn(backend, layer, in, out);
    backend_mark(backend, "first part");
    backend_charge(backend, "second part", 1000);
}

static void a_speed_counts_every_stage_of_its_operation(void **state) {
    (void)state;
    struct harness harness = {.sample = "speed/gdn"};
    assert_int_equal(backend_open(&CPU, (struct weight_kind){.type = TYPE_F32}, &harness.backend, NULL),
                     IDEM_OK);
    struct faulty faulty = {.ops = *harness.backend->ops, .real = harness.backend->ops};
    faulty.ops.gdn = staged_gdn;
    harness.backend->ops = &faulty.ops;
    measure_speeds(&harness);
    harness.backend->ops = faulty.real;
    backend_close(harness.backend);
    assert_true(strtod(strchr(harness.report.speeds.data, ' '), NULL) > 1e6); /* in ms */
    report_free(&harness.report);
}

static void a_refused_type_is_a_skip(void **state) {
    (void)state;
    struct report report = run_faulty(REFUSES_TYPE, check_matmul, "Q8_0/widths");
    assert_int_equal(report.outcome, IDEM_CHECK_SKIPPED);
    assert_string_equal(report.detail, "no such type here");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cpu_passes),
        cmocka_unit_test(a_given_model_is_checked),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(each_fault_is_named),
        cmocka_unit_test(a_refused_type_is_a_skip),
        cmocka_unit_test(a_speed_counts_every_stage_of_its_operation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
