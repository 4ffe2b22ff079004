#include "engine/sample/readout.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static size_t hidden_bytes(const struct readout *readout) {
    return activation_row_bytes(readout->backend, readout->model->config.hidden_size);
}

idem_status readout_open(struct readout *readout, const idem_model *model, struct pipeline *pipeline,
                         const struct forward_limits *limits, int fence, idem_error *err) {
    const struct rank *last = pipeline_last(pipeline);
    struct backend *backend = last->backend;
    size_t n_rows = (size_t)limits->max_logit_rows,
           n_spans = (size_t)MIN(limits->max_sequences, limits->max_rows);
    *readout = (struct readout){
        .model = model,
        .pipeline = pipeline,
        .backend = backend,
        .forward = last->forward,
        .fence = fence,
        .tile = {.model = model,
                 .reads = malloc(n_rows * sizeof(struct read)),
                 .max_reads = limits->max_logit_rows,
                 .max_list_bytes = forward_list_bytes(model, &last->limits)},
        .looks = malloc(n_spans * sizeof(struct read)),
        .logits = malloc((size_t)model->config.n_vocab * sizeof(float)),
        .values = malloc((size_t)model->config.hidden_size * sizeof(float)),
    };
    if (!readout->tile.reads || !readout->looks || !readout->logits || !readout->values)
        return FAIL_NO_MEMORY(err, "the logits");
    TRY(backend->ops->pin(backend, readout->tile.max_list_bytes, (void **)&readout->tile.lists, err));
    TRY(backend->ops->pin(backend, n_rows * sizeof *readout->summaries, (void **)&readout->summaries, err));
    TRY(backend->ops->pin(backend, n_spans * hidden_bytes(readout), (void **)&readout->hidden, err));
    return backend->ops->pin(backend, (size_t)limits->max_rows, (void **)&readout->saturated, err);
}

void readout_close(struct readout *readout) {
    struct backend *backend = readout->backend;
    if (!backend) return;
    backend->ops->unpin(backend, readout->tile.lists);
    backend->ops->unpin(backend, readout->summaries);
    backend->ops->unpin(backend, readout->hidden);
    backend->ops->unpin(backend, readout->saturated);
    free(readout->tile.reads);
    free(readout->looks);
    free(readout->logits);
    free(readout->values);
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

/* ---- Saturation ---- */

/* The failure replaces any end that this pass has given the job, and keeps its rows out of the cache. */
static void note_saturated(const struct readout *readout, idem_job *job, int position) {
    job_note_saturated(job, position / PAGE_TOKENS, UINT64_C(1) << position % PAGE_TOKENS);
    if (!readout->backend->refuses_clamping) return;
    job->uncacheable = true;
    if (job->lingers || job->result.finish == IDEM_FINISH_ERROR) return;
    job_fail_saturated(job, position);
}

/* A tentative row counts only if it is delivered. */
static void count_saturated(const struct readout *readout) {
    const struct pass *pass = readout->pass;
    for (int i = 0; i < pass->batch.n_spans; i++) {
        const struct span *span = &pass->batch.spans[i];
        for (int row = 0, position = span->position; row < span->n_rows && !span->is_tentative;
             row++, position++)
            if (readout->saturated[span->first_row + row]) note_saturated(readout, pass->jobs[i], position);
    }
}

static bool has_flags(const struct readout *readout) {
    return backend_saturates(readout->backend) && readout->pass->batch.n_rows > 0;
}

/* ---- Rows with logits ---- */

/* Fills the tile with the next reads: those of parked jobs, then those of the spans in order. Returns whether
 * none is left. */
static bool fill_tile(struct readout *readout) {
    const struct pass *pass = readout->pass;
    tile_clear(&readout->tile);
    for (; readout->next_parked < pass->n_parked; readout->next_parked++) {
        idem_job *job = pass->parked[readout->next_parked];
        if (!tile_add(&readout->tile, (struct read){job, job->result.n_tokens, .row = PARKED_ROW}))
            return false;
    }
    for (; readout->next_span < pass->batch.n_spans; readout->next_span++) {
        const struct span *span = &pass->batch.spans[readout->next_span];
        idem_job *job = pass->jobs[readout->next_span];
        for (; readout->next_row < span->first_row + span->n_rows; readout->next_row++) {
            size_t position = (size_t)span->position + (size_t)(readout->next_row - span->first_row) + 1;
            if (job_reads(job, position) &&
                !tile_add(&readout->tile, (struct read){job, position, readout->next_row,
                                                        .is_tentative = span->is_tentative}))
                return false;
        }
    }
    return true;
}

static void send_lists(struct readout *readout) {
    struct tile *tile = &readout->tile;
    tile_list(tile);
    if (tile->n_reads) forward_send_lists(readout->forward, tile->lists, tile->list_bytes);
}

static void queue_draws(struct readout *readout) {
    forward_sample(readout->forward, readout->tile.n_reads, model_sampled_ids(readout->model),
                   readout->tile.has_top, readout->summaries);
}

static void queue_tile(struct readout *readout) {
    const struct tile *tile = &readout->tile;
    if (!tile->n_reads) return;
    for (int i = 0; i < tile->n_reads; i++)
        if (tile->rows[i] == PARKED_ROW)
            forward_place_row(readout->forward, i, tile->reads[i].job->parked_row);
    forward_logits(readout->forward, tile->rows, (size_t)((uint8_t *)tile->rows - tile->lists),
                   tile->n_reads);
    queue_draws(readout);
}

/* A later row that is not finite spoils the earlier ones of its span, so a tentative one fails no job: it is
 * read again without drafts. */
static bool is_sound_draft_row(const struct readout *readout, const struct read *read, float sum) {
    idem_job *job = read->job;
    job->drafts.are_live &= isfinite(sum) != 0;
    if (job->drafts.are_live && has_flags(readout) && readout->saturated[read->row])
        note_saturated(readout, job, (int)read->position - 1);
    return job->drafts.are_live;
}

/* Precedes the appending of the token, which takes the draft's place. */
static void judge_draft(idem_job *job, size_t position, int32_t drawn_id) {
    struct drafts *drafts = &job->drafts;
    drafts->are_live = (int)position < drafts->start + drafts->count && job->ids[position] == drawn_id;
    drafts->n_accepted += drafts->are_live;
}

static idem_status deliver(struct readout *readout, int index, idem_error *err) {
    const struct read *read = &readout->tile.reads[index];
    const struct logit_summary *summary = &readout->summaries[index];
    idem_job *job = read->job;
    if (read->state != READ_IS_LISTED) return IDEM_OK;
    if (read->is_tentative && (job->result.finish || !is_sound_draft_row(readout, read, summary->sum)))
        return IDEM_OK;
    if (job->lingers) job->uncacheable |= !isfinite(summary->sum);
    if (job->lingers || job->result.finish) return IDEM_OK;
    if (!isfinite(summary->sum)) {
        fail_not_finite(readout, read);
        return IDEM_OK;
    }
    job->last_finite = read->position;
    if (read->position == job->result.n_prompt && job->request.n_last_ids)
        job->result.last_logits = memcpy(job->last_logits, summary->target_logits, sizeof job->last_logits);
    if (read->position == job->max_length) return IDEM_OK;
    job->next_read = (int)read->position + 1;
    if (job->request.on_logits) {
        forward_fetch_logits(readout->forward, index, readout->logits);
        TRY(wait_for_device(readout->backend, err));
        job->request.on_logits(job->request.user, read->position, readout->logits);
    }
    if (read_replays(read)) job->drawn[read->position - job->result.n_prompt] = summary->drawn_id;
    if (!read_draws(read) || read_replays(read)) {
        job_record(job, read->position, summary->target_logits[0], summary);
        return IDEM_OK;
    }
    job_record(job, read->position, summary->drawn_logit, summary);
    if (read->is_tentative) judge_draft(job, read->position, summary->drawn_id);
    job_append(job, readout->model, summary->drawn_id);
    readout->n_generated++;
    return IDEM_OK;
}

/* No result leaves before the model's files are known to be unchanged. */
static idem_status deliver_tile(struct readout *readout, idem_error *err) {
    struct tile *tile = &readout->tile;
    TRY(model_check_files(readout->model, err));
    for (;;) {
        for (int i = 0; i < tile->n_reads; i++) TRY(deliver(readout, i, err));
        if (!tile_list_awaiting(tile)) return IDEM_OK;
        forward_send_lists(readout->forward, tile->lists, tile->list_bytes);
        queue_draws(readout);
        TRY(wait_for_device(readout->backend, err));
    }
}

/* ---- Hidden rows ---- */

static bool needs_look(const idem_job *job, size_t end) {
    if (job->result.finish == IDEM_FINISH_ERROR || job->lingers) return false;
    if (job->is_parked || (end == job->result.n_prompt && job->last_hidden)) return true;
    bool has_logits = job->last_finite == end || job_reads(job, end);
    return !has_logits && (end == job->result.n_prompt || job->place.leaf);
}

static void queue_looks(struct readout *readout) {
    const struct pass *pass = readout->pass;
    for (int i = 0; i < pass->batch.n_spans; i++) {
        const struct span *span = &pass->batch.spans[i];
        struct read look = {pass->jobs[i], (size_t)span->position + (size_t)span->n_rows,
                            .row = span->first_row + span->n_rows - 1};
        if (span->is_tentative || !needs_look(look.job, look.position)) continue;
        forward_hidden(readout->forward, look.row,
                       readout->hidden + (size_t)readout->n_looks * hidden_bytes(readout));
        readout->looks[readout->n_looks++] = look;
    }
}

/* A NaN in a sequence's KV or state reaches its last row. But the row may also have one of its own, which no
 * later row would see, and where spans end must not decide a job's fate. So a job fails here only at the end
 * of its prompt, where a span always ends. Elsewhere it just stops feeding the cache. */
static void deliver_look(struct readout *readout, const struct read *look, const uint8_t *row) {
    idem_job *job = look->job;
    if (job->result.finish == IDEM_FINISH_ERROR) return;
    size_t width = (size_t)readout->model->config.hidden_size;
    type_decode(readout->backend->activation_type, row, width, readout->values);
    bool finite = true, ends_prompt = look->position == job->result.n_prompt;
    for (size_t i = 0; i < width; i++) finite &= isfinite(readout->values[i]) != 0;
    if (job->is_parked) memcpy(job->parked_row, row, hidden_bytes(readout));
    if (!finite && ends_prompt)
        fail_not_finite(readout, look);
    else if (!finite)
        job->uncacheable = true;
    else if (ends_prompt && job->last_hidden)
        job->result.last_hidden = memcpy(job->last_hidden, readout->values, width * sizeof(float));
}

/* ---- The whole ---- */

/* A job with on_logits counts too: the logits of the pass before must stay until they are collected. */
static bool awaits_host(const struct tile *tile) {
    for (int i = 0; i < tile->n_reads; i++) {
        const idem_job *job = tile->reads[i].job;
        if (job->request.on_mask || job->request.on_logits || biases_penalize(&job->biases)) return true;
    }
    return false;
}

static int first_read_row(const struct readout *readout, const struct pass *pass) {
    /* A token's saturation flag must not depend on whether anyone read it. */
    if (backend_saturates(readout->backend) || pass->batch.n_rows == 0) return 0;
    const struct span *span = pass->batch.spans;
    int position = MIN(pass->jobs[0]->next_read, span->position + span->n_rows);
    return MAX(position - 1 - span->position, 0);
}

static void rewind_reads(struct readout *readout) {
    readout->next_parked = readout->next_span = readout->next_row = 0;
}

int readout_begin(struct readout *readout, const struct pass *pass) {
    readout->pass = pass;
    readout->n_looks = 0;
    readout->is_queued = false;
    rewind_reads(readout);
    readout->is_listed = fill_tile(readout) && !awaits_host(&readout->tile);
    if (readout->is_listed)
        send_lists(readout);
    else
        rewind_reads(readout); /* the pass before may yet lengthen the jobs' lists */
    return first_read_row(readout, pass);
}

idem_status readout_queue(struct readout *readout, idem_error *err) {
    struct backend *backend = readout->backend;
    if (has_flags(readout))
        pipeline_take_saturation(readout->pipeline, readout->pass->batch.n_rows, readout->saturated);
    for (bool is_last = readout->is_listed; !is_last;) {
        is_last = fill_tile(readout);
        send_lists(readout);
        if (is_last) break;
        queue_tile(readout);
        TRY(wait_for_device(backend, err));
        TRY(deliver_tile(readout, err));
    }
    queue_tile(readout);
    queue_looks(readout);
    backend_mark(backend, NULL);
    backend->ops->set_fence(backend, readout->fence);
    readout->is_queued = true;
    return IDEM_OK;
}

bool readout_draws_every_row(const struct readout *readout) {
    return readout->pass->n_parked == 0 && readout->tile.n_draws == readout->pass->batch.n_rows;
}

idem_status readout_collect(struct readout *readout, idem_error *err) {
    struct backend *backend = readout->backend;
    TRY(backend->profiling ? backend->ops->sync(backend, err)
                           : backend->ops->await_fence(backend, readout->fence, err));
    if (has_flags(readout)) count_saturated(readout);
    TRY(deliver_tile(readout, err));
    for (int i = 0; i < readout->n_looks; i++)
        deliver_look(readout, &readout->looks[i], readout->hidden + (size_t)i * hidden_bytes(readout));
    return IDEM_OK;
}
