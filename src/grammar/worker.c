#include "grammar/worker.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

/* XGrammar recurses along chains of rules. Only the pages that are touched take memory. */
enum { STACK_BYTES = 64 << 20 };

struct worker {
    void (*work)(void *state), (*release)(void *state);
    void *state;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_working, is_closed, is_abandoned;
    double start_seconds; /* of the thread's processor time, at the end of its previous piece */
};

static double read_clock(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void worker_free(struct worker *worker) {
    worker->release(worker->state);
    pthread_cond_destroy(&worker->changed);
    free(worker);
}

static void *run(void *argument) {
    struct worker *worker = argument;
    pthread_mutex_lock(&worker->lock);
    while (!worker->is_closed) {
        if (!worker->is_working) {
            pthread_cond_wait(&worker->changed, &worker->lock);
            continue;
        }
        pthread_mutex_unlock(&worker->lock);
        worker->work(worker->state);
        double seconds = read_clock(CLOCK_THREAD_CPUTIME_ID);
        pthread_mutex_lock(&worker->lock);
        worker->start_seconds = seconds;
        worker->is_working = false;
        pthread_cond_signal(&worker->changed);
    }
    bool is_abandoned = worker->is_abandoned;
    pthread_mutex_unlock(&worker->lock);
    if (is_abandoned) worker_free(worker);
    return NULL;
}

idem_status worker_open(void (*work)(void *state), void (*release)(void *state), void *state,
                        struct worker **out, idem_error *err) {
    *out = malloc(sizeof **out);
    if (!*out) {
        release(state);
        return FAIL_NO_MEMORY(err, "the grammar");
    }
    **out = (struct worker){work, release, state, .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
    return IDEM_OK;
}

idem_status worker_start(struct worker *worker, idem_error *err) {
    if (!worker->has_thread) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        int code = pthread_create(&worker->thread, &attributes, run, worker);
        pthread_attr_destroy(&attributes);
        if (code != 0)
            return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread for the grammar: %s", strerror(code));
        worker->has_thread = true;
    }
    pthread_mutex_lock(&worker->lock);
    worker->is_working = true;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->changed);
    return IDEM_OK;
}

idem_status worker_wait(struct worker *worker, double until, bool *is_done, idem_error *err) {
    const struct timespec deadline = {(time_t)until, (long)((until - floor(until)) * 1e9)};
    pthread_mutex_lock(&worker->lock);
    while (worker->is_working && clock_seconds() < until)
        pthread_cond_clockwait(&worker->changed, &worker->lock, CLOCK_MONOTONIC, &deadline);
    *is_done = !worker->is_working;
    double start_seconds = worker->start_seconds;
    pthread_mutex_unlock(&worker->lock);
    clockid_t clock;
    if (*is_done || pthread_getcpuclockid(worker->thread, &clock) != 0) return IDEM_OK;
    if (read_clock(clock) - start_seconds < WORKER_MAX_SECONDS) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "the grammar is too slow: one step of it took more than %d s",
                WORKER_MAX_SECONDS);
}

void worker_close(struct worker *worker) {
    if (!worker) return;
    pthread_mutex_lock(&worker->lock);
    bool is_abandoned = worker->is_working;
    worker->is_abandoned = is_abandoned;
    worker->is_closed = true;
    if (is_abandoned) {
        pthread_setschedparam(worker->thread, SCHED_IDLE, &(struct sched_param){0});
        pthread_detach(worker->thread);
    }
    pthread_cond_signal(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    if (is_abandoned) return;
    if (worker->has_thread) pthread_join(worker->thread, NULL);
    worker_free(worker);
}
