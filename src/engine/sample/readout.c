#include "engine/sample/readout.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/sample/mask.h"

idem_status readout_open(struct readout *readout, const idem_model *model, struct pipeline *pipeline,
                         const struct forward_limits *limits, idem_error *err) {
    struct backend *backend = pipeline_last(pipeline)->backend;
    size_t n_rows = (size_t)limits->max_logit_rows, n_vocab = (size_t)model->config.n_vocab;
    *readout = (struct readout){
        .model = model,
        .pipeline = pipeline,
        .backend = backend,
        .forward = pipeline_last(pipeline)->forward,
        .max_rows = limits->max_logit_rows,
        .reads = malloc(n_rows * sizeof *readout->reads),
        .rows = malloc(n_rows * sizeof *readout->rows),
        .targets = malloc(n_rows * sizeof *readout->targets),
        .summaries = malloc(n_rows * sizeof *readout->summaries),
        .hidden = malloc(n_rows * activation_row_bytes(backend, model->config.hidden_size)),
        .logits = malloc(n_vocab * sizeof(float)),
        .biased = malloc(n_vocab * sizeof(float)),
        .mask = malloc(mask_words(model->config.n_vocab) * sizeof(uint32_t)),
        .values = malloc((size_t)model->config.hidden_size * sizeof(float)),
        .scratch = {malloc(n_vocab * sizeof(struct candidate)),
                    malloc(ROUND_UP(n_vocab, SAMPLER_BLOCK) * sizeof(float))},
        .saturated = malloc((size_t)limits->max_rows),
    };
    if (!readout->reads || !readout->rows || !readout->targets || !readout->summaries || !readout->hidden ||
        !readout->logits || !readout->biased || !readout->mask || !readout->values ||
        !readout->scratch.candidates || !readout->scratch.weights || !readout->saturated)
        return FAIL_NO_MEMORY(err, "the logits");
    return IDEM_OK;
}

void readout_close(struct readout *readout) {
    free(readout->reads);
    free(readout->rows);
    free(readout->targets);
    free(readout->summaries);
    free(readout->hidden);
    free(readout->logits);
    free(readout->biased);
    free(readout->mask);
    free(readout->values);
    free(readout->scratch.candidates);
    free(readout->scratch.weights);
    free(readout->saturated);
}

static idem_status wait_for_device(struct backend *backend, idem_error *err) {
    backend_mark(backend, NULL);
    return backend->ops->sync(backend, err);
}

static void fail_not_finite(const struct readout *readout, const struct read *read) {
    idem_error cause;
    error_set(&cause, IDEM_ERR_NOT_FINITE,
              "the logits that predict position %zu are not finite (NaN or infinity): the weights are "
              "damaged, or the model overflows in %s math",
              read->position, math_name(readout->backend->math));
    job_fail(read->job, &cause);
}

/* ---- Drawing a token ---- */

/* Fetches the first n_ids logits of a device row into readout->logits. */
static idem_status fetch(struct readout *readout, const float *logits, int n_ids, idem_error *err) {
    backend_mark(readout->backend, "download");
    readout->backend->ops->download(readout->backend, readout->logits, logits, (size_t)n_ids * sizeof(float));
    return wait_for_device(readout->backend, err);
}

/* How long a list of the best tokens should serve the job's sampler; 0 if none can. */
static int wanted_top(const struct readout *readout, const idem_job *job) {
    int top_k = job->sampler.top_k, most = MIN(IDEM_MAX_TOP, readout->model->config.n_vocab);
    if (top_k == 0 || top_k > most || job->biases.repetition != 1 || job->request.min_tokens) return 0;
    return MIN(top_k + job->biases.count, most);
}

/* The summary ranks tokens as the sampler does, so its list is enough if it is sure to hold the best top_k
 * once the padding is left out and the biases are added. The token has its unbiased logit. */
static bool draw_from_summary(const struct readout *readout, const struct read *read,
                              const struct logit_summary *summary, struct candidate *token) {
    const idem_job *job = read->job;
    if (!wanted_top(readout, job)) return false;
    struct candidate candidates[IDEM_MAX_TOP], last = {0};
    int n_ids = model_sampled_ids(readout->model), count = 0;
    for (int i = 0; i < readout->n_top; i++) {
        last = (struct candidate){summary->top_ids[i], summary->top_logits[i], 0};
        if (last.id < n_ids) candidates[count++] = last;
    }
    if (biases_apply_to_best(&job->biases, candidates, count, last) < job->sampler.top_k) return false;
    token->id = sampler_draw_best(&job->sampler, read->position, candidates, count);
    for (int i = 0; i < readout->n_top; i++)
        if (summary->top_ids[i] == token->id) token->logit = summary->top_logits[i];
    return true;
}

static idem_status draw_from_row(struct readout *readout, const struct read *read, const float *logits,
                                 const uint32_t *mask, struct candidate *token, idem_error *err) {
    const idem_job *job = read->job;
    int n_ids = model_sampled_ids(readout->model);
    TRY(fetch(readout, logits, n_ids, err));
    const float *row = readout->logits;
    if (job->biases.count || mask) {
        row = memcpy(readout->biased, row, (size_t)n_ids * sizeof *row);
        biases_apply_to_row(&job->biases, mask_bans_stops(job, readout->model, mask), readout->biased, n_ids);
        for (int id = 0; id < n_ids && mask; id++)
            if (!(mask[id / 32] >> id % 32 & 1)) readout->biased[id] = -INFINITY;
    }
    token->id = sampler_draw_row(&job->sampler, read->position, row, n_ids, &readout->scratch);
    token->logit = readout->logits[token->id];
    return IDEM_OK;
}

/* ---- Rows with logits ---- */

static idem_status deliver(struct readout *readout, const struct read *read,
                           const struct logit_summary *summary, const float *logits, idem_error *err) {
    idem_job *job = read->job;
    if (job->result.finish) return IDEM_OK;
    if (!isfinite(summary->sum)) {
        fail_not_finite(readout, read);
        return IDEM_OK;
    }
    job->last_finite = read->position;
    if (read->position == job->result.n_prompt && job->request.n_last_ids)
        job->result.last_logits = job->last_logits;
    if (read->position == job->max_length) return IDEM_OK;
    job->next_read = (int)read->position + 1;
    if (job->request.on_logits) {
        TRY(fetch(readout, logits, readout->model->config.n_vocab, err));
        job->request.on_logits(job->request.user, read->position, readout->logits);
    }
    if (read->position < job->result.n_prompt) {
        job_record(job, read->position, summary->target_logit, summary);
        return IDEM_OK;
    }
    struct candidate token = {0};
    idem_mask_kind kind = IDEM_MASK_NOT_READY;
    while (kind == IDEM_MASK_NOT_READY) {
        idem_error cause;
        if (mask_ask(job, readout->model, readout->mask, &kind, &cause) == IDEM_OK) continue;
        job_fail(job, &cause);
        return IDEM_OK;
    }
    const uint32_t *mask = kind == IDEM_MASK_BITS ? readout->mask : NULL;
    if (mask || !draw_from_summary(readout, read, summary, &token))
        TRY(draw_from_row(readout, read, logits, mask, &token, err));
    job_record(job, read->position, token.logit, summary);
    job_append(job, readout->model, token.id);
    readout->n_generated++;
    return IDEM_OK;
}

/* A row's target in round 0 is its prompt's next token, or at the prompt's end the first of its last_ids.
 * Later rounds pick the other last_ids out of the same logits, for all the tile's jobs at once. */
static int32_t target_of(const struct read *read, size_t round) {
    const idem_job *job = read->job;
    if (read->position < job->result.n_prompt) return round == 0 ? job->ids[read->position] : -1;
    return read->position == job->result.n_prompt && round < job->request.n_last_ids ? job->last_ids[round]
                                                                                     : -1;
}

static idem_status summarize(struct readout *readout, const float *logits, size_t round, idem_error *err) {
    struct backend *backend = readout->backend;
    for (int i = 0; i < readout->n_rows; i++) readout->targets[i] = target_of(&readout->reads[i], round);
    backend_mark(backend, "softmax");
    backend->ops->summarize(backend, logits, readout->n_rows, readout->model->config.n_vocab,
                            readout->targets, round == 0 ? readout->n_top : 0, readout->summaries);
    TRY(wait_for_device(backend, err));
    for (int i = 0; i < readout->n_rows; i++) {
        const struct read *read = &readout->reads[i];
        if (read->position == read->job->result.n_prompt && readout->targets[i] >= 0)
            read->job->last_logits[round] = readout->summaries[i].target_logit;
    }
    return IDEM_OK;
}

static idem_status run_tile(struct readout *readout, idem_error *err) {
    const float *logits = forward_logits(readout->forward, readout->rows, readout->n_rows);
    size_t n_rounds = 1, stride = (size_t)row_stride(readout->model->config.n_vocab);
    for (int i = 0; i < readout->n_rows; i++)
        while (target_of(&readout->reads[i], n_rounds) >= 0) n_rounds++;
    while (n_rounds--) TRY(summarize(readout, logits, n_rounds, err));
    TRY(model_check_files(readout->model, err));
    for (int i = 0; i < readout->n_rows; i++)
        TRY(deliver(readout, &readout->reads[i], &readout->summaries[i], logits + (size_t)i * stride, err));
    readout->n_rows = readout->n_top = 0;
    return IDEM_OK;
}

static void add_row(struct readout *readout, idem_job *job, int row, size_t position) {
    readout->reads[readout->n_rows] = (struct read){job, position};
    readout->rows[readout->n_rows++] = row;
}

static idem_status read_logits(struct readout *readout, const struct pass *pass, idem_error *err) {
    for (int i = 0; i < pass->batch.n_spans; i++) {
        const struct span *span = &pass->batch.spans[i];
        idem_job *job = pass->jobs[i];
        for (int row = 0; row < span->n_rows; row++) {
            size_t position = (size_t)span->position + (size_t)row + 1;
            if (!job_reads(job, position)) continue;
            if (readout->n_rows == readout->max_rows) TRY(run_tile(readout, err));
            add_row(readout, job, span->first_row + row, position);
            if (position == job->result.n_tokens && position < job->max_length) mask_announce(job);
            readout->n_top = MAX(readout->n_top, job->request.n_top);
            if (position == job->result.n_tokens && position < job->max_length)
                readout->n_top = MAX(readout->n_top, wanted_top(readout, job));
        }
    }
    return readout->n_rows ? run_tile(readout, err) : IDEM_OK;
}

/* ---- Hidden rows ---- */

/* A NaN in a sequence's KV or state reaches its last row. But the row may also have one of its own, which no
 * later row would see, and where spans end must not decide a job's fate. So a job fails here only at the end
 * of its prompt, where a span always ends. Elsewhere it just stops feeding the cache. */
static void deliver_hidden(struct readout *readout, const struct read *read, const uint8_t *row) {
    idem_job *job = read->job;
    size_t width = (size_t)readout->model->config.hidden_size;
    type_decode(readout->backend->activation_type, row, width, readout->values);
    bool finite = true, ends_prompt = read->position == job->result.n_prompt;
    for (size_t i = 0; i < width; i++) finite &= isfinite(readout->values[i]) != 0;
    if (!finite && ends_prompt)
        fail_not_finite(readout, read);
    else if (!finite)
        job->uncacheable = true;
    else if (ends_prompt && job->last_hidden)
        job->result.last_hidden = memcpy(job->last_hidden, readout->values, width * sizeof(float));
}

static idem_status run_hidden_tile(struct readout *readout, idem_error *err) {
    size_t row_bytes = activation_row_bytes(readout->backend, readout->model->config.hidden_size);
    forward_hidden(readout->forward, readout->rows, readout->n_rows, readout->hidden);
    TRY(wait_for_device(readout->backend, err));
    TRY(model_check_files(readout->model, err));
    for (int i = 0; i < readout->n_rows; i++)
        deliver_hidden(readout, &readout->reads[i], readout->hidden + (size_t)i * row_bytes);
    readout->n_rows = 0;
    return IDEM_OK;
}

static bool needs_hidden(const idem_job *job, size_t end) {
    if (job->result.finish == IDEM_FINISH_ERROR) return false;
    if (end == job->result.n_prompt && job->last_hidden) return true;
    return job->last_finite != end && (end == job->result.n_prompt || job->place.leaf);
}

static idem_status read_hidden(struct readout *readout, const struct pass *pass, idem_error *err) {
    for (int i = 0; i < pass->batch.n_spans; i++) {
        const struct span *span = &pass->batch.spans[i];
        size_t end = (size_t)span->position + (size_t)span->n_rows;
        if (!needs_hidden(pass->jobs[i], end)) continue;
        if (readout->n_rows == readout->max_rows) TRY(run_hidden_tile(readout, err));
        add_row(readout, pass->jobs[i], span->first_row + span->n_rows - 1, end);
    }
    return readout->n_rows ? run_hidden_tile(readout, err) : IDEM_OK;
}

/* ---- The whole ---- */

static idem_status count_saturated(struct readout *readout, const struct pass *pass, idem_error *err) {
    pipeline_take_saturation(readout->pipeline, pass->batch.n_rows, readout->saturated);
    TRY(wait_for_device(readout->backend, err));
    for (int i = 0; i < pass->batch.n_spans; i++) {
        const struct span *span = &pass->batch.spans[i];
        for (int row = 0, position = span->position; row < span->n_rows; row++, position++)
            if (readout->saturated[span->first_row + row])
                job_note_saturated(pass->jobs[i], position / PAGE_TOKENS,
                                   UINT64_C(1) << position % PAGE_TOKENS);
    }
    return IDEM_OK;
}

int readout_first_row(const struct readout *readout, const struct pass *pass) {
    /* A token's saturation flag must not depend on whether anyone read it. */
    if (backend_saturates(readout->backend)) return 0;
    const struct span *span = pass->batch.spans;
    const idem_job *job = pass->jobs[0];
    int position = MIN(job->next_read, span->position + span->n_rows);
    return MAX(position - 1 - span->position, 0);
}

idem_status readout_run(struct readout *readout, const struct pass *pass, idem_error *err) {
    TRY(read_logits(readout, pass, err));
    TRY(read_hidden(readout, pass, err));
    if (backend_saturates(readout->backend)) return count_saturated(readout, pass, err);
    return wait_for_device(readout->backend, err);
}
