/* Deciding which jobs run, and which of their rows make up the next pass.
 *
 * Jobs start in the order of their arrival, once there is room for the tokens that they have. They take more
 * pages as they generate. When there are none, the youngest job gives up its memory and waits again, so the
 * oldest always moves. A pass serves the jobs with the fewest unread tokens first, which are those that are
 * generating, but keeps a share for the oldest prompt. */
#ifndef IDEM_ENGINE_SCHEDULER_H
#define IDEM_ENGINE_SCHEDULER_H

#include "engine/cache/prefix_cache.h"

TAILQ_HEAD(job_queue, idem_job);

struct pass {
    struct batch batch;
    idem_job **jobs;           /* of each span */
    const int32_t **sequences; /* their tokens */
};

struct scheduler {
    struct cache *cache;
    struct job_queue waiting, running; /* both oldest first */
    int max_rows, max_running;
    uint64_t n_jobs;
    idem_statistics statistics; /* all but the cache's figures */
    struct pass pass;
    int32_t *tokens; /* the pass's arrays */
    struct span *spans;
};

/* Close it after a failure too. It must not move once open. */
idem_status scheduler_open(struct scheduler *scheduler, struct cache *cache,
                           const struct forward_limits *limits, idem_error *err);
void scheduler_close(struct scheduler *scheduler);

idem_status scheduler_add(struct scheduler *scheduler, idem_job *job, const char *salt, idem_error *err);
void scheduler_remove(struct scheduler *scheduler, idem_job *job); /* between passes */
/* A job that is not done, or NULL if there is none. */
idem_job *scheduler_any(const struct scheduler *scheduler);

/* Packs the next pass, which has rows if there is any job. It is valid until the next call. */
const struct pass *scheduler_pack(struct scheduler *scheduler);
/* After that pass: counts its rows as read, caches them, and removes the jobs that are done. */
void scheduler_advance(struct scheduler *scheduler);

#endif
