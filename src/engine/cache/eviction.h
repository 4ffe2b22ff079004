/* The memory that running jobs and the prefix cache share, and what gives way when it is full.
 *
 * Pages go in the order in which they were last used, and a sequence's later pages before its earlier ones.
 * Snapshots go by value, as in the GreedyDual policy: the tokens that one saves over the snapshot before it,
 * times its odds of being used, plus a clock that rises to the value of each victim, so that old ones fade.
 * What saves enough to pay for the copies is spilled to host memory, and dropped from there by the same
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

/* Device blocks that are free or could be evicted. */
static inline int space_room(const struct space *space, enum block_kind kind) {
    return space->pools[kind].device.capacity - space->pools[kind].device.n_pinned;
}

/* Each of these three needs room for one block, unless it is given one that is on the device and has no other
 * pin than the caller's. */

/* Returns a pinned block on the device. */
struct block *space_take(struct space *space, enum block_kind kind);
/* Brings a pinned block to the device, unless it is there. */
void space_fetch(struct space *space, enum block_kind kind, struct block *block);
/* Trades a pin on a cached block for a pinned copy of it on the device. */
struct block *space_take_copy(struct space *space, enum block_kind kind, struct block *source);

/* Makes a pinned state the snapshot of a node that has none. Of `usage` it takes is_likely and the author. */
void space_set_snapshot(struct space *space, struct node *node, struct block *state, struct usage usage);
/* The same with a copy of the state, unless all the room is worth more. */
void space_copy_snapshot(struct space *space, struct node *node, const struct block *state,
                         struct usage usage);

#endif
