/* The blocks that running jobs and the prefix cache share, and which of them is evicted when none is free.
 *
 * Pages go in the order of their last use, and a sequence's later pages before its earlier ones.
 *
 * Snapshots go by value, as in the GreedyDual policy. A snapshot's value is the tokens that it saves over the
 * snapshot before it, times its odds of being used, plus the clock at its last use. The clock rises to the
 * value of each victim, so old snapshots fade.
 *
 * A victim that saves enough tokens to pay for the copies is spilled to host memory, which evicts by the same
 * rules. */
#ifndef IDEM_ENGINE_CACHE_EVICTION_H
#define IDEM_ENGINE_CACHE_EVICTION_H

#include "engine/cache/tree.h"
#include "engine/plan/plan.h"

struct space {
    struct tree tree;
    struct block_pool pools[N_BLOCK_KINDS];
    int min_spilled; /* tokens that a block must save to be worth spilling */
    uint64_t clock;
    uint64_t n_evictions, n_spills;
};

/* Close it after a failure too, and after every job. It must not move once open. */
idem_status space_open(struct space *space, const struct forward_memory *memories, int n_devices,
                       const struct engine_limits *limits, idem_error *err);
void space_close(struct space *space);

/* Finishes the spills, for which the time is best when the devices have a pass to run. */
static inline void space_settle(struct space *space) {
    for (int kind = 0; kind < N_BLOCK_KINDS; kind++) block_pool_settle(&space->pools[kind]);
}

/* Device blocks that are free or could be evicted. */
static inline int space_room(const struct space *space, enum block_kind kind) {
    return space->pools[kind].device.capacity - space->pools[kind].device.n_pinned;
}

/* Each of the next three functions needs space_room() > 0, unless it is given a block that is on the device
 * and pinned only by the caller. */

/* Returns a pinned block on the device. */
struct block *space_take(struct space *space, enum block_kind kind);
/* Brings a pinned block to the device, unless it is there. */
void space_fetch(struct space *space, enum block_kind kind, struct block *block);
/* Unpins `source`, which the caller has pinned, and returns a pinned copy on the device. With no room for a
 * copy, it takes `source` out of the cache and returns that. */
struct block *space_take_copy(struct space *space, enum block_kind kind, struct block *source);

/* Makes a pinned state the snapshot of a node that has none. `usage` gives is_likely and the author. */
void space_set_snapshot(struct space *space, struct node *node, struct block *state, struct usage usage);
/* A pinned slot for a snapshot. NULL if every slot is pinned, or if it would evict a snapshot that a waiting
 * job wants while no job wants this one. */
struct block *space_take_spare(struct space *space, bool is_for_waiter);
/* As space_set_snapshot, with a copy of the state in such a slot, if there is one. */
void space_copy_snapshot(struct space *space, struct node *node, const struct block *state,
                         struct usage usage);

#endif
