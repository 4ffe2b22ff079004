#include "engine/cache/eviction.h"

#include <assert.h>

enum {
    LIKELY_ODDS = 4,      /* the weight of a likely snapshot, and of each hit; any other snapshot has 1 */
    MAX_COUNTED_HITS = 8, /* so that a snapshot that was once popular does not stay for ever */
    /* A block is spilled if it saves this share of a pass: about the time in which a 9B model's snapshot
     * crosses PCIe twice. */
    SPILLED_PASS_SHARE = 4
};

idem_status space_open(struct space *space, const struct forward_memory *memories, int n_devices,
                       const struct engine_limits *limits, idem_error *err) {
    *space = (struct space){.min_spilled = limits->pass_rows / SPILLED_PASS_SHARE};
    struct block_pool *pages = &space->pools[KV_BLOCK], *states = &space->pools[STATE_BLOCK];
    for (const struct forward_memory *m = memories; m < memories + n_devices; m++) {
        block_pool_add_part(pages,
                            (struct block_pool_part){m->backend, m->pages, m->mapped_pages, m->page_bytes,
                                                     .mapped_on_host = m->mapped_on_host});
        block_pool_add_part(states,
                            (struct block_pool_part){m->backend, m->slots, .block_bytes = m->slot_bytes,
                                                     .trunk_bytes = m->trunk_bytes});
    }
    TRY(block_pool_open(pages, limits->forward.n_pages, limits->forward.n_mapped_pages, limits->n_host_pages,
                        err));
    return block_pool_open(states, states->block_bytes ? limits->forward.n_slots : 0, 0, limits->n_host_slots,
                           err);
}

/* Takes a block away from its nodes. Their snapshots go too, since a snapshot is useless without its page. */
static void forget(struct space *space, enum block_kind kind, struct block *block) {
    for (struct node *node; (node = LIST_FIRST(&block->nodes));) {
        node_tie(node, STATE_BLOCK, NULL);
        node_tie(node, kind, NULL);
        tree_prune(&space->tree, node);
    }
}

void space_close(struct space *space) {
    struct block_pool *pages = &space->pools[KV_BLOCK];
    while (!TAILQ_EMPTY(&pages->device.idle)) forget(space, KV_BLOCK, TAILQ_FIRST(&pages->device.idle));
    while (!TAILQ_EMPTY(&pages->host.idle)) forget(space, KV_BLOCK, TAILQ_FIRST(&pages->host.idle));
    block_pool_close(&space->pools[STATE_BLOCK]);
    block_pool_close(pages);
}

static bool is_wanted(const struct block *snapshot) { return LIST_FIRST(&snapshot->nodes)->n_wanted > 0; }

static uint64_t value_of(const struct block *snapshot) {
    const struct usage *usage = &snapshot->usage;
    int odds = usage->is_likely ? LIKELY_ODDS : 1;
    if (usage->n_hits) odds = usage->n_hits * LIKELY_ODDS;
    return usage->stamp + (uint64_t)usage->n_saved * (uint64_t)odds;
}

/* The tokens between the node's end and the snapshot before it. */
static int count_saved(const struct node *node) {
    const struct node *before = node->parent;
    while (before->parent && !before->blocks[STATE_BLOCK]) before = before->parent;
    return node->end - before->end;
}

/* The idle snapshot of the least value. Those that a waiting job wants rank after all others. */
static struct block *find_cheapest(const struct tier *tier) {
    struct block *cheapest = NULL;
    uint64_t least = UINT64_MAX;
    for (struct block *block = TAILQ_FIRST(&tier->idle); block; block = TAILQ_NEXT(block, link)) {
        uint64_t rank = (uint64_t)is_wanted(block) << 63 | value_of(block);
        if (rank >= least) continue;
        least = rank;
        cheapest = block;
    }
    return cheapest;
}

/* A snapshot saves more tokens once earlier snapshots are gone. So the cheapest one is counted again, and the
 * search repeats if its value has risen. */
static struct block *choose_victim(const struct tier *tier, enum block_kind kind) {
    if (kind == KV_BLOCK) return TAILQ_FIRST(&tier->idle);
    for (struct block *block; (block = find_cheapest(tier));) {
        int n_counted = block->usage.n_saved;
        block->usage.n_saved = count_saved(LIST_FIRST(&block->nodes));
        if (block->usage.n_saved <= n_counted) return block;
    }
    return NULL;
}

static void drop(struct space *space, enum block_kind kind, struct block *block) {
    forget(space, kind, block);
    space->n_evictions++;
}

static void evict(struct space *space, enum block_kind kind, struct block *victim) {
    struct block_pool *pool = &space->pools[kind];
    if (kind == STATE_BLOCK && !is_wanted(victim)) space->clock = MAX(space->clock, value_of(victim));
    const struct usage *usage = &victim->usage;
    bool spills =
        usage->n_saved >= space->min_spilled && (kind == KV_BLOCK || usage->is_likely || usage->n_hits);
    struct block *oldest = spills && !pool->host.n_free ? choose_victim(&pool->host, kind) : NULL;
    if (oldest) drop(space, kind, oldest);
    if (spills && pool->host.n_free) {
        block_pool_move(pool, victim);
        space->n_spills++;
    } else {
        drop(space, kind, victim);
    }
}

static void make_room(struct space *space, enum block_kind kind) {
    const struct tier *device = &space->pools[kind].device;
    assert(space_room(space, kind) > 0);
    if (!device->n_free) evict(space, kind, choose_victim(device, kind));
}

struct block *space_take(struct space *space, enum block_kind kind) {
    make_room(space, kind);
    return block_pool_take(&space->pools[kind]);
}

void space_fetch(struct space *space, enum block_kind kind, struct block *block) {
    if (block->tier == &space->pools[kind].device) return;
    make_room(space, kind);
    block_pool_move(&space->pools[kind], block);
}

struct block *space_take_copy(struct space *space, enum block_kind kind, struct block *source) {
    space_fetch(space, kind, source);
    if (space_room(space, kind) == 0) {
        assert(source->n_pins == 1);
        drop(space, kind, source);
        return source;
    }
    struct block *copy = space_take(space, kind);
    block_pool_copy(&space->pools[kind], copy, source);
    source->usage.n_hits = MIN(source->usage.n_hits + 1, MAX_COUNTED_HITS);
    source->usage.stamp = space->clock;
    block_unpin(source);
    return copy;
}

void space_set_snapshot(struct space *space, struct node *node, struct block *state, struct usage usage) {
    node_tie(node, STATE_BLOCK, state);
    usage.n_saved = count_saved(node);
    usage.stamp = space->clock;
    state->usage = usage;
}

struct block *space_take_spare(struct space *space, bool is_for_waiter) {
    struct block_pool *pool = &space->pools[STATE_BLOCK];
    if (!pool->device.n_free) {
        struct block *victim = choose_victim(&pool->device, STATE_BLOCK);
        if (!victim || (is_wanted(victim) && !is_for_waiter)) return NULL;
        evict(space, STATE_BLOCK, victim);
    }
    return block_pool_take(pool);
}

void space_copy_snapshot(struct space *space, struct node *node, const struct block *state,
                         struct usage usage) {
    struct block *copy = space_take_spare(space, node->n_wanted > 0);
    if (!copy) return;
    block_pool_copy(&space->pools[STATE_BLOCK], copy, state);
    space_set_snapshot(space, node, copy, usage);
    block_unpin(copy);
}
