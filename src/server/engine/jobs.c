#include "server/engine/jobs.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/http/body.h"
#include "server/limits.h"

idem_status jobs_open(struct jobs *jobs, struct exchange *exchange, size_t n_tasks, idem_error *err) {
    *jobs = (struct jobs){.exchange = exchange,
                          .list = {.sequences = &exchange->accounts[BUDGET_JOBS],
                                   .memory = &exchange->accounts[BUDGET_BYTES],
                                   .wake = &exchange->wake,
                                   .abandoned = &exchange->gone,
                                   .lock = PTHREAD_MUTEX_INITIALIZER}};
    TRY(exchange_reserve(exchange, BUDGET_JOBS, n_tasks, err));
    jobs->list.tasks = calloc(MAX(n_tasks, 1), sizeof *jobs->list.tasks);
    return jobs->list.tasks ? IDEM_OK : FAIL_NO_MEMORY(err, "the request");
}

static idem_status check_length(const struct service *service, const idem_request *request, idem_error *err) {
    size_t most = service->context - (request->max_tokens > 0); /* a reply needs room for one token */
    if (request->n_prompt == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the prompt is empty: it needs at least one token");
    if (request->n_prompt <= most) return IDEM_OK;
    /* Agents look for these words, and then shorten their conversation. */
    return FAIL(
        err, IDEM_ERR_CONTEXT,
        "prompt is too long: %zu tokens > %zu maximum. This model's maximum context length is %zu tokens",
        request->n_prompt, most, service->context);
}

idem_status jobs_add(struct jobs *jobs, const idem_request *request, idem_error *err) {
    const struct service *service = jobs->exchange->service;
    TRY(check_length(service, request, err));
    size_t max_length = MIN(request->n_prompt + (size_t)request->max_tokens, service->context);
    size_t n_last = request->last_hidden ? (size_t)service->info->hidden_size : request->n_last_ids;
    if (jobs->list.n_tasks == 0)
        buffer_printf(&jobs->salt, "%s:%s", jobs->exchange->tenant->name,
                      request->cache_salt ? request->cache_salt : "");
    if (jobs->salt.failed) return FAIL_NO_MEMORY(err, "the request");
    idem_request salted = *request;
    salted.cache_salt = jobs->salt.data;
    return task_list_add(&jobs->list, &salted, max_length, n_last, err);
}

void jobs_start(struct jobs *jobs, bool wakes_on_token) {
    jobs->list.wakes_on_token = wakes_on_token;
    jobs->start_seconds = clock_seconds();
    struct exchange *exchange = jobs->exchange;
    assert(exchange->visit.reserves_engine);
    runner_submit(exchange->deployment->runner, &jobs->list);
    gate_release_engine(&exchange->deployment->gate, &exchange->visit);
}

idem_status jobs_wait(struct jobs *jobs, double until, idem_error *err) {
    TRY(exchange_sleep(jobs->exchange, until, err));
    return task_list_look(&jobs->list, err);
}

void jobs_put_saturation(const struct jobs *jobs) {
    size_t n_tokens = jobs->list.n_saturated;
    if (n_tokens) json_put_int(&jobs->exchange->out, "saturated_tokens", (int64_t)n_tokens);
}

static void add_to_tally(const struct jobs *jobs, struct tally *tally) {
    double now = clock_seconds();
    double prompts_read = jobs->list.prompts_read_seconds > 0 ? jobs->list.prompts_read_seconds : now;
    tally->prefill_seconds += prompts_read - jobs->start_seconds;
    tally->decode_seconds += now - prompts_read;
    tally->n_jobs += jobs->list.n_tasks;
    tally->n_passes_waited = jobs->list.n_passes_waited;
    for (size_t i = 0; i < jobs->list.n_tasks; i++) {
        const struct task_progress *progress = &jobs->list.tasks[i].progress;
        size_t n_prompt = jobs->list.tasks[i].request.n_prompt;
        tally->n_reused += progress->n_cached;
        tally->n_read += MAX(MIN(progress->n_read, n_prompt), progress->n_cached) - progress->n_cached;
        tally->n_generated += MAX(progress->n_tokens, n_prompt) - n_prompt;
        tally->n_drafted += progress->n_drafted;
        tally->n_accepted += progress->n_accepted;
        tally->n_saturated += progress->n_saturated;
    }
}

void jobs_close(struct jobs *jobs) {
    if (jobs->start_seconds > 0) {
        runner_withdraw(&jobs->list);
        add_to_tally(jobs, &jobs->exchange->tally);
    }
    task_list_free_tasks(&jobs->list);
    free(jobs->list.tasks);
    buffer_free(&jobs->salt);
}

idem_status jobs_read_salt(struct exchange *exchange, const char **salt, idem_error *err) {
    TRY(field_text(&(struct fields){exchange->body, "", err}, "cache_salt", salt));
    if (!*salt || strlen(*salt) <= MAX_SALT_BYTES) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "'cache_salt' must have at most %d bytes", MAX_SALT_BYTES);
}
