/* Reads a prompt and generates from it within a memory budget, for bench/report/.
 *
 *   bench_streaming DEVICE SHAPE TOKENS STEPS [BYTES]     as in: bench_streaming cuda 9b 32768 32 8000000000
 *
 * It prints one line of JSON. `digest` covers every logit of the tokens that were generated, and must not
 * depend on BYTES. The stages are of a second reading, since timing them slows a GPU. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/common.h"
#include "base/json/writer.h"
#include "base/random.h"
#include "idem.h"
#include "need.h"

enum { WARM_UP_TOKENS = 2048, SHORT_TOKENS = 16, FEW_STEPS = 2, MAX_TOKENS = 1 << 20, MAX_DEVICES = 65 };

struct bench {
    idem_engine *engine;
    size_t n_vocab;
    int32_t *ids;
    uint64_t digest;
    struct buffer out;
};

static idem_error err;

static void require(idem_status status) { need(status == IDEM_OK, err.message); }

static uint64_t parse_number(const char *word, uint64_t max) {
    char *end;
    uint64_t number = strtoull(word, &end, 10);
    need(!*end && number > 0 && number <= max,
         "TOKENS, STEPS and BYTES are positive, and the first two at most 1048576");
    return number;
}

static void hash_logits(void *user, size_t position, const float *logits) {
    struct bench *bench = user;
    bench->digest = XXH3_64bits_withSeed(logits, bench->n_vocab * sizeof *logits, bench->digest + position);
}

/* Tokens are drawn: the best one of a random model may repeat, and would find all its experts cached. */
static idem_job *submit(struct bench *bench, int n_prompt, int n_steps) {
    for (int i = 0; i < n_prompt; i++)
        bench->ids[i] = (int32_t)(random_bits(bench->digest, (uint64_t)i) % bench->n_vocab);
    idem_request request = {.prompt = bench->ids,
                            .n_prompt = (size_t)n_prompt,
                            .max_tokens = 1 + n_steps,
                            .temperature = 1,
                            .ignore_eos = true,
                            .on_logits = hash_logits,
                            .user = bench};
    idem_job *job;
    require(idem_job_open(bench->engine, &request, &job, &err));
    return job;
}

static void put_phase(struct bench *bench, const char *key, const idem_job *job, int n_generated,
                      bool profile) {
    const idem_result *result = idem_job_result(job);
    idem_statistics before = idem_engine_statistics(bench->engine);
    idem_engine_profile(bench->engine, profile);
    double start = clock_seconds();
    while (!result->finish && result->n_tokens < result->n_prompt + (size_t)n_generated)
        require(idem_engine_step(bench->engine, &err));
    double seconds = clock_seconds() - start;
    need(result->finish != IDEM_FINISH_ERROR, result->error.message);

    idem_statistics after = idem_engine_statistics(bench->engine);
    struct buffer *out = &bench->out;
    json_begin(out, key, '{');
    json_put_int(out, "tokens", (int64_t)(after.n_read - before.n_read));
    json_put_float(out, "ms", (float)(seconds * 1e3));
    json_put_int(out, "bytes", (int64_t)(after.n_streamed_bytes - before.n_streamed_bytes));
    json_put_int(out, "uses", (int64_t)(after.n_expert_uses - before.n_expert_uses));
    json_put_int(out, "hits", (int64_t)(after.n_expert_hits - before.n_expert_hits));
    if (profile) {
        size_t n_stages;
        const idem_stage *stages = idem_engine_stages(bench->engine, &n_stages);
        json_begin(out, "stages", '{');
        for (size_t i = 0; i < n_stages; i++)
            json_put_float(out, stages[i].name, (float)(stages[i].seconds * 1e3));
        json_end(out, '}');
    }
    json_end(out, '}');
}

static void put_job(struct bench *bench, const char *key, int n_prompt, int n_steps, bool profile) {
    idem_job *job = submit(bench, n_prompt, n_steps);
    json_begin(&bench->out, key, '{');
    put_phase(bench, "prefill", job, 1, profile);
    put_phase(bench, "decode", job, 1 + n_steps, profile);
    json_end(&bench->out, '}');
    idem_job_close(job);
}

/* card_used_bytes is the driver's count for the whole card, other processes included. */
static void put_plan(struct buffer *out, const idem_plan *plan) {
    json_put_text(out, "math", plan->math);
    json_put_int(out, "chunk", plan->chunk);
    json_put_int(out, "cached_experts", plan->cached_experts);
    json_put_int(out, "streamed_bytes", (int64_t)plan->streamed_bytes);
    json_put_int(out, "planned_bytes",
                 (int64_t)(plan->weight_bytes + plan->kv_bytes + plan->state_bytes + plan->scratch_bytes));
    idem_device devices[MAX_DEVICES];
    for (size_t i = 0, n_devices = idem_devices(devices, MAX_DEVICES); i < n_devices; i++) {
        size_t length = strlen(devices[i].id);
        if (strncmp(plan->device, devices[i].id, length) == 0 && plan->device[length] == ' ')
            json_put_int(out, "card_used_bytes", (int64_t)(devices[i].total_bytes - devices[i].free_bytes));
    }
}

int main(int argc, char **argv) {
    need(argc == 5 || argc == 6, "usage: bench_streaming DEVICE SHAPE TOKENS STEPS [BYTES]");
    int n_tokens = (int)parse_number(argv[3], MAX_TOKENS), n_steps = (int)parse_number(argv[4], MAX_TOKENS);
    idem_engine_options options = {.device = argv[1],
                                   .draft = IDEM_DRAFT_OFF,
                                   .context = n_tokens + n_steps + 1,
                                   .max_sequences = 1,
                                   .gpu_memory = argc == 6 ? parse_number(argv[5], INT64_MAX) : 0,
                                   .no_cache = true};
    idem_model *model;
    require(idem_model_open_random(argv[2], NULL, &model, &err));
    struct bench bench = {.n_vocab = (size_t)idem_model_describe(model)->n_vocab,
                          .ids = calloc((size_t)n_tokens, sizeof *bench.ids)};
    need(bench.ids, "out of memory");
    double start = clock_seconds();
    require(idem_engine_open(model, &options, &bench.engine, &err));
    json_begin(&bench.out, NULL, '{');
    json_put_float(&bench.out, "load_seconds", (float)(clock_seconds() - start));

    put_job(&bench, "warm_up", MIN(WARM_UP_TOKENS, n_tokens), MIN(FEW_STEPS, n_steps), false);
    put_job(&bench, "timed", n_tokens, n_steps, false);
    put_job(&bench, "short", MIN(SHORT_TOKENS, n_tokens), 0, false);
    put_job(&bench, "profiled", n_tokens, MIN(FEW_STEPS, n_steps), true);
    put_plan(&bench.out, idem_engine_describe(bench.engine));
    char digest[17];
    snprintf(digest, sizeof digest, "%016" PRIx64, bench.digest);
    json_put_text(&bench.out, "digest", digest);
    json_end(&bench.out, '}');
    need(!bench.out.failed, "out of memory");
    puts(bench.out.data);
    buffer_free(&bench.out);
    idem_engine_close(bench.engine);
    idem_model_close(model);
    free(bench.ids);
    return EXIT_SUCCESS;
}
