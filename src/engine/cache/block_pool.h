/* A pool of blocks of one size, KV pages or recurrent states, on the device and in host memory.
 *
 * A block is free, pinned by running jobs, or idle. Only nodes of the prefix tree refer to an idle block, and
 * it may be evicted. A `struct block` keeps its address when its bytes move between the device and the host.
 *
 * With several devices a block has a part on each, at the same index. The last pages of the device's tier may
 * lie in mapped host memory, where passes can still use them (residency.h). */
#ifndef IDEM_ENGINE_CACHE_BLOCK_POOL_H
#define IDEM_ENGINE_CACHE_BLOCK_POOL_H

#include <sys/queue.h>

#include "backend/backend.h"

enum block_kind { KV_BLOCK, STATE_BLOCK, N_BLOCK_KINDS };

struct block {
    struct tier *tier;
    int32_t index; /* in its tier: on the device, the page or slot that a span names */
    int n_pins;
    LIST_HEAD(, node) nodes;
    TAILQ_ENTRY(block) link; /* in its tier's free or idle queue, unless it is pinned */
    /* What eviction goes by (eviction.h). Zero when the block is taken. */
    struct usage {
        int n_saved;     /* tokens that would have to be read again without it */
        int n_hits;      /* jobs that resumed from it */
        bool is_likely;  /* this snapshot lies where prompts often fork or go on */
        uint64_t stamp;  /* the space's clock when it was last used */
        uint64_t author; /* the job that made a snapshot */
    } usage;
};

TAILQ_HEAD(block_queue, block);

struct tier {
    int capacity, n_free, n_pinned;
    struct block_queue free; /* last in, first out, so host memory that is never needed is never touched */
    struct block_queue idle; /* the longest idle first */
};

struct block_pool_part {
    struct backend *backend;
    uint8_t *memory, *mapped;
    size_t block_bytes;
    uint8_t *mapped_on_host; /* the host's address of `mapped` */
    size_t trunk_bytes;      /* of a state: those before the draft layer's */
};

/* See spills.c. */
struct spill {
    void *pinned; /* NULL until it is first needed */
    uint8_t *to;
};

enum { MAX_SPILLS = 256 };

struct block_pool {
    struct block_pool_part parts[IDEM_MAX_DEVICES];
    int n_parts, n_mapped;
    size_t block_bytes; /* of all parts */
    uint8_t *host_memory;
    struct block *blocks;
    struct tier device, host;
    struct spill spills[MAX_SPILLS];
    int n_spills;
};

/* Adds a device's part to a zeroed pool. The part's memory stays the caller's. */
void block_pool_add_part(struct block_pool *pool, struct block_pool_part part);
/* The last n_mapped of the n_device blocks are mapped, and if any are, n_host must be 0. Close the pool after
 * a failure too. It must not move once open. */
idem_status block_pool_open(struct block_pool *pool, int n_device, int n_mapped, int n_host, idem_error *err);
void block_pool_close(struct block_pool *pool);

/* For a block of the device's tier. */
static inline bool block_pool_is_mapped(const struct block_pool *pool, const struct block *block) {
    return block->index >= pool->device.capacity - pool->n_mapped;
}

/* Pins a free block of the device's tier, which must have one. */
struct block *block_pool_take(struct block_pool *pool);
/* Queues a copy between two blocks on the device. */
void block_pool_copy(const struct block_pool *pool, const struct block *to, const struct block *from);
/* The same for all of a state but the draft layer's parts. */
void block_pool_copy_trunk(const struct block_pool *pool, const struct block *to, const struct block *from);
/* Swaps the bytes and the indices of two blocks of the device's tier. */
void block_pool_exchange(const struct block_pool *pool, struct block *a, struct block *b);
/* Moves a block to the other tier, which must have a free one. No running job may be using it. */
void block_pool_move(struct block_pool *pool, struct block *block);

/* Queues the zeroing of a block of the device's tier. A mapped one is left alone: it is a GPU's page, every
 * byte of which its tokens overwrite. */
void block_pool_clear(const struct block_pool *pool, const struct block *block);
/* These copy between a block and pinned memory, which they use until block_pool_wait. An upload goes to the
 * device's tier. */
void block_pool_download(struct block_pool *pool, const struct block *block, uint8_t *pinned);
void block_pool_upload(const struct block_pool *pool, const struct block *block, const uint8_t *pinned);
bool block_pool_wait(const struct block_pool *pool); /* false if a device has failed */

/* spills.c. Bytes that are queued for `host` are there once the pool has settled. False if there is no pinned
 * memory for them. */
bool block_pool_queue_spill(struct block_pool *pool, const struct block *block, uint8_t *host);
void block_pool_settle(struct block_pool *pool);
void block_pool_release_spills(struct block_pool *pool);

void block_pin(struct block *block);
/* A block with neither pins nor nodes becomes free. */
void block_unpin(struct block *block);
/* Call it after taking a node off block->nodes. It frees an idle block that has no node left. */
void block_lost_node(struct block *block);

#endif
