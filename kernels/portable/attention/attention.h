/* Causal attention over paged keys and values.
 *
 * Order: keys are taken in tiles (32, or 64 in Hopper's kernel) and segments of segment_keys, both on
 * absolute positions. Within a segment, a query keeps a running maximum, sum and weighted values, which start
 * afresh with each segment. Segments are then folded in rising order by `fold`.
 *
 * One block may reduce and fold all of a query's segments (prefill), or a block for each segment may store
 * its partial result for attention_fold (decode): the arithmetic is the same. For a query that sees no key of
 * a tile or segment, every factor is exactly 1 or 0, so its neighbours in the block cannot show in its
 * result. */
#ifndef IDEM_KERNELS_PORTABLE_ATTENTION_ATTENTION_H
#define IDEM_KERNELS_PORTABLE_ATTENTION_ATTENTION_H

#include "args/attention.h"
#include "portable/rowwise/fp8_rows.h"

/* The maximum before any key is seen. It is finite, so that NO_SCORE - NO_SCORE is 0 and not NaN. */
#define NO_SCORE (-1e30f)

struct query {
    int row, head, position;
};

DEVICE struct query find_query(const struct attention_args *a, struct span_info span, int kv_head,
                               int number) {
    int group = a->n_heads / a->n_kv_heads, offset = number / group;
    struct query query = {span.first_row + offset, kv_head * group + number % group, span.position + offset};
    return query;
}

DEVICE h16 *query_output(const struct attention_args *a, struct query query) {
    return a->out + ((size_t)query.row * a->n_heads + query.head) * a->head_size;
}

DEVICE const h16 *query_gate(const struct attention_args *a, struct query query) {
    return a->in + (size_t)query.row * a->in_stride + (2 * query.head + 1) * a->head_size;
}

/* One KV head's keys in the page of a position, in panels. Its values follow them. */
DEVICE h16 *kv_page(const struct attention_args *a, struct span_info span, int kv_head, int position) {
    uint8_t *page = a->pages + a->batch.pages[span.first_page + position / PAGE_TOKENS] * a->page_bytes;
    return (h16 *)page + kv_head * 2 * PAGE_TOKENS * a->head_size;
}

DEVICE float *partial_result(const struct attention_args *a, int partial, int kv_head) {
    return a->partials + ((size_t)partial * a->n_kv_heads + kv_head) * (a->head_size + PARTIAL_EXTRA);
}

struct fold_weights {
    float max, earlier, later;
};

DEVICE struct fold_weights weigh_fold(float earlier_max, float later_max) {
    float max = fmaxf(earlier_max, later_max);
    struct fold_weights weights = {max, fast_exp2(earlier_max - max), fast_exp2(later_max - max)};
    return weights;
}

DEVICE float fold(struct fold_weights weights, float earlier, float later) {
    return fmaf(earlier, weights.earlier, later * weights.later);
}

/* Adding zero turns -0 into +0, since a masked tile can change the sign of a zero. */
DEVICE float finish_value(float value, float sum, bool gated, float gate) {
    value = value * fast_rcp(sum) + 0.0f;
    return value * sigmoid(gated ? gate : INFINITY);
}

/* Folds n_segments partial results, `step` floats apart, into column thread_index() of the query's output.
 * A partial result holds `size` columns, then its maximum and its sum. A twin passes through shared memory.
 */
DEVICE void fold_value(const struct attention_args *a, struct query query, const float *partial, size_t step,
                       int n_segments, int size) {
    int place = (thread_index() & (size - TILE)) + column_place(thread_index() % TILE);
    float value = partial[place], max = partial[size], sum = partial[size + 1];
    for (int segment = 1; segment < n_segments; segment++) {
        partial += step;
        struct fold_weights weights = weigh_fold(max, partial[size]);
        value = fold(weights, value, partial[place]);
        sum = fold(weights, sum, partial[size + 1]);
        max = weights.max;
    }
    float gate = a->gated ? widen(query_gate(a, query)[thread_index()]) : 0;
    h16 result = narrow(finish_value(value, sum, a->gated, gate)), *results = (h16 *)shared_memory();
    query_output(a, query)[thread_index()] = result;
    if (!a->twin.codes) return;
    results[thread_index()] = result;
    block_sync();
    int col = thread_index() * RUN;
    if (col < a->head_size)
        store_fp8_run(a->twin, query.row, query.head * a->head_size + col, load_run(results + col));
}

#endif
