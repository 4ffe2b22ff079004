/* Experts give way before any dense matrix does, since a token needs one in dozens of them. */
#include "forward/placement.h"

#include "forward/device_weights.h"

/* A cached expert keeps its copy on the host. So where the host is short of memory, some layers stay on the
 * device whole, and need none. */
static idem_status count_expert_layers(const idem_model *model, const struct backend *backend,
                                       size_t host_room, int *n_layers, idem_error *err) {
    for (*n_layers = model->config.moe.n_experts ? model->config.n_layers : 0; *n_layers > 0; --*n_layers) {
        struct offload_bytes bytes;
        TRY(device_weights_measure(model, backend, (struct placement){*n_layers, 0, 0}, &bytes, err));
        if (bytes.host <= host_room) break;
    }
    return IDEM_OK;
}

/* Streams a little more. False if nothing is left. */
static bool give_way(const idem_model *model, struct placement *placement) {
    if (placement->n_cached_experts)
        placement->n_cached_experts--;
    else
        placement->n_dense_layers++;
    return placement->n_dense_layers <= model->config.n_layers;
}

/* The buffers cost more than the first steps save, so the steps are tried in turn. */
idem_status placement_choose(const idem_model *model, const struct backend *backend,
                             struct offload_bytes room, struct placement *out, idem_error *err) {
    struct offload_bytes least;
    struct placement next = *out = (struct placement){0};
    TRY(device_weights_measure(model, backend, next, &least, err));
    if (!backend->ops->offload_open) return IDEM_OK;
    TRY(count_expert_layers(model, backend, room.host, &next.n_expert_layers, err));
    if (next.n_expert_layers) next.n_cached_experts = model->config.moe.n_experts;
    while (least.device > room.device && give_way(model, &next)) {
        struct offload_bytes bytes;
        TRY(device_weights_measure(model, backend, next, &bytes, err));
        if (bytes.host > room.host) break;
        if (bytes.device >= least.device) continue;
        least = bytes;
        *out = next;
    }
    return IDEM_OK;
}
