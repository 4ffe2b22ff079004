#include "server/deployment.h"

#include <stdio.h>
#include <string.h>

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
static idem_status load_engine(struct deployment *deployment, struct service *service,
                               struct failure_hook hook, idem_error *err) {
    struct hashing hashing = {.service = service, .options = &deployment->options};
    pthread_t thread;
    int code = pthread_create(&thread, NULL, hash_weights, &hashing);
    if (code != 0) return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
    idem_status status = runner_open(service->model, &deployment->options, hook, &deployment->runner, err);
    pthread_join(thread, NULL);
    if (status != IDEM_OK || hashing.status == IDEM_OK) return status;
    return FAIL(err, hashing.status, "%s", hashing.error.message);
}

static void note_plan(struct service *service, const struct runner *runner) {
    service->context = (size_t)MIN(runner_plan(runner)->context, service->info->max_context);
    service->has_vision = runner_plan(runner)->vision;
}

idem_status deployment_open(struct deployment *deployment, idem_model *model,
                            const idem_engine_options *options, struct failure_hook hook, idem_error *err) {
    *deployment = (struct deployment){
        .options = *options,
        .budgets = {[BUDGET_JOBS] = {"sequences", MAX_ALL_JOBS, MAX_JOBS, .allowance = MAX_CHOICES},
                    [BUDGET_BYTES] = {"bytes of memory", MAX_RESERVED_BYTES, MAX_RESERVED_BYTES,
                                      .allowance = ALLOWANCE_BYTES}},
    };
    struct service *service;
    TRY(service_open(model, &service, err));
    gate_open(&deployment->gate, service);
    TRY(fix_split(model, &deployment->options, err));
    TRY(load_engine(deployment, service, hook, err));
    note_plan(service, deployment->runner);
    return IDEM_OK;
}

void deployment_close(struct deployment *deployment) {
    runner_close(deployment->runner);
    gate_close(&deployment->gate);
}

static idem_status switch_to(struct deployment *deployment, struct service *service, char *fingerprint,
                             idem_error *err) {
    TRY(idem_fingerprint(service->model, &deployment->options, fingerprint, err));
    memcpy(service->fingerprint, fingerprint, sizeof service->fingerprint);
    gate_shut(&deployment->gate);
    idem_status status = runner_reload(deployment->runner, service->model, err);
    if (status == IDEM_OK) note_plan(service, deployment->runner);
    gate_reopen(&deployment->gate, status == IDEM_OK ? service : NULL);
    return status;
}

idem_status deployment_replace(struct deployment *deployment, idem_model *model,
                               char fingerprint[IDEM_FINGERPRINT_SIZE], idem_error *err) {
    struct service *service;
    TRY(service_open(model, &service, err));
    idem_status status = switch_to(deployment, service, fingerprint, err);
    if (status != IDEM_OK) service_close(service);
    return status;
}

void deployment_record(struct deployment *deployment, const struct log_entry *entry) {
    report_request(entry);
    deployment->n_requests[entry->status]++;
    size_t n_saturated = entry->tally.n_saturated;
    if (n_saturated && atomic_fetch_add(&deployment->n_saturated, n_saturated) == 0)
        fputs("idem: activations went beyond the range of f16 and were clamped, so replies with "
              "saturated_tokens may be poor; use --math bf16 if the device has it\n",
              stderr);
}
