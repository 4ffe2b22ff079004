/* Blocks on their way to host memory. A device copies each into pinned memory, which is quick and waits for
 * nothing. The host moves it on from there while the device runs the next pass. */
#include "engine/cache/block_pool.h"

enum { MAX_PINNED_BYTES = 256 << 20 };

/* In their order, since a later one may have taken an earlier one's place. */
void block_pool_settle(struct block_pool *pool) {
    for (int i = 0; pool->n_spills && i < pool->n_parts; i++)
        pool->parts[i].backend->ops->await_fence(pool->parts[i].backend, SPILL_FENCE, NULL);
    for (const struct spill *spill = pool->spills; spill < pool->spills + pool->n_spills; spill++)
        pool_copy(pool->parts->backend->pool, spill->to, spill->pinned, pool->block_bytes);
    pool->n_spills = 0;
}

bool block_pool_queue_spill(struct block_pool *pool, const struct block *block, uint8_t *host) {
    struct backend *first = pool->parts->backend;
    if (pool->n_spills == MAX_SPILLS || (size_t)(pool->n_spills + 1) * pool->block_bytes > MAX_PINNED_BYTES)
        block_pool_settle(pool);
    struct spill *spill = &pool->spills[pool->n_spills];
    if (!spill->pinned && first->ops->pin(first, pool->block_bytes, &spill->pinned, NULL) != IDEM_OK)
        return false;
    spill->to = host;
    block_pool_download(pool, block, spill->pinned);
    for (int i = 0; i < pool->n_parts; i++)
        pool->parts[i].backend->ops->set_fence(pool->parts[i].backend, SPILL_FENCE);
    pool->n_spills++;
    return true;
}

void block_pool_release_spills(struct block_pool *pool) {
    for (int i = 0; i < MAX_SPILLS && pool->spills[i].pinned; i++)
        pool->parts->backend->ops->unpin(pool->parts->backend, pool->spills[i].pinned);
}
