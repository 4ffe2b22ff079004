/* A model's weights on a device. */
#ifndef IDEM_FORWARD_DEVICE_WEIGHTS_H
#define IDEM_FORWARD_DEVICE_WEIGHTS_H

#include "forward/placement.h"

/* As struct layer_weights, with device pointers. */
struct device_layer {
    const float *vectors[N_LAYER_VECTORS];
    struct matrix *matrices[N_LAYER_MATRICES];
    struct experts *experts;
    bool offloads_matrices, offloads_experts;
};

struct device_weights {
    struct device_layer *layers, final;
    int n_layers;
    struct matrix *embedding, *head; /* one matrix in a tied model */
    struct device_layer draft, draft_ends;
    struct matrix *draft_embedding; /* one of those two, unless a slice has neither */
    struct device_layer *tower;     /* as in struct tower */
    int n_tower_layers;
    void *vectors; /* the allocation that holds every vector */
};

static inline int count_tower_layers(const idem_model *model) {
    return model->tower ? model->tower->n_layers + 1 : 0;
}

static inline bool layer_is_offloaded(const struct device_layer *layer) {
    return layer->offloads_matrices || layer->offloads_experts;
}

idem_status device_weights_measure(const idem_model *model, const struct backend *backend,
                                   struct placement placement, struct offload_bytes *bytes, idem_error *err);
/* Close them after a failure too. */
idem_status device_weights_open(struct device_weights *weights, const idem_model *model,
                                struct backend *backend, struct placement placement, idem_error *err);
void device_weights_close(struct device_weights *weights, struct backend *backend);

#endif
