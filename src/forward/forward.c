/* A pass from the embedding to the last norm, and the output head. */
#include "forward/state.h"

static void embed(struct forward *forward, const struct batch *batch) {
    struct backend *backend = forward->backend;
    bool has_streams = forward->model->config.hc.width;
    float *x = array(forward, has_streams ? WIDE : RESIDUAL);
    backend->ops->embed(backend, forward->weights.embedding, batch->tokens ? NULL : array(forward, DRAWN), x);
    forward_place_images(forward, batch, x);
    if (has_streams) backend->ops->hc_spread(backend, x, batch->n_rows, array(forward, RESIDUAL));
}

void forward_pass(struct forward *forward, const struct batch *batch, const int32_t *const *sequences,
                  int first_read_row) {
    struct backend *backend = forward->backend;
    const idem_model *model = forward->model;
    int n_layers = model->config.n_layers;
    struct row_range all = {0, batch->n_rows}, read = {first_read_row, batch->n_rows - first_read_row};
    batch = forward_turn(forward, batch);
    for (int i = 0; i < n_layers; i++) {
        if (!model->layers[i].ngrams) continue;
        backend_mark(backend, "ngram rows");
        ngram_prefetch(&model->config.ngrams, model->layers[i].ngrams, batch, sequences, backend->pool);
    }

    backend_mark(backend, "embed");
    backend->ops->begin_pass(backend, batch);
    if (forward->weights.embedding) embed(forward, batch);
    if (!forward->weights.head || model->draft) read = all;
    for (int i = 0; i < n_layers; i++)
        forward_layer(forward, i, batch, sequences, i + 1 < n_layers ? all : read);
    if (forward->weights.head) forward_finish(forward, &forward->weights.final, read);
    if (model->draft) forward_feed_draft(forward, batch);
}

size_t forward_carried_bytes(const struct forward *forward, int n_rows) {
    const size_t *row_bytes = forward->layout.carried_row_bytes;
    return (size_t)n_rows * (row_bytes[RESIDUAL] + row_bytes[DELTA] + row_bytes[LOW]);
}

void forward_send(struct forward *forward, int n_rows, uint8_t *host) {
    backend_mark(forward->backend, "between devices");
    for (enum array name = RESIDUAL; name <= LOW; name++) {
        size_t n_bytes = (size_t)n_rows * forward->layout.carried_row_bytes[name];
        forward->backend->ops->download(forward->backend, host, array(forward, name), n_bytes);
        host += n_bytes;
    }
}

void forward_receive(struct forward *forward, int n_rows, const uint8_t *host) {
    backend_mark(forward->backend, "between devices");
    for (enum array name = RESIDUAL; name <= LOW; name++) {
        size_t n_bytes = (size_t)n_rows * forward->layout.carried_row_bytes[name];
        forward->backend->ops->upload(forward->backend, array(forward, name), host, n_bytes);
        host += n_bytes;
    }
}

void forward_keep(struct forward *forward, int first_row, int n_rows) {
    struct backend *backend = forward->backend;
    size_t row_bytes = activation_row_bytes(backend, forward->model->config.hidden_size);
    backend->ops->copy(backend, (uint8_t *)array(forward, KEPT) + (size_t)first_row * row_bytes,
                       array(forward, NORMED), (size_t)n_rows * row_bytes);
}

/* ---- Reading rows ---- */

static size_t hidden_bytes(const struct forward *forward) {
    return activation_row_bytes(forward->backend, forward->model->config.hidden_size);
}

static const void *head_input(const struct forward *forward, int row) {
    return (const uint8_t *)array(forward, forward->layout.head_input) + (size_t)row * hidden_bytes(forward);
}

void forward_send_lists(struct forward *forward, const void *pinned, size_t n_bytes) {
    forward->backend->ops->queue_upload(forward->backend, array(forward, LISTS), pinned, n_bytes);
}

void forward_place_row(struct forward *forward, int index, const void *host) {
    uint8_t *place = (uint8_t *)array(forward, GATHERED) + (size_t)index * hidden_bytes(forward);
    forward->backend->ops->upload(forward->backend, place, host, hidden_bytes(forward));
}

static bool are_consecutive(const int32_t *rows, int n_rows) {
    for (int i = 0; i < n_rows; i++)
        if (rows[i] < 0 || rows[i] != rows[0] + i) return false;
    return true;
}

void forward_logits(struct forward *forward, const int32_t *rows, size_t rows_offset, int n_rows) {
    struct backend *backend = forward->backend;
    const void *input = array(forward, GATHERED);
    if (are_consecutive(rows, n_rows)) {
        input = head_input(forward, rows[0]);
    } else {
        const int32_t *device_rows = (const int32_t *)((const uint8_t *)array(forward, LISTS) + rows_offset);
        backend_mark(backend, "gather");
        backend->ops->gather_rows(backend, head_input(forward, 0), device_rows, n_rows,
                                  forward->model->config.hidden_size, array(forward, GATHERED));
    }
    backend_mark(backend, "head");
    backend->ops->matmul(backend, forward->weights.head, input, n_rows, array(forward, LOGITS), true);
}

void forward_sample(struct forward *forward, int n_rows, int n_ids, bool has_top,
                    struct logit_summary *pinned) {
    struct backend *backend = forward->backend;
    int n_vocab = forward->model->config.n_vocab;
    struct sample_batch batch = {
        .logits = array(forward, LOGITS),
        .lists = array(forward, LISTS),
        .summaries = array(forward, SUMMARIES),
        .drawn = array(forward, DRAWN),
        .n_rows = n_rows,
        .stride = row_stride(n_vocab),
        .n_vocab = n_vocab,
        .n_ids = n_ids,
    };
    backend_mark(backend, "softmax");
    backend->ops->sample(backend, &batch, has_top);
    backend->ops->queue_download(backend, pinned, batch.summaries, (size_t)n_rows * sizeof *pinned);
}

void forward_fetch_logits(struct forward *forward, int index, float *host) {
    int n_vocab = forward->model->config.n_vocab;
    const float *row = (const float *)array(forward, LOGITS) + (size_t)index * (size_t)row_stride(n_vocab);
    backend_mark(forward->backend, "download");
    forward->backend->ops->download(forward->backend, host, row, (size_t)n_vocab * sizeof *host);
}

void forward_hidden(struct forward *forward, int row, void *pinned) {
    forward->backend->ops->queue_download(forward->backend, pinned, head_input(forward, row),
                                          hidden_bytes(forward));
}
