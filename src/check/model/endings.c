/* Replies that end without warning, by a stop token or by being closed, or that wait for their masks. On a
 * GPU the next pass is by then under way. None of that may reach a result, then or through the cache. */
#include <string.h>

#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

/* The lengths are those of the prompt and the reply, and cross the end of a page and of a chunk. */
enum { N_PROMPT = 60, STOPPED = 64, CLOSED = 67, WHOLE = 71, N_FOLLOWING = 3 };
enum { STOPPER, CLOSER, BYSTANDER, WAITER, N_FIRST_LINES };

struct endings {
    const idem_model *model; /* NULL for a tiny one */
    idem_engine_options options;
};

static void close_model(void *model) { idem_model_close(model); }

/* `user` counts down the calls that find it not ready, from 2 for each token; or is NULL. */
static idem_status allow_odd_ids(void *user, const int32_t *generated, size_t n_generated, idem_mask *mask,
                                 idem_error *err) {
    (void)generated, (void)n_generated, (void)err;
    int *n_delays = user;
    mask->kind = n_delays && *n_delays > 0 ? IDEM_MASK_NOT_READY : IDEM_MASK_BITS;
    if (n_delays) *n_delays = (*n_delays + 2) % 3;
    memset(mask->bits, 0xAA, mask->n_words * sizeof *mask->bits);
    return IDEM_OK;
}

/* The prompts are one token apart, and their replies hardly repeat a token. */
static void record_first_lines(struct script *script, int32_t *stop_id) {
    int32_t ids[N_PROMPT];
    for (int i = 0; i < N_PROMPT; i++)
        ids[i] = (int32_t)(trial_key(script->trial) % (uint64_t)script->model->info.n_vocab);
    for (int i = 0; i < N_FIRST_LINES; i++) {
        bool is_short = i == BYSTANDER || i == WAITER;
        idem_request request = {.prompt = ids + i,
                                .n_prompt = is_short ? 2 : N_PROMPT - (size_t)i,
                                .max_tokens = WHOLE - N_PROMPT,
                                .ignore_eos = true,
                                .temperature = 100,
                                .seed = (uint64_t)i};
        if (i == WAITER) {
            request.max_tokens = 3;
            request.on_mask = allow_odd_ids;
        }
        line_record(script, script_add(script, request, false));
    }
    struct line *stopper = &script->lines[STOPPER];
    *stop_id = stopper->ids[STOPPED - 1];
    stopper->request.stop_token_ids = stop_id;
    stopper->request.n_stop_token_ids = 1;
    line_record(script, stopper);
}

/* A request that goes on from the first n_tokens of a line, with one more token. */
static struct line *record_sequel(struct script *script, const struct line *line, size_t n_tokens) {
    int32_t ids[WHOLE + 1] = {0};
    memcpy(ids, line->ids, n_tokens * sizeof *ids);
    struct line *sequel = script_add(
        script,
        (idem_request){
            .prompt = ids, .n_prompt = n_tokens + 1, .max_tokens = N_FOLLOWING, .ignore_eos = true},
        true);
    line_record(script, sequel);
    return sequel;
}

static void expect_resumed(struct script *script, struct line *sequel) {
    line_start(script, sequel);
    size_t n_cached = line_finish(script, sequel), n_known = sequel->request.n_prompt - 1;
    if (n_cached + 1 < n_known)
        trial_fail(script->trial, "a sequel reused %zu of the %zu tokens that were there before", n_cached,
                   n_known);
}

static void play(struct trial *trial, const void *parameters) {
    const struct endings *endings = parameters;
    const idem_model *model = endings->model;
    if (!model) {
        idem_model *own = tiny_model_open(trial, &TINY_MODELS[0], endings->options.math);
        trial_hold(trial, own, close_model);
        model = own;
    }
    if (model->info.max_context < WHOLE + 1 + N_FOLLOWING)
        trial_skip(trial, "the model's context is too short");
    idem_engine_options options = endings->options;
    options.context = 16 * PAGE_TOKENS;
    options.chunk = 0;
    options.draft = IDEM_DRAFT_OFF;            /* no pass is queued behind one with drafts */
    options.max_sequences = 2 * N_FIRST_LINES; /* the spare states serve the cache, whatever its memory */
    options.no_cache = true;
    int32_t *stop_id = trial_host(trial, 1, sizeof *stop_id);
    int *n_delays = trial_host(trial, 1, sizeof *n_delays);
    struct script *script = script_open(trial, model, N_FIRST_LINES + 2);
    struct line *lines = script->lines;
    script_use(script, &options);
    record_first_lines(script, stop_id);
    struct line *after_stop = record_sequel(script, &lines[STOPPER], lines[STOPPER].n_tokens);
    struct line *after_close = record_sequel(script, &lines[CLOSER], CLOSED);

    options.no_cache = false;
    script_use(script, &options);
    for (int i = 0; i < WAITER; i++) line_start(script, &lines[i]);
    line_finish(script, &lines[STOPPER]);
    while (idem_job_result(lines[CLOSER].job)->n_tokens < CLOSED) script_step(script);
    line_cancel(&lines[CLOSER]);
    lines[WAITER].request.mask_user = n_delays;
    line_start(script, &lines[WAITER]);
    line_finish(script, &lines[BYSTANDER]);
    line_finish(script, &lines[WAITER]);
    expect_resumed(script, after_stop);
    expect_resumed(script, after_close);

    /* Alone, so that nothing else needs the pass that is under way. */
    line_start(script, &lines[BYSTANDER]);
    for (int i = 0; i < 3; i++) script_step(script);
    line_cancel(&lines[BYSTANDER]);
    if (idem_engine_busy(script->engine) || idem_engine_statistics(script->engine).n_running)
        trial_fail(trial, "the engine is busy with no job");
    line_start(script, &lines[BYSTANDER]);
    line_finish(script, &lines[BYSTANDER]);
}

void check_endings(struct harness *harness, const idem_model *model, const idem_engine_options *options) {
    trial_run(harness, play, &(struct endings){model, *options}, "cache/%s/endings",
              model ? "model" : TINY_MODELS[0].name);
}
