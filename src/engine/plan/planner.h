/* What the files of the planner share: plan.c plans for what fits the device, offload.c for weights
 * that do not, kv.c for a KV that does not, and split.c for several devices. */
#ifndef IDEM_ENGINE_PLAN_PLANNER_H
#define IDEM_ENGINE_PLAN_PLANNER_H

#include "engine/plan/plan.h"

enum {
    CHUNK_STEP = 64,  /* a default chunk is a multiple of every back end's tiles */
    MIN_SNAPSHOTS = 4 /* of the default cache; these come before the last of the context */
};

struct sizes {
    int context, chunk, n_sequences;
    int n_snapshots, n_cache_pages;
    int page_limit; /* of pages on the device; any others are in mapped host memory. 0 for none */
};

struct bytes {
    struct forward_bytes parts;
    size_t kv, states, cache;
    size_t mapped; /* pages in host memory, which the others leave out */
};

static inline size_t total_bytes(const struct bytes *bytes) {
    return bytes->parts.weights + bytes->kv + bytes->states + bytes->parts.scratch + bytes->cache;
}

/* What a device takes of the host's memory when it holds n_bytes. The CPU's plan counts its own. */
static inline size_t planner_shared_bytes(const struct backend *backend, size_t n_bytes) {
    return backend->shares_host_memory ? n_bytes + backend->driver_bytes : 0;
}

/* With several devices a chunk is a piece of a pass. Otherwise all is 0. */
struct pieces {
    int n_devices;
    int chunk_share; /* of the default chunk */
    int max_count, max_pass_rows;
};

struct planner {
    const idem_model *model;
    struct backend *backend;
    size_t host_room;   /* that offloaded weights and mapped pages may take */
    struct sizes sizes; /* always fits */
    struct placement placement;
    size_t n_bytes; /* what those two take */
    idem_error *err;
    struct pieces pieces;
    size_t mapped_room; /* of host_room, what the system would pin for mapped pages; planner_limit_pages sets
                           it */
};

/* plan.c */
/* Sets the sizes and the placement, or fails with the reason why nothing fits. */
idem_status planner_choose(struct planner *planner, const idem_engine_options *options, size_t available);
/* After the sizes have been lowered: sets the placement again, or fails likewise. */
idem_status planner_confirm(struct planner *planner, const idem_engine_options *options, size_t available);
/* Adds up the plans of devices that have the same sizes. */
idem_status planner_conclude(const struct planner *planners, const size_t *available, int n_devices,
                             const idem_engine_options *options, idem_plan *plan,
                             struct engine_limits *limits);
struct forward_limits planner_limits(const struct planner *planner, struct sizes sizes);
idem_status planner_measure(const struct planner *planner, struct sizes sizes, struct bytes *bytes);
/* Raises *size, a field of planner->sizes, as far towards `wanted` as fits `budget`, in whole steps. */
idem_status planner_grow(struct planner *planner, int *size, int wanted, int step, size_t budget);
/* The memory in use plus one share of what is left of the budget. */
size_t planner_share(const struct planner *planner, size_t budget, size_t n_shares);
int planner_default_chunk(const struct planner *planner);

/* split.c */
/* As plan_pipeline, for just what the model has. */
idem_status plan_devices(const idem_model *model, const idem_engine_options *options,
                         struct pipeline *pipeline, idem_plan *plan, struct engine_limits *limits,
                         idem_error *err);

/* pacing.c */
struct pacing planner_pace(const struct planner *planners, int n_devices);
double planner_tower_work(const struct planner *planners, int n_devices);
double planner_row_products(const struct layer_weights *layer);

/* drafts.c */
struct draft_rules planner_draft_rules(const struct planner *planners, int n_devices,
                                       const idem_engine_options *options);

/* kv.c */
/* With the least sizes: sets the limit that the options give, or a low one if the context does not fit. */
idem_status planner_limit_pages(struct planner *planner, const idem_engine_options *options,
                                size_t available);
/* In the second case: grows what the options leave open, and gives the rest to the weights and then the
 * pages. */
idem_status planner_grow_overflowing(struct planner *planner, const idem_engine_options *options,
                                     size_t budget);

/* offload.c */
/* The least sizes, with those that the options leave open raised to what is worth having. */
struct sizes planner_useful_sizes(const struct planner *planner, const idem_engine_options *options);
/* The host memory that is free for offloading, once GPUs that share it have taken `shared_bytes`. */
size_t planner_host_room(size_t shared_bytes);
/* Keeps as much of the weights on the device as fits `budget` beside the sizes, or else as little as can be.
 */
idem_status planner_place(struct planner *planner, size_t budget);
/* With the least sizes: places the weights that no default may displace. Those are all of them if that leaves
 * enough room, or else all but the experts if that does, or else as few as can be. */
idem_status planner_start_offload(struct planner *planner, const idem_engine_options *options,
                                  size_t available);
/* Then grows what the options leave open, and gives the rest back to the weights. */
idem_status planner_grow_offload(struct planner *planner, const idem_engine_options *options, size_t budget);
/* For sizes that do not fit: fails if more host memory would make them fit. Otherwise `bytes` is the least
 * that they would take with any. */
idem_status planner_blame_host(struct planner *planner, size_t available, struct bytes *bytes);

#endif
