/* The draft layer. Every pass gives it the keys and values of its rows. A step of drafting then runs the
 * whole layer on one row of each sequence. Nothing here may reach a result, so its saturation is ignored. */
#include "forward/state.h"

static const void *hidden_rows(const struct forward *forward) {
    return array(forward, forward->model->config.hc.width ? RESIDUAL : NORMED);
}

/* Makes the residual of the pass's rows. `tokens` is as `embed` takes it, and the rest as pair_rows does. */
static void enter(struct forward *forward, int n_rows, const int32_t *tokens, const void *hidden,
                  bool uses_slots) {
    struct backend *backend = forward->backend;
    const struct model_config *config = &forward->model->config;
    const struct device_layer *ends = &forward->weights.draft_ends;
    const struct pair_layer pairs = {
        .token_norm = ends->vectors[DRAFT_TOKEN_NORM],
        .hidden_norm = ends->vectors[DRAFT_HIDDEN_NORM],
        .epsilon = config->epsilon,
        .width = config->hidden_size,
        .n_streams = residual_width(config) / config->hidden_size,
        .states = uses_slots ? forward->slots + forward->layout.trunk_bytes : NULL,
        .slot_bytes = forward->layout.slot_bytes,
    };
    backend_mark(backend, "draft in");
    backend->ops->embed(backend, forward->weights.draft_embedding, tokens, array(forward, HEADS));
    backend->ops->pair_rows(backend, &pairs, array(forward, HEADS), hidden, array(forward, WIDE));
    /* Each stream is a row of the product, which takes no more than a pass has. */
    size_t pair_bytes = activation_row_bytes(backend, 2 * pairs.width);
    int n_pairs = n_rows * pairs.n_streams, max_rows = forward->limits.max_rows;
    for (int first = 0; first < n_pairs; first += max_rows)
        backend->ops->matmul(backend, ends->matrices[DRAFT_IN],
                             (uint8_t *)array(forward, WIDE) + first * pair_bytes,
                             MIN(n_pairs - first, max_rows),
                             (float *)array(forward, RESIDUAL) + (size_t)first * pairs.width, true);
}

void forward_feed_draft(struct forward *forward, const struct batch *batch) {
    struct backend *backend = forward->backend;
    backend->ops->ignore_saturation(backend, true);
    enter(forward, batch->n_rows, batch->tokens ? NULL : array(forward, DRAWN), hidden_rows(forward), true);
    forward_draft_keys(forward, batch->n_rows);
    backend->ops->ignore_saturation(backend, false);
}

static int32_t *drawn_in(const struct forward *forward, int step) {
    return (int32_t *)array(forward, DRAWN) + step * max_drafting(&forward->limits);
}

void forward_draft(struct forward *forward, const struct batch *batch, int step, int n_ids) {
    struct backend *backend = forward->backend;
    const struct row_range all = {0, batch->n_rows};
    int n_vocab = forward->model->config.n_vocab, n_outputs = MIN(ROUND_UP(n_ids, 16), n_vocab);
    batch = forward_turn(forward, batch);
    backend->ops->begin_pass(backend, batch);
    backend->ops->ignore_saturation(backend, true);
    if (step == 0)
        enter(forward, all.count, NULL, NULL, true);
    else
        enter(forward, all.count, drawn_in(forward, step - 1), hidden_rows(forward), false);
    forward_layer(forward, forward->model->config.n_layers, batch, NULL, all);
    forward_finish(forward, &forward->weights.draft_ends, all);

    backend_mark(backend, "draft head");
    const struct sample_batch logits = {
        .logits = array(forward, LOGITS),
        .lists = (struct sample_row *)array(forward, LISTS) + step * max_drafting(&forward->limits),
        .summaries = array(forward, SUMMARIES),
        .drawn = drawn_in(forward, step),
        .n_rows = all.count,
        .stride = row_stride(n_outputs),
        .n_vocab = n_outputs,
        .n_ids = n_ids,
    };
    backend->ops->matmul_top(backend, forward->weights.head, n_outputs, array(forward, NORMED), all.count,
                             logits.logits);
    backend->ops->sample(backend, &logits, false);
    backend->ops->ignore_saturation(backend, false);
}

void forward_fetch_drafts(struct forward *forward, int n_steps, int32_t *pinned) {
    size_t n_bytes = (size_t)n_steps * max_drafting(&forward->limits) * sizeof *pinned;
    forward->backend->ops->queue_download(forward->backend, pinned, array(forward, DRAWN), n_bytes);
}
