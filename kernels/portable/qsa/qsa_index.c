/* The index of sparse attention: its queries, and a key for each whole block. */
#include "args/qsa.h"
#include "portable/attention/rope.h"
#include "portable/kv/pages.h"

/* A head takes half a wave, or all of it. */
DEVICE int head_lanes(const struct index_args *a) { return a->head_size / RUN; }
DEVICE int lane_col(const struct index_args *a) { return (lane_index() * RUN) & (a->head_size - 1); }

DEVICE h16 *input_row(const struct index_args *a, int row) {
    return a->in + (size_t)row * (a->n_heads + 1) * a->head_size;
}

DEVICE struct run norm_and_rotate(const struct index_args *a, struct run x, const float *weight,
                                  int rope_row) {
    struct rotation rotation = find_rotation(a->rope, a->rope_size, lane_col(a), rope_row);
    x = normalize(x, lanes_sum(add_squares(0, x), head_lanes(a)), a->head_size, a->epsilon,
                  weight + lane_col(a));
    return rotate(x, &rotation);
}

/* This lane's run of one of the sequence's last raw keys, as the slot keeps it. */
DEVICE h16 *kept_key(const struct index_args *a, struct span_info span, int position) {
    return (h16 *)(a->states + span.slot * a->slot_bytes) + position % QSA_KEPT_KEYS * a->head_size +
           lane_col(a);
}

/* The same for a position that is either in this pass or in the open block. */
DEVICE const h16 *raw_key(const struct index_args *a, struct span_info span, int position) {
    if (position < span.position) return kept_key(a, span, position);
    return input_row(a, span.first_row + position - span.position) + a->n_heads * a->head_size + lane_col(a);
}

/* After an odd number of half-wave heads, the upper lanes meet the raw key, and keep nothing of it. */
DEVICE void make_queries(const struct index_args *a, struct span_info span, int row, int position) {
    h16 *queries = input_row(a, row);
    int width = a->n_heads * a->head_size;
    struct run key = load_run(raw_key(a, span, position));
    float poison = 0; /* NaN if a value is not finite */
    UNROLL for (int e = 0; e < RUN; e++) { poison += key.v[e] * 0; }
    NO_UNROLL for (int first = 0; first < width; first += WAVE * RUN) {
        int col = first + lane_index() * RUN;
        struct run query =
            norm_and_rotate(a, load_run(queries + col), a->q_norm, position + span.rope_offset);
        if (col < width) {
            UNROLL for (int e = 0; e < RUN; e++) {
                poison += query.v[e] * 0;
                query.v[e] += 0.0f; /* -0 becomes +0, since some matrix steps tell them apart */
            }
            store_run(queries + col, query, a->batch.saturated + row);
        }
    }
    poison = lanes_sum(poison, WAVE);
    if (poison == 0) return;
    struct run spoilt;
    UNROLL for (int e = 0; e < RUN; e++) { spoilt.v[e] = poison; }
    NO_UNROLL for (int col = lane_index() * RUN; col < width; col += WAVE * RUN) {
        store_run(queries + col, spoilt, a->batch.saturated + row);
    }
}

/* Order: the raw keys are added by position. With heads of half a wave, both halves compute the same key. */
DEVICE void make_key(const struct index_args *a, struct span_info span, int first) {
    struct run mean = {{0}};
    UNROLL for (int i = 0; i < QSA_BLOCK; i++) {
        struct run key = load_run(raw_key(a, span, first + i));
        UNROLL for (int e = 0; e < RUN; e++) { mean.v[e] = fmaf(key.v[e], 1.0f / QSA_BLOCK, mean.v[e]); }
    }
    mean = norm_and_rotate(a, mean, a->k_norm, first + span.rope_offset);
    h16 *keys = (h16 *)page_address(&a->keys, a->batch.pages[span.first_page + first / PAGE_TOKENS]);
    if (lane_index() < head_lanes(a))
        store_run(keys + first % PAGE_TOKENS / QSA_BLOCK * a->head_size + lane_col(a), mean,
                  a->batch.saturated + span.first_row + first + QSA_BLOCK - 1 - span.position);
}

/* index_rows: prepares each row's index queries, and the key of each block that the pass completes.
 * Grid:   a wave for each row. A block's key is made by the block's first row in the pass.
 * Reads:  `in`: h16 [n_heads queries, then the raw key][head_size]; the open block's raw keys in the
 *         slot.
 * Writes: the normed and rotated queries in place, all NaN if a query or the raw key is not finite; block
 *         keys to the pages; the span's last raw keys to the slot; batch.saturated. Only a span's first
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
    if (row != span.first_row || lane_index() >= head_lanes(a)) return;
    for (int kept = end - min_int(QSA_KEPT_KEYS, span.n_rows); kept < end; kept++)
        *(struct words4 *)kept_key(a, span, kept) = *(const struct words4 *)raw_key(a, span, kept);
}
