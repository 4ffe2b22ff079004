#include "server/service.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "server/api/decisions/decider.h"

struct hashing {
    struct service *service;
    const idem_engine_options *options;
    idem_status status;
    idem_error error;
};

static void *hash_weights(void *argument) {
    struct hashing *hashing = argument;
    struct service *service = hashing->service;
    hashing->status =
        idem_fingerprint(service->model, hashing->options, service->fingerprint, &hashing->error);
    return NULL;
}

/* The split follows the free memory, which loading changes, and the fingerprint may name it. */
static idem_status fix_split(const idem_model *model, idem_engine_options *options, idem_error *err) {
    if (!options->device || !strchr(options->device, ',')) return IDEM_OK;
    idem_plan plan;
    TRY(idem_engine_plan(model, options, &plan, err));
    memcpy(options->split, plan.split, sizeof plan.split);
    return IDEM_OK;
}

/* The fingerprint and the engine both read every weight. Side by side, the disk is read once. */
static idem_status load_engine(struct service *service, const idem_engine_options *options,
                               struct failure_hook hook, idem_error *err) {
    struct hashing hashing = {.service = service, .options = options};
    pthread_t thread;
    int code = pthread_create(&thread, NULL, hash_weights, &hashing);
    if (code != 0) return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
    idem_status status = runner_open(service->model, options, hook, &service->runner, err);
    pthread_join(thread, NULL);
    if (status != IDEM_OK || hashing.status == IDEM_OK) return status;
    return FAIL(err, hashing.status, "%s", hashing.error.message);
}

idem_status service_open(struct service *service, const idem_model *model, const idem_engine_options *options,
                         struct failure_hook hook, idem_error *err) {
    *service = (struct service){
        .model = model,
        .info = idem_model_describe(model),
        .start_time = time(NULL),
        .budgets = {[BUDGET_JOBS] = {"sequences", MAX_ALL_JOBS, MAX_JOBS, .allowance = MAX_CHOICES},
                    [BUDGET_BYTES] = {"bytes of memory", MAX_RESERVED_BYTES, MAX_RESERVED_BYTES,
                                      .allowance = ALLOWANCE_BYTES}},
    };
    for (size_t i = 0; i < MAX_API_KEYS; i++)
        TRY(idem_grammar_compiler_open(model, &service->grammars[i], err));
    TRY(decider_open(model, &service->decider, err));
    idem_engine_options fixed = *options;
    TRY(fix_split(model, &fixed, err));
    TRY(load_engine(service, &fixed, hook, err));
    service->context = (size_t)MIN(runner_plan(service->runner)->context, service->info->max_context);
    return IDEM_OK;
}

void service_close(struct service *service) {
    runner_close(service->runner);
    for (size_t i = 0; i < MAX_API_KEYS; i++) idem_grammar_compiler_close(service->grammars[i]);
    decider_close(service->decider);
}

void service_record(struct service *service, const struct log_entry *entry) {
    report_request(entry);
    service->n_requests[entry->status]++;
    size_t n_saturated = entry->tally.n_saturated;
    if (n_saturated && atomic_fetch_add(&service->n_saturated, n_saturated) == 0)
        fputs("idem: activations went beyond the range of f16 and were clamped, so replies with "
              "saturated_tokens may "
              "be poor; use --math bf16 if the device has it\n",
              stderr);
}
