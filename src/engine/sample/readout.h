/* The end of a pass: the output head for the rows that are read, tile by tile, into logprobs and new tokens,
 * and a look at the last row of each span that has no logits, to show whether it is finite.
 *
 * A readout goes through begin, queue and collect. Between the last two the device works, and the next pass
 * may be queued with a readout of its own. */
#ifndef IDEM_ENGINE_SAMPLE_READOUT_H
#define IDEM_ENGINE_SAMPLE_READOUT_H

#include "engine/sample/tile.h"
#include "engine/scheduler.h"
#include "forward/pipeline.h"

struct readout {
    const idem_model *model;
    struct pipeline *pipeline;
    struct backend *backend; /* this and the next: of its last rank */
    struct forward *forward;
    int fence;

    const struct pass *pass;
    int next_parked, next_span, next_row; /* the first read that is in no tile yet */
    struct tile tile;
    bool is_listed, is_queued;
    struct read *looks; /* [n_looks]: the rows that are fetched as the head would take them */
    int n_looks;

    /* Pinned, for the device's results. */
    struct logit_summary *summaries; /* of the tile */
    uint8_t *hidden;                 /* activations: a row for each look */
    uint8_t *saturated;              /* [rows of a pass] */
    /* One row at a time. */
    float *logits; /* [n_vocab] */
    float *values; /* [hidden_size] */

    uint64_t n_generated;
};

/* Close it after a failure too, and before the pipeline. */
idem_status readout_open(struct readout *readout, const idem_model *model, struct pipeline *pipeline,
                         const struct forward_limits *limits, int fence, idem_error *err);
void readout_close(struct readout *readout);

/* Precedes pipeline_pass, and returns its first_read_row. If the pass's draws need neither a mask nor the
 * tokens of the pass before, their lists go to the device now, and is_listed is set: the readout may then be
 * queued before that of the pass before is collected. */
int readout_begin(struct readout *readout, const struct pass *pass);
/* Follows pipeline_pass. It waits for every tile but the last. Fails only if the device did, as does
 * collecting. */
idem_status readout_queue(struct readout *readout, idem_error *err);
/* Once it is queued: will the device hold a drawn token for each row of the pass, in order? */
bool readout_draws_every_row(const struct readout *readout);
/* Waits for the device, and gives the jobs their results. */
idem_status readout_collect(struct readout *readout, idem_error *err);

#endif
