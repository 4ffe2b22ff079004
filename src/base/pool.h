/* A pool of threads that run numbered tasks. One thread at a time may use a pool. */
#ifndef IDEM_BASE_POOL_H
#define IDEM_BASE_POOL_H

#include "base/error.h"

#define POOL_MAX_THREADS 1024

struct pool;

/* `thread` is below pool_size and picks private scratch. It must not influence a result. */
typedef void pool_task(void *context, int index, int thread);

/* n_threads counts the caller; 0 takes one for each processor that this process may use. */
idem_status pool_open(int n_threads, struct pool **out, idem_error *err);
void pool_close(struct pool *pool);
int pool_size(const struct pool *pool);
/* Runs task(context, i, thread) for every i below n_tasks, the caller helping, and returns after the last. */
void pool_run(struct pool *pool, pool_task *task, void *context, int n_tasks);
/* memcpy, in pieces that the threads share. */
void pool_copy(struct pool *pool, void *to, const void *from, size_t n_bytes);

#endif
