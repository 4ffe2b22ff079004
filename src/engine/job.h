/* A job: one sequence, its request and its results so far. */
#ifndef IDEM_ENGINE_JOB_H
#define IDEM_ENGINE_JOB_H

#include <sys/queue.h>

#include "engine/draft/lookup.h"
#include "engine/sample/penalties.h"
#include "forward/images.h"
#include "model/model.h"

/* A job's place in the prefix tree (prefix_cache.h). Its path runs from `root` to `leaf`, which are NULL
 * without a cache; the other nodes lie on that path. */
/* A snapshot that a span leaves on its way. */
struct waypoint {
    int position;
    bool is_likely;
    struct block *state; /* during the pass; NULL if there was no slot */
};

struct place {
    struct node *root, *leaf;
    struct node *wanted;  /* while it waits: where it would like to resume, or NULL */
    struct node *awaited; /* the same, among the nodes that a running job is yet to read */
    struct node *cursor;  /* while it runs: what it has read is in the tree up to here */
    struct block *state;  /* the same: its recurrent state, if the model has one */
    struct block *guard;  /* during a tentative span: a copy of that from before it, or NULL */
    struct fetch *fetch;  /* while it runs, but waits for the disk (disk_cache.h) */
    /* Positions. */
    int fork;                   /* where it left the tree that it found */
    int second_turn, last_turn; /* where those start, or 0 */
    int last_snapshot;
    int point;                  /* where its span in this pass stops for a snapshot, or 0 */
    int last_saved, save_point; /* the same two, among the snapshots for the disk */
    struct waypoint waypoints[MAX_SPAN_SNAPSHOTS];
    int n_waypoints;
};

/* Recent drafts, the older ones counting for less. */
struct acceptance {
    float n_right, n_tried;
};

/* A job's drafts follow its tokens in `ids`. */
struct drafts {
    struct lookup lookup;
    struct acceptance mtp;
    bool rests;   /* its last span gave no token, so the next has no drafts */
    bool rereads; /* its unread tokens were all in its last span, which had to be taken back whole */
    /* Of this pass. */
    int start, count; /* a position, which was n_tokens */
    int n_accepted;
    bool are_from_mtp;
    bool are_live; /* none has been found wrong yet */
};

/* Stands for an image and a salt. */
struct image_key {
    uint8_t bytes[32];
};

struct idem_job {
    idem_engine *engine;
    idem_request request; /* its arrays are the job's own; it has no salt, logit_bias or images */
    struct placed_images images;
    struct image_key *image_keys;
    struct biases biases;
    int32_t last_ids[IDEM_MAX_LAST_IDS];
    int32_t *stop_token_ids; /* sorted */
    size_t max_length;       /* the prompt and all that may be generated */

    /* Its arrays, and the cache's below, have room for `capacity` tokens: as many more than it has as
     * one pass can add. */
    size_t capacity;
    idem_result result; /* its arrays are these */
    int32_t *ids;
    int64_t *keys; /* for the cache: the ids, but in an image its digest */
    float *logprobs;
    idem_choice *top;
    float *last_hidden, last_logits[IDEM_MAX_LAST_IDS];
    int next_read;       /* the first position whose logits it may still need; at least 1 */
    size_t last_finite;  /* the last position whose logits were seen to be finite */
    uint64_t *saturated; /* for each page, a bit for each position */
    bool uncacheable;    /* its state may not be finite, or memory ran out */
    /* It has read all its tokens, and its mask was not ready. Its last row waits here, as the head takes it.
     */
    bool is_parked;
    void *parked_row; /* only with on_mask */

    /* A job that replays has all its tokens from the start, and max_length is their number. */
    int32_t *drawn;      /* NULL unless it replays */
    size_t n_counted;    /* of the reply's tokens, in the biases */
    bool has_left_masks; /* one of them was outside its mask */
    bool ends_in_stop;

    struct drafts drafts;

    /* The scheduler's. A job is in one of its queues until it is done, unless it is paused. */
    TAILQ_ENTRY(idem_job) link;
    uint64_t serial;    /* in the order of arrival or resumption, from 1 */
    bool running;       /* it has memory */
    int position;       /* the tokens that this memory holds: less than result.n_read after a preemption */
    int n_rows;         /* in this pass */
    int n_pages_needed; /* when it last tried to start */
    /* It is done or closed, but has a row in a pass that was queued ahead. It stays in the queue until that
     * pass is over, and its result no longer changes. */
    bool lingers;
    bool is_closed; /* by its caller, while it lingers */
    bool is_paused; /* it keeps its place in the prefix tree */
    bool yields;    /* it was paused with a row in a pass that was queued ahead, and stops after that pass */

    /* The cache's. */
    struct place place;
    int32_t slot;
    int n_pages;
    struct block **blocks; /* [n_pages], pinned */
    int32_t *pages;        /* [n_pages]: their indices */
};

/* Checks a request and makes its job. `context` is the most tokens that a sequence can have. */
idem_status job_create(const idem_model *model, int context, const idem_request *request, idem_job **out,
                       idem_error *err);
void job_destroy(idem_job *job);

/* Does the job need the logits that predict the token at `position`? */
static inline bool job_reads(const idem_job *job, size_t position) {
    if (position < (size_t)job->next_read) return false;
    return position < job->max_length || (position == job->result.n_prompt && job->request.n_last_ids);
}

static inline const struct placed_images *job_images(const idem_job *job) {
    return job->images.count ? &job->images : NULL;
}

static inline int job_unread(const idem_job *job) { return (int)job->result.n_tokens - job->position; }

/* Records the logprobs at a position, where the job's own token has `logit`. */
void job_record(idem_job *job, size_t position, float logit, const struct logit_summary *summary);
/* Appends a generated token, and finishes the job if it is the last, or if memory ran out. The job's arrays
 * may move. */
void job_append(idem_job *job, const idem_model *model, int32_t id);
/* Finishes a job that has read all its tokens, and will generate none. */
void job_finish_reading(idem_job *job);
/* Counts those of a page's positions that are in `mask`, each once however often it is read. */
void job_note_saturated(idem_job *job, int page, uint64_t mask);
void job_fail(idem_job *job, const idem_error *cause);
void job_fail_saturated(idem_job *job, int position); /* on a back end that refuses_clamping */

#endif
