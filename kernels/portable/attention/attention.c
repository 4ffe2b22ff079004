/* The tiled part of dense attention. attention.h gives the order of sums. */
#include "portable/attention/softmax.h"
#include "portable/kv/kv_int8.h"

enum { KEY_TILES = ATTENTION_KEYS / TILE };

/* A tile of keys in an int8 page. It reaches shared memory in the same form as a tile of a 16-bit page. */
struct coded_tile {
    uint8_t *page;
    int n_parts, first_part, first_token, n_keys;
};

DEVICE struct coded_run load_coded(struct coded_tile tile, int kind, int row, int col, int size) {
    return load_codes(
        find_codes(tile.page, tile.n_parts, size, tile.first_part + kind, tile.first_token + row, col),
        row < tile.n_keys);
}

/* Dequantizes the keys into shared memory, a row for each token. With n_kinds of 2, the values follow. */
DEVICE void widen_rows(h16 *to, struct coded_tile tile, int n_kinds, int size) {
    enum { MAX_RUNS = 2 * ATTENTION_KEYS * MAX_HEAD_TILES * TILE / RUN / ATTENTION_THREADS };
    int lanes = size / RUN, step = ATTENTION_THREADS / lanes;
    int row = thread_index() / lanes, col = thread_index() % lanes * RUN;
    struct coded_run runs[MAX_RUNS];
    UNROLL for (int r = 0; r < n_kinds * ATTENTION_KEYS; r += step) {
        runs[r / step] = load_coded(tile, r / ATTENTION_KEYS, row + r % ATTENTION_KEYS, col, size);
    }
    UNROLL for (int r = 0; r < n_kinds * ATTENTION_KEYS; r += step) {
        *(struct words4 *)(to + (row + r) * (size + SHARED_PAD) + col) = widen_codes(runs[r / step]);
    }
}

#if WAVE_RDNA

/* There is room for one stage, and the sums leave no registers to hold the next: a wait for memory is hidden
 * by the other block that shares the processor. Values are transposed on their way in, once for all waves. */
enum { N_STAGES = 1, VALUE_STRIDE = ATTENTION_KEYS + SHARED_PAD };

/* Copies a tile's keys, and its values transposed, four tokens to a thread. What lies past the sequence's end
 * is stale and might be NaN, so zeros take its place. */
DEVICE void load_keys(h16 *to, const h16 *page, int key, int end, int size) {
    int lanes = size / RUN, row = thread_index() / lanes, col = thread_index() % lanes * RUN;
    const h16 *from = page + key % PAGE_TOKENS * PANEL;
    UNROLL for (int r = 0; r < ATTENTION_KEYS; r += ATTENTION_THREADS / lanes) {
        copy_async(to + (row + r) * (size + SHARED_PAD) + col, from + panel_place(row, col) + r * PANEL,
                   key + row + r < end);
    }
    row = thread_index() % (ATTENTION_KEYS / 4) * 4;
    col = thread_index() / (ATTENTION_KEYS / 4) * RUN;
    if (col >= size) return;
    struct words4 runs[4];
    UNROLL for (int r = 0; r < 4; r++) {
        runs[r] = load_or_zeros(from + PAGE_TOKENS * size + panel_place(row + r, col), key + row + r < end);
    }
    store_transposed(to + ATTENTION_KEYS * (size + SHARED_PAD) + col * VALUE_STRIDE + row, VALUE_STRIDE,
                     runs);
}

DEVICE void widen_keys(h16 *to, struct coded_tile tile, int size) {
    widen_rows(to, tile, 1, size);
    int row = thread_index() % (ATTENTION_KEYS / 4) * 4, col = thread_index() / (ATTENTION_KEYS / 4) * RUN;
    if (col >= size) return;
    struct words4 runs[4];
    UNROLL for (int r = 0; r < 4; r++) { runs[r] = widen_codes(load_coded(tile, 1, row + r, col, size)); }
    store_transposed(to + ATTENTION_KEYS * (size + SHARED_PAD) + col * VALUE_STRIDE + row, VALUE_STRIDE,
                     runs);
}

DEVICE struct frag_b load_values(const h16 *keys, int t, int d, int size) {
    return load_b(keys + ATTENTION_KEYS * (size + SHARED_PAD) + d * TILE * VALUE_STRIDE + t * TILE,
                  VALUE_STRIDE);
}

/* A query at an even position has its own key in one pair with the next, whose value must not show even by
 * its sign (see ZEROS_HAVE_SIGNS). So that key's weight is taken out of the matrix step and applied here. */
DEVICE void take_own_key(struct softmax *s, struct acc *weights, const h16 *keys, int own, int size) {
    bool is_here = own >= 0 && own < ATTENTION_KEYS && own % 2 == 0;
    if (!ZEROS_HAVE_SIGNS || !wave_any(is_here)) return;
    float weight = 0;
    UNROLL for (int i = 0; i < KEY_TILES * ACC_SIZE; i += 2) {
        float *element = &weights[i / ACC_SIZE].v[i % ACC_SIZE];
        bool is_own = i / ACC_SIZE * TILE + acc_col(i % ACC_SIZE) == own;
        weight = is_own ? *element : weight;
        *element = is_own ? 0 : *element;
    }
    weight = row_sum(weight);
    if (!is_here) return;
    const h16 *values = keys + ATTENTION_KEYS * (size + SHARED_PAD) + own;
    UNROLL for (int d = 0; d < size / TILE; d++) {
        pace(2 * d);
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            s->values[d].v[e] =
                fmaf(weight, widen(values[(d * TILE + acc_col(e)) * VALUE_STRIDE]), s->values[d].v[e]);
        }
        settle(&s->values[d]);
    }
}

/* Rows past the item's last repeat it, and are never stored. */
DEVICE void load_queries(const struct attention_args *a, struct assignment job, struct lean_a *q, int size) {
    int row = min_int(slot_row(0), job.item.n_queries - 1 - wave_index() * TILE);
    const h16 *query = query_output(a, wave_query(a, job, row));
    UNROLL for (int d = 0; d < size / TILE; d++) { q[d] = load_lean_a(query + d * TILE); }
}

#else

enum { N_STAGES = ATTENTION_STAGES };

/* Starts copying a tile's keys, then its values. What lies past the sequence's end is stale and might be NaN,
 * which a weight of zero would not hide, so zeros take its place. */
DEVICE void load_keys(h16 *to, const h16 *page, int key, int end, int size) {
    int lanes = size / RUN, row = thread_index() / lanes, col = thread_index() % lanes * RUN;
    const h16 *from = page + key % PAGE_TOKENS * PANEL + panel_place(row, col);
    UNROLL for (int r = 0; r < ATTENTION_KEYS; r += ATTENTION_THREADS / lanes) {
        UNROLL for (int part = 0; part < 2; part++) {
            copy_async(to + (part * ATTENTION_KEYS + row + r) * (size + SHARED_PAD) + col,
                       from + part * PAGE_TOKENS * size + r * PANEL, key + row + r < end);
        }
    }
}

DEVICE void widen_keys(h16 *to, struct coded_tile tile, int size) { widen_rows(to, tile, 2, size); }

DEVICE struct frag_b load_values(const h16 *keys, int t, int d, int size) {
    return load_b_transposed(keys + (ATTENTION_KEYS + t * TILE) * (size + SHARED_PAD) + d * TILE,
                             size + SHARED_PAD);
}

/* Brings the wave's queries into registers, by way of the shared memory that the keys will use. */
DEVICE void load_queries(const struct attention_args *a, struct assignment job, struct lean_a *q, int size) {
    int lanes = size / RUN, stride = size + SHARED_PAD;
    h16 *tile = (h16 *)shared_memory() + wave_index() * TILE * stride;
    for (int i = lane_index(); i < TILE * lanes; i += WAVE) {
        int row = i / lanes, col = i % lanes * RUN;
        copy_async(tile + row * stride + col, query_output(a, wave_query(a, job, row)) + col,
                   wave_index() * TILE + row < job.item.n_queries);
    }
    copy_commit();
    copy_wait(0);
    wave_sync();
    UNROLL for (int d = 0; d < size / TILE; d++) { q[d] = load_a(tile + d * TILE, stride); }
    block_sync();
}

#endif

/* Adds one tile of keys, the first at position `key`, to the running softmax of the wave's queries. */
DEVICE void take_tile(const struct attention_args *a, struct softmax *s, const struct lean_a *q,
                      const h16 *keys, int key, const int positions[ACC_SLOTS], int size) {
    int stride = size + SHARED_PAD;
    struct acc scores[KEY_TILES];
    UNROLL for (int t = 0; t < KEY_TILES; t++) { scores[t] = acc_zero(); }
    UNROLL for (int d = 0; d < size / TILE; d++) {
        pace(d * KEY_TILES);
        struct frag_a query = lean_to_a(q[d]);
        UNROLL for (int t = 0; t < KEY_TILES; t++) {
            acc_step(&scores[t], query, load_b(keys + t * TILE * stride + d * TILE, stride));
        }
    }
    hide_first_key(a, scores, key);
    shrink_values(s, weigh_scores(s, scores, KEY_TILES, key, positions, a->scale), size);
#if WAVE_RDNA
    take_own_key(s, scores, keys, positions[0] - key, size);
#endif
    /* Each sum takes its steps in the same order, but the loop follows the order of the values in memory. */
    struct frag_a weights[KEY_TILES];
    UNROLL for (int i = 0; i < KEY_TILES * size / TILE; i++) {
        int t = WAVE_RDNA ? i % KEY_TILES : i / (size / TILE);
        int d = WAVE_RDNA ? i / KEY_TILES : i % (size / TILE);
        pace(i);
        if (d == 0) weights[t] = acc_to_a(scores[t]);
        acc_step(&s->values[d], weights[t], load_values(keys, t, d, size));
    }
}

DEVICE void attend(const struct attention_args *a, int size, bool is_int8) {
    enum { AHEAD = (N_STAGES - 1) * ATTENTION_KEYS };
    struct assignment job = find_assignment(a);
    /* None of this wave's queries sees a key from wave_end on. */
    int wave_end = wave_index() * TILE < job.item.n_queries ? wave_query(a, job, TILE - 1).position + 1 : 0;
    int positions[ACC_SLOTS], stage_size = 2 * ATTENTION_KEYS * (size + SHARED_PAD), filled = 0;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        positions[slot] = wave_query(a, job, slot_row(slot)).position;
    }
    struct lean_a q[MAX_HEAD_TILES];
    load_queries(a, job, q, size);

    struct softmax s;
    start_segment(&s, size);
    for (int key = job.begin - AHEAD; key < job.end; key += ATTENTION_KEYS) {
        bool loads = key + AHEAD < job.end;
        const h16 *page = kv_page(a, job.span, is_int8 ? 0 : job.kv_head, loads ? key + AHEAD : job.begin);
        if (key >= job.begin) {
            copy_wait(N_STAGES - 2);
            block_sync();
        }
        h16 *stage = (h16 *)shared_memory() + filled * stage_size;
        if (loads && is_int8) {
            struct coded_tile tile = {(uint8_t *)page, 2 * a->n_kv_heads, 2 * job.kv_head,
                                      (key + AHEAD) % PAGE_TOKENS, job.end - (key + AHEAD)};
            widen_keys(stage, tile, size);
        } else if (loads) {
            load_keys(stage, page, key + AHEAD, job.end, size);
        }
        copy_commit();
        if (N_STAGES == 1) block_sync();
        filled = (filled + 1) % N_STAGES;
        if (key < job.begin) continue;
        if (key < wave_end)
            take_tile(a, &s, q, (const h16 *)shared_memory() + filled * stage_size, key, positions, size);
        if (key + ATTENTION_KEYS >= job.end || ((key + ATTENTION_KEYS) & (a->segment_keys - 1)) == 0) {
            end_segment(a, &s, key & -a->segment_keys, size);
            start_segment(&s, size);
        }
    }
}

/* attention_SIZE: causal softmax attention for an item of up to ATTENTION_QUERIES queries of one KV head.
 * Grid:   x = item * n_kv_heads + KV head. A wave takes 16 queries.
 * Reads:  the queries that attention_prepare left in `out`; the span's keys and values up to the item's last
 *         position, or those of its one segment; the gates in `in`.
 * Writes: if the item takes all segments, the gated outputs over its queries, with `partials` as scratch.
 *         Otherwise the segment's partial results, for attention_fold.
 * Order:  a score sums over the head in ascending steps of 16, in f32. Weights are rounded to h16, and a
 *         value sums over the keys in ascending steps of 16. attention.h gives the tiles and segments. */
KERNEL(attention_64, ATTENTION_THREADS, 2, attention_args) { attend(a, 64, false); }
KERNEL(attention_128, ATTENTION_THREADS, 1, attention_args) { attend(a, 128, false); }
KERNEL(attention_256, ATTENTION_THREADS, 1, attention_args) { attend(a, 256, false); }

/* attention_int8_SIZE: the same from int8 pages, with the bits that gathered pages would give. Every block
 * dequantizes the keys for itself, which pays only for few queries. */
KERNEL(attention_int8_64, ATTENTION_THREADS, 2, attention_args) { attend(a, 64, true); }
KERNEL(attention_int8_128, ATTENTION_THREADS, 1, attention_args) { attend(a, 128, true); }
KERNEL(attention_int8_256, ATTENTION_THREADS, 1, attention_args) { attend(a, 256, true); }
