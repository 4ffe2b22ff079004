#include "check/harness/trial.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

enum { GUARD_BYTES = 4096 };

/* One of a matrix, experts, guarded device memory, or an object with its `close`. */
struct holding {
    struct holding *older;
    struct matrix *matrix;
    struct experts *experts;
    uint8_t *device; /* the first guard */
    size_t n_bytes;  /* between the guards */
    uint8_t guard_byte;
    void *object;
    void (*close)(void *object);
};

struct ending {
    jmp_buf jump;
    idem_outcome outcome;
    char detail[800];
};

static noreturn void end(struct trial *trial, idem_outcome outcome) {
    trial->ending->outcome = outcome;
    longjmp(trial->ending->jump, 1);
}

void trial_fail(struct trial *trial, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(trial->ending->detail, sizeof trial->ending->detail, format, args);
    va_end(args);
    end(trial, IDEM_CHECK_FAILED);
}

void trial_skip(struct trial *trial, const char *reason) {
    snprintf(trial->ending->detail, sizeof trial->ending->detail, "%.700s", reason);
    end(trial, IDEM_CHECK_SKIPPED);
}

void trial_require(struct trial *trial, idem_status status, const idem_error *err) {
    if (status == IDEM_ERR_UNSUPPORTED) trial_skip(trial, err->message);
    if (status != IDEM_OK) trial_fail(trial, "%.700s", err->message);
}

void trial_sync(struct trial *trial) {
    idem_error err;
    if (trial->backend->ops->sync(trial->backend, &err) == IDEM_OK) return;
    trial->harness->device_failed = true;
    trial_fail(trial, "%.700s", err.message);
}

void trial_figure(struct trial *trial, double seconds, double amount, const char *unit) {
    snprintf(trial->ending->detail, sizeof trial->ending->detail, "%9.3f ms %9.4g %s", 1e3 * seconds,
             amount / seconds, unit);
}

static struct holding *push_holding(struct trial *trial) {
    struct holding *holding = calloc(1, sizeof *holding);
    if (!holding) return NULL;
    holding->older = trial->holdings;
    return trial->holdings = holding;
}

static struct holding *require_holding(struct trial *trial) {
    struct holding *holding = push_holding(trial);
    if (!holding) trial_fail(trial, "out of host memory");
    return holding;
}

static void pop_holding(struct trial *trial) {
    struct holding *holding = trial->holdings;
    if (holding->matrix) trial->backend->ops->matrix_close(trial->backend, holding->matrix);
    if (holding->experts) trial->backend->ops->experts_close(trial->backend, holding->experts);
    if (holding->device) trial->backend->ops->release(trial->backend, holding->device);
    if (holding->object) holding->close(holding->object);
    trial->holdings = holding->older;
    free(holding);
}

void trial_hold(struct trial *trial, void *object, void (*close)(void *object)) {
    struct holding *holding = push_holding(trial);
    if (!holding) {
        close(object);
        trial_fail(trial, "out of host memory");
    }
    holding->object = object;
    holding->close = close;
}

void *trial_host(struct trial *trial, size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory) trial_fail(trial, "out of host memory for %zu bytes", count * size);
    trial_hold(trial, memory, free);
    return memory;
}

void *trial_device(struct trial *trial, size_t n_bytes, uint8_t guard_byte) {
    struct backend *backend = trial->backend;
    struct holding *holding = require_holding(trial);
    idem_error err;
    void *device = NULL;
    trial_require(trial, backend->ops->alloc(backend, n_bytes + 2 * GUARD_BYTES, &device, &err), &err);
    holding->device = device;
    holding->n_bytes = n_bytes;
    holding->guard_byte = guard_byte;
    uint8_t *inside = holding->device + GUARD_BYTES;
    backend->ops->fill(backend, device, guard_byte, GUARD_BYTES);
    if (n_bytes) backend->ops->fill(backend, inside, NAN_BYTE, n_bytes);
    backend->ops->fill(backend, inside + n_bytes, guard_byte, GUARD_BYTES);
    return inside;
}

struct matrix *trial_matrix(struct trial *trial, const struct matrix_spec *spec) {
    struct holding *holding = require_holding(trial);
    idem_error err;
    trial_require(trial, trial->backend->ops->matrix_open(trial->backend, spec, &holding->matrix, &err),
                  &err);
    return holding->matrix;
}

struct experts *trial_experts(struct trial *trial, const struct experts_spec *spec) {
    struct holding *holding = require_holding(trial);
    idem_error err;
    trial_require(trial, trial->backend->ops->experts_open(trial->backend, spec, &holding->experts, &err),
                  &err);
    return holding->experts;
}

/* `start` counts from the first byte between the guards. */
static void expect_guard(struct trial *trial, const struct holding *holding, ptrdiff_t start) {
    uint8_t guard[GUARD_BYTES];
    trial->backend->ops->download(trial->backend, guard, holding->device + GUARD_BYTES + start, sizeof guard);
    trial_sync(trial);
    for (int i = 0; i < GUARD_BYTES; i++)
        if (guard[i] != holding->guard_byte)
            trial_fail(trial, "a write outside a buffer of %zu bytes: byte %td is 0x%02X, and was 0x%02X",
                       holding->n_bytes, start + i, guard[i], holding->guard_byte);
}

void trial_release(struct trial *trial, const struct holding *mark) {
    while (trial->holdings != mark) {
        if (trial->holdings->device) {
            expect_guard(trial, trial->holdings, -GUARD_BYTES);
            expect_guard(trial, trial->holdings, (ptrdiff_t)trial->holdings->n_bytes);
        }
        pop_holding(trial);
    }
}

void trial_prepare(struct trial *trial, struct workload workload) {
    workload.max_rows = MAX(workload.max_rows, 1);
    workload.max_spans = MAX(workload.max_spans, 1);
    workload.max_context = MAX(workload.max_context, 1);
    workload.max_logit_rows = MAX(workload.max_logit_rows, 1);
    if (!workload.attention.n_heads)
        workload.attention =
            (struct attention_shape){.n_heads = 1, .n_kv_heads = 1, .head_size = 64, .rope_size = 64};
    idem_error err;
    trial_require(trial, trial->backend->ops->prepare(trial->backend, &workload, &err), &err);
}

static void describe_pass(const struct trial *trial, char *detail, size_t size) {
    int used = 0;
    if (trial->n_measured && trial->worst_error == 0)
        used = snprintf(detail, size, "%zu values exact", trial->n_measured);
    else if (trial->n_measured)
        used = snprintf(detail, size, "%zu values within %.2g, at most %.0f%% of the tolerance",
                        trial->n_measured, trial->worst_error, 100 * trial->worst_share);
    if (trial->n_identical)
        snprintf(detail + used, size - (size_t)used, "%s%zu values with the same bits", used ? "; " : "",
                 trial->n_identical);
}

/* Apart from trial_run, so that no local variable changes between setjmp and longjmp. */
static void attempt(struct trial *trial, trial_body *body, const void *parameters) {
    if (setjmp(trial->ending->jump)) return;
    body(trial, parameters);
    trial_release(trial, NULL);
    describe_pass(trial, trial->ending->detail, sizeof trial->ending->detail);
}

/* After a failure, operations may still be using what is about to be released. */
static void settle(struct trial *trial) {
    struct backend *backend = trial->backend;
    if (backend && backend->ops->sync(backend, NULL) != IDEM_OK) trial->harness->device_failed = true;
}

/* Does `name` contain one of the texts that commas part in `list`? NULL selects every name. */
static bool name_selected(const char *name, const char *list) {
    if (!list || !*list) return true;
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length && memmem(name, strlen(name), list, length)) return true;
    }
    return false;
}

static void record(const struct trial *trial, const char *name, double seconds) {
    struct harness *harness = trial->harness;
    const struct ending *ending = trial->ending;
    if (harness->measuring && (ending->outcome != IDEM_CHECK_FAILED || !harness->device_failed)) {
        report_speed(&harness->report, name, ending->detail); /* the figure, or why there is none */
        return;
    }
    harness->n_selected++;
    if (ending->outcome == IDEM_CHECK_FAILED && harness->n_failed++ == 0)
        error_set(&harness->first_failure, IDEM_ERR_CHECK, "%s: %s", name, ending->detail);
    size_t n_prefix = strlen(harness->prefix);
    const idem_check_options *options = &harness->options;
    if (options->on_report)
        report_check(
            &harness->report, name, n_prefix + strcspn(name + n_prefix, "/"), ending->outcome, ending->detail,
            (struct findings){trial->n_measured, trial->n_identical, trial->worst_error, trial->worst_share},
            seconds);
    if (options->on_result) options->on_result(options->user, name, ending->outcome, ending->detail);
}

void trial_run(struct harness *harness, trial_body *body, const void *parameters, const char *name, ...) {
    char text[128];
    size_t n_prefix = (size_t)snprintf(text, sizeof text, "%s", harness->prefix);
    va_list args;
    va_start(args, name);
    vsnprintf(text + n_prefix, sizeof text - n_prefix, name, args);
    va_end(args);
    bool selected = (harness->measuring || name_selected(text, harness->options.only)) &&
                    name_selected(text, harness->sample);
    if (harness->device_failed || !selected) return;

    struct ending ending = {.outcome = IDEM_CHECK_PASSED};
    struct trial trial = {
        .harness = harness, .backend = harness->backend, .full = harness->full, .ending = &ending};
    for (const char *c = text; *c; c++) trial.seed = random_bits(trial.seed, (uint8_t)*c);
    double start = clock_seconds();
    attempt(&trial, body, parameters);
    settle(&trial);
    while (trial.holdings) pop_holding(&trial);
    record(&trial, text, clock_seconds() - start);
}
