/* Threads that take tasks in order, for an owner that never waits for them. */
#ifndef IDEM_ENGINE_DISK_WORKERS_H
#define IDEM_ENGINE_DISK_WORKERS_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "base/error.h"

enum { MAX_WORKERS = 3 };

/* The first member of what `run` works on, all of which is the worker's while the task is pending. */
struct io_task {
    void (*run)(struct io_task *task);
    atomic_bool is_pending;
    TAILQ_ENTRY(io_task) link;
};

struct workers;

idem_status workers_open(int n_threads, struct workers **out, idem_error *err);
void workers_close(struct workers *workers); /* accepts NULL; finishes the pending tasks */
void workers_submit(struct workers *workers, struct io_task *task, void (*run)(struct io_task *));
/* How long the oldest of the running tasks has run; 0 if there is none. */
double workers_busy_seconds(struct workers *workers);

#endif
