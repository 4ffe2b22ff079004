#include "server/engine/jobs.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/http/body.h"
#include "server/limits.h"

idem_status jobs_open(struct jobs *jobs, struct exchange *exchange, size_t n_tasks, idem_error *err) {
    *jobs =
        (struct jobs){.exchange = exchange, .list = {.wake = &exchange->wake, .abandoned = &exchange->gone}};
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
    size_t length = MIN(request->n_prompt + (size_t)request->max_tokens, service->context);
    size_t n_top = (size_t)request->n_top;
    size_t n_last = request->last_hidden ? (size_t)service->info->hidden_size : request->n_last_ids;
    size_t n_copied = n_last * sizeof(float) + request->n_logit_bias * sizeof(idem_bias);
    TRY(exchange_reserve(jobs->exchange, BUDGET_BYTES,
                         COST_OF_JOB + length * (COST_OF_TOKEN + n_top * COST_OF_TOP_TOKEN) + 2 * n_copied,
                         err));
    struct task *task = &jobs->list.tasks[jobs->list.n_tasks++];
    task->request = *request;
    task->ids = malloc(length * sizeof *task->ids);
    task->logprobs = malloc(length * sizeof *task->logprobs);
    if (n_top) task->top = malloc(length * n_top * sizeof *task->top);
    if (n_last) task->last = malloc(n_last * sizeof *task->last);
    bool allocated = task->ids && task->logprobs && (task->top || !n_top) && (task->last || !n_last);
    return allocated ? IDEM_OK : FAIL_NO_MEMORY(err, "the request's tokens");
}

void jobs_start(struct jobs *jobs, bool wakes_on_token) {
    jobs->list.wakes_on_token = wakes_on_token;
    jobs->start_seconds = clock_seconds();
    runner_submit(jobs->exchange->service->runner, &jobs->list);
}

/* The first look tells the runner what is unwanted. News that it finds has been posted, and ends the sleep.
 */
idem_status jobs_wait(struct jobs *jobs, double until, idem_error *err) {
    struct runner *runner = jobs->exchange->service->runner;
    TRY(runner_look(runner, &jobs->list, err));
    TRY(exchange_sleep(jobs->exchange, until, err));
    return runner_look(runner, &jobs->list, err);
}

static void add_to_tally(const struct jobs *jobs, struct tally *tally) {
    double now = clock_seconds();
    double prompts_read = jobs->list.prompts_read_seconds > 0 ? jobs->list.prompts_read_seconds : now;
    tally->prefill_seconds += prompts_read - jobs->start_seconds;
    tally->decode_seconds += now - prompts_read;
    tally->n_jobs += jobs->list.n_tasks;
    for (size_t i = 0; i < jobs->list.n_tasks; i++) {
        const struct task_progress *progress = &jobs->list.tasks[i].progress;
        size_t n_prompt = jobs->list.tasks[i].request.n_prompt;
        tally->n_reused += progress->n_cached;
        tally->n_read += MAX(MIN(progress->n_read, n_prompt), progress->n_cached) - progress->n_cached;
        tally->n_generated += MAX(progress->n_tokens, n_prompt) - n_prompt;
    }
}

void jobs_close(struct jobs *jobs) {
    if (jobs->start_seconds > 0) {
        runner_withdraw(jobs->exchange->service->runner, &jobs->list);
        add_to_tally(jobs, &jobs->exchange->tally);
    }
    for (size_t i = 0; i < jobs->list.n_tasks; i++) {
        struct task *task = &jobs->list.tasks[i];
        free(task->ids);
        free(task->logprobs);
        free(task->top);
        free(task->last);
    }
    free(jobs->list.tasks);
}

idem_status jobs_read_salt(struct exchange *exchange, const char **salt, idem_error *err) {
    TRY(field_text(&(struct fields){exchange->body, "", err}, "cache_salt", salt));
    if (!*salt || strlen(*salt) <= MAX_SALT_BYTES) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "'cache_salt' must have at most %d bytes", MAX_SALT_BYTES);
}
