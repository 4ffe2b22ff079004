#include "server/service.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

#include "server/api/decisions/decider.h"
#include "server/engine/runner.h"
#include "server/limits.h"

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
static idem_status load_engine(struct service *service, const idem_engine_options *options, idem_error *err) {
    struct hashing hashing = {.service = service, .options = options};
    pthread_t thread;
    int code = pthread_create(&thread, NULL, hash_weights, &hashing);
    if (code != 0) return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
    idem_status status = runner_open(service->model, options, &service->runner, err);
    pthread_join(thread, NULL);
    if (status != IDEM_OK || hashing.status == IDEM_OK) return status;
    return FAIL(err, hashing.status, "%s", hashing.error.message);
}

idem_status service_open(struct service *service, const idem_model *model, const idem_engine_options *options,
                         idem_error *err) {
    *service = (struct service){
        .model = model,
        .info = idem_model_describe(model),
        .start_time = time(NULL),
        .budgets = {[BUDGET_JOBS] = {.what = "sequences", .limit = MAX_JOBS},
                    [BUDGET_BYTES] = {.what = "bytes of memory", .limit = MAX_RESERVED_BYTES}},
    };
    TRY(decider_open(model, &service->decider, err));
    idem_engine_options fixed = *options;
    TRY(fix_split(model, &fixed, err));
    TRY(load_engine(service, &fixed, err));
    service->context = (size_t)MIN(runner_plan(service->runner)->context, service->info->max_context);
    return IDEM_OK;
}

void service_close(struct service *service) {
    runner_close(service->runner);
    decider_close(service->decider);
}

void service_record(struct service *service, const struct log_entry *entry) {
    report_request(entry);
    service->n_requests[entry->status]++;
}
