/* The input of the draft layer: each token's embedding beside the hidden row before it. */
#include "args/draft.h"
#include "portable/values.h"

DEVICE int hidden_width(const struct pair_args *a) { return a->n_streams * a->width; }

DEVICE struct run hidden_run(const struct pair_args *a, int row, int col) {
    size_t place = (size_t)row * hidden_width(a) + col;
    if (a->n_streams > 1) return load_run_f32((const float *)a->hidden + place);
    return load_run((const h16 *)a->hidden + place);
}

/* Where a column of the streams, end to end, goes in a row's pairs. */
DEVICE h16 *paired_hidden(const struct pair_args *a, int row, int col) {
    return a->out + 2 * (size_t)row * hidden_width(a) + (col / a->width + 1) * a->width + col;
}

DEVICE h16 *kept_hidden(const struct pair_args *a, struct span_info span, int position) {
    return (h16 *)(a->states + span.slot * a->slot_bytes) + position % DRAFT_KEPT_ROWS * hidden_width(a);
}

DEVICE void pair_embedding(const struct pair_args *a, int row) {
    const float *embedding = a->embeddings + (size_t)row * a->width;
    float sum = 0;
    NO_UNROLL for (int col = thread_index() * RUN; col < a->width; col += PAIR_THREADS * RUN) {
        sum = add_squares(sum, load_run_f32(embedding + col));
    }
    sum = block_sum(sum, (float *)shared_memory(), PAIR_WAVES);
    NO_UNROLL for (int col = thread_index() * RUN; col < hidden_width(a); col += PAIR_THREADS * RUN) {
        int own = col % a->width;
        struct run normed =
            normalize(load_run_f32(embedding + own), sum, a->width, a->epsilon, a->token_norm + own);
        store_run(paired_hidden(a, row, col) - a->width, normed, a->batch.saturated + row);
    }
}

DEVICE void pair_kept_row(const struct pair_args *a, struct span_info span) {
    NO_UNROLL for (int col = thread_index() * RUN; col < hidden_width(a); col += PAIR_THREADS * RUN) {
        struct words4 run = {{0}};
        if (span.position > 0) run = run_at(kept_hidden(a, span, span.position - 1) + col);
        *(struct words4 *)paired_hidden(a, span.first_row, col) = run;
    }
}

/* Norms row `source` into the pairs of `row` unless that is negative, and into `kept` unless that is NULL. */
DEVICE void norm_hidden(const struct pair_args *a, int source, int row, h16 *kept) {
    float sum = 0;
    NO_UNROLL for (int col = thread_index() * RUN; col < hidden_width(a); col += PAIR_THREADS * RUN) {
        sum = add_squares(sum, hidden_run(a, source, col));
    }
    sum = block_sum(sum, (float *)shared_memory() + PAIR_WAVES, PAIR_WAVES);
    NO_UNROLL for (int col = thread_index() * RUN; col < hidden_width(a); col += PAIR_THREADS * RUN) {
        struct run normed =
            normalize(hidden_run(a, source, col), sum, hidden_width(a), a->epsilon, a->hidden_norm + col);
        if (row >= 0) store_run(paired_hidden(a, row, col), normed, a->batch.saturated + source);
        if (kept) store_run(kept + col, normed, a->batch.saturated + source);
    }
}

/* pair_rows: out[row][stream] = normalize(embedding), then that stream of normalize(the hidden row before).
 * Grid:   x = row. A span's first block takes its hidden row from the slot, and then norms the span's last.
 * Writes: out. The slot: the span's last hidden row, or all of them if they can be taken back. Those never
 *         replace the row that the first block reads.
 * Order:  thread t adds the squares of runs t, t + 256, ... ascending; then block_sum. */
KERNEL(pair_rows, PAIR_THREADS, 2, pair_args) {
    int row = block_x();
    pair_embedding(a, row);
    if (!a->states) {
        norm_hidden(a, row, row, NULL);
        return;
    }
    struct span_info span = a->batch.spans[a->batch.row_spans[row]];
    bool is_first = row == span.first_row;
    if (is_first) pair_kept_row(a, span);
    if (!a->hidden) return;
    int source = is_first ? row + span.n_rows - 1 : row - 1;
    h16 *kept = kept_hidden(a, span, span.position + source - span.first_row);
    norm_hidden(a, source, is_first ? -1 : row, is_first || span.n_rows <= MAX_TENTATIVE_ROWS ? kept : NULL);
}
