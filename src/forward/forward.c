/* A pass from the embedding to the last norm, and the output head. */
#include "forward/state.h"

static void embed(struct forward *forward, int n_rows) {
    struct backend *backend = forward->backend;
    bool has_streams = forward->model->config.hc.width;
    float *x = array(forward, has_streams ? WIDE : RESIDUAL);
    backend->ops->embed(backend, forward->weights.embedding, x);
    if (has_streams) backend->ops->hc_spread(backend, x, n_rows, array(forward, RESIDUAL));
}

void forward_pass(struct forward *forward, const struct batch *batch, const int32_t *const *sequences,
                  int first_read_row) {
    struct backend *backend = forward->backend;
    const idem_model *model = forward->model;
    int n_layers = model->config.n_layers;
    struct row_range all = {0, batch->n_rows}, read = {first_read_row, batch->n_rows - first_read_row};
    for (int i = 0; i < batch->n_spans; i++)
        rope_reach(&forward->rope, backend, batch->spans[i].position + batch->spans[i].n_rows);
    for (int i = 0; i < n_layers; i++) {
        if (!model->layers[i].ngrams) continue;
        backend_mark(backend, "ngram rows");
        ngram_prefetch(&model->config.ngrams, model->layers[i].ngrams, batch, sequences, backend->pool);
    }

    backend_mark(backend, "embed");
    backend->ops->begin_pass(backend, batch);
    if (forward->weights.embedding) embed(forward, batch->n_rows);
    if (!forward->weights.head) read = all;
    for (int i = 0; i < n_layers; i++)
        forward_layer(forward, i, batch, sequences, i + 1 < n_layers ? all : read);
    if (forward->weights.head) forward_finish(forward, read);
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

static void gather(struct forward *forward, const int *rows, int n_rows) {
    struct backend *backend = forward->backend;
    size_t row_bytes = activation_row_bytes(backend, forward->model->config.hidden_size);
    uint8_t *to = array(forward, GATHERED);
    const uint8_t *from = array(forward, forward->layout.head_input);
    backend_mark(backend, "gather");
    for (int first = 0, end; first < n_rows; first = end) {
        end = first + 1;
        while (end < n_rows && rows[end] == rows[end - 1] + 1) end++;
        backend->ops->copy(backend, to + first * row_bytes, from + rows[first] * row_bytes,
                           (end - first) * row_bytes);
    }
}

const float *forward_logits(struct forward *forward, const int *rows, int n_rows) {
    gather(forward, rows, n_rows);
    backend_mark(forward->backend, "head");
    forward->backend->ops->matmul(forward->backend, forward->weights.head, array(forward, GATHERED), n_rows,
                                  array(forward, LOGITS), true);
    return array(forward, LOGITS);
}

void forward_hidden(struct forward *forward, const int *rows, int n_rows, void *host) {
    struct backend *backend = forward->backend;
    size_t row_bytes = activation_row_bytes(backend, forward->model->config.hidden_size);
    gather(forward, rows, n_rows);
    backend->ops->download(backend, host, array(forward, GATHERED), (size_t)n_rows * row_bytes);
}
