/* A job's memory, and the work that it takes from the prefix cache and leaves there.
 *
 * A prompt enters the tree when its job is opened, so forks among waiting jobs show at once. Each waiting job
 * marks the node where it would like to resume, and a job that reads through a marked node leaves a snapshot
 * there. A running job claims the nodes that it has yet to read, and other jobs wait for those nodes instead
 * of reading them too.
 *
 * The calls for one job are: add; any number of times look, start, (cut, grow, keep)..., stop; then
 * remove. */
#ifndef IDEM_ENGINE_CACHE_PREFIX_CACHE_H
#define IDEM_ENGINE_CACHE_PREFIX_CACHE_H

#include "engine/cache/eviction.h"
#include "engine/cache/snapshots.h"

struct cache {
    struct space space;
    struct snapshot_rules rules;
    struct disk_cache *disk; /* NULL without one */
    bool enabled;            /* otherwise jobs get memory, and never enter the tree */
    bool has_state;          /* the model is recurrent, and can resume only from a snapshot */
    int state_period;        /* as a back end's, or 0 if no state has one */
    int max_sequences;
};

/* Close it after a failure too, and after every job. It must not move once open. */
idem_status cache_open(struct cache *cache, const idem_model *model, const struct forward_memory *memories,
                       int n_devices, const struct engine_limits *limits, idem_error *err);
void cache_close(struct cache *cache);

idem_status cache_add(struct cache *cache, idem_job *job, const char *salt, idem_error *err);
/* If the job failed, this also removes the pages and snapshots that it alone put in the cache. */
void cache_remove(struct cache *cache, idem_job *job);

struct offer {
    int position; /* where the job can resume */
    int n_pages;  /* of space_room(), that the job then needs for the tokens that it has now */
};

/* Finds where a waiting job can resume. The offer holds until the cache next changes. */
struct offer cache_look(struct cache *cache, idem_job *job);
/* Should this job wait, because a running job is still reading tokens that the last look found it shares? */
bool cache_waits(const idem_job *job);
/* Needs room for the offer's pages, and for one state. The job gets no rows while it has a place.fetch. */
void cache_start(struct cache *cache, idem_job *job, struct offer offer);
/* Where the job's next span should end, given that it could go on to `end`. */
int cache_cut(const struct cache *cache, idem_job *job, int end);
/* Once that span is settled: takes slots for the snapshots that it is to leave on its way, and lists them. */
void cache_mark_waypoints(struct cache *cache, idem_job *job, struct span *span);
/* Gives the job one more page. Needs room for it. */
void cache_grow(struct cache *cache, idem_job *job);
/* Where the job's next span should end if it is tentative, given that it could go on to `end`. A span that
 * reaches a multiple of state_period needs a copy of the state. This makes one if there is room. */
int cache_guard(struct cache *cache, idem_job *job, int end);
/* After that span, of which the rows before `end` are to be kept. Returns where the job's memory then ends,
 * which may be where the span began. */
int cache_take_back(struct cache *cache, idem_job *job, int end);
/* Would cache_keep have nothing to store, once the job has read up to `end`? */
bool cache_is_idle(const struct cache *cache, const idem_job *job, int end);
/* Adds the job's work to the cache, after a pass that did not finish the job. */
void cache_keep(struct cache *cache, idem_job *job);
/* Takes back the job's memory. Unless it failed, its work stays in the cache. */
void cache_stop(struct cache *cache, idem_job *job);

#endif
