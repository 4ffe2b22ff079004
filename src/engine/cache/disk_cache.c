#include "engine/cache/disk_cache.h"

#include <stdlib.h>

#include "base/clock.h"

enum {
    REFRESH_SECONDS = 60,
    PAGES_TO_STATES = 4 /* along a sequence, pages take this many times the bytes of its states */
};

static struct save_rules make_rules(const struct cache *cache) {
    const struct block_pool *pools = cache->space.pools;
    size_t n_pages = PAGES_TO_STATES * pools[STATE_BLOCK].block_bytes / MAX(pools[KV_BLOCK].block_bytes, 1);
    int stride = (int)MIN(n_pages * PAGE_TOKENS, MAX_CONTEXT);
    int min_gain = ROUND_UP(MAX(cache->space.min_spilled, 1), PAGE_TOKENS);
    return (struct save_rules){.min_gain = min_gain,
                               .stride = MAX(MAX(stride, min_gain), cache->rules.stride)};
}

idem_status disk_cache_open(struct cache *cache, struct folder *folder, const char *fingerprint,
                            idem_error *err) {
    struct disk_cache *disk = cache->disk = calloc(1, sizeof *disk);
    if (!disk) return FAIL_NO_MEMORY(err, "the cache on disk");
    struct save_rules *rules = &cache->rules.saves;
    *rules = make_rules(cache);
    disk->refresh_seconds = REFRESH_SECONDS;
    TRY(store_open(&disk->store, folder, fingerprint, cache->space.pools, rules->min_gain, err));
    rules->max_end = disk->store.max_pages * PAGE_TOKENS;
    TRY(reader_open(&disk->reader, &disk->store, err));
    return writer_open(&disk->writer, &disk->store, &cache->space, err);
}

void disk_cache_close(struct disk_cache *disk) {
    if (!disk) return;
    writer_close(&disk->writer);
    reader_close(&disk->reader);
    free(disk);
}

/* ---- Saving ---- */

/* Queues a save, which writes only what the folder lacks. */
static void use_saved(struct disk_cache *disk, idem_job *job, struct node *node) {
    job->place.last_saved = node->end;
    if (!node->saved_seconds || clock_seconds() - node->saved_seconds >= disk->refresh_seconds)
        writer_add(&disk->writer, node);
}

/* With attention alone, any end of a page will do. */
static int find_due_end(const struct cache *cache, const idem_job *job) {
    const struct save_rules *rules = &cache->rules.saves;
    if (cache->has_state) return snapshot_is_saved(rules, job, job->position) ? job->position : 0;
    int end = MIN(job->position / PAGE_TOKENS * PAGE_TOKENS, rules->max_end);
    return snapshot_may_be_saved(rules, job, end) ? end : 0;
}

void disk_cache_keep(struct cache *cache, idem_job *job) {
    int end = cache->disk ? find_due_end(cache, job) : 0;
    if (!end) return;
    struct node *node = job->place.cursor;
    while (node->end > end) node = node->parent;
    use_saved(cache->disk, job, node);
}

/* ---- Fetching ---- */

void disk_cache_start(struct cache *cache, idem_job *job) {
    struct disk_cache *disk = cache->disk;
    if (!disk || job->uncacheable) return;
    struct place *place = &job->place;
    struct node *saved = place->cursor;
    while (saved->parent && !saved->saved_seconds) saved = saved->parent;
    place->last_saved = 0;
    if (saved->parent) use_saved(disk, job, saved);
    struct page_range range = {.first = job->position / PAGE_TOKENS,
                               .min_end = CEIL_DIV(job->position + cache->rules.saves.min_gain, PAGE_TOKENS),
                               .max_end = (job->next_read - 1) / PAGE_TOKENS};
    if (range.min_end <= range.max_end)
        place->fetch = fetch_begin(&disk->reader, place->root->salt, job->keys, range);
}

/* Returns false if other jobs have taken the pages that it needs. The job's own copy of a partly shared page
 * is overwritten with one that starts with the same bits. */
static bool upload(struct cache *cache, idem_job *job, const struct parcel *parcel) {
    struct space *space = &cache->space;
    enum block_kind kind = parcel->entries[0].kind;
    int n_pages = parcel->entries[parcel->n_entries - 1].end / PAGE_TOKENS;
    if (n_pages - job->n_pages > space_room(space, KV_BLOCK)) return false;
    while (job->n_pages < n_pages) cache_grow(cache, job);
    for (const struct entry *entry = parcel->entries; entry < parcel->entries + parcel->n_entries; entry++) {
        const struct block *block =
            kind == STATE_BLOCK ? job->place.state : job->blocks[entry->end / PAGE_TOKENS - 1];
        block_pool_upload(&space->pools[kind], block, entry->bytes);
    }
    block_pool_wait(&space->pools[kind]); /* the next pass reports a failure */
    return true;
}

/* From here on it is as if the job had read the prefix itself. */
static void move_on(struct cache *cache, idem_job *job, int position) {
    struct place *place = &job->place;
    cache->disk->n_fetched += (uint64_t)(position - job->position);
    job->position = place->point = place->last_saved = position;
    cache_keep(cache, job);
    if (place->cursor->end == position && position <= cache->rules.saves.max_end)
        use_saved(cache->disk, job, place->cursor);
}

void disk_cache_fetch(struct cache *cache, idem_job *job) {
    struct fetch *fetch = job->place.fetch;
    const struct parcel *parcel;
    enum fetch_news news;
    do news = fetch_take(fetch, &parcel);
    while (news == FETCH_PARCEL && upload(cache, job, parcel));
    if (news == FETCH_WAITS) return;
    if (news == FETCH_DONE) move_on(cache, job, fetch_n_pages(fetch) * PAGE_TOKENS);
    fetch_end(fetch);
    job->place.fetch = NULL;
    for (; job->n_pages > CEIL_DIV(job->position, PAGE_TOKENS); job->n_pages--)
        block_unpin(job->blocks[job->n_pages - 1]);
}
