#include "check/model/script.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "model/model.h"

/* The last takes thousands of tokens to reach its budget, the real model's. */
const struct tiny_model TINY_MODELS[] = {
    {"tiny", "tiny", "q4_k_m", false, true, 0},
    {"tiny-plain", "tiny-plain", "q4_k_m", false, false, 0},
    {"tiny-moe", "tiny-moe", "q4_k_m", true, true, 0},
    {"tiny-next", "tiny-next", "iq3_s", true, true, 16},
    {"tiny-next-2048", "tiny-next", "iq3_s", true, true, 2048},
};

double math_roundoff(idem_math math) {
    static const double ROUNDOFFS[] = {[IDEM_MATH_F32] = 0x1p-24,
                                       [IDEM_MATH_F16] = 0x1p-11,
                                       [IDEM_MATH_BF16] = 0x1p-8,
                                       [IDEM_MATH_INT8] = 0x1p-6, /* a deviation of 0.6%, in roundoffs */
                                       [IDEM_MATH_FP8] = 0x1p-5}; /* a deviation of 2.6% */
    return ROUNDOFFS[math];
}

int count_tiny_models(const struct harness *harness) { return (int)COUNT_OF(TINY_MODELS) - !harness->full; }

idem_model *tiny_model_open(struct trial *trial, const struct tiny_model *tiny, idem_math math) {
    char shape[32];
    snprintf(shape, sizeof shape, "%s:%s", tiny->shape, math == IDEM_MATH_INT8 ? tiny->quantized : "bf16");
    idem_model *model;
    idem_error err;
    trial_require(trial, idem_model_open_random(shape, NULL, &model, &err), &err);
    model->info.attention_budget = tiny->budget;
    model->config.attention.n_kept_blocks = tiny->budget / QSA_BLOCK;
    return model;
}

static void close_image(void *image) { idem_image_close(image); }

idem_image *image_of_noise(struct trial *trial, const idem_model *model, int width, int height) {
    size_t n_bytes = (size_t)width * (size_t)height * 3;
    uint64_t key = trial_key(trial);
    uint8_t *rgb = malloc(n_bytes);
    if (!rgb) trial_fail(trial, "out of host memory for an image");
    for (size_t i = 0; i < n_bytes; i++) rgb[i] = (uint8_t)random_bits(key, i);
    idem_image *image;
    idem_error err;
    trial_require(trial, image_from_pixels(rgb, width, height, model->tower->limits, &image, &err), &err);
    trial_hold(trial, image, close_image);
    return image;
}

static void close_engine(void *object) {
    struct script *script = object;
    for (int i = 0; i < script->n_lines; i++) line_cancel(&script->lines[i]);
    idem_engine_close(script->engine);
    script->engine = NULL;
}

struct script *script_open(struct trial *trial, const idem_model *model, int max_lines) {
    struct script *script = trial_host(trial, 1, sizeof *script);
    *script =
        (struct script){trial, model, .lines = trial_host(trial, (size_t)max_lines, sizeof(struct line))};
    trial_hold(trial, script, close_engine);
    return script;
}

void script_use(struct script *script, const idem_engine_options *options) {
    idem_error err;
    close_engine(script);
    trial_require(script->trial, idem_engine_open(script->model, options, &script->engine, &err), &err);
}

void script_step(struct script *script) {
    idem_error err;
    trial_require(script->trial, idem_engine_step(script->engine, &err), &err);
}

static void hash_logits(void *user, size_t position, const float *logits) {
    struct line *line = user;
    if (line->n_hashed_positions && position >= line->n_hashed_positions) return;
    line->logits_hash = XXH3_64bits_withSeed(logits, line->row_bytes, line->logits_hash + position);
}

struct line *script_add(struct script *script, idem_request request, bool hashes_logits) {
    int32_t *ids = trial_host(script->trial, request.n_prompt + (size_t)request.max_tokens, sizeof *ids);
    struct line *line = &script->lines[script->n_lines++];
    request.prompt = memcpy(ids, request.prompt, request.n_prompt * sizeof *ids);
    request.on_logits = hashes_logits ? hash_logits : NULL;
    request.user = line;
    *line = (struct line){.request = request,
                          .ids = ids,
                          .row_bytes = (size_t)idem_model_describe(script->model)->n_vocab * sizeof(float)};
    return line;
}

void line_start(struct script *script, struct line *line) {
    idem_error err;
    line->logits_hash = 0;
    trial_require(script->trial, idem_job_open(script->engine, &line->request, &line->job, &err), &err);
}

void line_cancel(struct line *line) {
    idem_job_close(line->job);
    line->job = NULL;
}

static uint64_t hash_more(uint64_t hash, const void *values, size_t count, size_t size) {
    return values ? XXH3_64bits_withSeed(values, count * size, hash) : hash;
}

static uint64_t wait_for_digest(struct script *script, const struct line *line) {
    idem_error err;
    trial_require(script->trial, idem_job_wait(line->job, &err), &err);
    const idem_result *result = idem_job_result(line->job);
    size_t width = (size_t)idem_model_describe(script->model)->hidden_size;
    uint64_t hash = random_bits(line->logits_hash + result->finish, result->n_saturated);
    hash = hash_more(hash, result->ids, result->n_tokens, sizeof *result->ids);
    hash = hash_more(hash, result->logprobs, result->n_tokens, sizeof *result->logprobs);
    hash = hash_more(hash, result->top, result->n_tokens * (size_t)line->request.n_top, sizeof *result->top);
    hash = hash_more(hash, result->last_hidden, width, sizeof *result->last_hidden);
    return hash_more(hash, result->last_logits, line->request.n_last_ids, sizeof *result->last_logits);
}

void line_record(struct script *script, struct line *line) {
    line_start(script, line);
    line->digest = wait_for_digest(script, line);
    const idem_result *result = idem_job_result(line->job);
    if (result->n_cached) trial_fail(script->trial, "an engine without a cache reused tokens");
    line->n_tokens = result->n_tokens;
    memcpy(line->ids, result->ids, result->n_tokens * sizeof *result->ids);
    line_cancel(line);
}

size_t line_finish(struct script *script, struct line *line) {
    uint64_t digest = wait_for_digest(script, line);
    const idem_result *result = idem_job_result(line->job);
    size_t n_cached = result->n_cached;
    if (digest != line->digest)
        trial_fail(
            script->trial,
            "request %td got another answer than cold and alone: %zu prompt tokens, %zu of them cached, and "
            "%zu generated",
            line - script->lines, result->n_prompt, n_cached, result->n_tokens - result->n_prompt);
    script->trial->n_identical += result->n_tokens;
    line_cancel(line);
    return n_cached;
}
