/* Which of a model's weights stay in host memory, to be offloaded to a device that has no room for them. */
#ifndef IDEM_FORWARD_PLACEMENT_H
#define IDEM_FORWARD_PLACEMENT_H

#include "model/model.h"

/* All zero keeps everything on the device. */
struct placement {
    int n_expert_layers;  /* whose experts are offloaded */
    int n_cached_experts; /* of each of those */
    int n_dense_layers;   /* whose other matrices are offloaded */
};

static inline bool placement_offloads(struct placement placement) {
    return placement.n_expert_layers || placement.n_dense_layers;
}

/* Is this layer one of n_chosen? They are spread evenly, so that the others compute while they are copied. */
static inline bool layer_is_among(const idem_model *model, int layer, int n_chosen) {
    return (layer + 1) * n_chosen / model->config.n_layers > layer * n_chosen / model->config.n_layers;
}

/* The placement that streams least and takes at most room.device. If there is none, the one that takes the
 * least of the device. Neither takes more than room.host. */
idem_status placement_choose(const idem_model *model, const struct backend *backend,
                             struct offload_bytes room, struct placement *out, idem_error *err);

#endif
