/* A model whose layers lie on one device or several. Each device runs one leg of every pass, and hands the
 * rows on through host memory. A large pass goes in pieces, so that the devices work at the same time. */
#ifndef IDEM_MODEL_RELAY_H
#define IDEM_MODEL_RELAY_H

#include "model/forward.h"

struct leg {
    struct backend *backend;
    idem_model model;             /* a slice */
    struct forward_limits limits; /* max_rows is that of a piece, and the same in all legs */
    /* From relay_load on. */
    struct forward *forward;
    uint8_t *carried[2]; /* host: what it hands on, for even and odd pieces */
    uint8_t *saturated;  /* host [rows of a pass] */
};

struct piece;

struct relay {
    struct leg legs[IDEM_MAX_DEVICES];
    int n_legs;
    /* With several legs. */
    struct pool *pool; /* a thread for each */
    struct piece *pieces;
    struct span *spans;
    const int32_t **sequences;
};

/* A view of some layers. It has the embedding only with the first layer, and the head only with the last. */
idem_model model_slice(const idem_model *model, int first_layer, int n_layers);

/* The leg that has the head. */
static inline const struct leg *relay_last(const struct relay *relay) {
    return &relay->legs[relay->n_legs - 1];
}

/* Takes the memory of legs that have been planned. The relay must not move afterwards. */
idem_status relay_load(struct relay *relay, idem_error *err);
void relay_close(struct relay *relay); /* loaded or not; it closes the back ends too */

/* As forward_pass. It waits for every leg but the last, and fails if one of those did. */
idem_status relay_pass(struct relay *relay, const struct batch *batch, const int32_t *const *sequences,
                       int first_read_row, idem_error *err);
/* As a back end's take_saturation, once after each pass. */
void relay_take_saturation(struct relay *relay, int n_rows, uint8_t *flags);

#endif
