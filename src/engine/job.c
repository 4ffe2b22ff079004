#include "engine/job.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numerics.h"
#include "engine/images/placing.h"

static idem_status check_prompt(const idem_model *model, int context, const idem_request *request,
                                idem_error *err) {
    const struct model_config *config = &model->config;
    if (!request || !request->prompt || request->n_prompt == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the prompt is empty: it needs at least one token");
    if (request->n_prompt > (size_t)context)
        return FAIL(err, IDEM_ERR_CONTEXT,
                    "prompt is too long: %zu tokens > a context of %d; shorten it, or %s", request->n_prompt,
                    context,
                    request->n_prompt > (size_t)config->max_context ? "stretch the model's context with YaRN"
                                                                    : "ask for a larger context");
    for (size_t i = 0; i < request->n_prompt; i++)
        if (request->prompt[i] < 0 || request->prompt[i] >= config->n_vocab)
            return FAIL(err, IDEM_ERR_ARGUMENT,
                        "token id %d at position %zu is outside the vocabulary (0 to %d)", request->prompt[i],
                        i, config->n_vocab - 1);
    return IDEM_OK;
}

static idem_status check_settings(const idem_model *model, const idem_request *request, idem_error *err) {
    int max_top = MIN(IDEM_MAX_TOP, model->config.n_vocab);
    if (request->max_tokens < 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "max_tokens is %d, but must be 0 or more", request->max_tokens);
    if (request->n_top < 0 || request->n_top > max_top)
        return FAIL(err, IDEM_ERR_ARGUMENT, "n_top is %d, but must be between 0 and %d", request->n_top,
                    max_top);
    if (!(request->temperature >= 0) || isinf(request->temperature))
        return FAIL(err, IDEM_ERR_ARGUMENT, "temperature is %g, but must be finite and 0 or more",
                    request->temperature);
    if (!(request->top_p >= 0 && request->top_p <= 1))
        return FAIL(err, IDEM_ERR_ARGUMENT, "top_p is %g, but must be between 0 and 1", request->top_p);
    if (request->top_k < 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "top_k is %d, but must be 0 or more", request->top_k);
    if (!(request->min_p >= 0 && request->min_p <= 1))
        return FAIL(err, IDEM_ERR_ARGUMENT, "min_p is %g, but must be between 0 and 1", request->min_p);
    if (request->n_replay && request->n_last_ids)
        return FAIL(err, IDEM_ERR_ARGUMENT, "a replay cannot have last_ids");
    if (request->min_tokens < 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "min_tokens is %d, but must be 0 or more", request->min_tokens);
    return IDEM_OK;
}

static idem_status check_ids(const idem_model *model, const char *name, const int32_t *ids, size_t n_ids,
                             int max_ids, idem_error *err) {
    if (n_ids > (ids ? (size_t)max_ids : 0))
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s is NULL, or has more than %d entries (%zu)", name, max_ids,
                    n_ids);
    for (size_t i = 0; i < n_ids; i++)
        if (ids[i] < 0 || ids[i] >= model->config.n_vocab)
            return FAIL(err, IDEM_ERR_ARGUMENT, "%s: token id %d is outside the vocabulary (0 to %d)", name,
                        ids[i], model->config.n_vocab - 1);
    return IDEM_OK;
}

static int compare_ids(const void *a, const void *b) { return *(const int32_t *)a - *(const int32_t *)b; }

static idem_status copy_stop_tokens(idem_job *job, const idem_request *request, idem_error *err) {
    size_t n_ids = request->n_stop_token_ids;
    if (n_ids == 0) return IDEM_OK;
    job->stop_token_ids = malloc(n_ids * sizeof(int32_t));
    if (!job->stop_token_ids) return FAIL_NO_MEMORY(err, "a job's stop tokens");
    memcpy(job->stop_token_ids, request->stop_token_ids, n_ids * sizeof(int32_t));
    qsort(job->stop_token_ids, n_ids, sizeof(int32_t), compare_ids);
    return IDEM_OK;
}

static bool is_stop_token(const idem_job *job, const idem_model *model, int32_t id) {
    if (!job->request.ignore_eos && model_is_stop_token(model, id)) return true;
    return job->stop_token_ids &&
           bsearch(&id, job->stop_token_ids, job->request.n_stop_token_ids, sizeof id, compare_ids);
}

/* Leaves the array as it was if memory runs out. New entries are zero. */
static void *resize(void *array, size_t old_count, size_t count, size_t size, bool *has_failed) {
    uint8_t *resized = count * size > 0 ? realloc(array, count * size) : NULL;
    if (resized) memset(resized + old_count * size, 0, (count - old_count) * size);
    *has_failed |= !resized && count * size > 0;
    return resized ? resized : array;
}

/* Makes room for twice the tokens that have been generated. */
static idem_status grow(idem_job *job, idem_error *err) {
    size_t n_generated = job->result.n_tokens - job->result.n_prompt, old = job->capacity;
    size_t capacity = MIN(job->result.n_tokens + MAX(n_generated, PAGE_TOKENS), job->max_length);
    size_t n_old_pages = CEIL_DIV(old, PAGE_TOKENS), n_pages = CEIL_DIV(capacity, PAGE_TOKENS);
    bool has_failed = false;
    job->ids = resize(job->ids, old, capacity, sizeof *job->ids, &has_failed);
    job->keys = resize(job->keys, old, capacity, sizeof *job->keys, &has_failed);
    job->logprobs = resize(job->logprobs, old, capacity, sizeof *job->logprobs, &has_failed);
    job->top = resize(job->top, old, capacity, (size_t)job->request.n_top * sizeof *job->top, &has_failed);
    job->saturated = resize(job->saturated, n_old_pages, n_pages, sizeof *job->saturated, &has_failed);
    job->blocks = resize(job->blocks, n_old_pages, n_pages, sizeof(struct block *), &has_failed);
    job->pages = resize(job->pages, n_old_pages, n_pages, sizeof *job->pages, &has_failed);
    job->request.prompt = job->result.ids = job->ids;
    job->result.logprobs = job->logprobs;
    job->result.top = job->top;
    if (has_failed) return FAIL_NO_MEMORY(err, "a job's tokens and logprobs");
    job->capacity = capacity;
    return IDEM_OK;
}

/* Cuts the reply where generating would have ended it. */
static idem_status measure_replay(idem_job *job, const idem_model *model, int context, idem_error *err) {
    const idem_request *request = &job->request;
    size_t n_replay = 0;
    while (n_replay < MIN(request->n_replay, (size_t)request->max_tokens) && !job->ends_in_stop) {
        job->ends_in_stop = is_stop_token(job, model, request->replay[n_replay]);
        n_replay++;
    }
    job->max_length = job->result.n_tokens = request->n_prompt + n_replay;
    if (job->max_length > (size_t)context)
        return FAIL(
            err, IDEM_ERR_CONTEXT,
            "the prompt and its reply are too long: %zu tokens > a context of %d; ask for a larger context",
            job->max_length, context);
    job->drawn = calloc(MAX(n_replay, 1), sizeof *job->drawn);
    return job->drawn ? IDEM_OK : FAIL_NO_MEMORY(err, "a job's tokens");
}

static idem_status take_memory(idem_job *job, const idem_model *model, const idem_request *request,
                               int context, idem_error *err) {
    size_t row_bytes = (size_t)row_stride(model->config.hidden_size) * sizeof(float);
    if (request->last_hidden) job->last_hidden = malloc(row_bytes);
    if (request->on_mask) job->parked_row = malloc(row_bytes);
    if ((request->last_hidden && !job->last_hidden) || (request->on_mask && !job->parked_row))
        return FAIL_NO_MEMORY(err, "a job's hidden row");
    TRY(copy_stop_tokens(job, request, err));
    if (request->n_replay) TRY(measure_replay(job, model, context, err));
    TRY(grow(job, err));
    return biases_open(&job->biases, request, model, err);
}

static void copy_request(idem_job *job, const idem_request *request) {
    size_t n_prompt = request->n_prompt;
    memcpy(job->ids, request->prompt, n_prompt * sizeof *job->ids);
    for (size_t i = n_prompt; i < job->result.n_tokens; i++) job->ids[i] = request->replay[i - n_prompt];
    for (size_t i = 0; i < job->result.n_tokens; i++) job->keys[i] = job->ids[i];
    for (size_t i = 0; i < job->result.n_tokens; i++) job->logprobs[i] = NAN;
    for (size_t i = 0; i < request->n_last_ids; i++) job->last_ids[i] = request->last_ids[i];
    job->request.last_ids = job->last_ids;
    job->request.stop_token_ids = job->stop_token_ids;
    job->request.cache_salt = NULL;
    job->request.logit_bias = NULL;
    job->request.replay = NULL;
    job->request.images = NULL;
    job->next_read = request->prompt_logprobs ? 1 : (int)n_prompt;
}

idem_status job_create(const idem_model *model, int context, const idem_request *request, idem_job **out,
                       idem_error *err) {
    *out = NULL;
    TRY(check_prompt(model, context, request, err));
    TRY(check_settings(model, request, err));
    TRY(check_ids(model, "last_ids", request->last_ids, request->n_last_ids, IDEM_MAX_LAST_IDS, err));
    TRY(check_ids(model, "stop_token_ids", request->stop_token_ids, request->n_stop_token_ids,
                  model->config.n_vocab, err));
    TRY(check_ids(model, "replay", request->replay, request->n_replay, INT32_MAX, err));
    idem_job *job = calloc(1, sizeof *job);
    if (!job) return FAIL_NO_MEMORY(err, "a job");
    job->max_length = MIN(request->n_prompt + (size_t)request->max_tokens, (size_t)context);
    job->request = *request;
    job->result.n_prompt = job->result.n_tokens = request->n_prompt;
    idem_status status = take_memory(job, model, request, context, err);
    if (status == IDEM_OK) {
        copy_request(job, request);
        status = place_images(job, model, request, err);
    }
    if (status != IDEM_OK) {
        job_destroy(job);
        return status;
    }
    *out = job;
    return IDEM_OK;
}

void job_destroy(idem_job *job) {
    biases_close(&job->biases);
    free(job->stop_token_ids);
    for (int i = 0; i < job->images.count; i++) idem_image_close(job->images.list[i].image);
    free(job->images.list);
    free(job->image_keys);
    free(job->ids);
    free(job->keys);
    free(job->logprobs);
    free(job->top);
    free(job->drawn);
    free(job->last_hidden);
    free(job->parked_row);
    free(job->saturated);
    free(job->blocks);
    free(job->pages);
    free(job);
}

const idem_result *idem_job_result(const idem_job *job) { return &job->result; }

void job_record(idem_job *job, size_t position, float logit, const struct logit_summary *summary) {
    double max = summary->max, log_sum = fixed_log(summary->sum);
    job->logprobs[position] = (float)((logit - max) - log_sum);
    size_t n_top = (size_t)job->request.n_top;
    for (size_t i = 0; i < n_top; i++)
        job->top[position * n_top + i] =
            (idem_choice){summary->top_ids[i], (float)((summary->top_logits[i] - max) - log_sum)};
}

/* For the token after this one. */
static idem_status make_ready(idem_job *job, int32_t id, idem_error *err) {
    TRY(biases_count(&job->biases, id, err));
    bool has_room = job->capacity >= MIN(job->result.n_tokens + 1 + IDEM_MAX_DRAFTS, job->max_length);
    return has_room ? IDEM_OK : grow(job, err);
}

void job_append(idem_job *job, const idem_model *model, int32_t id) {
    job->keys[job->result.n_tokens] = id;
    job->ids[job->result.n_tokens++] = id;
    idem_error cause;
    if (is_stop_token(job, model, id))
        job->result.finish = IDEM_FINISH_STOP;
    else if (job->result.n_tokens == job->max_length)
        job->result.finish = IDEM_FINISH_LENGTH;
    else if (make_ready(job, id, &cause) != IDEM_OK)
        job_fail(job, &cause);
}

void job_finish_reading(idem_job *job) {
    job->result.finish = job->ends_in_stop ? IDEM_FINISH_STOP : IDEM_FINISH_LENGTH;
    job->result.drawn = job->drawn;
}

void job_note_saturated(idem_job *job, int page, uint64_t mask) {
    if (!job->lingers) job->result.n_saturated += (size_t)__builtin_popcountll(mask & ~job->saturated[page]);
    job->saturated[page] |= mask;
}

void job_fail(idem_job *job, const idem_error *cause) {
    job->result.finish = IDEM_FINISH_ERROR;
    job->result.error = *cause;
}

void job_fail_saturated(idem_job *job, int position) {
    idem_error cause;
    error_set(&cause, IDEM_ERR_NOT_FINITE,
              "an activation at position %d is beyond 65504, the range of f16, and a card has no bf16; "
              "use the CPU",
              position);
    job_fail(job, &cause);
}
