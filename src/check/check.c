/* idem_check: the self-test of a device. */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "check/suites.h"
#include "engine/devices.h"

static idem_status conclude(const struct harness *harness, idem_error *err) {
    if (harness->n_selected == 0)
        return FAIL(
            err, IDEM_ERR_ARGUMENT,
            "no check has '%s' in its name: names start with embed, add_norm, summarize, sample, matmul, "
            "gdn, "
            "attention, moe, streams, ple, qsa, tower, kv-int8, kernels, digest, promise, cache, memory, "
            "split or kv-host",
            harness->options.only);
    if (harness->n_failed == 0) return IDEM_OK;
    return FAIL(err, IDEM_ERR_CHECK, "%d of %d checks failed%s; the first was %s", harness->n_failed,
                harness->n_selected, harness->device_failed ? ", and the device could run no more" : "",
                harness->first_failure.message);
}

static void check_operations(struct harness *harness) {
    check_embed(harness);
    check_add_norm(harness);
    check_summarize(harness);
    check_sample(harness);
    check_matmul(harness);
    check_gdn(harness);
    check_attention(harness);
    check_moe(harness);
    check_fp8(harness);
    check_expert_cache(harness);
    check_hc(harness);
    check_ple(harness);
    check_index(harness);
    check_select_blocks(harness);
    check_sparse_attention(harness);
    check_tower(harness);
    check_int8_kv(harness);
}

/* Stands for the small random models where a device is opened. */
static const idem_model FLOATS = {.weight_kind.type = TYPE_BF16, .suits_fp8 = true};

/* The operations are checked with the plain KV, and check_int8_kv compares the other with that. */
static idem_status open_backend(struct harness *harness, idem_engine_options engine,
                                struct weight_kind weights, idem_error *err) {
    if (engine.kv == IDEM_KV_INT8) engine.kv = IDEM_KV_AUTO;
    return backend_open(&engine, weights, &harness->backend, err);
}

static void close_backend(struct harness *harness) {
    backend_close(harness->backend);
    harness->backend = NULL;
}

/* On a GPU each math mode has instructions of its own, and `auto` may take any of them for some model. */
static idem_status sample_other_modes(struct harness *harness, idem_engine_options engine, idem_error *err) {
    idem_math checked = engine.math;
    harness->full = false;
    harness->sample = "/integers,/widths,/batch,near-cpu-f32,w8a8/";
    for (engine.math = IDEM_MATH_F16; engine.math <= IDEM_MATH_FP8 && !harness->device_failed;
         engine.math++) {
        if (engine.math == checked) continue;
        idem_status status = open_backend(harness, engine, FLOATS.weight_kind, err);
        if (status == IDEM_ERR_UNSUPPORTED) continue; /* the card has no such mode */
        TRY(status);
        snprintf(harness->prefix, sizeof harness->prefix, "%s/", math_name(engine.math));
        check_operations(harness);
        close_backend(harness);
        check_promise(harness, NULL, &engine, true);
    }
    return IDEM_OK;
}

/* For a list of devices: settles the math and the split as an engine would, since neither may then change. */
static idem_status settle_list(const idem_model *model, idem_engine_options *engine, bool *is_mixed,
                               idem_error *err) {
    struct pipeline pipeline = {0};
    idem_status status = devices_open(model ? model : &FLOATS, engine, &pipeline, err);
    if (status == IDEM_OK) {
        engine->math = pipeline.ranks[0].backend->math;
        *is_mixed = devices_are_mixed(&pipeline);
    }
    pipeline_close(&pipeline);
    if (status != IDEM_OK || !model) return status;
    idem_plan plan;
    TRY(idem_engine_plan(model, engine, &plan, err));
    memcpy(engine->split, plan.split, sizeof plan.split);
    return IDEM_OK;
}

/* Of several devices, the first is checked alone, and all of them with the caller's model and in check_split.
 */
static idem_status check_device(struct harness *harness, const idem_model *model, idem_engine_options all,
                                idem_error *err) {
    bool is_list = all.device && strchr(all.device, ','), is_mixed = false,
         picks_math = all.math == IDEM_MATH_AUTO;
    if (is_list) TRY(settle_list(model, &all, &is_mixed, err));
    if (!is_list || !model) memset(all.split, 0, sizeof all.split);
    idem_engine_options engine = all;
    memset(engine.split, 0, sizeof engine.split);
    char name[sizeof harness->backend->device];
    if (is_list) snprintf(name, sizeof name, "%.*s", (int)strcspn(all.device, ","), all.device);
    if (is_list) engine.device = name;
    TRY(open_backend(harness, engine, (model ? model : &FLOATS)->weight_kind, err));
    const struct backend *backend = harness->backend;
    bool is_gpu = backend->is_gpu, real_gpu = is_gpu && !backend->is_emulated;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(backend->device, " "), backend->device);
    if (!is_list) all.device = name;
    idem_check_size size = harness->options.size;
    harness->full = size == IDEM_CHECK_AUTO ? real_gpu : size == IDEM_CHECK_FULL;
    report_device(&harness->report, backend, harness->full);

    check_operations(harness);
    if (harness->options.on_report) measure_speeds(harness);
    all.math = engine.math = backend->math;
    char kind[sizeof backend->kind];
    memcpy(kind, backend->kind, sizeof kind);
    close_backend(harness);
    check_digests(harness, &engine, kind, real_gpu);
    if (!is_gpu) TRY(check_kernel_sets(harness, engine, err));
    check_promise(harness, model, model ? &all : &engine, is_gpu);
    check_crowd(harness, model, model ? &all : &engine, is_gpu && !real_gpu);
    check_drafts(harness, model, model ? &all : &engine, is_gpu && !real_gpu);
    const struct device_traits traits = {is_gpu, is_gpu && !real_gpu, is_mixed};
    check_images(harness, model, model ? &all : &engine, traits);
    check_cache(harness, model, model ? &all : &engine, is_gpu && !real_gpu);
    check_endings(harness, model, model ? &all : &engine);
    if (is_gpu) check_memory(harness, model, &engine);
    check_split(harness, model, &all, traits);
    return is_gpu && !model && picks_math ? sample_other_modes(harness, engine, err) : IDEM_OK;
}

static idem_status send_report(const struct harness *harness, double seconds, idem_error *err) {
    struct buffer text = {0};
    report_write(&harness->report, seconds, &text);
    bool failed = text.failed;
    if (!failed) harness->options.on_report(harness->options.user, text.data);
    buffer_free(&text);
    return failed ? FAIL_NO_MEMORY(err, "the report") : IDEM_OK;
}

idem_status idem_check(const idem_model *model, const idem_engine_options *options,
                       const idem_check_options *check, idem_error *err) {
    struct harness harness = {.options = check ? *check : (idem_check_options){0}};
    if ((unsigned)harness.options.size > IDEM_CHECK_FULL)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the size of the checks is not one of its enum's values");
    double start = clock_seconds();
    idem_status status = check_device(&harness, model, options ? *options : (idem_engine_options){0}, err);
    if (status == IDEM_OK && harness.n_selected && harness.options.on_report)
        status = send_report(&harness, clock_seconds() - start, err);
    report_free(&harness.report);
    return status == IDEM_OK ? conclude(&harness, err) : status;
}
