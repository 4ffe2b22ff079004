#include "engine/cache/block_pool.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static void make_free(struct block *block) {
    TAILQ_INSERT_HEAD(&block->tier->free, block, link);
    block->tier->n_free++;
}

static struct block *take_free(struct tier *tier) {
    struct block *block = TAILQ_FIRST(&tier->free);
    assert(block);
    TAILQ_REMOVE(&tier->free, block, link);
    tier->n_free--;
    return block;
}

static void fill_tier(struct tier *tier, struct block *blocks, int count) {
    tier->capacity = count;
    for (int i = count - 1; i >= 0; i--) {
        blocks[i] = (struct block){.tier = tier, .index = i};
        make_free(&blocks[i]);
    }
}

void block_pool_add_part(struct block_pool *pool, struct block_pool_part part) {
    if (part.block_bytes) pool->parts[pool->n_parts++] = part;
    pool->block_bytes += part.block_bytes;
}

idem_status block_pool_open(struct block_pool *pool, int n_device, int n_mapped, int n_host,
                            idem_error *err) {
    assert(!n_mapped || !n_host);
    pool->n_mapped = n_mapped;
    TAILQ_INIT(&pool->device.free);
    TAILQ_INIT(&pool->device.idle);
    TAILQ_INIT(&pool->host.free);
    TAILQ_INIT(&pool->host.idle);
    pool->blocks = malloc(MAX((size_t)n_device + (size_t)n_host, 1) * sizeof *pool->blocks);
    pool->host_memory = malloc(MAX((size_t)n_host * pool->block_bytes, 1));
    if (!pool->blocks || !pool->host_memory)
        return FAIL_NO_MEMORY(err, "the prefix cache; give it less host memory");
    fill_tier(&pool->device, pool->blocks, n_device);
    fill_tier(&pool->host, pool->blocks + n_device, n_host);
    return IDEM_OK;
}

void block_pool_close(struct block_pool *pool) {
    block_pool_release_spills(pool);
    free(pool->host_memory);
    free(pool->blocks);
}

struct block *block_pool_take(struct block_pool *pool) {
    struct block *block = take_free(&pool->device);
    block->usage = (struct usage){0};
    block->n_pins = 1;
    pool->device.n_pinned++;
    return block;
}

static void *address(const struct block_pool *pool, const struct block_pool_part *part,
                     const struct block *block) {
    int first_mapped = pool->device.capacity - pool->n_mapped;
    if (block->index < first_mapped) return part->memory + (size_t)block->index * part->block_bytes;
    return part->mapped + (size_t)(block->index - first_mapped) * part->block_bytes;
}

/* Copies or swaps two blocks of the device's tier. The closing mark keeps the time that a device then waits
 * for the pass out of this stage's profile. */
static void transfer(const struct block_pool *pool, const struct block *to, const struct block *from,
                     bool exchanges) {
    for (const struct block_pool_part *part = pool->parts; part < pool->parts + pool->n_parts; part++) {
        struct backend *backend = part->backend;
        void *target = address(pool, part, to), *source = address(pool, part, from);
        backend_mark(backend, exchanges ? "kv exchange" : "cache copy");
        if (exchanges || block_pool_is_mapped(pool, to) || block_pool_is_mapped(pool, from))
            backend->ops->move_mapped(backend, target, source, part->block_bytes, exchanges);
        else
            backend->ops->copy(backend, target, source, part->block_bytes);
        backend_mark(backend, NULL);
    }
}

void block_pool_copy(const struct block_pool *pool, const struct block *to, const struct block *from) {
    transfer(pool, to, from, false);
}

void block_pool_copy_trunk(const struct block_pool *pool, const struct block *to, const struct block *from) {
    for (const struct block_pool_part *part = pool->parts; part < pool->parts + pool->n_parts; part++)
        part->backend->ops->copy(part->backend, address(pool, part, to), address(pool, part, from),
                                 part->trunk_bytes);
}

void block_pool_exchange(const struct block_pool *pool, struct block *a, struct block *b) {
    transfer(pool, a, b, true);
    int32_t index = a->index;
    a->index = b->index;
    b->index = index;
}

static void copy_between_tiers(struct block_pool *pool, const struct block *on_device,
                               const struct block *on_host, bool to_host) {
    uint8_t *host = pool->host_memory + (size_t)on_host->index * pool->block_bytes;
    if (to_host && block_pool_queue_spill(pool, on_device, host)) return;
    block_pool_settle(pool);
    for (const struct block_pool_part *part = pool->parts; part < pool->parts + pool->n_parts; part++) {
        struct backend *backend = part->backend;
        backend_mark(backend, "cache spill");
        if (to_host)
            backend->ops->download(backend, host, address(pool, part, on_device), part->block_bytes);
        else
            backend->ops->upload(backend, address(pool, part, on_device), host, part->block_bytes);
        backend_mark(backend, NULL);
        host += part->block_bytes;
    }
}

void block_pool_move(struct block_pool *pool, struct block *block) {
    bool to_host = block->tier == &pool->device;
    struct tier *from = block->tier, *to = to_host ? &pool->host : &pool->device;
    struct block *place = take_free(to);
    copy_between_tiers(pool, to_host ? block : place, to_host ? place : block, to_host);

    if (block->n_pins) {
        from->n_pinned--;
        to->n_pinned++;
    } else {
        TAILQ_REMOVE(&from->idle, block, link);
        TAILQ_INSERT_TAIL(&to->idle, block, link);
    }
    int32_t index = place->index;
    place->tier = from;
    place->index = block->index;
    block->tier = to;
    block->index = index;
    make_free(place);
}

void block_pool_clear(const struct block_pool *pool, const struct block *block) {
    if (block_pool_is_mapped(pool, block)) return;
    for (const struct block_pool_part *part = pool->parts; part < pool->parts + pool->n_parts; part++)
        part->backend->ops->fill(part->backend, address(pool, part, block), 0, part->block_bytes);
}

/* Waits until the device has left a mapped block to the host. */
static uint8_t *reach_mapped(const struct block_pool *pool, const struct block_pool_part *part,
                             const struct block *block) {
    part->backend->ops->sync(part->backend, NULL);
    return part->mapped_on_host + ((uint8_t *)address(pool, part, block) - part->mapped);
}

void block_pool_download(struct block_pool *pool, const struct block *block, uint8_t *pinned) {
    if (block->tier == &pool->host) {
        block_pool_settle(pool);
        memcpy(pinned, pool->host_memory + (size_t)block->index * pool->block_bytes, pool->block_bytes);
        return;
    }
    for (const struct block_pool_part *part = pool->parts; part < pool->parts + pool->n_parts; part++) {
        if (block_pool_is_mapped(pool, block))
            memcpy(pinned, reach_mapped(pool, part, block), part->block_bytes);
        else
            part->backend->ops->queue_download(part->backend, pinned, address(pool, part, block),
                                               part->block_bytes);
        pinned += part->block_bytes;
    }
}

void block_pool_upload(const struct block_pool *pool, const struct block *block, const uint8_t *pinned) {
    for (const struct block_pool_part *part = pool->parts; part < pool->parts + pool->n_parts; part++) {
        if (block_pool_is_mapped(pool, block))
            memcpy(reach_mapped(pool, part, block), pinned, part->block_bytes);
        else
            part->backend->ops->queue_upload(part->backend, address(pool, part, block), pinned,
                                             part->block_bytes);
        pinned += part->block_bytes;
    }
}

bool block_pool_wait(const struct block_pool *pool) {
    bool is_sound = true;
    for (const struct block_pool_part *part = pool->parts; part < pool->parts + pool->n_parts; part++)
        is_sound &= part->backend->ops->sync(part->backend, NULL) == IDEM_OK;
    return is_sound;
}

void block_pin(struct block *block) {
    block->n_pins++;
    if (block->n_pins > 1) return;
    TAILQ_REMOVE(&block->tier->idle, block, link);
    block->tier->n_pinned++;
}

void block_unpin(struct block *block) {
    block->n_pins--;
    if (block->n_pins) return;
    block->tier->n_pinned--;
    if (LIST_EMPTY(&block->nodes))
        make_free(block);
    else
        TAILQ_INSERT_TAIL(&block->tier->idle, block, link);
}

void block_lost_node(struct block *block) {
    if (block->n_pins || !LIST_EMPTY(&block->nodes)) return;
    TAILQ_REMOVE(&block->tier->idle, block, link);
    make_free(block);
}
