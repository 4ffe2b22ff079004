/* What the files of the planner share: plan.c plans for weights that fit the device, and plan_streaming.c for
 * those that do not. */
#ifndef IDEM_ENGINE_PLANNER_H
#define IDEM_ENGINE_PLANNER_H

#include "engine/plan.h"

enum {
    CHUNK_STEP = 64,  /* a default chunk is a multiple of every back end's tiles */
    MIN_SNAPSHOTS = 4 /* of the default cache; these come before the last of the context */
};

struct sizes {
    int context, chunk, n_sequences;
    int n_snapshots, n_cache_pages;
};

struct bytes {
    struct forward_bytes parts;
    size_t kv, states, cache;
};

static inline size_t total_bytes(const struct bytes *bytes) {
    return bytes->parts.weights + bytes->kv + bytes->states + bytes->parts.scratch + bytes->cache;
}

struct planner {
    const idem_model *model;
    struct backend *backend;
    size_t host_room;   /* that streamed weights may take */
    struct sizes sizes; /* always fits */
    struct placement placement;
    size_t n_bytes; /* what those two take */
    idem_error *err;
};

/* plan.c */
/* Sets the sizes and the placement, or fails with the reason why nothing fits. */
idem_status planner_choose(struct planner *planner, const idem_engine_options *options, size_t available);
idem_status planner_measure(const struct planner *planner, struct sizes sizes, struct bytes *bytes);
/* Raises *size, a field of planner->sizes, as far towards `wanted` as fits `budget`, in whole steps. */
idem_status planner_grow(struct planner *planner, int *size, int wanted, int step, size_t budget);
/* The memory in use plus one share of what is left of the budget. */
size_t planner_share(const struct planner *planner, size_t budget, size_t n_shares);
int planner_default_chunk(const struct planner *planner);

/* plan_streaming.c */
/* The host memory that may be pinned now. */
size_t planner_host_room(void);
/* Keeps as much of the weights on the device as fits `budget` beside the sizes, or else as little as can be.
 */
idem_status planner_place(struct planner *planner, size_t budget);
/* With the least sizes: keeps the least of the weights on the device, unless all of them leave enough room.
 */
idem_status planner_start_streaming(struct planner *planner, const idem_engine_options *options,
                                    size_t available);
/* Then grows what the options leave open, and gives the rest back to the weights. */
idem_status planner_grow_streaming(struct planner *planner, const idem_engine_options *options,
                                   size_t budget);
/* For sizes that do not fit: fails if more host memory would make them fit. Otherwise `bytes` is the least
 * that they would take with any. */
idem_status planner_blame_host(struct planner *planner, size_t available, struct bytes *bytes);

#endif
