#include "server/engine/runner.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

struct runner {
    idem_engine *engine;
    idem_plan plan;
    size_t hidden_size;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* the engine's thread holds it except during a pass */
    pthread_cond_t has_work, released;
    TAILQ_HEAD(, task_list) lists;
    idem_statistics statistics;
    idem_error failure;
    bool closing;
};

/* ---- On the engine's thread ---- */

static void copy_tokens(struct task *task, const idem_result *result) {
    size_t first = MAX(task->progress.n_tokens, task->request.prompt_logprobs ? 0 : result->n_prompt);
    size_t n_new = result->n_tokens - first, n_top = (size_t)task->request.n_top;
    if (n_new == 0) return;
    memcpy(task->ids + first, result->ids + first, n_new * sizeof *task->ids);
    memcpy(task->logprobs + first, result->logprobs + first, n_new * sizeof *task->logprobs);
    if (n_top)
        memcpy(task->top + first * n_top, result->top + first * n_top, n_new * n_top * sizeof *task->top);
}

/* Returns whether the list's owner should be woken. */
static bool publish(const struct runner *runner, struct task_list *list, struct task *task) {
    const idem_result *result = idem_job_result(task->job);
    task->progress.n_read = result->n_read;
    task->progress.n_cached = result->n_cached;
    if (result->finish == IDEM_FINISH_ERROR) {
        if (list->error.status == IDEM_OK) list->error = result->error;
        return true;
    }
    if (!result->finish && result->n_tokens <= MAX(task->progress.n_tokens, result->n_prompt)) return false;
    if (task->progress.n_tokens == 0) list->prompts_read_seconds = clock_seconds();
    copy_tokens(task, result);
    task->progress.n_tokens = result->n_tokens;
    task->progress.finish = result->finish;
    if (!result->finish) return list->wakes_on_token;
    if (result->last_hidden) memcpy(task->last, result->last_hidden, runner->hidden_size * sizeof(float));
    if (result->last_logits)
        memcpy(task->last, result->last_logits, task->request.n_last_ids * sizeof(float));
    return true;
}

/* Opens new jobs, publishes progress, closes what is over, and lets go of a list that has no job left. */
static void tend(struct runner *runner, struct task_list *list) {
    struct task *end = list->tasks + list->n_tasks;
    if (list->state == TASKS_SUBMITTED) {
        list->state = TASKS_OPEN;
        for (struct task *task = list->tasks; task < end; task++)
            if (idem_job_open(runner->engine, &task->request, &task->job, &list->error) != IDEM_OK) break;
    }
    bool wake = false, any_left = false;
    for (struct task *task = list->tasks; task < end; task++)
        if (task->job) wake |= publish(runner, list, task);
    bool over = list->state == TASKS_WITHDRAWN || *list->abandoned || list->error.status != IDEM_OK;
    for (struct task *task = list->tasks; task < end; task++) {
        if (over || task->stopped || task->progress.finish) {
            idem_job_close(task->job);
            task->job = NULL;
        }
        any_left |= task->job != NULL;
    }
    if (wake || !any_left) sem_post(list->wake);
    if (any_left) return;
    TAILQ_REMOVE(&runner->lists, list, link);
    list->state = TASKS_ABSENT;
    pthread_cond_broadcast(&runner->released);
}

static void *run_engine(void *argument) {
    struct runner *runner = argument;
    pthread_mutex_lock(&runner->lock);
    while (!runner->closing) {
        for (struct task_list *list = TAILQ_FIRST(&runner->lists), *next; list; list = next) {
            next = TAILQ_NEXT(list, link);
            tend(runner, list);
        }
        runner->statistics = idem_engine_statistics(runner->engine);
        if (TAILQ_EMPTY(&runner->lists)) {
            pthread_cond_wait(&runner->has_work, &runner->lock);
            continue;
        }
        pthread_mutex_unlock(&runner->lock);
        idem_error failure;
        idem_status status = idem_engine_step(runner->engine, &failure);
        pthread_mutex_lock(&runner->lock);
        if (status != IDEM_OK) runner->failure = failure;
    }
    pthread_mutex_unlock(&runner->lock);
    return NULL;
}

/* ---- On other threads ---- */

static idem_status start(struct runner *runner, const idem_model *model, const idem_engine_options *options,
                         idem_error *err) {
    TRY(idem_engine_open(model, options, &runner->engine, err));
    runner->plan = *idem_engine_describe(runner->engine);
    runner->statistics = idem_engine_statistics(runner->engine);
    int code = pthread_create(&runner->thread, NULL, run_engine, runner);
    runner->has_thread = code == 0;
    return code == 0 ? IDEM_OK : FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
}

idem_status runner_open(const idem_model *model, const idem_engine_options *options, struct runner **out,
                        idem_error *err) {
    struct runner *runner = *out = malloc(sizeof *runner);
    if (!runner) return FAIL_NO_MEMORY(err, "the engine");
    *runner = (struct runner){.hidden_size = (size_t)idem_model_describe(model)->hidden_size,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .has_work = PTHREAD_COND_INITIALIZER,
                              .released = PTHREAD_COND_INITIALIZER,
                              .lists = TAILQ_HEAD_INITIALIZER(runner->lists)};
    idem_status status = start(runner, model, options, err);
    if (status != IDEM_OK) {
        runner_close(runner);
        *out = NULL;
    }
    return status;
}

void runner_close(struct runner *runner) {
    if (!runner) return;
    pthread_mutex_lock(&runner->lock);
    runner->closing = true;
    pthread_cond_signal(&runner->has_work);
    pthread_mutex_unlock(&runner->lock);
    if (runner->has_thread) pthread_join(runner->thread, NULL);
    idem_engine_close(runner->engine);
    free(runner);
}

const idem_plan *runner_plan(const struct runner *runner) { return &runner->plan; }

idem_status runner_statistics(struct runner *runner, idem_statistics *statistics, idem_error *err) {
    pthread_mutex_lock(&runner->lock);
    *statistics = runner->statistics;
    idem_status status = error_pass_on(&runner->failure, err);
    pthread_mutex_unlock(&runner->lock);
    return status;
}

void runner_submit(struct runner *runner, struct task_list *list) {
    pthread_mutex_lock(&runner->lock);
    list->state = TASKS_SUBMITTED;
    TAILQ_INSERT_TAIL(&runner->lists, list, link);
    pthread_cond_signal(&runner->has_work);
    pthread_mutex_unlock(&runner->lock);
}

idem_status runner_look(struct runner *runner, struct task_list *list, idem_error *err) {
    pthread_mutex_lock(&runner->lock);
    for (struct task *task = list->tasks; task < list->tasks + list->n_tasks; task++) {
        task->seen = task->progress;
        task->stopped = task->unwanted;
    }
    idem_status status = error_pass_on(&list->error, err);
    pthread_mutex_unlock(&runner->lock);
    return status;
}

void runner_withdraw(struct runner *runner, struct task_list *list) {
    pthread_mutex_lock(&runner->lock);
    if (list->state != TASKS_ABSENT) list->state = TASKS_WITHDRAWN;
    while (list->state != TASKS_ABSENT) pthread_cond_wait(&runner->released, &runner->lock);
    pthread_mutex_unlock(&runner->lock);
}
