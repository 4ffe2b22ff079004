/* Attention for heads of 256 on wgmma. A tile of keys is one page.
 *
 * One producer wave copies pages into two stages each of keys and of values. Two consumer warpgroups take 64
 * queries each. A warpgroup issues the scores of one tile together with the weighted values of the tile
 * before. The two take turns at issuing, so that each computes its softmax while the matrix cores work for
 * the other.
 *
 * Barriers: a stage's `full` completes when its bytes have landed, and its `empty` when every consumer wave
 * has released it. Each flips its parity once for every two tiles. A warpgroup waits at its own TURN before
 * it issues, and then arrives at the other's. */
#include "hopper/wgmma.h"
#include "portable/attention/softmax.h"

enum {
    SIZE = 256,
    PAGE_TILES = PAGE_TOKENS / TILE,
    TILE_BYTES = HOPPER_ATTENTION_TILE_BYTES,
    N_PANELS = SIZE / PANEL,
    PANEL_BYTES = TILE_BYTES / N_PANELS,
    LINE_BYTES = PANEL * 2,
    KEYS = 0, /* the two kinds of tile */
    VALUES = 1,
    TURN = 1, /* named barriers, one of each for each warpgroup */
    QUERIES_LOADED = 3
};

/* Shared memory holds two tiles of queries, two of keys, two of values, and then the barriers. `tile` counts
 * from the block's first. */
DEVICE uint32_t tile_address(int kind, int tile) {
    return aligned_shared() + (2 + 2 * kind + (tile & 1)) * TILE_BYTES;
}
DEVICE uint32_t full_barrier(int kind, int tile) {
    return aligned_shared() + 6 * TILE_BYTES + (2 * kind + (tile & 1)) * 8;
}
DEVICE uint32_t empty_barrier(int kind, int tile) { return full_barrier(kind, tile) + 32; }

DEVICE void await_tile(int kind, int tile) { barrier_wait(full_barrier(kind, tile), tile >> 1 & 1); }

DEVICE void release_tile(int kind, int tile) {
    if (lane_index() == 0) barrier_arrive(empty_barrier(kind, tile), 0);
}

/* Rows from n_valid on are stale and might be NaN, so they are not read, and zeros take their place. */
DEVICE void load_tile(int kind, int tile, const h16 *page, int n_valid) {
    uint32_t to = tile_address(kind, tile), full = full_barrier(kind, tile);
    const uint8_t *from = (const uint8_t *)page + kind * TILE_BYTES;
    barrier_wait(empty_barrier(kind, tile), (tile >> 1 & 1) ^ 1);
    if (n_valid < PAGE_TOKENS) {
        struct words4 zeros = {{0}};
        struct words4 *panel = (struct words4 *)shared_pointer(to + lane_index() / 8 * PANEL_BYTES);
        NO_UNROLL for (int row = n_valid; row < PAGE_TOKENS; row++) {
            panel[row * 8 + lane_index() % 8] = zeros;
        }
        publish_shared();
    }
    wave_sync();
    if (lane_index() > 0) return;
    barrier_expect(full, n_valid * N_PANELS * LINE_BYTES);
    UNROLL for (int panel = 0; panel < N_PANELS; panel++) {
        load_bytes(to + panel * PANEL_BYTES, from + panel * PANEL_BYTES, n_valid * LINE_BYTES, full);
    }
}

/* Loads tiles in the order of their use: a tile's keys, then the values of the tile before. */
DEVICE void produce(const struct attention_args *a, struct assignment job) {
    const h16 *earlier = NULL;
    int tile = 0;
    NO_UNROLL for (int key = job.begin; key < job.end; key += PAGE_TOKENS, tile++) {
        const h16 *page = kv_page(a, job.span, job.kv_head, key);
        load_tile(KEYS, tile, page, min_int(job.end - key, PAGE_TOKENS));
        if (earlier) load_tile(VALUES, tile - 1, earlier, PAGE_TOKENS);
        earlier = page;
    }
    load_tile(VALUES, tile - 1, earlier, (job.end - 1) % PAGE_TOKENS + 1);
}

DEVICE void load_queries(const struct attention_args *a, struct assignment job, int group) {
    h16 *queries = (h16 *)shared_pointer(aligned_shared() + group * TILE_BYTES);
    for (int row = 0; row < TILE; row++) {
        int number = wave_index() * TILE + row, col = lane_index() * RUN;
        copy_async(queries + panel_place(number % GROUP_ROWS, col),
                   query_output(a, wave_query(a, job, row)) + col, number < job.item.n_queries);
    }
    copy_commit();
    copy_wait(0);
    publish_shared();
    named_sync(QUERIES_LOADED + group, GROUP_THREADS);
}

DEVICE void issue_scores(struct acc scores[PAGE_TILES], int group, int tile) {
    uint64_t queries = tile_descriptor(aligned_shared() + group * TILE_BYTES);
    uint64_t keys = tile_descriptor(tile_address(KEYS, tile));
    wgmma_begin();
    wgmma_first_step(scores, queries, keys);
    UNROLL for (int d = 1; d < SIZE / TILE; d++) {
        int offset = d / 4 * (PANEL_BYTES >> 4) + d % 4 * 2;
        wgmma_step(scores, PAGE_TOKENS, queries + offset, keys + offset);
    }
    wgmma_commit();
}

DEVICE void issue_values(struct softmax *s, const struct frag_a weights[PAGE_TILES], int tile) {
    uint64_t values = transposed_descriptor(tile_address(VALUES, tile), PANEL_BYTES);
    await_tile(VALUES, tile);
    wgmma_begin();
    UNROLL for (int t = 0; t < PAGE_TILES; t++) {
        wgmma_step_transposed(s->values, SIZE, weights[t], values + 128 * t);
    }
    wgmma_commit();
}

DEVICE void round_weights(struct frag_a weights[PAGE_TILES], const struct acc scores[PAGE_TILES]) {
    UNROLL for (int t = 0; t < PAGE_TILES; t++) { weights[t] = acc_to_a(scores[t]); }
}

/* An item that takes all its segments keeps its running result as it lies in the registers, so that each load
 * and store is one run of memory: for a wave, its tiles of values, and then each row's maximum and sum. */
enum { HEAD_TILES = SIZE / TILE, CARRY_AHEAD = 6 /* tiles in flight */ };

DEVICE struct floats4 *carried_totals(float *carried) {
    return (struct floats4 *)(carried + TILE * SIZE) + slot_row(0);
}

DEVICE void fold_carried(struct softmax *s, float *carried) {
    struct floats4 totals = *carried_totals(carried);
    struct acc earlier[HEAD_TILES];
    UNROLL for (int d = 0; d < CARRY_AHEAD; d++) { earlier[d] = load_lanes(carried + d * TILE * TILE); }
    struct fold_weights weights[ACC_SLOTS];
    struct shrink later;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        weights[slot] = weigh_fold(totals.v[slot], s->max[slot]);
        s->max[slot] = weights[slot].max;
        later.factor[slot] = weights[slot].later;
        s->sum[slot] = fold(weights[slot], totals.v[ACC_SLOTS + slot], s->sum[slot]);
    }
    shrink_values(s, later, SIZE); /* the two steps of `fold`, which spill if they are taken together */
    UNROLL for (int d = 0; d < HEAD_TILES; d++) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            s->values[d].v[e] = fmaf(earlier[d].v[e], weights[acc_slot(e)].earlier, s->values[d].v[e]);
        }
        if (d + CARRY_AHEAD < HEAD_TILES)
            earlier[d + CARRY_AHEAD] = load_lanes(carried + (d + CARRY_AHEAD) * TILE * TILE);
    }
}

DEVICE void store_carried(const struct softmax *s, float *carried) {
    UNROLL for (int d = 0; d < HEAD_TILES; d++) { store_lanes(carried + d * TILE * TILE, s->values[d]); }
    struct floats4 totals = {{s->max[0], s->max[1], s->sum[0], s->sum[1]}};
    wave_sync(); /* a row's lanes all read its totals before any of them writes */
    *carried_totals(carried) = totals;
}

DEVICE void consume(const struct attention_args *a, struct assignment job, int group, bool paired) {
    load_queries(a, job, group);
    int positions[ACC_SLOTS], tile = 0;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        positions[slot] = wave_query(a, job, slot_row(slot)).position;
    }
    int carried_rows = job.item.first_partial * a->n_kv_heads +
                       job.kv_head * ((job.item.n_queries + TILE - 1) & -TILE) + wave_index() * TILE;
    bool has_queries = uniform(wave_index() * TILE < job.item.n_queries);
    if (paired && group == 1) named_arrive(TURN, 2 * GROUP_THREADS);
    NO_UNROLL for (int first = job.begin; first < job.end; first += a->segment_keys, tile++) {
        struct softmax s;
        struct acc scores[PAGE_TILES];
        struct frag_a weights[PAGE_TILES];
        await_tile(KEYS, tile);
        issue_scores(scores, group, tile);
        WGMMA_WAIT(0);
        pin_sums(scores, PAGE_TILES);
        release_tile(KEYS, tile);
        start_segment(&s, SIZE);
        hide_first_key(a, scores, first);
        weigh_scores(&s, scores, PAGE_TILES, first, positions, a->scale);
        round_weights(weights, scores);
        pin_sums(s.values, SIZE / TILE);
        int end = min_int(job.end, first + a->segment_keys);
        NO_UNROLL for (int key = first + PAGE_TOKENS; key < end; key += PAGE_TOKENS, tile++) {
            await_tile(KEYS, tile + 1);
            if (paired) named_sync(TURN + group, 2 * GROUP_THREADS);
            issue_scores(scores, group, tile + 1);
            issue_values(&s, weights, tile);
            if (paired) named_arrive(TURN + 1 - group, 2 * GROUP_THREADS);
            WGMMA_WAIT(1);
            pin_sums(scores, PAGE_TILES);
            release_tile(KEYS, tile + 1);
            struct shrink shrink = weigh_scores(&s, scores, PAGE_TILES, key, positions, a->scale);
            WGMMA_WAIT(0);
            pin_sums(s.values, SIZE / TILE);
            release_tile(VALUES, tile);
            shrink_values(&s, shrink, SIZE);
            round_weights(weights, scores);
            pin_sums(s.values, SIZE / TILE);
        }
        issue_values(&s, weights, tile);
        UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) { s.sum[slot] = row_sum(s.sum[slot]); }
        WGMMA_WAIT(0);
        pin_sums(s.values, SIZE / TILE);
        release_tile(VALUES, tile);
        float *carried = a->partials + (size_t)carried_rows * (SIZE + PARTIAL_EXTRA);
        if (has_queries && first > job.begin) fold_carried(&s, carried);
        if (end < job.end) {
            if (has_queries) store_carried(&s, carried);
            continue;
        }
        struct assignment again = find_assignment(a); /* keeping `job` would cost registers */
        UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
            store_query(a, again, &s, slot, again.item.segment < 0, SIZE);
        }
    }
    if (paired && group == 0) named_sync(TURN, 2 * GROUP_THREADS); /* takes the turn that is left over */
}

/* hopper_attention: as attention_256 of portable/attention/attention.c.
 * Grid:   x = item * n_kv_heads + KV head. Waves 0 to 7 are the consumers, and wave 8 is the producer.
 * Reads:  the prepared queries in `out`; the span's 16-bit pages; the gates in `in`.
 * Writes: the outputs over the queries, with `partials` as scratch; for an item of one segment, its partial
 *         results for attention_fold.
 * Order:  as in portable/attention/attention.h, with tiles of 64 keys. */
EARLY_KERNEL(hopper_attention, HOPPER_ATTENTION_THREADS, 1, attention_args) {
    struct assignment job = find_assignment(a);
    int wave = uniform(wave_index()), n_groups = job.item.n_queries > GROUP_ROWS ? 2 : 1;
    if (thread_index() < 4) {
        barrier_init(full_barrier(thread_index() / 2, thread_index()), 1);
        barrier_init(empty_barrier(thread_index() / 2, thread_index()), 4 * n_groups);
    }
    publish_barriers(1);
    await_earlier_kernels();
    if (wave >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (wave == 8) produce(a, job);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        if (wave / 4 < n_groups) consume(a, job, wave / 4, n_groups == 2);
    }
}
