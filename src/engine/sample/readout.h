/* The end of a pass: the output head for the rows that are read, tile by tile, into logprobs and new tokens,
 * and a look at the last row of each span that has no logits to show whether it is finite. */
#ifndef IDEM_ENGINE_SAMPLE_READOUT_H
#define IDEM_ENGINE_SAMPLE_READOUT_H

#include "engine/scheduler.h"
#include "forward/pipeline.h"

struct read {
    idem_job *job;
    size_t position; /* of the token that the row predicts */
};

struct readout {
    const idem_model *model;
    struct pipeline *pipeline;
    struct backend *backend; /* this and the next: of its last rank */
    struct forward *forward;
    /* The tile being gathered: each array is [max_rows]. */
    int n_rows, max_rows, n_top;
    struct read *reads;
    int *rows;
    int32_t *targets;
    struct logit_summary *summaries;
    uint8_t *hidden; /* of activation rows */
    /* One row at a time. */
    float *logits, *biased; /* [n_vocab] */
    uint32_t *mask;
    float *values; /* [hidden_size] */
    struct sampler_scratch scratch;

    uint8_t *saturated; /* [rows of a pass] */
    uint64_t n_generated;
};

/* Close it after a failure too. */
idem_status readout_open(struct readout *readout, const idem_model *model, struct pipeline *pipeline,
                         const struct forward_limits *limits, idem_error *err);
void readout_close(struct readout *readout);
/* No row of the pass before this one will be read. */
int readout_first_row(const struct readout *readout, const struct pass *pass);
/* Follows pipeline_pass, and waits for the device. Fails only if the device did. */
idem_status readout_run(struct readout *readout, const struct pass *pass, idem_error *err);

#endif
