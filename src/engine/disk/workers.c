#include "engine/disk/workers.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

struct worker {
    struct workers *workers;
    pthread_t thread;
    double start_seconds; /* of its task, or 0; under the lock */
};

struct workers {
    struct worker members[MAX_WORKERS];
    int n_members;
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    TAILQ_HEAD(, io_task) tasks;
    bool closing;
};

/* Returns NULL once the workers close and no task is left. */
static struct io_task *take_task(struct worker *worker) {
    struct workers *workers = worker->workers;
    pthread_mutex_lock(&workers->lock);
    worker->start_seconds = 0;
    while (TAILQ_EMPTY(&workers->tasks) && !workers->closing)
        pthread_cond_wait(&workers->has_work, &workers->lock);
    struct io_task *task = TAILQ_FIRST(&workers->tasks);
    if (task) {
        TAILQ_REMOVE(&workers->tasks, task, link);
        worker->start_seconds = clock_seconds();
    }
    pthread_mutex_unlock(&workers->lock);
    return task;
}

/* Signals are for the program's own threads, and SIGXFSZ must not turn a failed write into its end. */
static void *run_worker(void *argument) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    for (struct io_task *task; (task = take_task(argument));) {
        task->run(task);
        task->is_pending = false;
    }
    return NULL;
}

idem_status workers_open(int n_threads, struct workers **out, idem_error *err) {
    struct workers *workers = *out = malloc(sizeof *workers);
    if (!workers) return FAIL_NO_MEMORY(err, "the cache on disk");
    *workers = (struct workers){.lock = PTHREAD_MUTEX_INITIALIZER,
                                .has_work = PTHREAD_COND_INITIALIZER,
                                .tasks = TAILQ_HEAD_INITIALIZER(workers->tasks)};
    for (; workers->n_members < n_threads; workers->n_members++) {
        struct worker *worker = &workers->members[workers->n_members];
        worker->workers = workers;
        int code = pthread_create(&worker->thread, NULL, run_worker, worker);
        if (code == 0) continue;
        workers_close(workers);
        *out = NULL;
        return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
    }
    return IDEM_OK;
}

void workers_close(struct workers *workers) {
    if (!workers) return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_cond_broadcast(&workers->has_work);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->n_members; i++) pthread_join(workers->members[i].thread, NULL);
    free(workers);
}

void workers_submit(struct workers *workers, struct io_task *task, void (*run)(struct io_task *)) {
    task->run = run;
    task->is_pending = true;
    pthread_mutex_lock(&workers->lock);
    TAILQ_INSERT_TAIL(&workers->tasks, task, link);
    pthread_cond_signal(&workers->has_work);
    pthread_mutex_unlock(&workers->lock);
}

double workers_busy_seconds(struct workers *workers) {
    double now = clock_seconds(), earliest = now;
    pthread_mutex_lock(&workers->lock);
    for (int i = 0; i < workers->n_members; i++)
        if (workers->members[i].start_seconds > 0)
            earliest = MIN(earliest, workers->members[i].start_seconds);
    pthread_mutex_unlock(&workers->lock);
    return now - earliest;
}
