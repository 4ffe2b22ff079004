/* What images change in a pass: their rows replace the embeddings of their pads, and the rope no longer
 * counts tokens. With p the rope's count where an image starts, its token in row R and column C turns by
 * (p, p + R, p + C), and the text after it goes on from p plus the image's longer side. */
#include "forward/state.h"

static int count_columns(const struct placed_image *placed) { return placed->image->size[1] / 2; }

/* By how much more it moves the position than the rope's count. */
static int gap_of(const struct placed_image *placed) {
    return placed->end - placed->first - MAX(placed->image->size[0], placed->image->size[1]) / 2;
}

/* Writes the angles of positions `first` to `end` to the table from `row` on. `next` is the first image that
 * ends after `first`, and `gap` the sum of those before it. */
static void write_angles(struct forward *forward, const struct placed_images *images, int next, int gap,
                         int first, int end, int row) {
    for (int position = first, stop; position < end; position = stop, next++) {
        const struct placed_image *placed = next < images->count ? &images->list[next] : NULL;
        int text_end = placed ? MIN(MAX(placed->first, position), end) : end;
        rope_copy(&forward->rope, forward->backend, row + position - first, position - gap,
                  text_end - position);
        if (text_end == end) return;
        stop = MIN(placed->end, end);
        const struct rope_grid grid = {placed->first - gap, count_columns(placed), text_end - placed->first,
                                       stop - text_end};
        rope_write_grid(&forward->rope, forward->backend, row + text_end - first, grid);
        gap += gap_of(placed);
    }
}

/* A span in plain text finds its angles in the table, moved by the gaps. Any other gets rows of its own,
 * from *spare_row on. */
static int find_rope_offset(struct forward *forward, const struct span *span, int *spare_row) {
    const struct placed_images *images = span->images;
    int first = MAX(span->position - rope_lookback(&forward->model->config), 0);
    int end = span->position + span->n_rows, next = 0, gap = 0;
    for (; next < images->count && images->list[next].end <= first; next++)
        gap += gap_of(&images->list[next]);
    if (next == images->count || images->list[next].first >= end) return -gap;
    int row = *spare_row;
    write_angles(forward, images, next, gap, first, end, row);
    *spare_row += end - first;
    return row - first;
}

const struct batch *forward_turn(struct forward *forward, const struct batch *batch) {
    int spare_row = forward->rope.n_positions;
    for (int i = 0; i < batch->n_spans; i++) {
        struct span *span = &forward->spans[i];
        *span = batch->spans[i];
        rope_reach(&forward->rope, forward->backend, span->position + span->n_rows);
        if (span->images) span->rope_offset = find_rope_offset(forward, span, &spare_row);
    }
    forward->batch = *batch;
    forward->batch.spans = forward->spans;
    return &forward->batch;
}

void forward_place_images(struct forward *forward, const struct batch *batch, float *x) {
    size_t width = (size_t)forward->model->config.hidden_size;
    for (const struct span *span = batch->spans; span < batch->spans + batch->n_spans; span++) {
        for (int i = 0; span->images && i < span->images->count; i++) {
            const struct placed_image *placed = &span->images->list[i];
            int first = MAX(placed->first, span->position),
                end = MIN(placed->end, span->position + span->n_rows);
            if (first >= end) continue;
            forward->backend->ops->upload(forward->backend,
                                          x + (size_t)(span->first_row + first - span->position) * width,
                                          placed->rows + (size_t)(first - placed->first) * width,
                                          (size_t)(end - first) * width * sizeof *x);
        }
    }
}
