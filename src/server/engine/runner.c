#include "server/engine/runner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/engine/admission.h"
#include "server/engine/waker.h"

struct reload {
    const idem_model *model;
    idem_error error;
    sem_t done;
};

struct runner {
    idem_plan plan;
    struct failure_hook hook;
    pthread_t thread;
    bool has_thread;
    atomic_uint_least64_t n_passes;

    /* The engine's thread's. */
    idem_engine *engine;
    struct waker *waker;
    struct admission admission;
    struct task_lists ended; /* since the last pass, and not yet released */
    struct reload *due_reload;

    pthread_mutex_t lock; /* held only to move or copy these */
    pthread_cond_t has_work;
    struct task_lists submitted;
    struct reload *asked_reload;
    idem_statistics statistics;
    idem_error failure;
    bool closing;
};

/* ---- On the engine's thread ---- */

static bool is_over(const struct task_list *list) {
    return list->withdrawn || *list->abandoned || list->error.status != IDEM_OK ||
           (list->n_admitted == 0 && TAILQ_EMPTY(&list->paused));
}

static void end_list(struct runner *runner, struct task_list *list) {
    admission_remove(&runner->admission, list);
    TAILQ_INSERT_TAIL(&runner->ended, list, link);
}

/* Publishes what the pass gave the list's jobs, and closes those that are over. */
static void collect(struct runner *runner, struct task_list *list) {
    enum task_news most = NEWS_NONE;
    for (struct task *task = TAILQ_FIRST(&list->admitted), *next; task; task = next) {
        next = TAILQ_NEXT(task, link);
        enum task_news news = task_publish(list, task, idem_job_result(task->job));
        most = MAX(most, news);
        if (news == NEWS_END || task->unwanted) admission_end(&runner->admission, list, task);
    }
    if (most >= NEWS_TOKENS && !list->n_passes_waited)
        list->n_passes_waited = runner->n_passes - list->first_pass;
    if (is_over(list))
        end_list(runner, list);
    else if (most >= (list->wakes_on_token ? NEWS_TOKENS : NEWS_END))
        waker_post(runner->waker, list->wake);
}

/* No request is to blame for a failure of the engine, so whatever its cause, clients are told to try again.
 */
static void note_failure(struct runner *runner, idem_error failure) {
    failure.status = IDEM_ERR_DEVICE;
    pthread_mutex_lock(&runner->lock);
    runner->failure = failure;
    pthread_mutex_unlock(&runner->lock);
    runner->hook.on_failure(runner->hook.user);
}

static void run_pass(struct runner *runner) {
    idem_error failure;
    bool has_failed = idem_engine_step(runner->engine, &failure) != IDEM_OK;
    if (has_failed) note_failure(runner, failure);
    runner->n_passes = idem_engine_statistics(runner->engine).n_passes; /* a step may only wait */
    for (struct task_list *list = TAILQ_FIRST(&runner->admission.lists), *next; list; list = next) {
        next = TAILQ_NEXT(list, link);
        if (has_failed) task_list_fail(list, &runner->failure);
        collect(runner, list);
    }
}

/* The statistics come first, so that a client that has its reply finds its work counted. The post of
 * `released` is the last use of a list. */
static void report(struct runner *runner) {
    const idem_statistics statistics = idem_engine_statistics(runner->engine);
    pthread_mutex_lock(&runner->lock);
    runner->statistics = statistics;
    pthread_mutex_unlock(&runner->lock);
    for (struct task_list *list; (list = TAILQ_FIRST(&runner->ended));) {
        TAILQ_REMOVE(&runner->ended, list, link);
        waker_post(runner->waker, list->wake);
        waker_post(runner->waker, &list->released);
    }
    waker_flush(runner->waker);
}

static void reload_engine(struct runner *runner) {
    struct reload *reload = runner->due_reload;
    runner->due_reload = NULL;
    if (idem_engine_reload(runner->engine, reload->model, &reload->error) == IDEM_OK) {
        runner->plan = *idem_engine_describe(runner->engine);
        admission_init(&runner->admission, (size_t)runner->plan.max_sequences);
    }
    run_pass(runner); /* it has no job, but tells if the old model was lost too */
    report(runner);
    sem_post(&reload->done);
}

/* Under the lock. */
static bool is_idle(const struct runner *runner) {
    return TAILQ_EMPTY(&runner->submitted) && runner->admission.n_lists == 0 && !runner->asked_reload &&
           runner->statistics.n_unsaved == 0 && !runner->closing;
}

/* Sleeps while there is nothing to do. Returns false if the runner is closing. */
static bool take_submitted(struct runner *runner) {
    struct task_lists taken = TAILQ_HEAD_INITIALIZER(taken);
    pthread_mutex_lock(&runner->lock);
    while (is_idle(runner)) pthread_cond_wait(&runner->has_work, &runner->lock);
    if (runner->asked_reload) runner->due_reload = runner->asked_reload;
    runner->asked_reload = NULL;
    TAILQ_CONCAT(&taken, &runner->submitted, link);
    bool closing = runner->closing;
    pthread_mutex_unlock(&runner->lock);
    for (struct task_list *list; (list = TAILQ_FIRST(&taken));) {
        TAILQ_REMOVE(&taken, list, link);
        if (runner->failure.status != IDEM_OK) task_list_fail(list, &runner->failure);
        admission_add(&runner->admission, list, runner->engine);
        if (is_over(list)) end_list(runner, list);
    }
    return !closing;
}

static void *run_engine(void *argument) {
    struct runner *runner = argument;
    while (take_submitted(runner)) {
        admission_share(&runner->admission);
        run_pass(runner);
        report(runner);
        if (runner->due_reload && runner->admission.n_lists == 0) reload_engine(runner);
    }
    return NULL;
}

/* ---- On other threads ---- */

static idem_status start(struct runner *runner, const idem_model *model, const idem_engine_options *options,
                         idem_error *err) {
    TRY(idem_engine_open(model, options, &runner->engine, err));
    TRY(waker_open(&runner->waker, err));
    runner->plan = *idem_engine_describe(runner->engine);
    runner->statistics = idem_engine_statistics(runner->engine);
    admission_init(&runner->admission, (size_t)runner->plan.max_sequences);
    int code = pthread_create(&runner->thread, NULL, run_engine, runner);
    runner->has_thread = code == 0;
    return code == 0 ? IDEM_OK : FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
}

idem_status runner_open(const idem_model *model, const idem_engine_options *options, struct failure_hook hook,
                        struct runner **out, idem_error *err) {
    struct runner *runner = *out = malloc(sizeof *runner);
    if (!runner) return FAIL_NO_MEMORY(err, "the engine");
    *runner = (struct runner){.hook = hook,
                              .ended = TAILQ_HEAD_INITIALIZER(runner->ended),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .has_work = PTHREAD_COND_INITIALIZER,
                              .submitted = TAILQ_HEAD_INITIALIZER(runner->submitted)};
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
    waker_close(runner->waker);
    idem_engine_close(runner->engine);
    free(runner);
}

idem_status runner_reload(struct runner *runner, const idem_model *model, idem_error *err) {
    struct reload reload = {.model = model};
    sem_init(&reload.done, 0, 0);
    pthread_mutex_lock(&runner->lock);
    runner->asked_reload = &reload;
    pthread_cond_signal(&runner->has_work);
    pthread_mutex_unlock(&runner->lock);
    TEMP_FAILURE_RETRY(sem_wait(&reload.done));
    sem_destroy(&reload.done);
    return error_pass_on(&reload.error, err);
}

const idem_plan *runner_plan(const struct runner *runner) { return &runner->plan; }

idem_statistics runner_statistics(struct runner *runner) {
    pthread_mutex_lock(&runner->lock);
    const idem_statistics statistics = runner->statistics;
    pthread_mutex_unlock(&runner->lock);
    return statistics;
}

idem_status runner_check(struct runner *runner, idem_error *err) {
    pthread_mutex_lock(&runner->lock);
    idem_status status = error_pass_on(&runner->failure, err);
    pthread_mutex_unlock(&runner->lock);
    return status;
}

void runner_submit(struct runner *runner, struct task_list *list) {
    sem_init(&list->released, 0, 0);
    pthread_mutex_lock(&runner->lock);
    list->first_pass =
        runner->n_passes; /* not before, since passes go on while this thread waits for the lock */
    TAILQ_INSERT_TAIL(&runner->submitted, list, link);
    pthread_cond_signal(&runner->has_work);
    pthread_mutex_unlock(&runner->lock);
}

void runner_withdraw(struct task_list *list) {
    list->withdrawn = true;
    TEMP_FAILURE_RETRY(sem_wait(&list->released));
    sem_destroy(&list->released);
}
