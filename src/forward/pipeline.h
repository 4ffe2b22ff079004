/* A model whose layers lie on one device or several. Each device runs one rank of every pass, and hands the
 * rows on through host memory. A large pass goes in microbatches, so that the devices work at the same time.
 */
#ifndef IDEM_FORWARD_PIPELINE_H
#define IDEM_FORWARD_PIPELINE_H

#include "forward/forward.h"

struct rank {
    struct backend *backend;
    idem_model model;             /* a slice */
    struct forward_limits limits; /* max_rows is that of a microbatch, and the same in all ranks */
    /* From pipeline_load on. */
    struct forward *forward;
    uint8_t *carried[2]; /* host: what it hands on, for even and odd microbatches */
    uint8_t *saturated;  /* host [rows of a pass] */
};

struct microbatch;

struct pipeline {
    struct rank ranks[IDEM_MAX_DEVICES];
    int n_ranks;
    /* With several ranks. */
    struct pool *pool; /* a thread for each */
    struct microbatch *microbatches;
    struct span *spans;
    const int32_t **sequences;
};

/* A view of some layers. It has the embedding and the vision tower only with the first layer, and the head
 * and the draft layer only with the last. */
idem_model model_slice(const idem_model *model, int first_layer, int n_layers);

/* The rank that has the head. */
static inline const struct rank *pipeline_last(const struct pipeline *pipeline) {
    return &pipeline->ranks[pipeline->n_ranks - 1];
}

/* Takes the memory of ranks that have been planned. The pipeline must not move afterwards. */
idem_status pipeline_load(struct pipeline *pipeline, idem_error *err);
void pipeline_close(struct pipeline *pipeline); /* loaded or not; it closes the back ends too */

/* As forward_pass. It may wait for the ranks, and fails if one of those did. */
idem_status pipeline_pass(struct pipeline *pipeline, const struct batch *batch,
                          const int32_t *const *sequences, int first_read_row, idem_error *err);
/* As a back end's take_saturation, once after each pass. */
void pipeline_take_saturation(struct pipeline *pipeline, int n_rows, uint8_t *flags);

#endif
