/* A job's memory, and the work that it takes from the prefix cache and leaves there.
 *
 * A prompt enters the tree when its job is opened, so forks among waiting jobs show as soon as they exist.
 * Each job marks the point where it would like to resume, and whoever reads through a marked point leaves a
 * snapshot there. A running job claims the nodes that it is yet to read, and others wait for those instead of
 * reading them too.
 *
 * A job goes through add, then any number of times look, start, (grow, keep)..., stop; and then remove. */
#ifndef IDEM_ENGINE_CACHE_PREFIX_CACHE_H
#define IDEM_ENGINE_CACHE_PREFIX_CACHE_H

#include "engine/cache/eviction.h"
#include "engine/cache/snapshots.h"

struct cache {
    struct space space;
    struct snapshot_rules rules;
    bool enabled;   /* otherwise jobs get memory, and never enter the tree */
    bool has_state; /* the model is recurrent, and can resume only from a snapshot */
};

/* Close it after a failure too, and after every job. It must not move once open. */
idem_status cache_open(struct cache *cache, const idem_model *model, const struct forward_memory *memories,
                       int n_devices, const struct engine_limits *limits, idem_error *err);
void cache_close(struct cache *cache);

idem_status cache_add(struct cache *cache, idem_job *job, const char *salt, idem_error *err);
/* A job that failed takes with it all that it alone put in the cache. */
void cache_remove(struct cache *cache, idem_job *job);

struct offer {
    int position; /* where the job can resume */
    int n_pages;  /* the room that it then needs for the tokens that it has */
};

/* Finds where a waiting job can resume. The offer holds until the cache next changes. */
struct offer cache_look(struct cache *cache, idem_job *job);
/* Did the last look find that a running job is reading more of its tokens, and is that still so? */
bool cache_waits(const idem_job *job);
/* Needs room for the offer's pages, and for one state. */
void cache_start(struct cache *cache, idem_job *job, struct offer offer);
/* Where the job's next span should end, given that it could go on to `end`. */
int cache_cut(const struct cache *cache, idem_job *job, int end);
/* Gives the job one more page. Needs room for it. */
void cache_grow(struct cache *cache, idem_job *job);
/* After a pass that the job will go on from. */
void cache_keep(struct cache *cache, idem_job *job);
/* Takes back the job's memory. Unless it failed, its work stays in the cache. */
void cache_stop(struct cache *cache, idem_job *job);

#endif
