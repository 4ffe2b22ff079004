#include "forward/device_weights.h"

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
    for (int i = 0; i < count_tower_layers(model); i++)
        n_bytes += layer_vector_bytes(&model->tower->layers[i]);
    if (model->draft)
        n_bytes += layer_vector_bytes(&model->draft->layer) + layer_vector_bytes(&model->draft->ends);
    return n_bytes;
}

/* A layer before it is opened. */
static struct device_layer place_layer(const idem_model *model, struct placement placement, int index) {
    return (struct device_layer){
        .offloads_matrices = layer_is_among(model, index, placement.n_dense_layers),
        .offloads_experts = layer_is_among(model, index, placement.n_expert_layers),
    };
}

/* Lists the offloaded layers, for the caller to free, or returns NULL if memory ran out. `layers` is where
 * they will be opened, or NULL. */
static struct offload_spec *list_offloaded(const idem_model *model, struct placement placement,
                                           struct device_layer *layers, int *count) {
    struct offload_spec *specs = malloc((size_t)model->config.n_layers * sizeof *specs);
    *count = 0;
    for (int i = 0; specs && i < model->config.n_layers; i++) {
        struct device_layer layer = place_layer(model, placement, i);
        if (!layer_is_offloaded(&layer)) continue;
        specs[(*count)++] = (struct offload_spec){
            .matrix_specs = model->layers[i].matrices,
            .n_matrices = layer.offloads_matrices ? N_LAYER_MATRICES : 0,
            .experts_spec = layer.offloads_experts ? &model->layers[i].experts : NULL,
            .n_cached = layer.offloads_experts ? placement.n_cached_experts : 0,
            .matrices = layers ? layers[i].matrices : NULL,
            .experts = layers ? &layers[i].experts : NULL,
        };
    }
    return specs;
}

static size_t kept_matrix_bytes(const struct layer_weights *host, struct device_layer layer,
                                const struct backend *backend) {
    bool keeps_experts = host->experts.gate && !layer.offloads_experts;
    size_t n_bytes = keeps_experts ? backend->ops->experts_bytes(backend, &host->experts) : 0;
    for (int i = 0; i < N_LAYER_MATRICES && !layer.offloads_matrices; i++)
        if (host->matrices[i].n_parts) n_bytes += backend->ops->matrix_bytes(backend, &host->matrices[i]);
    return n_bytes;
}

static bool needs_draft_embedding(const idem_model *model) {
    return !model->embedding.n_parts && model->draft->embedding.n_parts;
}

/* The draft layer is never offloaded. */
static size_t draft_bytes(const idem_model *model, const struct backend *backend) {
    const struct draft_weights *draft = model->draft;
    if (!draft) return 0;
    return kept_matrix_bytes(&draft->layer, (struct device_layer){0}, backend) +
           kept_matrix_bytes(&draft->ends, (struct device_layer){0}, backend) +
           (needs_draft_embedding(model) ? backend->ops->matrix_bytes(backend, &draft->embedding) : 0);
}

static size_t kept_bytes(const idem_model *model, const struct backend *backend, struct placement placement) {
    size_t n_bytes = vector_bytes(model);
    if (model->embedding.n_parts) n_bytes += backend->ops->matrix_bytes(backend, &model->embedding);
    if (!model->tied && model->head.n_parts) n_bytes += backend->ops->matrix_bytes(backend, &model->head);
    for (int i = 0; i < model->config.n_layers; i++)
        n_bytes += kept_matrix_bytes(&model->layers[i], place_layer(model, placement, i), backend);
    for (int i = 0; i < count_tower_layers(model); i++)
        n_bytes += kept_matrix_bytes(&model->tower->layers[i], (struct device_layer){0}, backend);
    return n_bytes + kept_matrix_bytes(&model->final, (struct device_layer){0}, backend);
}

idem_status device_weights_measure(const idem_model *model, const struct backend *backend,
                                   struct placement placement, struct offload_bytes *bytes, idem_error *err) {
    *bytes = (struct offload_bytes){0};
    if (placement_offloads(placement)) {
        int count;
        struct offload_spec *specs = list_offloaded(model, placement, NULL, &count);
        if (!specs) return FAIL_NO_MEMORY(err, "the layers");
        *bytes = backend->ops->offload_bytes(backend, specs, count);
        free(specs);
    }
    bytes->device += kept_bytes(model, backend, placement) + draft_bytes(model, backend);
    return IDEM_OK;
}

static idem_status open_offloaded(struct device_weights *weights, const idem_model *model,
                                  struct backend *backend, struct placement placement, idem_error *err) {
    int count;
    struct offload_spec *specs = list_offloaded(model, placement, weights->layers, &count);
    if (!specs) return FAIL_NO_MEMORY(err, "the layers");
    idem_status status = backend->ops->offload_open(backend, specs, count, err);
    free(specs);
    return status;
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
    for (int i = 0; i < N_LAYER_MATRICES && !device->offloads_matrices; i++)
        if (host->matrices[i].n_parts)
            TRY(ops->matrix_open(backend, &host->matrices[i], &device->matrices[i], err));
    if (!host->experts.gate || device->offloads_experts) return IDEM_OK;
    return ops->experts_open(backend, &host->experts, &device->experts, err);
}

static void close_layer(struct device_layer *layer, struct backend *backend) {
    for (int i = 0; i < N_LAYER_MATRICES && !layer->offloads_matrices; i++)
        backend->ops->matrix_close(backend, layer->matrices[i]);
    if (layer->experts && !layer->offloads_experts) backend->ops->experts_close(backend, layer->experts);
}

static idem_status open_draft(struct device_weights *weights, const idem_model *model,
                              struct backend *backend, uint8_t **next_vector, idem_error *err) {
    TRY(open_layer(&weights->draft, &model->draft->layer, backend, next_vector, err));
    TRY(open_layer(&weights->draft_ends, &model->draft->ends, backend, next_vector, err));
    if (needs_draft_embedding(model))
        return backend->ops->matrix_open(backend, &model->draft->embedding, &weights->draft_embedding, err);
    weights->draft_embedding = weights->embedding ? weights->embedding : weights->head;
    return IDEM_OK;
}

idem_status device_weights_open(struct device_weights *weights, const idem_model *model,
                                struct backend *backend, struct placement placement, idem_error *err) {
    const struct backend_ops *ops = backend->ops;
    *weights = (struct device_weights){0};
    weights->layers =
        calloc((size_t)model->config.n_layers + (size_t)count_tower_layers(model), sizeof *weights->layers);
    if (!weights->layers) return FAIL_NO_MEMORY(err, "the layers");
    weights->n_layers = model->config.n_layers;
    weights->tower = weights->layers + weights->n_layers;
    weights->n_tower_layers = count_tower_layers(model);
    for (int i = 0; i < weights->n_layers; i++) weights->layers[i] = place_layer(model, placement, i);
    if (placement_offloads(placement)) TRY(open_offloaded(weights, model, backend, placement, err));
    TRY(ops->alloc(backend, vector_bytes(model), &weights->vectors, err));
    uint8_t *next_vector = weights->vectors;

    if (model->embedding.n_parts) TRY(ops->matrix_open(backend, &model->embedding, &weights->embedding, err));
    for (int i = 0; i < weights->n_layers; i++)
        TRY(open_layer(&weights->layers[i], &model->layers[i], backend, &next_vector, err));
    TRY(open_layer(&weights->final, &model->final, backend, &next_vector, err));
    for (int i = 0; i < weights->n_tower_layers; i++)
        TRY(open_layer(&weights->tower[i], &model->tower->layers[i], backend, &next_vector, err));
    if (!model->head.n_parts) return IDEM_OK;
    if (model->tied)
        weights->head = weights->embedding;
    else
        TRY(ops->matrix_open(backend, &model->head, &weights->head, err));
    return model->draft ? open_draft(weights, model, backend, &next_vector, err) : IDEM_OK;
}

void device_weights_close(struct device_weights *weights, struct backend *backend) {
    const struct backend_ops *ops = backend->ops;
    for (int i = 0; i < weights->n_layers + weights->n_tower_layers; i++)
        close_layer(&weights->layers[i], backend);
    close_layer(&weights->final, backend);
    close_layer(&weights->draft, backend);
    close_layer(&weights->draft_ends, backend);
    if (weights->draft_embedding != weights->embedding && weights->draft_embedding != weights->head)
        ops->matrix_close(backend, weights->draft_embedding);
    if (weights->head != weights->embedding) ops->matrix_close(backend, weights->head);
    ops->matrix_close(backend, weights->embedding);
    if (ops->offload_close) ops->offload_close(backend);
    ops->release(backend, weights->vectors);
    free(weights->layers);
}
