#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* A decode step is hundreds of short runs, so an idle worker polls this often before it sleeps. */
enum { SPINS_BEFORE_YIELD = 256, SPINS_BEFORE_SLEEP = 2048 };

struct worker {
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    pool_task *task;
    void *context;
    int n_tasks, n_threads;
    /* Tasks of this run that nobody has taken. Whoever lowers it from above zero owns a task, and only then
     * reads the fields above: a run never waits for a worker that has not started one. */
    atomic_int n_free;
    atomic_int n_unfinished, n_sleeping;
    atomic_bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    struct worker workers[]; /* entry 0 stands for the caller */
};

static void relax(unsigned spin) {
    if (spin >= SPINS_BEFORE_YIELD) {
        sched_yield();
        return;
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static bool run_one(struct pool *pool, int thread) {
    int n_free = atomic_load(&pool->n_free);
    do {
        if (n_free == 0) return false;
    } while (!atomic_compare_exchange_weak(&pool->n_free, &n_free, n_free - 1));
    pool->task(pool->context, pool->n_tasks - n_free, thread);
    atomic_fetch_sub(&pool->n_unfinished, 1);
    return true;
}

static void sleep_until_work(struct pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->n_sleeping, 1);
    while (!atomic_load(&pool->n_free) && !atomic_load(&pool->closing))
        pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->n_sleeping, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_all(struct pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *work(void *argument) {
    struct worker *self = argument;
    struct pool *pool = self->pool;
    for (unsigned spin = 0; !atomic_load(&pool->closing);) {
        if (run_one(pool, (int)(self - pool->workers))) {
            spin = 0;
        } else if (spin < SPINS_BEFORE_SLEEP) {
            relax(spin++);
        } else {
            sleep_until_work(pool);
            spin = 0;
        }
    }
    return NULL;
}

static int count_processors(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

idem_status pool_open(int n_threads, struct pool **out, idem_error *err) {
    *out = NULL;
    if (n_threads < 0 || n_threads > POOL_MAX_THREADS)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%d threads: the count must be from 1 to %d", n_threads,
                    POOL_MAX_THREADS);
    if (n_threads == 0) n_threads = count_processors();
    struct pool *pool = calloc(1, sizeof *pool + (size_t)n_threads * sizeof pool->workers[0]);
    if (!pool) return FAIL_NO_MEMORY(err, "the thread pool");
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->n_threads = 1; pool->n_threads < n_threads; pool->n_threads++) {
        struct worker *worker = &pool->workers[pool->n_threads];
        worker->pool = pool;
        int code = pthread_create(&worker->thread, NULL, work, worker);
        if (code != 0) {
            pool_close(pool);
            return FAIL(err, IDEM_ERR_MEMORY, "cannot start %d threads: %s", n_threads, strerror(code));
        }
    }
    *out = pool;
    return IDEM_OK;
}

void pool_close(struct pool *pool) {
    if (!pool) return;
    atomic_store(&pool->closing, true);
    wake_all(pool);
    for (int i = 1; i < pool->n_threads; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

int pool_size(const struct pool *pool) { return pool->n_threads; }

void pool_run(struct pool *pool, pool_task *task, void *context, int n_tasks) {
    if (n_tasks <= 1 || pool->n_threads == 1) {
        for (int i = 0; i < n_tasks; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->n_tasks = n_tasks;
    atomic_store(&pool->n_unfinished, n_tasks);
    atomic_store(&pool->n_free, n_tasks);
    if (atomic_load(&pool->n_sleeping)) wake_all(pool);
    while (run_one(pool, 0)) continue;
    for (unsigned spin = 0; atomic_load(&pool->n_unfinished); spin++) relax(spin);
}

enum { COPY_PIECE_BYTES = 128 << 10 };

struct copy {
    uint8_t *to;
    const uint8_t *from;
    size_t n_bytes;
};

static void copy_piece(void *context, int index, int thread) {
    (void)thread;
    const struct copy *copy = context;
    size_t first = (size_t)index * COPY_PIECE_BYTES;
    memcpy(copy->to + first, copy->from + first, MIN(copy->n_bytes - first, COPY_PIECE_BYTES));
}

void pool_copy(struct pool *pool, void *to, const void *from, size_t n_bytes) {
    pool_run(pool, copy_piece, &(struct copy){to, from, n_bytes}, (int)CEIL_DIV(n_bytes, COPY_PIECE_BYTES));
}
