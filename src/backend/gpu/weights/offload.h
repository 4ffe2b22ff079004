/* Layers whose weights stay in host memory, which is pinned as far as the system allows.
 *
 * They take turns at two buffers on the card: while one layer works from its buffer, a second stream fills
 * the other for the next. A buffer holds a layer's matrices, and then those of its experts that are not
 * cached. A pass of many rows has all those experts copied. A short one lets a kernel fetch just the ones
 * that it routes to (kernels/args/expert_cache.h). Kernels cannot read a layer that is not pinned, so there
 * the host waits for the list of those experts, and copies them. */
#ifndef IDEM_BACKEND_GPU_WEIGHTS_OFFLOAD_H
#define IDEM_BACKEND_GPU_WEIGHTS_OFFLOAD_H

#include "args/expert_cache.h"
#include "backend/gpu/weights/experts.h"

enum { N_BUFFERS = 2, AT_SYNC = N_FENCES };

struct offloaded_layer {
    uint8_t *host;         /* the matrices, then every expert */
    const uint8_t *mapped; /* the same for kernels; NULL unless it is pinned */
    size_t host_bytes, matrix_bytes;
    uint8_t *buffer;
    struct matrix *matrices;
    struct experts experts; /* all zero if they are not offloaded */
    int n_slots;
    uint8_t *slots;
};

struct offload {
    struct offloaded_layer *layers;
    int n_layers;
    struct moe_shape moe; /* zero if no experts are offloaded */
    uint8_t *host;
    size_t host_bytes;
    uint8_t *device; /* one allocation, with the next two, the buffers and the slots */
    struct expert_traffic *traffic;
    struct expert_usage *usages; /* [n_layers] */
    void *stream;
    void *vacated, *filled[N_BUFFERS]; /* events */
    uint64_t n_copied_bytes;
    struct expert_totals known_totals; /* as last read */
    struct expert_totals
        *sent_totals; /* pinned: as of each fence, and AT_SYNC; NULL if no experts are offloaded */
    /* The current pass. */
    int current;                       /* the layer that has been entered, or will be next */
    bool copies_experts;               /* all that are not cached */
    struct expert_usage *known_usages; /* if so, the host's copy from its start */
};

/* offload.c */
struct offload_bytes gpu_offload_bytes(const struct backend *backend, const struct offload_spec *specs,
                                       int n_layers);
idem_status gpu_offload_open(struct backend *backend, const struct offload_spec *specs, int n_layers,
                             idem_error *err);
void gpu_offload_close(struct backend *backend);

/* offload_pass.c */
void gpu_begin_offload(struct gpu *gpu, int n_rows);
void gpu_enter_layer(struct backend *backend);
void gpu_leave_layer(struct backend *backend);
/* For the experts of the layer that has been entered: after the routing, and after the products. */
void gpu_fetch_experts(struct gpu *gpu, int n_rows);
void gpu_admit_experts(struct gpu *gpu);
/* The experts' totals ride along with each wait, so that counting needs none. `when` is a fence, or AT_SYNC.
 */
void gpu_queue_totals(struct gpu *gpu, int when);
void gpu_take_totals(struct gpu *gpu, int when);
struct offload_counts gpu_count_offload(struct backend *backend);

#endif
