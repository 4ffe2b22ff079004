/* Attention over a row's selected blocks, and over its tail: the tokens after its last whole block. */
#include "args/qsa.h"
#include "portable/attention/softmax.h"

enum {
    PART_TILES = SPARSE_PART / TILE,
    PART_STRIDE = SPARSE_PART + SHARED_PAD,
    TILE_BLOCKS = TILE / QSA_BLOCK
};

struct sparse_row {
    struct span_info span;
    struct query first_query;
    int kv_head, n_queries;
    int n_keys;     /* 0 if the row sees every token, which the dense kernel has dealt with */
    bool is_spoilt; /* its index query is not finite, so its list is ignored and its result is NaN */
};

DEVICE struct sparse_row find_row(const struct sparse_args *a, int row, int kv_head) {
    const struct attention_args *dense = &a->attention;
    struct sparse_row r;
    r.span = dense->batch.spans[dense->batch.row_spans[row]];
    r.kv_head = kv_head;
    r.n_queries = dense->n_heads / dense->n_kv_heads;
    r.first_query = find_query(dense, r.span, kv_head, (row - r.span.first_row) * r.n_queries);
    int n_tokens = r.first_query.position + 1;
    r.n_keys = n_tokens / QSA_BLOCK > a->n_kept ? a->n_kept * QSA_BLOCK + n_tokens % QSA_BLOCK : 0;
    r.is_spoilt = r.n_keys && a->selected[(size_t)row * a->n_kept] == QSA_SPOILT;
    return r;
}

DEVICE struct query nth_query(struct sparse_row r, int number) {
    r.first_query.head += number;
    return r.first_query;
}

DEVICE float *sparse_partial(const struct sparse_args *a, struct query query, int segment, int part) {
    size_t result = a->split ? (size_t)query.row * a->n_segments + segment : (size_t)query.row;
    return a->attention.partials +
           ((result * a->attention.n_heads + query.head) * SPARSE_WAVES + part) * SPARSE_PARTIAL;
}

/* Looks up the pages of the keys from `begin` to `end`, and of the rest of their last tile. */
DEVICE void find_places(const struct sparse_args *a, struct sparse_row r, int begin, int end,
                        int32_t *places) {
    enum { TOGETHER = 3 };
    const int32_t *selected = a->selected + (size_t)r.first_query.row * a->n_kept;
    int last = (end + TILE - 1) / TILE * TILE_BLOCKS - 1;
    for (int first = begin / QSA_BLOCK + thread_index(); first <= last; first += TOGETHER * SPARSE_THREADS) {
        int blocks[TOGETHER], pages[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) {
            int entry = first + i * SPARSE_THREADS, block = selected[min_int(entry, a->n_kept - 1)];
            blocks[i] = entry >= a->n_kept || r.is_spoilt ? r.first_query.position / QSA_BLOCK : block;
        }
        UNROLL for (int i = 0; i < TOGETHER; i++) {
            pages[i] = a->attention.batch.pages[r.span.first_page + blocks[i] / QSA_PAGE_BLOCKS];
        }
        UNROLL for (int i = 0; i < TOGETHER; i++) {
            if (first + i * SPARSE_THREADS <= last)
                places[first + i * SPARSE_THREADS] = pages[i] * QSA_PAGE_BLOCKS + blocks[i] % QSA_PAGE_BLOCKS;
        }
    }
}

#if WAVE_RDNA

typedef struct rdna_sparse_shared block_memory;

/* The next tile waits in registers (gemm/held.h). A lane takes a run of each panel of four tokens. */
struct held_tile {
    struct words4 runs[2][SPARSE_PART / PANEL][QSA_BLOCK]; /* keys, values */
};

DEVICE void hold_tile(const struct sparse_args *a, struct sparse_row r, const int32_t *places, int key,
                      struct held_tile *held) {
    int block = lane_index() % TILE_BLOCKS;
    int col = wave_index() * SPARSE_PART + lane_index() / TILE_BLOCKS * RUN;
    uint32_t place = (uint32_t)places[key / QSA_BLOCK + block];
    const h16 *page = (const h16 *)(a->attention.pages + place / QSA_PAGE_BLOCKS * a->attention.page_bytes);
    UNROLL for (int line = 0; line < QSA_BLOCK; line++) {
        const h16 *from = page + r.kv_head * 2 * PAGE_TOKENS * SPARSE_HEAD_SIZE +
                          panel_place((int)(place % QSA_PAGE_BLOCKS) * QSA_BLOCK + line, col);
        UNROLL for (int kind = 0; kind < 2; kind++) {
            UNROLL for (int panel = 0; panel < SPARSE_PART / PANEL; panel++) {
                held->runs[kind][panel][line] =
                    load_or_zeros(from + (kind * SPARSE_HEAD_SIZE + panel * PANEL) * PAGE_TOKENS,
                                  key + block * QSA_BLOCK + line < r.n_keys);
            }
        }
    }
}

DEVICE void land_tile(block_memory *shared, const struct held_tile *held) {
    UNROLL for (int panel = 0; panel < SPARSE_PART / PANEL; panel++) {
        int key = lane_index() % TILE_BLOCKS * QSA_BLOCK;
        int col = panel * PANEL + lane_index() / TILE_BLOCKS * RUN;
        UNROLL for (int line = 0; line < QSA_BLOCK; line++) {
            *(struct words4 *)&shared->keys[wave_index()][key + line][col] = held->runs[0][panel][line];
        }
        store_transposed(&shared->values[wave_index()][col / TILE].rows[col % TILE][key], TILE + SHARED_PAD,
                         held->runs[1][panel]);
    }
}

/* Rows past the last query repeat it, and are never stored. */
DEVICE void load_queries(const struct sparse_args *a, struct sparse_row r, struct lean_a *q) {
    const h16 *query = query_output(&a->attention, nth_query(r, min_int(slot_row(0), r.n_queries - 1)));
    UNROLL for (int d = 0; d < PART_TILES; d++) {
        q[d] = load_lean_a(query + wave_index() * SPARSE_PART + d * TILE);
    }
}

DEVICE const h16 *tile_keys(const block_memory *shared, int stage) {
    (void)stage;
    return shared->keys[wave_index()][0];
}

DEVICE struct frag_b load_values(const block_memory *shared, int stage, int d) {
    (void)stage;
    return load_b(shared->values[wave_index()][d].rows[0], TILE + SHARED_PAD);
}

#else

typedef struct sparse_shared block_memory;

/* One instruction copies a block's four lines of a panel. Zeros take the place of keys past the last. */
DEVICE void load_tile(const struct sparse_args *a, struct sparse_row r, const int32_t *places, int key,
                      h16 *tiles) {
    int line = lane_index() / (PANEL / RUN), col = lane_index() % (PANEL / RUN) * RUN;
    UNROLL for (int i = 0; i < TILE_BLOCKS; i++) {
        uint32_t place = (uint32_t)places[key / QSA_BLOCK + i];
        const h16 *page =
            (const h16 *)(a->attention.pages + place / QSA_PAGE_BLOCKS * a->attention.page_bytes);
        const h16 *from =
            page + r.kv_head * 2 * PAGE_TOKENS * SPARSE_HEAD_SIZE +
            panel_place((int)(place % QSA_PAGE_BLOCKS) * QSA_BLOCK + line, wave_index() * SPARSE_PART + col);
        h16 *to = tiles + (i * QSA_BLOCK + line) * PART_STRIDE + col;
        UNROLL for (int kind = 0; kind < 2; kind++) {
            UNROLL for (int panel = 0; panel < SPARSE_PART; panel += PANEL) {
                copy_async(to + kind * TILE * PART_STRIDE + panel,
                           from + (kind * SPARSE_HEAD_SIZE + panel) * PAGE_TOKENS,
                           key + i * QSA_BLOCK + line < r.n_keys);
            }
        }
    }
}

DEVICE void load_queries(const struct sparse_args *a, struct sparse_row r, h16 *tile, struct frag_a *q) {
    enum { LANES = SPARSE_PART / RUN };
    UNROLL for (int first = 0; first < TILE; first += WAVE / LANES) {
        int row = first + lane_index() / LANES, col = lane_index() % LANES * RUN;
        copy_async(tile + row * PART_STRIDE + col,
                   query_output(&a->attention, nth_query(r, row)) + wave_index() * SPARSE_PART + col,
                   row < r.n_queries);
    }
    copy_commit();
    copy_wait(0);
    wave_sync();
    UNROLL for (int d = 0; d < PART_TILES; d++) { q[d] = load_a(tile + d * TILE, PART_STRIDE); }
}

DEVICE const h16 *tile_keys(const block_memory *shared, int stage) {
    return shared->tiles[wave_index()][stage][0][0];
}

DEVICE struct frag_b load_values(const block_memory *shared, int stage, int d) {
    return load_b_transposed(shared->tiles[wave_index()][stage][1][0] + d * TILE, PART_STRIDE);
}

#endif

/* Order: a wave sums its even steps and its odd steps apart, which halves the wait, and adds the two. Then
 * it adds the other wave's sum. */
DEVICE struct acc score_tile(const struct lean_a *q, const h16 *keys,
                             float exchange[SPARSE_WAVES][TILE * TILE]) {
    struct acc chains[2] = {acc_zero(), acc_zero()};
    UNROLL for (int d = 0; d < PART_TILES; d++) {
        pace(d);
        acc_step(&chains[d % 2], lean_to_a(q[d]), load_b(keys + d * TILE, PART_STRIDE));
    }
    UNROLL for (int e = 0; e < ACC_SIZE; e++) { chains[0].v[e] += chains[1].v[e]; }
    store_lanes(exchange[wave_index()], chains[0]);
    block_sync();
    struct acc other = load_lanes(exchange[1 - wave_index()]);
    UNROLL for (int e = 0; e < ACC_SIZE; e++) { chains[0].v[e] += other.v[e]; }
    return chains[0];
}

/* Folds the earlier segments in, and stores either the outputs or the partial result. */
DEVICE void finish_segment(const struct sparse_args *a, struct sparse_row r, struct softmax *s, int segment,
                           bool finishes) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        struct query query = nth_query(r, slot_row(slot));
        float *partial = sparse_partial(a, query, segment, wave_index());
        bool exists = slot_row(slot) < r.n_queries;
        s->sum[slot] = row_sum(s->sum[slot]);
        if (exists && !a->split && segment > 0) fold_earlier(s, slot, partial, SPARSE_PART);
        wave_sync(); /* a row's lanes all read its maximum and sum before any of them writes */
        if (exists && !finishes)
            store_partial(s, slot, partial, SPARSE_PART);
        else if (exists)
            store_result(&a->attention, s, slot, query, wave_index() * SPARSE_PART, SPARSE_PART);
    }
}

/* sparse_attention: the output of each row that sees more than n_kept whole blocks.
 * Grid:   x = row, so that neighbouring rows, which select much the same blocks, run together;
 *         y = segment * n_kv_heads + KV head, with only segment 0 unless `split`.
 *         The KV head's query heads are the rows of a tile. Each of the two waves takes half of the columns.
 *         They add their halves of each score, and so both hold the same softmax.
 * Reads:  the row's queries in `out`, its list in `selected`, those blocks' and the tail's KV, the gates.
 * Writes: the outputs over the queries; if `split`, the segment's partial results for sparse_fold.
 * Order:  as in attention.h, but over the row's own list of keys, by position: tiles of 16 and segments of
 *         segment_keys, of which the last also takes the tail. score_tile gives the order within a score. */
KERNEL(sparse_attention, SPARSE_THREADS, 5, sparse_args) {
    block_memory *shared = (block_memory *)shared_memory();
    struct sparse_row r = find_row(a, block_x(), block_y() % a->attention.n_kv_heads);
    if (r.n_keys == 0) return;
    int segment = block_y() / a->attention.n_kv_heads, segment_keys = a->attention.segment_keys;
    int begin = segment * segment_keys, last_segment = a->split ? segment : a->n_segments - 1;
    int end = last_segment + 1 < a->n_segments ? begin + segment_keys : r.n_keys;
    int last_keys[ACC_SLOTS];
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) { last_keys[slot] = r.n_keys - 1; }
    float scale = r.is_spoilt ? INFINITY * 0 : a->attention.scale;
    find_places(a, r, begin, end, shared->places);
    struct lean_a q[PART_TILES];
    struct softmax s;
    start_segment(&s, SPARSE_PART);
#if WAVE_RDNA
    struct held_tile held;
    load_queries(a, r, q);
    block_sync();
    hold_tile(a, r, shared->places, begin, &held);
#else
    load_queries(a, r, shared->tiles[wave_index()][1][0][0], q);
    block_sync();
    load_tile(a, r, shared->places, begin, shared->tiles[wave_index()][0][0][0]);
    copy_commit();
#endif
    NO_UNROLL for (int key = begin, stage = 0; key < end; key += TILE, stage ^= 1) {
#if WAVE_RDNA
        land_tile(shared, &held);
        if (key + TILE < end) hold_tile(a, r, shared->places, key + TILE, &held);
#else
        if (key + TILE < end)
            load_tile(a, r, shared->places, key + TILE, shared->tiles[wave_index()][stage ^ 1][0][0]);
        copy_commit();
        copy_wait(1);
#endif
        wave_sync();
        struct acc scores = score_tile(q, tile_keys(shared, stage), shared->scores[stage]);
        shrink_values(&s, weigh_scores(&s, &scores, 1, key, last_keys, scale), SPARSE_PART);
        struct frag_a weights = acc_to_a(scores);
        UNROLL for (int d = 0; d < PART_TILES; d++) {
            pace(d);
            acc_step(&s.values[d], weights, load_values(shared, stage, d));
        }
        wave_sync();
        if (segment == last_segment || key + TILE < (segment + 1) * segment_keys) continue;
        finish_segment(a, r, &s, segment++, false);
        start_segment(&s, SPARSE_PART);
    }
    finish_segment(a, r, &s, segment, !a->split);
}

/* sparse_fold: finishes a split launch of sparse_attention.
 * Grid:   x = row; y = query head. A thread takes one column.
 * Reads:  the row's n_segments partial results; its gate.
 * Writes: the output, unless the row is dense.
 * Order:  segments ascending, by `fold`. */
KERNEL(sparse_fold, SPARSE_HEAD_SIZE, 1, sparse_args) {
    struct query query = {block_x(), block_y(), 0};
    if (find_row(a, query.row, 0).n_keys == 0) return;
    const float *first = sparse_partial(a, query, 0, thread_index() / SPARSE_PART);
    fold_value(&a->attention, query, first, (size_t)a->attention.n_heads * SPARSE_WAVES * SPARSE_PARTIAL,
               a->n_segments, SPARSE_PART);
}
