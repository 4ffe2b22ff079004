/* Reads long prompts and follow-ups to them in one engine, each once, for bench/report/.
 *
 *   bench_long DEVICE SHAPE STEP...      as in: bench_long cuda flash-next:iq3_s 240000 131072+2085
 *
 * A step N is a new prompt of N tokens, followed by decoding. A step C+N is N new tokens after the first C of
 * the last such prompt, which are cached. Each step prints a line of JSON as it ends. The cache and the
 * timing of stages are on while a prompt is read, so its time includes their costs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/common.h"
#include "base/json/writer.h"
#include "base/random.h"
#include "idem.h"
#include "need.h"

enum { WARM_UP_TOKENS = 4096, PROFILED_STEPS = 4, TIMED_STEPS = 32, MAX_TOKENS = 1 << 20, MAX_STEPS = 64 };
enum { FIRST_PLAIN_ID = 300 }; /* above the tags of a random model */
enum { SPARE_TOKENS = 192 };   /* of KV for each step: its partly used pages, and what it generates */

struct step {
    int n_cached, n_new;
};

struct bench {
    idem_engine *engine;
    int n_vocab;
    int32_t *ids;
    uint64_t prompt_key; /* of the last new prompt */
    struct buffer out;
};

static idem_error err;

static void require(idem_status status) { need(status == IDEM_OK, err.message); }

static struct step parse_step(const char *word) {
    char *end;
    long n_cached = 0, n_new = strtol(word, &end, 10);
    if (*end == '+') {
        n_cached = n_new;
        n_new = strtol(end + 1, &end, 10);
    }
    need(!*end && n_cached >= 0 && n_cached <= MAX_TOKENS && n_new > 0 && n_new <= MAX_TOKENS,
         "a step is N or C+N, with numbers of tokens up to 1048576");
    return (struct step){(int)n_cached, (int)n_new};
}

/* Different keys give different first tokens, so that only what is meant to be shared is. */
static void fill(const struct bench *bench, int first, int count, uint64_t key) {
    uint64_t n_ids = (uint64_t)(bench->n_vocab - FIRST_PLAIN_ID);
    for (int i = 0; i < count; i++)
        bench->ids[first + i] = FIRST_PLAIN_ID + (int32_t)((i ? random_bits(key, (uint64_t)i) : key) % n_ids);
}

static idem_job *submit(const struct bench *bench, int n_prompt, int max_tokens) {
    idem_request request = {
        .prompt = bench->ids, .n_prompt = (size_t)n_prompt, .max_tokens = max_tokens, .ignore_eos = true};
    idem_job *job;
    require(idem_job_open(bench->engine, &request, &job, &err));
    return job;
}

static void finish(idem_job *job) {
    require(idem_job_wait(job, &err));
    idem_job_close(job);
}

static void generate_until(const struct bench *bench, const idem_job *job, size_t n_generated) {
    const idem_result *result = idem_job_result(job);
    while (result->n_tokens < result->n_prompt + n_generated) {
        need(!result->finish,
             result->finish == IDEM_FINISH_ERROR ? result->error.message : "the context is full");
        require(idem_engine_step(bench->engine, &err));
    }
}

/* Milliseconds of each stage since the profile began, over `count`. It ends the profile. */
static void put_stages(struct bench *bench, const char *key, int count) {
    size_t n_stages;
    const idem_stage *stages = idem_engine_stages(bench->engine, &n_stages);
    json_begin(&bench->out, key, '{');
    for (size_t i = 0; i < n_stages; i++)
        json_put_float(&bench->out, stages[i].name, (float)(stages[i].seconds * 1e3 / count));
    json_end(&bench->out, '}');
    idem_engine_profile(bench->engine, false);
}

static void put_decoding(struct bench *bench, const idem_job *job) {
    idem_engine_profile(bench->engine, true);
    generate_until(bench, job, 1 + PROFILED_STEPS);
    put_stages(bench, "decode_stages", PROFILED_STEPS);
    double start = clock_seconds();
    generate_until(bench, job, 1 + PROFILED_STEPS + TIMED_STEPS);
    json_put_float(&bench->out, "decode_tokens_per_s", (float)(TIMED_STEPS / (clock_seconds() - start)));
}

static void run_step(struct bench *bench, struct step step, uint64_t key) {
    if (step.n_cached) {
        /* A job that ends there leaves a snapshot, as the turn before a follow-up does. */
        fill(bench, 0, step.n_cached, bench->prompt_key);
        finish(submit(bench, step.n_cached, 0));
    } else {
        bench->prompt_key = key;
    }
    fill(bench, step.n_cached, step.n_new, key);
    idem_engine_profile(bench->engine, true);
    double start = clock_seconds();
    idem_job *job =
        submit(bench, step.n_cached + step.n_new, 1 + (step.n_cached ? 0 : PROFILED_STEPS + TIMED_STEPS));
    generate_until(bench, job, 1);
    double seconds = clock_seconds() - start;

    struct buffer *out = &bench->out;
    const idem_plan *plan = idem_engine_describe(bench->engine);
    json_begin(out, NULL, '{');
    json_put_int(out, "context", step.n_cached);
    json_put_int(out, "tokens", step.n_new);
    json_put_int(out, "cached_tokens", (int64_t)idem_job_result(job)->n_cached);
    json_put_float(out, "ms", (float)(seconds * 1e3));
    json_put_text(out, "math", plan->math);
    json_put_int(out, "chunk", plan->chunk);
    put_stages(bench, "stages", 1);
    if (!step.n_cached) put_decoding(bench, job);
    json_end(out, '}');
    finish(job);
    need(!out->failed, "out of memory");
    puts(out->data);
    fflush(stdout);
    buffer_free(out);
}

int main(int argc, char **argv) {
    int n_steps = argc - 3, longest = 0;
    need(n_steps > 0 && n_steps <= MAX_STEPS,
         "usage: bench_long DEVICE SHAPE STEP..., with at most 64 steps");
    struct step steps[MAX_STEPS];
    idem_engine_options options = {.device = argv[1], .max_sequences = 1, .cache_host_memory = 1};
    for (int i = 0; i < n_steps; i++) {
        steps[i] = parse_step(argv[3 + i]);
        longest = MAX(longest, steps[i].n_cached ? steps[i].n_cached : steps[i].n_new);
        options.context += SPARE_TOKENS + (steps[i].n_cached ? steps[i].n_new : 0);
    }
    options.context += longest;

    idem_model *model;
    require(idem_model_open_random(argv[2], NULL, &model, &err));
    struct bench bench = {.n_vocab = idem_model_describe(model)->n_vocab};
    bench.ids = calloc((size_t)options.context, sizeof *bench.ids);
    need(bench.ids, "out of memory");
    require(idem_engine_open(model, &options, &bench.engine, &err));
    int n_warm_up = MIN(WARM_UP_TOKENS, steps[0].n_new);
    fill(&bench, 0, n_warm_up, MAX_STEPS);
    finish(submit(&bench, n_warm_up, PROFILED_STEPS));
    for (int i = 0; i < n_steps; i++) run_step(&bench, steps[i], (uint64_t)i);
    idem_engine_close(bench.engine);
    idem_model_close(model);
    free(bench.ids);
    return EXIT_SUCCESS;
}
