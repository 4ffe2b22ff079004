/* The ranks advance in steps: in step s, rank i takes microbatch s - i. Each has a thread, since a transfer
 * holds up its caller, and no rank reads what another writes in the same step. The promise makes the cuts
 * invisible. */
#include "forward/pipeline.h"

#include <stdlib.h>
#include <string.h>

struct microbatch {
    struct batch batch;
    const int32_t *const *sequences;
    int first_row; /* in the pass */
};

idem_model model_slice(const idem_model *model, int first_layer, int n_layers) {
    idem_model slice = *model;
    slice.layers += first_layer;
    slice.config.n_layers = n_layers;
    slice.tied = model->tied && n_layers == model->config.n_layers;
    if (first_layer > 0) {
        slice.embedding = (struct matrix_spec){0};
        slice.tower = NULL;
    }
    if (first_layer + n_layers < model->config.n_layers) {
        slice.head = (struct matrix_spec){0};
        slice.final = (struct layer_weights){0};
        slice.draft = NULL;
    }
    return slice;
}

/* ---- Memory ---- */

static idem_status take_host_memory(struct pipeline *pipeline, idem_error *err) {
    const struct forward_limits *limits = &pipeline_last(pipeline)->limits;
    size_t n_microbatches = 2 * (size_t)CEIL_DIV(limits->max_pass_rows, limits->max_rows);
    size_t n_spans = n_microbatches + (size_t)limits->max_sequences;
    pipeline->microbatches = malloc(n_microbatches * sizeof *pipeline->microbatches);
    pipeline->spans = malloc(n_spans * sizeof *pipeline->spans);
    pipeline->sequences = malloc(n_spans * sizeof *pipeline->sequences);
    bool taken = pipeline->microbatches && pipeline->spans && pipeline->sequences;
    for (struct rank *rank = pipeline->ranks; rank < pipeline->ranks + pipeline->n_ranks; rank++) {
        rank->saturated = malloc((size_t)limits->max_pass_rows);
        taken &= rank->saturated != NULL;
        for (size_t i = 0; i < COUNT_OF(rank->carried) && rank != pipeline_last(pipeline); i++) {
            rank->carried[i] = malloc(forward_carried_bytes(rank->forward, limits->max_rows));
            taken &= rank->carried[i] != NULL;
        }
    }
    return taken ? IDEM_OK : FAIL_NO_MEMORY(err, "the rows that pass between the devices");
}

idem_status pipeline_load(struct pipeline *pipeline, idem_error *err) {
    for (struct rank *rank = pipeline->ranks; rank < pipeline->ranks + pipeline->n_ranks; rank++) {
        idem_status status = forward_open(&rank->model, rank->backend, &rank->limits, &rank->forward, err);
        TRY(model_check_files(&rank->model, err));
        TRY(status);
    }
    if (pipeline->n_ranks == 1) return IDEM_OK;
    TRY(take_host_memory(pipeline, err));
    return pool_open(pipeline->n_ranks, &pipeline->pool, err);
}

void pipeline_close(struct pipeline *pipeline) {
    pool_close(pipeline->pool);
    for (struct rank *rank = pipeline->ranks; rank < pipeline->ranks + pipeline->n_ranks; rank++) {
        forward_close(rank->forward);
        backend_close(rank->backend);
        free(rank->carried[0]);
        free(rank->carried[1]);
        free(rank->saturated);
    }
    free(pipeline->sequences);
    free(pipeline->spans);
    free(pipeline->microbatches);
    *pipeline = (struct pipeline){0};
}

/* ---- A pass ---- */

/* The fewest microbatches, as even as whole pages allow. A tentative span stays whole, which at worst doubles
 * their number. Returns that. */
static int cut_microbatches(struct pipeline *pipeline, const struct batch *batch,
                            const int32_t *const *sequences) {
    int max_rows = pipeline->ranks[0].limits.max_rows, n_microbatches = 0, n_spans = 0;
    int even = CEIL_DIV(batch->n_rows, CEIL_DIV(batch->n_rows, max_rows));
    int size = MIN(ROUND_UP(even, PAGE_TOKENS), max_rows);
    struct microbatch *microbatch = NULL;
    for (int i = 0; i < batch->n_spans; i++) {
        for (struct span rest = batch->spans[i]; rest.n_rows > 0; n_spans++) {
            if (!microbatch || microbatch->batch.n_rows + (rest.is_tentative ? rest.n_rows : 1) > size) {
                microbatch = &pipeline->microbatches[n_microbatches++];
                *microbatch = (struct microbatch){
                    {.tokens = batch->tokens + rest.first_row, .spans = pipeline->spans + n_spans},
                    pipeline->sequences + n_spans,
                    rest.first_row};
            }
            int n_rows = MIN(rest.n_rows, size - microbatch->batch.n_rows);
            pipeline->spans[n_spans] = rest;
            pipeline->spans[n_spans].first_row = microbatch->batch.n_rows;
            pipeline->spans[n_spans].n_rows = n_rows;
            pipeline->sequences[n_spans] = sequences[i];
            microbatch->batch.n_rows += n_rows;
            microbatch->batch.n_spans++;
            rest.first_row += n_rows;
            rest.position += n_rows;
            rest.n_rows -= n_rows;
        }
    }
    return n_microbatches;
}

struct step {
    struct pipeline *pipeline;
    int number, first_rank, first_read_row;
};

static void run_rank(void *context, int index, int thread) {
    (void)thread;
    const struct step *step = context;
    struct pipeline *pipeline = step->pipeline;
    struct rank *rank = &pipeline->ranks[step->first_rank + index];
    int number = step->number - step->first_rank - index;
    const struct microbatch *microbatch = &pipeline->microbatches[number];
    int n_rows = microbatch->batch.n_rows, first_read_row = step->first_read_row - microbatch->first_row;
    if (rank > pipeline->ranks) forward_receive(rank->forward, n_rows, rank[-1].carried[number % 2]);
    forward_pass(rank->forward, &microbatch->batch, microbatch->sequences,
                 MIN(MAX(first_read_row, 0), n_rows - 1));
    if (rank != pipeline_last(pipeline))
        forward_send(rank->forward, n_rows, rank->carried[number % 2]);
    else if (first_read_row < n_rows)
        forward_keep(rank->forward, microbatch->first_row, n_rows);
    if (backend_saturates(rank->backend))
        rank->backend->ops->take_saturation(rank->backend, n_rows, rank->saturated + microbatch->first_row);
    backend_mark(rank->backend, NULL);
}

idem_status pipeline_pass(struct pipeline *pipeline, const struct batch *batch,
                          const int32_t *const *sequences, int first_read_row, idem_error *err) {
    if (pipeline->n_ranks == 1) {
        forward_pass(pipeline->ranks[0].forward, batch, sequences, first_read_row);
        return IDEM_OK;
    }
    int n_microbatches = cut_microbatches(pipeline, batch, sequences);
    for (int number = 0; number < n_microbatches + pipeline->n_ranks - 1; number++) {
        struct step step = {pipeline, number, MAX(number - n_microbatches + 1, 0), first_read_row};
        pool_run(pipeline->pool, run_rank, &step, MIN(number + 1, pipeline->n_ranks) - step.first_rank);
    }
    for (const struct rank *rank = pipeline->ranks; rank <= pipeline_last(pipeline); rank++)
        if (rank != pipeline_last(pipeline) || backend_saturates(rank->backend))
            TRY(rank->backend->ops->sync(rank->backend, err));
    return IDEM_OK;
}

void pipeline_take_saturation(struct pipeline *pipeline, int n_rows, uint8_t *flags) {
    if (pipeline->n_ranks == 1) {
        pipeline->ranks[0].backend->ops->take_saturation(pipeline->ranks[0].backend, n_rows, flags);
        return;
    }
    memset(flags, 0, (size_t)n_rows);
    for (const struct rank *rank = pipeline->ranks; rank < pipeline->ranks + pipeline->n_ranks; rank++)
        for (int row = 0; row < n_rows; row++) flags[row] |= rank->saturated[row];
}
