#include "engine/cache/prefix_cache.h"

#include "engine/cache/disk_cache.h"
#include "engine/cache/logprobs.h"

idem_status cache_open(struct cache *cache, const idem_model *model, const struct forward_memory *memories,
                       int n_devices, const struct engine_limits *limits, idem_error *err) {
    cache->rules = snapshot_rules_make(model, limits->pass_rows);
    cache->enabled = limits->caches;
    TRY(space_open(&cache->space, memories, n_devices, limits, err));
    cache->has_state = cache->space.pools[STATE_BLOCK].block_bytes > 0;
    cache->state_period = model->config.gdn.n_value_heads ? memories->backend->state_period : 0;
    /* Flash-Next has other states too, and several devices cut spans anew. */
    cache->rules.has_waypoints = cache->state_period && !model->config.hc.width && n_devices == 1;
    cache->max_sequences = limits->forward.max_sequences;
    return IDEM_OK;
}

void cache_close(struct cache *cache) {
    disk_cache_close(cache->disk);
    space_close(&cache->space);
}

/* ---- Entering and leaving the tree ---- */

/* Moves a job's `wanted` or `awaited` mark to another node of its path, or to none. */
static void set_mark(struct node **mark, struct node *node) {
    if (*mark) (*mark)->n_wanted--;
    if (node) node->n_wanted++;
    *mark = node;
}

/* The node of the job's path that ends at `position`, found from a later one. NULL if memory ran out. */
static struct node *node_at(struct cache *cache, const idem_job *job, struct node *later, int position) {
    while (later->end > position) later = later->parent;
    return tree_reach(&cache->space.tree, later, job->keys, position, NULL);
}

/* The latest position at which the job could resume and still get every result, if its first n_shared tokens
 * were cached with their logprobs. The first missing logprob needs the row before it. */
static int latest_resume(const idem_job *job, int n_shared) {
    int first_read = logprobs_are_reusable(job) ? MAX(job->next_read, n_shared) : job->next_read;
    return MIN(n_shared, first_read - 1);
}

idem_status cache_add(struct cache *cache, idem_job *job, const char *salt, idem_error *err) {
    if (!cache->enabled) return IDEM_OK;
    struct place *place = &job->place;
    struct tree *tree = &cache->space.tree;
    int n_known = 0;
    place->root = tree_root(tree, salt ? salt : "");
    if (place->root)
        place->leaf = tree_reach(tree, place->root, job->keys, (int)job->result.n_prompt, &n_known);
    if (!place->leaf) return FAIL_NO_MEMORY(err, "the prefix cache");
    place->leaf->n_holds++;
    snapshot_find_turns(&cache->rules, job);
    place->fork = latest_resume(job, n_known);
    set_mark(&place->wanted, node_at(cache, job, place->leaf, place->fork));
    return IDEM_OK;
}

/* Removes a failed job's pages and snapshots, from `node` towards the root. Those that another job has built
 * on, used or is waiting for stay. That is safe, since only finite work enters the tree. */
static void withdraw(struct cache *cache, const idem_job *job, struct node *node) {
    while (node && node->author == job->serial && !node->children && !node->n_holds) {
        node_tie(node, KV_BLOCK, NULL);
        node = tree_prune(&cache->space.tree, node);
    }
    for (; node; node = node->parent) {
        const struct block *snapshot = node->blocks[STATE_BLOCK];
        if (snapshot && snapshot->usage.author == job->serial && !snapshot->usage.n_hits && !node->n_wanted)
            node_tie(node, STATE_BLOCK, NULL);
    }
}

void cache_remove(struct cache *cache, idem_job *job) {
    struct place *place = &job->place;
    if (!place->leaf) return;
    set_mark(&place->wanted, NULL);
    set_mark(&place->awaited, NULL);
    place->leaf->n_holds--;
    struct node *rest = tree_prune(&cache->space.tree, place->leaf);
    if (job->result.finish == IDEM_FINISH_ERROR) withdraw(cache, job, rest);
    *place = (struct place){0};
}

/* ---- Resuming ---- */

static bool ends_page(const struct node *node) { return node->end % PAGE_TOKENS == 0; }

/* Where the job could resume once the reader of `claimed` has read that node. The reader helps with logprobs
 * only if it keeps as many alternatives as the job needs. */
static int resume_after(const idem_job *job, const struct node *claimed) {
    const idem_request *reader = &claimed->reader->request;
    bool leaves_scores = reader->prompt_logprobs && reader->n_top >= job->request.n_top;
    return leaves_scores ? latest_resume(job, claimed->end) : MIN(claimed->end, job->next_read - 1);
}

/* Marks the node to wait for, if a running job will bring this one further than `position`. */
static void await_reader(struct cache *cache, idem_job *job, int position) {
    struct place *place = &job->place;
    struct node *node = place->leaf;
    while (node->end > position && !node->reader) node = node->parent;
    int later = node->end > position ? resume_after(job, node) : 0;
    node = later > position ? node_at(cache, job, node, later) : NULL;
    set_mark(&place->awaited, node && node->reader ? node : NULL);
}

bool cache_waits(const idem_job *job) { return job->place.awaited && job->place.awaited->reader; }

struct offer cache_look(struct cache *cache, idem_job *job) {
    int n_pages = CEIL_DIV((int)job->result.n_tokens, PAGE_TOKENS), n_pinned = 0;
    struct offer offer = {0, n_pages};
    if (!job->place.leaf) return offer;
    for (const struct node *node = job->place.root; node != job->place.leaf;) {
        node = tree_child(node, job->keys);
        logprobs_reuse(node, job);
    }
    int latest = job->next_read - 1;
    for (const struct node *node = job->place.root; node != job->place.leaf && node->end < latest;) {
        node = tree_child(node, job->keys);
        const struct block *page = node->blocks[KV_BLOCK];
        if (!page && ends_page(node)) break;
        if (!page) continue;
        if (ends_page(node) && node->end <= latest && page->n_pins) n_pinned++;
        if (!cache->has_state || (node->blocks[STATE_BLOCK] && node->end <= latest))
            offer = (struct offer){MIN(node->end, latest), n_pages - n_pinned};
    }
    await_reader(cache, job, offer.position);
    return offer;
}

static void set_page(idem_job *job, int index, struct block *block) {
    job->blocks[index] = block;
    job->pages[index] = block->index;
}

/* Gives the job the cached work up to `last`. It shares whole pages, and copies the state and the page that
 * it will write. Every source is pinned first, so that making room for one cannot evict another. */
static void resume(struct cache *cache, idem_job *job, const struct node *last) {
    struct space *space = &cache->space;
    struct place *place = &job->place;
    job->n_pages = CEIL_DIV(last->end, PAGE_TOKENS);
    for (const struct node *node = last; node->parent; node = node->parent) {
        if (node != last && !ends_page(node)) continue;
        int index = node->start / PAGE_TOKENS;
        job->blocks[index] = node->blocks[KV_BLOCK];
        block_pin(job->blocks[index]);
        int n_unused = ROUND_UP(node->end, PAGE_TOKENS) - node->end; /* positions of the page */
        job_note_saturated(job, index, node->saturated & (UINT64_MAX >> n_unused));
    }
    if (cache->has_state) {
        block_pin(last->blocks[STATE_BLOCK]);
        place->state = space_take_copy(space, STATE_BLOCK, last->blocks[STATE_BLOCK]);
    }
    int n_whole = last->end / PAGE_TOKENS;
    for (int i = 0; i < n_whole; i++) {
        space_fetch(space, KV_BLOCK, job->blocks[i]);
        set_page(job, i, job->blocks[i]);
    }
    if (n_whole < job->n_pages)
        set_page(job, n_whole, space_take_copy(space, KV_BLOCK, job->blocks[n_whole]));
}

/* Makes the job the reader of the nodes that it has yet to read. If it keeps logprobs it replaces another
 * reader, since it then serves more jobs. */
static void claim(idem_job *job) {
    for (struct node *node = job->place.leaf; node != job->place.cursor; node = node->parent)
        if (!node->reader || job->request.prompt_logprobs) node->reader = job;
}

static void release_claims(const idem_job *job) {
    for (struct node *node = job->place.leaf; node != job->place.cursor; node = node->parent)
        if (node->reader == job) node->reader = NULL;
}

/* What a job does not overwrite must not take the bytes of an earlier one to the disk. */
static struct block *take_block(struct cache *cache, enum block_kind kind) {
    struct block *block = space_take(&cache->space, kind);
    if (cache->disk) block_pool_clear(&cache->space.pools[kind], block);
    return block;
}

void cache_start(struct cache *cache, idem_job *job, struct offer offer) {
    struct place *place = &job->place;
    struct node *last = offer.position ? node_at(cache, job, place->leaf, offer.position) : NULL;
    place->cursor = last ? last : place->root;
    job->position = last ? last->end : 0;
    place->last_snapshot = job->position;
    if (last)
        resume(cache, job, last);
    else if (cache->has_state)
        place->state = take_block(cache, STATE_BLOCK);
    job->slot = place->state ? place->state->index : 0;
    set_mark(&place->wanted, NULL);
    set_mark(&place->awaited, NULL);
    if (!job->uncacheable) claim(job);
    disk_cache_start(cache, job);
}

void cache_grow(struct cache *cache, idem_job *job) {
    set_page(job, job->n_pages, take_block(cache, KV_BLOCK));
    job->n_pages++;
}

/* ---- Taking rows back ---- */

static int next_boundary(const struct cache *cache, const idem_job *job) {
    return ROUND_UP(job->position + 1, cache->state_period);
}

/* The copy takes a slot that is free, or that one more sequence could have claimed from the cache. */
int cache_guard(struct cache *cache, idem_job *job, int end) {
    if (!cache->state_period || end < next_boundary(cache, job)) return end;
    const struct block_pool *pool = &cache->space.pools[STATE_BLOCK];
    if (!pool->device.n_free && pool->device.n_pinned >= cache->max_sequences)
        return next_boundary(cache, job) - 1;
    job->place.guard = space_take(&cache->space, STATE_BLOCK);
    block_pool_copy_trunk(pool, job->place.guard, job->place.state);
    return end;
}

static void release_guard(idem_job *job) {
    if (job->place.guard) block_unpin(job->place.guard);
    job->place.guard = NULL;
}

int cache_take_back(struct cache *cache, idem_job *job, int end) {
    bool restores = job->place.guard && end < next_boundary(cache, job);
    if (restores) block_pool_copy_trunk(&cache->space.pools[STATE_BLOCK], job->place.state, job->place.guard);
    release_guard(job);
    return restores ? job->position : end;
}

/* ---- Keeping ---- */

static bool keeps(const idem_job *job) {
    return job->place.leaf && !job->uncacheable && job->result.finish != IDEM_FINISH_ERROR;
}

int cache_cut(const struct cache *cache, idem_job *job, int end) {
    struct place *place = &job->place;
    bool takes_snapshots = cache->has_state && keeps(job);
    place->save_point = takes_snapshots ? snapshot_next_saved(&cache->rules.saves, job, end) : 0;
    if (place->save_point) end = place->save_point;
    place->n_waypoints = 0;
    place->point = takes_snapshots ? snapshot_next(&cache->rules, job, end) : 0;
    return place->point ? place->point : end;
}

void cache_mark_waypoints(struct cache *cache, idem_job *job, struct span *span) {
    struct place *place = &job->place;
    for (struct waypoint *way = place->waypoints; way < place->waypoints + place->n_waypoints; way++) {
        if (way->position + SNAPSHOT_MARGIN > span->position + span->n_rows) break; /* it lacked pages */
        way->state = space_take_spare(&cache->space, false);
        if (!way->state) break;
        if (cache->disk) block_pool_clear(&cache->space.pools[STATE_BLOCK], way->state);
        span->snapshots[span->n_snapshots++] = (struct span_snapshot){way->position, way->state->index};
    }
}

/* `last` is the node where the span ended, or NULL if its work is not kept. */
static void keep_waypoints(struct cache *cache, idem_job *job, struct node *last) {
    struct place *place = &job->place;
    for (struct waypoint *way = place->waypoints; way < place->waypoints + place->n_waypoints; way++) {
        if (!way->state) break;
        struct node *node =
            last && last->end > way->position ? node_at(cache, job, last, way->position) : NULL;
        if (node) place->last_snapshot = way->position;
        if (node && !node->blocks[STATE_BLOCK])
            space_set_snapshot(&cache->space, node, way->state,
                               (struct usage){.is_likely = way->is_likely, .author = job->serial});
        block_unpin(way->state);
    }
    place->n_waypoints = 0;
}

static void keep_node(struct node *node, const idem_job *job) {
    int index = node->start / PAGE_TOKENS;
    if (!node->blocks[KV_BLOCK]) node->author = job->serial;
    node_tie(node, KV_BLOCK, job->blocks[index]);
    node->saturated = job->saturated[index];
    logprobs_keep(node, job);
    if (node->reader == job) node->reader = NULL;
}

/* Puts all that the job has read in the tree, and returns the node that ends there, or NULL if memory ran
 * out. The job's pages replace any that the nodes had, back to the start of a page. They hold the same bits,
 * and being pinned they cannot be evicted from under later nodes while the job runs. */
static struct node *commit(struct cache *cache, idem_job *job) {
    struct place *place = &job->place;
    struct node *last = tree_reach(&cache->space.tree, place->cursor, job->keys, job->position, NULL);
    if (!last) return NULL;
    if (last->end > place->leaf->end) {
        place->leaf->n_holds--;
        place->leaf = last;
        last->n_holds++;
    }
    int first = place->cursor->end / PAGE_TOKENS * PAGE_TOKENS;
    for (struct node *node = last; node->end > first; node = node->parent) keep_node(node, job);
    /* The last row gave the logprob of the token after it, which a job that resumes here will not read. */
    if (last != place->leaf) logprobs_keep(tree_child(last, job->keys), job);
    place->cursor = last;
    return last;
}

static bool takes_snapshot(const struct cache *cache, const idem_job *job, int position) {
    const struct place *place = &job->place;
    return position == place->point || position - place->last_snapshot >= cache->rules.stride ||
           snapshot_is_saved(&cache->rules.saves, job, position);
}

bool cache_is_idle(const struct cache *cache, const idem_job *job, int end) {
    const struct place *place = &job->place;
    return place->cursor == place->leaf && !(keeps(job) && takes_snapshot(cache, job, end));
}

/* Generated tokens enter the tree only at a snapshot's position, or the tree would get a node for each. */
void cache_keep(struct cache *cache, idem_job *job) {
    struct place *place = &job->place;
    if (place->cursor == place->leaf && !takes_snapshot(cache, job, job->position) && !place->n_waypoints)
        return;
    struct node *node = keeps(job) ? commit(cache, job) : NULL;
    keep_waypoints(cache, job, node);
    if (!node) {
        job->uncacheable = true;
        release_claims(job);
    } else if (takes_snapshot(cache, job, job->position)) {
        place->last_snapshot = job->position;
        if (cache->has_state && !node->blocks[STATE_BLOCK])
            space_copy_snapshot(
                &cache->space, node, place->state,
                (struct usage){.is_likely = node->n_wanted || snapshot_is_likely(job, job->position),
                               .author = job->serial});
    }
    if (node) disk_cache_keep(cache, job);
}

/* The job's own state becomes the last snapshot, with no copy. Pages are released last to first, which is the
 * order in which they should be evicted. */
void cache_stop(struct cache *cache, idem_job *job) {
    struct place *place = &job->place;
    fetch_end(place->fetch);
    place->fetch = NULL;
    release_guard(job);
    struct node *node = keeps(job) && job->position ? commit(cache, job) : NULL;
    keep_waypoints(cache, job, node);
    release_claims(job);
    if (node && place->state && !node->blocks[STATE_BLOCK])
        space_set_snapshot(&cache->space, node, place->state,
                           (struct usage){.is_likely = true, .author = job->serial});
    if (node) disk_cache_keep(cache, job);
    if (node && !job->result.finish) set_mark(&place->wanted, node);
    if (place->state) block_unpin(place->state);
    place->state = NULL;
    while (job->n_pages) {
        job->n_pages--;
        struct block *page = job->blocks[job->n_pages];
        page->usage.n_saved = MAX(page->usage.n_saved, job->position);
        block_unpin(page);
    }
}
