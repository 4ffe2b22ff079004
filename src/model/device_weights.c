#include "model/device_weights.h"

#include <stdlib.h>

/* Vectors lie end to end in one allocation. */
static size_t padded_bytes(struct vector vector) {
    return ROUND_UP((size_t)vector.n_values * sizeof(float), 256);
}

static size_t layer_vector_bytes(const struct layer_weights *layer) {
    size_t n_bytes = 0;
    for (int i = 0; i < N_LAYER_VECTORS; i++) n_bytes += padded_bytes(layer->vectors[i]);
    return n_bytes;
}

static size_t vector_bytes(const idem_model *model) {
    size_t n_bytes = layer_vector_bytes(&model->final);
    for (int i = 0; i < model->config.n_layers; i++) n_bytes += layer_vector_bytes(&model->layers[i]);
    return n_bytes;
}

static size_t layer_matrix_bytes(const struct layer_weights *layer, const struct backend *backend) {
    size_t n_bytes = layer->experts.gate ? backend->ops->experts_bytes(backend, &layer->experts) : 0;
    for (int i = 0; i < N_LAYER_MATRICES; i++)
        if (layer->matrices[i].n_parts) n_bytes += backend->ops->matrix_bytes(backend, &layer->matrices[i]);
    return n_bytes;
}

size_t device_weights_bytes(const idem_model *model, const struct backend *backend) {
    size_t n_bytes = vector_bytes(model) + backend->ops->matrix_bytes(backend, &model->embedding);
    if (!model->tied) n_bytes += backend->ops->matrix_bytes(backend, &model->head);
    for (int i = 0; i < model->config.n_layers; i++)
        n_bytes += layer_matrix_bytes(&model->layers[i], backend);
    return n_bytes + layer_matrix_bytes(&model->final, backend);
}

/* Puts the vectors at *next_vector, and moves that on. */
static idem_status open_layer(struct device_layer *device, const struct layer_weights *host,
                              struct backend *backend, uint8_t **next_vector, idem_error *err) {
    const struct backend_ops *ops = backend->ops;
    for (int i = 0; i < N_LAYER_VECTORS; i++) {
        struct vector vector = host->vectors[i];
        if (!vector.values) continue;
        ops->upload(backend, *next_vector, vector.values, (size_t)vector.n_values * sizeof(float));
        device->vectors[i] = (const float *)*next_vector;
        *next_vector += padded_bytes(vector);
    }
    for (int i = 0; i < N_LAYER_MATRICES; i++)
        if (host->matrices[i].n_parts)
            TRY(ops->matrix_open(backend, &host->matrices[i], &device->matrices[i], err));
    return host->experts.gate ? ops->experts_open(backend, &host->experts, &device->experts, err) : IDEM_OK;
}

static void close_layer(struct device_layer *layer, struct backend *backend) {
    for (int i = 0; i < N_LAYER_MATRICES; i++) backend->ops->matrix_close(backend, layer->matrices[i]);
    if (layer->experts) backend->ops->experts_close(backend, layer->experts);
}

idem_status device_weights_open(struct device_weights *weights, const idem_model *model,
                                struct backend *backend, idem_error *err) {
    const struct backend_ops *ops = backend->ops;
    *weights = (struct device_weights){0};
    weights->layers = calloc((size_t)model->config.n_layers, sizeof *weights->layers);
    if (!weights->layers) return FAIL_NO_MEMORY(err, "the layers");
    weights->n_layers = model->config.n_layers;
    TRY(ops->alloc(backend, vector_bytes(model), &weights->vectors, err));
    uint8_t *next_vector = weights->vectors;

    TRY(ops->matrix_open(backend, &model->embedding, &weights->embedding, err));
    for (int i = 0; i < weights->n_layers; i++)
        TRY(open_layer(&weights->layers[i], &model->layers[i], backend, &next_vector, err));
    TRY(open_layer(&weights->final, &model->final, backend, &next_vector, err));
    if (!model->tied) return ops->matrix_open(backend, &model->head, &weights->head, err);
    weights->head = weights->embedding;
    return IDEM_OK;
}

void device_weights_close(struct device_weights *weights, struct backend *backend) {
    const struct backend_ops *ops = backend->ops;
    for (int i = 0; i < weights->n_layers; i++) close_layer(&weights->layers[i], backend);
    close_layer(&weights->final, backend);
    if (weights->head != weights->embedding) ops->matrix_close(backend, weights->head);
    ops->matrix_close(backend, weights->embedding);
    ops->release(backend, weights->vectors);
    free(weights->layers);
}
