/* Deciding which jobs run, and which of their rows make up the next pass.
 *
 * Jobs start in the order of their arrival, once there is room for the tokens that they have. They take more
 * pages as they generate. When there are none, the youngest job gives up its memory and waits again, so the
 * oldest always moves. A pass serves the jobs with the fewest unread tokens first, which are those that are
 * generating, but keeps a share for the oldest prompt. While any job generates, the prompts' work in a pass
 * is bounded, so that replies keep flowing.
 *
 * A pass in which every job only generates can be followed before it is over: the next pass has the same
 * jobs, one position on, and reads the tokens that the device drew.
 *
 * Drafts take only the rows and pages that are left. A span with drafts is tentative: after the pass, the job
 * keeps the rows up to its last token. */
#ifndef IDEM_ENGINE_SCHEDULER_H
#define IDEM_ENGINE_SCHEDULER_H

#include "engine/cache/prefix_cache.h"
#include "engine/draft/policy.h"

TAILQ_HEAD(job_queue, idem_job);

struct pass {
    struct batch batch;        /* without tokens if it follows another pass */
    idem_job **jobs;           /* of each span */
    const int32_t **sequences; /* their tokens */
    idem_job **parked;         /* [n_parked]: running jobs without a span, which wait for a mask */
    int n_parked;
    bool is_followed;
    struct span *spans; /* the batch's */
};

struct scheduler {
    struct cache *cache;
    struct job_queue waiting, running; /* both oldest first */
    int max_rows, max_running;
    struct pacing pacing;
    struct draft_policy drafts;
    uint64_t n_jobs;
    int n_paused;               /* jobs that are in neither queue */
    int n_lingering;            /* of the running jobs */
    bool has_changed;           /* a job has come or gone since the last pack */
    idem_statistics statistics; /* all but the cache's figures */
    struct pass passes[2];      /* the last, and the one before */
    struct pass *pass;          /* the last */
    int32_t *tokens;            /* of a pass that was packed */
};

/* Close it after a failure too. It must not move once open. */
idem_status scheduler_open(struct scheduler *scheduler, struct cache *cache,
                           const struct engine_limits *limits, idem_error *err);
void scheduler_close(struct scheduler *scheduler);

idem_status scheduler_add(struct scheduler *scheduler, idem_job *job, const char *salt, idem_error *err);
void scheduler_remove(struct scheduler *scheduler, idem_job *job); /* not while it is in a pass */
/* For a job that is done with, but is in a pass that is not over. Advancing over that pass removes it. */
void scheduler_linger(struct scheduler *scheduler, idem_job *job);
/* Takes a job out of the queues, once it is in no pass. */
void scheduler_pause(struct scheduler *scheduler, idem_job *job, bool is_in_pass);
void scheduler_resume(struct scheduler *scheduler, idem_job *job);
/* A job in the queues, or NULL if there is none. */
idem_job *scheduler_any(const struct scheduler *scheduler);

/* Once the last pass is over: starts the jobs that can start. */
void scheduler_admit(struct scheduler *scheduler);
/* Then packs the next pass. It has rows unless the jobs that could run are parked, or wait for the disk or
 * for an image. Its batch has tokens only after scheduler_seal, by when the jobs must have their drafts
 * from the draft layer. */
const struct pass *scheduler_pack(struct scheduler *scheduler);
void scheduler_seal(struct scheduler *scheduler);
/* While the last pass is not over, if the device will draw a token for each of its rows: makes the pass that
 * follows it. NULL if the next pass must be packed, or the cache must act between the two. */
const struct pass *scheduler_follow(struct scheduler *scheduler);
/* Once a pass is over, in their order: counts its rows as read, caches them, and removes the jobs that are
 * done. */
void scheduler_advance(struct scheduler *scheduler, const struct pass *pass);

#endif
