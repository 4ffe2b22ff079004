/* The legs advance in steps: in step s, leg i takes piece s - i. Each has a thread, since a transfer holds up
 * its caller, and no leg reads what another writes in the same step. The promise makes the cuts invisible. */
#include "model/relay.h"

#include <stdlib.h>
#include <string.h>

struct piece {
    struct batch batch;
    const int32_t *const *sequences;
    int first_row; /* in the pass */
};

idem_model model_slice(const idem_model *model, int first_layer, int n_layers) {
    idem_model slice = *model;
    slice.layers += first_layer;
    slice.config.n_layers = n_layers;
    slice.tied = model->tied && n_layers == model->config.n_layers;
    if (first_layer > 0) slice.embedding = (struct matrix_spec){0};
    if (first_layer + n_layers < model->config.n_layers) {
        slice.head = (struct matrix_spec){0};
        slice.final = (struct layer_weights){0};
    }
    return slice;
}

/* ---- Memory ---- */

static idem_status take_host_memory(struct relay *relay, idem_error *err) {
    const struct forward_limits *limits = &relay_last(relay)->limits;
    size_t n_pieces = (size_t)CEIL_DIV(limits->max_pass_rows, limits->max_rows);
    size_t n_spans = n_pieces + (size_t)limits->max_sequences;
    relay->pieces = malloc(n_pieces * sizeof *relay->pieces);
    relay->spans = malloc(n_spans * sizeof *relay->spans);
    relay->sequences = malloc(n_spans * sizeof *relay->sequences);
    bool taken = relay->pieces && relay->spans && relay->sequences;
    for (struct leg *leg = relay->legs; leg < relay->legs + relay->n_legs; leg++) {
        leg->saturated = malloc((size_t)limits->max_pass_rows);
        taken &= leg->saturated != NULL;
        for (size_t i = 0; i < COUNT_OF(leg->carried) && leg != relay_last(relay); i++) {
            leg->carried[i] = malloc(forward_carried_bytes(leg->forward, limits->max_rows));
            taken &= leg->carried[i] != NULL;
        }
    }
    return taken ? IDEM_OK : FAIL_NO_MEMORY(err, "the rows that pass between the devices");
}

idem_status relay_load(struct relay *relay, idem_error *err) {
    for (struct leg *leg = relay->legs; leg < relay->legs + relay->n_legs; leg++)
        TRY(forward_open(&leg->model, leg->backend, &leg->limits, &leg->forward, err));
    if (relay->n_legs == 1) return IDEM_OK;
    TRY(take_host_memory(relay, err));
    return pool_open(relay->n_legs, &relay->pool, err);
}

void relay_close(struct relay *relay) {
    pool_close(relay->pool);
    for (struct leg *leg = relay->legs; leg < relay->legs + relay->n_legs; leg++) {
        forward_close(leg->forward);
        backend_close(leg->backend);
        free(leg->carried[0]);
        free(leg->carried[1]);
        free(leg->saturated);
    }
    free(relay->sequences);
    free(relay->spans);
    free(relay->pieces);
    *relay = (struct relay){0};
}

/* ---- A pass ---- */

/* The fewest pieces, as even as whole pages allow. Returns how many. */
static int cut_pieces(struct relay *relay, const struct batch *batch, const int32_t *const *sequences) {
    int max_rows = relay->legs[0].limits.max_rows, n_pieces = 0, n_spans = 0;
    int even = CEIL_DIV(batch->n_rows, CEIL_DIV(batch->n_rows, max_rows));
    int size = MIN(ROUND_UP(even, PAGE_TOKENS), max_rows);
    struct piece *piece = NULL;
    for (int i = 0; i < batch->n_spans; i++) {
        for (struct span rest = batch->spans[i]; rest.n_rows > 0; n_spans++) {
            if (!piece || piece->batch.n_rows == size) {
                piece = &relay->pieces[n_pieces++];
                *piece = (struct piece){{0, 0, batch->tokens + rest.first_row, relay->spans + n_spans},
                                        relay->sequences + n_spans,
                                        rest.first_row};
            }
            int n_rows = MIN(rest.n_rows, size - piece->batch.n_rows);
            relay->spans[n_spans] =
                (struct span){piece->batch.n_rows, n_rows, rest.position, rest.slot, rest.pages};
            relay->sequences[n_spans] = sequences[i];
            piece->batch.n_rows += n_rows;
            piece->batch.n_spans++;
            rest.first_row += n_rows;
            rest.position += n_rows;
            rest.n_rows -= n_rows;
        }
    }
    return n_pieces;
}

struct step {
    struct relay *relay;
    int number, first_leg, first_read_row;
};

static void run_leg(void *context, int index, int thread) {
    (void)thread;
    const struct step *step = context;
    struct relay *relay = step->relay;
    struct leg *leg = &relay->legs[step->first_leg + index];
    int number = step->number - step->first_leg - index;
    const struct piece *piece = &relay->pieces[number];
    int n_rows = piece->batch.n_rows, first_read_row = step->first_read_row - piece->first_row;
    if (leg > relay->legs) forward_receive(leg->forward, n_rows, leg[-1].carried[number % 2]);
    forward_pass(leg->forward, &piece->batch, piece->sequences, MIN(MAX(first_read_row, 0), n_rows - 1));
    if (leg != relay_last(relay))
        forward_send(leg->forward, n_rows, leg->carried[number % 2]);
    else if (first_read_row < n_rows)
        forward_keep(leg->forward, piece->first_row, n_rows);
    if (backend_saturates(leg->backend))
        leg->backend->ops->take_saturation(leg->backend, n_rows, leg->saturated + piece->first_row);
    backend_mark(leg->backend, NULL);
}

idem_status relay_pass(struct relay *relay, const struct batch *batch, const int32_t *const *sequences,
                       int first_read_row, idem_error *err) {
    if (relay->n_legs == 1) {
        forward_pass(relay->legs[0].forward, batch, sequences, first_read_row);
        return IDEM_OK;
    }
    int n_pieces = cut_pieces(relay, batch, sequences);
    for (int number = 0; number < n_pieces + relay->n_legs - 1; number++) {
        struct step step = {relay, number, MAX(number - n_pieces + 1, 0), first_read_row};
        pool_run(relay->pool, run_leg, &step, MIN(number + 1, relay->n_legs) - step.first_leg);
    }
    for (const struct leg *leg = relay->legs; leg != relay_last(relay); leg++)
        TRY(leg->backend->ops->sync(leg->backend, err));
    return IDEM_OK;
}

void relay_take_saturation(struct relay *relay, int n_rows, uint8_t *flags) {
    if (relay->n_legs == 1) {
        relay->legs[0].backend->ops->take_saturation(relay->legs[0].backend, n_rows, flags);
        return;
    }
    memset(flags, 0, (size_t)n_rows);
    for (const struct leg *leg = relay->legs; leg < relay->legs + relay->n_legs; leg++)
        for (int row = 0; row < n_rows; row++) flags[row] |= leg->saturated[row];
}
