#include "engine/sample/tile.h"

#include <math.h>

#include "base/numerics.h"
#include "base/random.h"
#include "engine/sample/mask.h"

_Static_assert(IDEM_MAX_LAST_IDS <= SUMMARY_MAX_TARGETS, "a row reports all of a job's last_ids");

static size_t mask_bytes(const struct tile *tile) {
    return mask_words(tile->model->config.n_vocab) * sizeof(uint32_t);
}

void tile_clear(struct tile *tile) {
    tile->n_reads = tile->n_draws = 0;
    tile->list_bytes = 0;
    tile->has_top = false;
}

/* In a replay or among drafts, each token before the read may yet add one. */
static size_t most_adjustments(const struct tile *tile, const struct read *read) {
    const idem_job *job = read->job;
    size_t count = (size_t)job->biases.count;
    if (read_replays(read) && biases_penalize(&job->biases))
        count += read->position - job->result.n_prompt - job->n_counted;
    if (read->is_tentative && biases_penalize(&job->biases)) count += IDEM_MAX_DRAFTS;
    return MIN(count, (size_t)tile->model->config.n_vocab);
}

bool tile_add(struct tile *tile, struct read read) {
    size_t n_bytes = sizeof(struct sample_row) + sizeof(int32_t);
    if (read_draws(&read)) {
        n_bytes += most_adjustments(tile, &read) * sizeof(struct adjustment);
        if (read.job->request.on_mask) n_bytes += mask_bytes(tile);
    }
    if (tile->n_reads == tile->max_reads || n_bytes > tile->max_list_bytes - tile->list_bytes) return false;
    tile->reads[tile->n_reads++] = read;
    tile->list_bytes += n_bytes;
    return true;
}

/* In the prompt or a replay, the logit of the next token. At the prompt's end, those of the job's last_ids.
 */
static void set_targets(struct sample_row *row, const struct read *read) {
    const idem_job *job = read->job;
    if (read->position < job->result.n_prompt || read_replays(read))
        row->targets[row->n_targets++] = job->ids[read->position];
    for (size_t i = 0; read->position == job->result.n_prompt && i < job->request.n_last_ids; i++)
        row->targets[row->n_targets++] = job->last_ids[i];
}

/* Beyond these bounds a temperature or a top_p draws as it does at them, but would overflow on the way. */
static float clamp_setting(float value) { return MIN(MAX(value, 1e-20f), 1e20f); }

void sample_row_set_draw(struct sample_row *row, const idem_request *request, size_t position, int n_ids) {
    row->draws = true;
    row->top_p = 1;
    row->min_gap = -INFINITY;
    if (request->temperature == 0 || request->top_k == 1) return;
    uint64_t key = random_bits(random_bits(request->seed, request->choice), position);
    row->key[0] = (uint32_t)key;
    row->key[1] = (uint32_t)(key >> 32);
    row->temperature = clamp_setting(request->temperature);
    if (request->top_k < n_ids) row->top_k = request->top_k;
    if (request->top_p > 0) row->top_p = clamp_setting(request->top_p);
    if (request->min_p > 0) row->min_gap = (float)(row->temperature * fixed_log(request->min_p));
}

/* Brings the penalties of a replay to where generating would have them. */
static idem_status count_replayed(const struct read *read, idem_error *err) {
    idem_job *job = read->job;
    for (; read_replays(read) && job->result.n_prompt + job->n_counted < read->position; job->n_counted++)
        TRY(biases_count(&job->biases, job->ids[job->result.n_prompt + job->n_counted], err));
    return IDEM_OK;
}

/* Appends the read's mask and adjustments to the lists. False if the job cannot draw now. */
static bool list_draw(struct tile *tile, const struct read *read, struct sample_row *row) {
    idem_job *job = read->job;
    uint32_t *bits = (uint32_t *)(tile->lists + tile->list_bytes);
    idem_mask_kind kind;
    idem_error cause;
    idem_status status = count_replayed(read, &cause);
    if (status == IDEM_OK && read_replays(read))
        status = mask_await(job, read->position, tile->model, bits, &kind, &cause);
    else if (status == IDEM_OK)
        status = mask_ask(job, read->position, tile->model, bits, &kind, &cause);
    if (status != IDEM_OK) {
        job_fail(job, &cause);
        return false;
    }
    /* A tentative row need not be kept for later: it is taken back, and read again. */
    job->is_parked = kind == IDEM_MASK_NOT_READY && !read->is_tentative;
    if (kind == IDEM_MASK_NOT_READY) {
        job->drafts.are_live = false;
        return false;
    }
    if (kind == IDEM_MASK_BITS) {
        row->mask_offset = (uint32_t)tile->list_bytes;
        tile->list_bytes += mask_bytes(tile);
    }
    bool bans_stops = mask_bans_stops(job, read->position, tile->model, row->mask_offset ? bits : NULL);
    biases_list(&job->biases, bans_stops, (struct adjustment *)(tile->lists + tile->list_bytes));
    row->adjustments_offset = (uint32_t)tile->list_bytes;
    row->n_adjustments = job->biases.count;
    tile->list_bytes += (size_t)job->biases.count * sizeof(struct adjustment);
    sample_row_set_draw(row, &job->request, read->position, model_sampled_ids(tile->model));
    tile->n_draws += !read_replays(read);
    return true;
}

/* A job that lingers gets no more results, but its row must still show whether it was finite. */
static bool wants_draw(const struct read *read) { return read_draws(read) && !read->job->lingers; }

/* A job may have failed in an earlier tile, or one of its drafts have been wrong. */
static bool is_wanted(const struct read *read) {
    const idem_job *job = read->job;
    return job->lingers || (!job->result.finish && (!read->is_tentative || job->drafts.are_live));
}

static bool must_await(const struct read *read) {
    const idem_job *job = read->job;
    return read->is_tentative && read->position > job->result.n_tokens &&
           (job->request.on_mask || biases_penalize(&job->biases));
}

static void announce_masks(const struct tile *tile) {
    for (const struct read *read = tile->reads; read < tile->reads + tile->n_reads; read++)
        if (read->state != READ_IS_OVER && is_wanted(read) && wants_draw(read) && !must_await(read) &&
            !read_replays(read))
            mask_announce(read->job, read->position);
}

/* Sets the read's state too. */
static struct sample_row list_read(struct tile *tile, struct read *read) {
    if (read->state == READ_IS_OVER || !is_wanted(read))
        read->state = READ_IS_OVER;
    else
        read->state = must_await(read) ? READ_AWAITS : READ_IS_LISTED;
    if (read->state != READ_IS_LISTED) return (struct sample_row){0};
    struct sample_row row = {.n_top = read->job->request.n_top};
    set_targets(&row, read);
    if (wants_draw(read) && !list_draw(tile, read, &row)) read->state = READ_IS_OVER;
    tile->has_top |= row.n_top > 0;
    return row;
}

void tile_list(struct tile *tile) {
    int n_candidates = tile->n_reads;
    announce_masks(tile);
    struct sample_row *sample_rows = (struct sample_row *)tile->lists;
    tile->rows = (int32_t *)(sample_rows + n_candidates);
    tile->list_bytes = (size_t)n_candidates * (sizeof *sample_rows + sizeof *tile->rows);
    tile->n_reads = 0;
    for (int i = 0; i < n_candidates; i++) {
        struct read read = tile->reads[i];
        struct sample_row row = list_read(tile, &read);
        if (read.state == READ_IS_OVER) continue;
        sample_rows[tile->n_reads] = row;
        tile->rows[tile->n_reads] = read.row;
        tile->reads[tile->n_reads++] = read;
    }
}

bool tile_list_awaiting(struct tile *tile) {
    struct sample_row *sample_rows = (struct sample_row *)tile->lists;
    bool is_any_listed = false;
    for (int i = 0; i < tile->n_reads; i++)
        if (tile->reads[i].state == READ_IS_LISTED) tile->reads[i].state = READ_IS_OVER;
    announce_masks(tile);
    tile->list_bytes = (size_t)tile->n_reads * sizeof *sample_rows;
    for (int i = 0; i < tile->n_reads; i++) {
        sample_rows[i] = list_read(tile, &tile->reads[i]);
        is_any_listed |= tile->reads[i].state == READ_IS_LISTED;
    }
    return is_any_listed;
}
