/* The row-wise ends of attention (see attention.h). */
#include "portable/attention/attention.h"
#include "portable/attention/rope.h"

/* attention_prepare: normalizes and rotates q and k, and appends k and v to the pages.
 * Grid:   x = row; y = part of the row. A thread takes one run of columns in PREPARE_HEADS heads, which share
 *         its lookups of the span, the page and the angles.
 * Reads:  the pass's lists and the angles, while the kernel before may still run. Then
 *         `in`: h16 query heads (each followed by its gate, if gated), key heads, value heads.
 * Writes: q to `out`; k and v to the row's position in its page; batch.saturated.
 * Order:  a lane sums the squares of its run ascending, and lanes_sum adds a head's lanes. */
EARLY_KERNEL(attention_prepare, PREPARE_THREADS, 8, attention_args) {
    int row = block_x(), size = a->head_size, n_heads = a->n_heads + 2 * a->n_kv_heads;
    int i = (block_y() * PREPARE_THREADS + thread_index()) * RUN, col = i & (size - 1);
    int first_head = i / size * PREPARE_HEADS;
    struct span_info span = a->batch.spans[a->batch.row_spans[row]];
    int position = span.position + row - span.first_row;
    struct rotation rotation = find_rotation(a->rope, a->rope_size, col, position + span.rope_offset);
    h16 *page = kv_page(a, span, 0, position) + panel_place(position % PAGE_TOKENS, col);
    await_earlier_kernels();
    struct words4 raw[PREPARE_HEADS];
    UNROLL for (int h = 0; h < PREPARE_HEADS; h++) {
        /* Lanes past the end repeat the last head, since they must take part in the exchanges. */
        int head = min_int(first_head + h, n_heads - 1);
        int gates_before = a->gated ? min_int(head, a->n_heads) : 0;
        raw[h] =
            *(const struct words4 *)(a->in + (size_t)row * a->in_stride + (head + gates_before) * size + col);
    }
    UNROLL for (int h = 0; h < PREPARE_HEADS; h++) {
        struct query query = {row, first_head + h, position};
        bool is_query = query.head < a->n_heads, is_value = query.head >= a->n_heads + a->n_kv_heads;
        int kv_head = query.head - a->n_heads - (is_value ? a->n_kv_heads : 0);
        struct run x = unpack_run(raw[h]);
        if (a->q_norm)
            x = normalize(x, lanes_sum(add_squares(0, x), size / RUN), size, a->epsilon,
                          (is_query ? a->q_norm : a->k_norm) + col);
        x = rotate(x, &rotation);
        if (query.head >= n_heads) continue;
        h16 *to =
            is_query ? query_output(a, query) + col : page + (2 * kv_head + is_value) * PAGE_TOKENS * size;
        if (is_value)
            *(struct words4 *)to = raw[h];
        else
            store_run(to, x, a->batch.saturated + row);
    }
}

/* attention_fold: finishes the items that were split by segment.
 * Grid:   x = query * n_kv_heads + KV head; y = entry of `items`, which lists the items' first segments.
 *         A thread takes one column.
 * Reads:  the partial results of the segments that the query sees; its gate.
 * Writes: the query's output.
 * Order:  segments ascending, by `fold`, as a block that takes them all does. */
KERNEL(attention_fold, 256, 1, attention_args) {
    struct attention_item item = a->items[block_y()];
    int number = block_x() / a->n_kv_heads, kv_head = block_x() % a->n_kv_heads, size = a->head_size;
    if (number >= item.n_queries) return;
    struct query query = find_query(a, a->batch.spans[item.span], kv_head, item.first_query + number);
    const float *partial = partial_result(a, item.first_partial + number, kv_head);
    size_t step = (size_t)item.n_queries * a->n_kv_heads * (size + PARTIAL_EXTRA);
    fold_value(a, query, partial, step, query.position / a->segment_keys + 1, size);
}
