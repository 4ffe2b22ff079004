/* What a request's thread, the owner, shares with the engine's thread: its jobs and their results so far. */
#ifndef IDEM_SERVER_ENGINE_TASK_H
#define IDEM_SERVER_ENGINE_TASK_H

#include <pthread.h>
#include <semaphore.h>
#include <sys/queue.h>

#include "server/budget.h"

struct task_progress {
    idem_finish finish;
    size_t n_tokens; /* 0 until the whole prompt has been read */
    size_t n_read, n_cached, n_saturated, n_drafted, n_accepted;
};

/* Arrays by position, in one allocation that starts at `ids`. */
struct task_tokens {
    int32_t *ids;
    float *logprobs;
    idem_choice *top;
    size_t capacity;
};

/* One job. The engine's thread only appends to the arrays, and frees none that the owner has seen, so the
 * owner reads what `seen` covers without a lock. */
struct task {
    idem_request request; /* what it points to must live until the list is withdrawn */
    atomic_bool unwanted; /* set it to end the job after the pass in progress */

    /* As of the last task_list_look, which may move the arrays. */
    struct task_progress seen;
    int32_t *ids;     /* by position; the prompt's are set only with prompt_logprobs */
    float *logprobs;  /* the same */
    idem_choice *top; /* [position][n_top] */
    float *last;      /* last_hidden or last_logits, whichever was asked for, once it has finished */
    size_t n_last, max_length;

    /* Written by the engine's thread, under the list's lock. */
    struct task_progress progress;
    struct task_tokens tokens;
    bool is_changed;
    SLIST_ENTRY(task) changed_link;

    /* The engine's thread's. */
    idem_job *job;
    uint64_t ticket; /* orders the admitted tasks of all lists as the engine does */
    TAILQ_ENTRY(task) link;
};

TAILQ_HEAD(task_queue, task);

/* The tasks of one request. If one fails they all end. */
struct task_list {
    struct task *tasks;
    size_t n_tasks;
    struct account *sequences;    /* holds one for each task until its job ends */
    struct account *memory;       /* pays for the tokens as they come */
    sem_t *wake;                  /* posted when a task finishes or fails */
    bool wakes_on_token;          /* and when one has new tokens */
    const atomic_bool *abandoned; /* any thread may set it; no further pass then works on these tasks */
    atomic_bool withdrawn;        /* the same, set by runner_withdraw */
    sem_t released;               /* posted when the runner has done with the list */

    pthread_mutex_t lock;
    SLIST_HEAD(, task) changed; /* since the last look */
    idem_error error;
    size_t n_saturated; /* the owner's: the sum over `seen` */

    /* The engine's thread's, until the list is released. */
    double prompts_read_seconds; /* the clock when the last prompt to be read so far was finished */
    uint64_t first_pass;         /* passes that had ended when it was submitted */
    uint64_t n_passes_waited;    /* from then until its first token or result; 0 before that */
    struct task_queue admitted, paused;
    size_t n_admitted;
    int n_stalled_passes; /* in a row, for which its first admitted job was queued */
    TAILQ_ENTRY(task_list) link;
};

TAILQ_HEAD(task_lists, task_list);

/* ---- On the owner's thread ---- */

/* Appends a task, for which `tasks` must have room. The job can reach max_length tokens, and its `last` has
 * n_last values. */
idem_status task_list_add(struct task_list *list, const idem_request *request, size_t max_length,
                          size_t n_last, idem_error *err);
/* Brings each task's `seen` and arrays up to date, and returns the error of the first that failed. */
idem_status task_list_look(struct task_list *list, idem_error *err);
/* Frees what task_list_add took. The list must not be in the runner. */
void task_list_free_tasks(struct task_list *list);

/* ---- On the engine's thread ---- */

/* In rising order of how much the owner cares. */
enum task_news { NEWS_NONE, NEWS_TOKENS, NEWS_END /* or a failure */ };

/* Hands what is new in a job's result to the owner's next look. */
enum task_news task_publish(struct task_list *list, struct task *task, const idem_result *result);
/* Keeps the first cause. */
void task_list_fail(struct task_list *list, const idem_error *cause);

#endif
