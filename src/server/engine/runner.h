/* The engine, on a thread of its own. Other threads hand it batches of tasks, and look at their progress. */
#ifndef IDEM_SERVER_ENGINE_RUNNER_H
#define IDEM_SERVER_ENGINE_RUNNER_H

#include <semaphore.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/error.h"

struct runner;

struct task_progress {
    idem_finish finish;
    size_t n_tokens; /* 0 until the whole prompt has been read */
    size_t n_read, n_cached;
};

/* One job. The runner only appends to the arrays, so what `seen` covers can be read without a lock. */
struct task {
    idem_request request;      /* what it points to must live until the tasks are withdrawn */
    struct task_progress seen; /* as of the last runner_look */
    bool unwanted;             /* set it to end the job at the next runner_look */
    int32_t *ids;              /* by position; the prompt's are set only with prompt_logprobs */
    float *logprobs;           /* the same */
    idem_choice *top;          /* [position][n_top] */
    float *last;               /* last_hidden or last_logits, whichever was asked for, once it has finished */

    /* Under the runner's lock. */
    idem_job *job;
    struct task_progress progress;
    bool stopped;
};

/* The tasks of one request. They reach the engine together, and if one fails they all end. */
struct task_list {
    struct task *tasks;
    size_t n_tasks;
    sem_t *wake;                  /* posted when a task finishes or fails */
    bool wakes_on_token;          /* and when one has new tokens */
    const atomic_bool *abandoned; /* any thread may set it; no further pass then works on these tasks */

    /* Under the runner's lock. */
    enum { TASKS_ABSENT, TASKS_SUBMITTED, TASKS_OPEN, TASKS_WITHDRAWN } state;
    idem_error error;
    double prompts_read_seconds; /* the clock when the last prompt to be read so far was finished */
    TAILQ_ENTRY(task_list) link;
};

idem_status runner_open(const idem_model *model, const idem_engine_options *options, struct runner **out,
                        idem_error *err);
void runner_close(struct runner *runner); /* accepts NULL; all tasks must have been withdrawn */
const idem_plan *runner_plan(const struct runner *runner);
/* As of the last pass. Returns the device's status: once it has failed, so does every job. */
idem_status runner_statistics(struct runner *runner, idem_statistics *statistics, idem_error *err);

void runner_submit(struct runner *runner, struct task_list *list);
/* Brings each task's `seen` up to date, and returns the error of the first that failed. */
idem_status runner_look(struct runner *runner, struct task_list *list, idem_error *err);
/* Ends the jobs that are left, waiting for the pass in progress if there are any. */
void runner_withdraw(struct runner *runner, struct task_list *list);

#endif
