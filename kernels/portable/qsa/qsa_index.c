/* The index of sparse attention: its queries, and a key for each whole block. */
#include "args/qsa.h"
#include "portable/attention/rope.h"
#include "portable/kv/pages.h"

enum { HEAD_LANES = QSA_HEAD_SIZE / RUN, WAVE_HEADS = WAVE / HEAD_LANES };

DEVICE int lane_col(void) { return lane_index() % HEAD_LANES * RUN; }

DEVICE struct run norm_and_rotate(const struct index_args *a, struct run x, const float *weight,
                                  int position) {
    struct rotation rotation = find_rotation(a->rope, a->rope_size, lane_col(), position);
    x = normalize(x, lanes_sum(add_squares(0, x), HEAD_LANES), QSA_HEAD_SIZE, a->epsilon,
                  weight + lane_col());
    return rotate(x, &rotation);
}

/* This lane's run of a raw key of the sequence's open block, as the slot keeps it. */
DEVICE h16 *kept_key(const struct index_args *a, struct span_info span, int position) {
    return (h16 *)(a->states + span.slot * a->slot_bytes) + position % QSA_BLOCK * QSA_HEAD_SIZE + lane_col();
}

/* The same for a position that is either in this pass or in the open block. */
DEVICE const h16 *raw_key(const struct index_args *a, struct span_info span, int position) {
    if (position < span.position) return kept_key(a, span, position);
    return a->in + (size_t)(span.first_row + position - span.position) * QSA_INPUT_WIDTH +
           QSA_HEADS * QSA_HEAD_SIZE + lane_col();
}

DEVICE void make_queries(const struct index_args *a, struct span_info span, int row, int position) {
    h16 *queries = a->in + (size_t)row * QSA_INPUT_WIDTH + lane_index() * RUN;
    struct run heads[QSA_HEADS / WAVE_HEADS], key = load_run(raw_key(a, span, position));
    float poison = 0; /* NaN if a value is not finite */
    UNROLL for (int e = 0; e < RUN; e++) { poison += key.v[e] * 0; }
    UNROLL for (int i = 0; i < QSA_HEADS / WAVE_HEADS; i++) {
        heads[i] = norm_and_rotate(a, load_run(queries + i * WAVE * RUN), a->q_norm, position);
        UNROLL for (int e = 0; e < RUN; e++) { poison += heads[i].v[e] * 0; }
    }
    poison = lanes_sum(poison, WAVE);
    UNROLL for (int i = 0; i < QSA_HEADS / WAVE_HEADS; i++) {
        UNROLL for (int e = 0; e < RUN; e++) { heads[i].v[e] += poison; }
        store_run(queries + i * WAVE * RUN, heads[i], a->batch.saturated + row);
    }
}

/* Order: the raw keys are added by position. Both halves of the wave compute the same key. */
DEVICE void make_key(const struct index_args *a, struct span_info span, int first) {
    struct run mean = {{0}};
    UNROLL for (int i = 0; i < QSA_BLOCK; i++) {
        struct run key = load_run(raw_key(a, span, first + i));
        UNROLL for (int e = 0; e < RUN; e++) { mean.v[e] = fmaf(key.v[e], 1.0f / QSA_BLOCK, mean.v[e]); }
    }
    mean = norm_and_rotate(a, mean, a->k_norm, first);
    h16 *keys = (h16 *)page_address(&a->keys, a->batch.pages[span.first_page + first / PAGE_TOKENS]);
    if (lane_index() < HEAD_LANES)
        store_run(keys + first % PAGE_TOKENS / QSA_BLOCK * QSA_HEAD_SIZE + lane_col(), mean,
                  a->batch.saturated + span.first_row + first + QSA_BLOCK - 1 - span.position);
}

/* index_rows: prepares each row's index queries, and the key of each block that the pass completes.
 * Grid:   a wave for each row. A block's key is made by the block's first row in the pass.
 * Reads:  `in`: h16 [QSA_HEADS queries, then the raw key][QSA_HEAD_SIZE]; the open block's raw keys in the
 *         slot.
 * Writes: the normed and rotated queries in place, all NaN if a query or the raw key is not finite; block
 *         keys to the pages; the new open block's raw keys to the slot; batch.saturated. Only a span's first
 *         row touches the slot, so the old keys are read before they are replaced.
 * Order:  a block's key is the mean of its raw keys, by fmaf in order of position. Norms use lanes_sum. */
KERNEL(index_rows, INDEX_THREADS, 4, index_args) {
    int row = block_x() * (INDEX_THREADS / WAVE) + wave_index();
    if (row >= a->batch.n_rows) return;
    struct span_info span = a->batch.spans[a->batch.row_spans[row]];
    int position = span.position + row - span.first_row, end = span.position + span.n_rows;
    int first = position / QSA_BLOCK * QSA_BLOCK;
    make_queries(a, span, row, position);
    if ((position == first || row == span.first_row) && first + QSA_BLOCK <= end) make_key(a, span, first);
    wave_sync();
    if (row != span.first_row || lane_index() >= HEAD_LANES) return;
    for (int open = end - min_int(end % QSA_BLOCK, span.n_rows); open < end; open++)
        *(struct words4 *)kept_key(a, span, open) = *(const struct words4 *)raw_key(a, span, open);
}
