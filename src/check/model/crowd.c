/* The promise in a crowd: many sequences, at every offset in their chunks of the recurrence, generate
 * together while a long prompt is read beside them. Each must get the reply that it gets alone, and the
 * logprobs that scoring its text gives. */
#include <string.h>

#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

struct crowd_size {
    int n_sequences;
    int length_step; /* from one prompt to the next; odd, so that any 64 in a row meet every offset */
    int max_prompt;  /* a multiple of 64, at which the lengths wrap around */
    int n_generated; /* by the first sequence; the others end a little later, one by one */
    int n_long;      /* tokens of the long prompt */
    int chunk;       /* 0 for the default */
};

static const struct crowd_size FULL = {256, 1, 256, 70, 6500, 0},
                               FULL_FOR_LARGE_MODEL = {256, 1, 128, 20, 6500, 0},
                               SMALL = {64, 1, 64, 18, 200, 0}, BRIEF = {4, 61, 64, 7, 40, 24};

enum { LARGE_MODEL = 50000000, N_ENDINGS = 5 };

struct crowd {
    const idem_model *model; /* or NULL, and then: */
    const struct tiny_model *tiny;
    idem_engine_options options;
    bool is_emulated;
};

static void close_model(void *model) { idem_model_close(model); }
static void close_job(void *job) { idem_job_close(job); }

/* Allows two ids in three, and which depends on the token before. */
static idem_status allow_most(void *user, const int32_t *generated, size_t n_generated, idem_mask *mask,
                              idem_error *err) {
    (void)user, (void)err;
    mask->kind = IDEM_MASK_BITS;
    for (size_t word = 0; word < mask->n_words; word++)
        mask->bits[word] = 0xDB6DB6DBU >> (n_generated ? generated[n_generated - 1] % 3 : 0);
    return IDEM_OK;
}

/* Those with penalties or a mask end first, so that the last steps need nothing from the host. */
static idem_request request_of(const struct crowd_size *size, int index, const int32_t *ids) {
    idem_request request = {.prompt = ids + index,
                            .n_prompt =
                                (size_t)(size->max_prompt - index * size->length_step % size->max_prompt),
                            .max_tokens = size->n_generated + index % N_ENDINGS,
                            .ignore_eos = true,
                            .temperature = index % 3 ? 1 : 0,
                            .top_k = index % 2 ? 20 : 0,
                            .top_p = 0.9f,
                            .seed = (uint64_t)index,
                            .n_top = index % 7 == 1 ? 3 : 0};
    if (index % (2 * N_ENDINGS) == 0) request.on_mask = allow_most;
    if (index % (3 * N_ENDINGS) == 0) request.repetition_penalty = 1.5f;
    return request;
}

static void expect_rescored(struct script *script, struct line *lines, int n_lines) {
    struct trial *trial = script->trial;
    const struct holding *mark = trial->holdings;
    idem_job **jobs = trial_host(trial, (size_t)n_lines, sizeof(idem_job *));
    idem_error err;
    for (int i = 0; i < n_lines; i++) {
        idem_request request = {
            .prompt = lines[i].ids, .n_prompt = lines[i].n_tokens, .prompt_logprobs = true};
        trial_require(trial, idem_job_open(script->engine, &request, &jobs[i], &err), &err);
        trial_hold(trial, jobs[i], close_job);
    }
    for (int i = 0; i < n_lines; i++) {
        trial_require(trial, idem_job_wait(jobs[i], &err), &err);
        const idem_result *generated = idem_job_result(lines[i].job), *scored = idem_job_result(jobs[i]);
        size_t first = generated->n_prompt, n_generated = lines[i].n_tokens - first;
        if (generated->n_tokens != lines[i].n_tokens ||
            memcmp((const void *)(generated->logprobs + first), scored->logprobs + first,
                   n_generated * sizeof(float)) != 0)
            trial_fail(trial, "request %d: the logprobs of its reply are not those of its text when scored",
                       i);
        trial->n_identical += n_generated;
    }
    trial_release(trial, mark);
}

static bool all_generate(const struct line *lines, int n_lines) {
    for (int i = 0; i < n_lines; i++) {
        const idem_result *result = idem_job_result(lines[i].job);
        if (result->n_tokens == result->n_prompt && !result->finish) return false;
    }
    return true;
}

/* As many of the sequences as the device has room for. */
static idem_engine_options fit_crowd(const idem_model *model, idem_engine_options options,
                                     const struct crowd_size *size) {
    options.no_cache = true;
    options.chunk = size->chunk;
    int sequence_tokens = ROUND_UP(size->max_prompt + size->n_generated + N_ENDINGS, PAGE_TOKENS);
    idem_plan plan;
    for (int n_sequences = size->n_sequences;; n_sequences /= 2) {
        options.max_sequences = n_sequences + 1;
        options.context = n_sequences * sequence_tokens + size->n_long + PAGE_TOKENS;
        if (n_sequences == 1 ||
            (idem_engine_plan(model, &options, &plan, NULL) == IDEM_OK && !plan.streamed_bytes))
            return options;
    }
}

static void play(struct trial *trial, const void *parameters) {
    const struct crowd *crowd = parameters;
    const idem_model *model = crowd->model;
    if (!model) {
        idem_model *own = tiny_model_open(trial, crowd->tiny, crowd->options.math);
        trial_hold(trial, own, close_model);
        model = own;
    }
    bool is_large = model->info.n_parameters > LARGE_MODEL;
    struct crowd_size size = trial->full                      ? (is_large ? FULL_FOR_LARGE_MODEL : FULL)
                             : is_large || crowd->is_emulated ? BRIEF
                                                              : SMALL;
    size.n_long = MIN(size.n_long, model->info.max_context - 1);
    if (model->info.max_context < size.max_prompt + size.n_generated + N_ENDINGS)
        trial_skip(trial, "the model's context is too short");
    idem_engine_options options = fit_crowd(model, crowd->options, &size);
    int n_sequences = options.max_sequences - 1, n_ids = size.n_long + size.max_prompt + n_sequences;
    int32_t *ids = trial_host(trial, (size_t)n_ids, sizeof *ids);
    for (int i = 0; i < n_ids; i++) ids[i] = (int32_t)(trial_key(trial) % (uint64_t)model->info.n_vocab);

    struct script *script = script_open(trial, model, n_sequences + 1);
    script_use(script, &options);
    for (int i = 0; i < n_sequences; i++)
        line_record(script, script_add(script, request_of(&size, i, ids), false));
    struct line *reader = script_add(
        script, (idem_request){.prompt = ids, .n_prompt = (size_t)size.n_long, .max_tokens = 1}, false);
    line_record(script, reader);

    for (int i = 0; i < n_sequences; i++) line_start(script, &script->lines[i]);
    while (!all_generate(script->lines, n_sequences)) script_step(script);
    line_start(script, reader);
    int most_running = 0;
    while (idem_engine_busy(script->engine)) {
        script_step(script);
        most_running = MAX(most_running, idem_engine_statistics(script->engine).n_running);
    }
    line_finish(script, reader);
    expect_rescored(script, script->lines, n_sequences);
    for (int i = 0; i < n_sequences; i++) line_finish(script, &script->lines[i]);
    if (most_running <= size.n_sequences)
        trial_skip(trial, "no bit moved, but this device did not run the whole crowd at once");
}

void check_crowd(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                 bool is_emulated) {
    struct crowd crowd = {model, NULL, *options, is_emulated};
    if (model) trial_run(harness, play, &crowd, "promise/model/crowd");
    for (int i = 0; !model && i < (harness->full ? N_TINY_SHAPES : 1); i++) {
        crowd.tiny = &TINY_MODELS[i];
        trial_run(harness, play, &crowd, "promise/%s/crowd", crowd.tiny->name);
    }
}
