/* What the prefix cache gains and costs, through the public API. Every figure is measured with the cache and
 * without it, and the answers must have the same bits.
 *
 *   bench_cache DEVICE SHAPE      as in: bench_cache cuda 9b:bf16
 *
 * On the CPU the sizes are a fraction of those on a GPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/common.h"
#include "base/random.h"
#include "idem.h"
#include "need.h"

enum { MAX_JOBS = 256, N_REPEATS = 5, CANDIDATE = 32, FOLLOW_UP = 200, REPLY = 8, SHORT = 128, LONE = 512 };
enum { FIRST_PLAIN_ID = 300 }; /* above the tags of a random model */

struct sizes {
    int n_candidates, state, conversation, n_short, one_prompt;
};

static const struct sizes GPU_SIZES = {63, 3072, 32768, 256, 4096}, CPU_SIZES = {15, 384, 2048, 16, 1024};

struct bench {
    const idem_model *model;
    idem_engine *engine;
    struct sizes sizes;
    int32_t *ids; /* room for the conversation and its follow-up */
};

struct timing {
    double ms;
    uint64_t digest;
};

enum figure { CANDIDATES, FOLLOW, SHORTS, ONE_PROMPT, LONE_PROMPT, SCORING, N_FIGURES };

static void require(idem_status status, const idem_error *err) { need(status == IDEM_OK, err->message); }

/* Different keys give different first tokens, so that only what is meant to be shared is. */
static void fill(const struct bench *bench, int first, int count, uint64_t key) {
    uint64_t n_ids = (uint64_t)(idem_model_describe(bench->model)->n_vocab - FIRST_PLAIN_ID);
    for (int i = 0; i < count; i++)
        bench->ids[first + i] = FIRST_PLAIN_ID + (int32_t)((i ? random_bits(key, (uint64_t)i) : key) % n_ids);
}

static idem_job *submit(const struct bench *bench, int n_prompt, idem_request request) {
    idem_job *job;
    idem_error err;
    request.prompt = bench->ids;
    request.n_prompt = (size_t)n_prompt;
    request.ignore_eos = true;
    require(idem_job_open(bench->engine, &request, &job, &err), &err);
    return job;
}

static uint64_t digest_floats(uint64_t digest, const float *values, size_t count) {
    for (size_t i = 0; values && i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        digest = random_bits(digest, bits);
    }
    return digest;
}

/* Waits for the jobs and closes them. */
static struct timing finish(idem_job **jobs, int n_jobs, double start) {
    idem_error err;
    for (int i = 0; i < n_jobs; i++) require(idem_job_wait(jobs[i], &err), &err);
    struct timing timing = {(clock_seconds() - start) * 1e3, 0};
    for (int i = 0; i < n_jobs; i++) {
        const idem_result *result = idem_job_result(jobs[i]);
        timing.digest = random_bits(timing.digest, (uint64_t)result->ids[result->n_tokens - 1]);
        timing.digest = digest_floats(timing.digest, result->logprobs, result->n_tokens);
        timing.digest = digest_floats(timing.digest, result->last_logits, 2);
        idem_job_close(jobs[i]);
    }
    return timing;
}

static struct timing time_one(const struct bench *bench, int n_prompt, idem_request request) {
    double start = clock_seconds();
    idem_job *job = submit(bench, n_prompt, request);
    return finish(&job, 1, start);
}

static int compare_times(const void *a, const void *b) {
    double x = ((const struct timing *)a)->ms, y = ((const struct timing *)b)->ms;
    return (x > y) - (x < y);
}

/* The time to the first token of prompts that differ after n_kept tokens: the median, and the first answer.
 */
static struct timing time_repeats(const struct bench *bench, int n_kept, int n_new, int n_repeats,
                                  uint64_t key) {
    struct timing timings[N_REPEATS];
    for (int i = 0; i < n_repeats; i++) {
        fill(bench, n_kept, n_new, key + (uint64_t)i);
        timings[i] = time_one(bench, n_kept + n_new, (idem_request){.max_tokens = 1});
    }
    uint64_t digest = timings[0].digest;
    qsort(timings, (size_t)n_repeats, sizeof *timings, compare_times);
    return (struct timing){timings[n_repeats / 2].ms, digest};
}

/* Prompts that arrive together, and whose first n_shared tokens are the same and are not cached yet. */
static struct timing time_crowd(const struct bench *bench, int n_jobs, int n_shared, int n_own,
                                idem_request request) {
    idem_job *jobs[MAX_JOBS];
    fill(bench, 0, n_shared, 0);
    double start = clock_seconds();
    for (int i = 0; i < n_jobs; i++) {
        fill(bench, n_shared, n_own, 1 + (uint64_t)i);
        jobs[i] = submit(bench, n_shared + n_own, request);
    }
    return finish(jobs, n_jobs, start);
}

static struct timing time_follow_up(const struct bench *bench, int n_repeats) {
    int length = bench->sizes.conversation;
    fill(bench, 0, length - REPLY, 300);
    idem_job *job = submit(bench, length - REPLY, (idem_request){.max_tokens = REPLY});
    idem_error err;
    require(idem_job_wait(job, &err), &err);
    memcpy(bench->ids, idem_job_result(job)->ids, (size_t)length * sizeof *bench->ids);
    idem_job_close(job);
    return time_repeats(bench, length, FOLLOW_UP, n_repeats, 0);
}

/* In MiB: what is in use on the GPUs, and the most that the process has had on the host. */
static void measure_memory(double *device, double *host) {
    idem_device devices[16];
    size_t n_devices = idem_devices(devices, COUNT_OF(devices));
    *device = 0;
    for (size_t i = 1; i < n_devices; i++)
        *device += (double)(devices[i].total_bytes - devices[i].free_bytes) / 0x1p20;
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    *host = (double)usage.ru_maxrss / 1024;
}

static void open_engine(struct bench *bench, idem_engine_options options) {
    idem_error err;
    require(idem_engine_open(bench->model, &options, &bench->engine, &err), &err);
    /* Warms up every kernel, and the rotary table. */
    fill(bench, 0, bench->sizes.one_prompt, 310);
    time_one(bench, bench->sizes.one_prompt, (idem_request){.max_tokens = 2, .prompt_logprobs = true});
}

/* `growth` is that of the memory on the device and on the host while scoring. */
static void measure(struct bench *bench, const char *device, bool caches, struct timing *timings,
                    double *growth) {
    static const int32_t ANSWERS[] = {'Y', 'N'};
    const struct sizes *sizes = &bench->sizes;
    open_engine(bench, (idem_engine_options){.device = device, .no_cache = !caches});
    timings[CANDIDATES] = time_crowd(bench, sizes->n_candidates, sizes->state, CANDIDATE,
                                     (idem_request){.last_ids = ANSWERS, .n_last_ids = 2});
    timings[FOLLOW] = time_follow_up(bench, caches ? N_REPEATS : 1);
    timings[SHORTS] = time_crowd(bench, sizes->n_short, 0, SHORT, (idem_request){.max_tokens = 1});
    timings[ONE_PROMPT] = time_repeats(bench, 0, sizes->one_prompt, N_REPEATS, 320);
    timings[LONE_PROMPT] = time_repeats(bench, 0, LONE, N_REPEATS, 330);
    double before[2];
    measure_memory(&before[0], &before[1]);
    fill(bench, 0, sizes->conversation, 340);
    timings[SCORING] =
        time_one(bench, sizes->conversation, (idem_request){.prompt_logprobs = true, .n_top = 1});
    measure_memory(&growth[0], &growth[1]);
    for (int i = 0; i < 2; i++) growth[i] -= before[i];
    idem_engine_close(bench->engine);
}

/* The device holds one conversation. A second pushes it out to the host, and a follow-up brings it back. */
static bool measure_spill(struct bench *bench, const char *device, struct timing cold) {
    int length = bench->sizes.conversation;
    idem_engine_options options = {.device = device, .context = length + 2 * FOLLOW_UP, .cache_memory = 1};
    idem_plan plan;
    idem_error err;
    require(idem_engine_plan(bench->model, &options, &plan, &err), &err);
    options.cache_host_memory = 5 * plan.kv_bytes + 8 * plan.state_bytes / (uint64_t)plan.max_sequences;
    open_engine(bench, options);
    time_follow_up(bench, 1);
    size_t n_bytes = (size_t)length * sizeof *bench->ids;
    int32_t *conversation = malloc(n_bytes);
    if (!conversation) exit(EXIT_FAILURE);
    memcpy(conversation, bench->ids, n_bytes);
    struct timing pushing = time_repeats(bench, 0, length + FOLLOW_UP, 1, 350);
    memcpy(bench->ids, conversation, n_bytes);
    struct timing back = time_repeats(bench, length, FOLLOW_UP, 1, 0);
    printf("| A cold prompt of that length, which spills another to the host | %.1f | %.1f | %.2f | |\n",
           pushing.ms, cold.ms, cold.ms / pushing.ms);
    printf("| The follow-up, from the host, which spills that one | %.1f | %.1f | %.2f | %s |\n", back.ms,
           cold.ms, cold.ms / back.ms, back.digest == cold.digest ? "same" : "DIFFER");
    free(conversation);
    idem_engine_close(bench->engine);
    return back.digest == cold.digest;
}

static bool print_rows(const struct sizes *sizes, const struct timing *cached, const struct timing *cold) {
    char names[N_FIGURES][96];
    snprintf(names[CANDIDATES], sizeof *names, "%d candidates of %d tokens over a state of %d",
             sizes->n_candidates, CANDIDATE, sizes->state);
    snprintf(names[FOLLOW], sizeof *names, "First token of a %d-token follow-up to %d", FOLLOW_UP,
             sizes->conversation);
    snprintf(names[SHORTS], sizeof *names, "%d prompts of %d tokens", sizes->n_short, SHORT);
    snprintf(names[ONE_PROMPT], sizeof *names, "One cold prompt of %d", sizes->one_prompt);
    snprintf(names[LONE_PROMPT], sizeof *names, "One cold prompt of %d", LONE);
    snprintf(names[SCORING], sizeof *names, "Scoring %d tokens", sizes->conversation);
    printf("| Work | With the cache, ms | Without, ms | Speed-up | Bits |\n|---|---:|---:|---:|---|\n");
    bool same = true;
    for (int i = 0; i < N_FIGURES; i++) {
        same &= cached[i].digest == cold[i].digest;
        printf("| %s | %.1f | %.1f | %.2f | %s |\n", names[i], cached[i].ms, cold[i].ms,
               cold[i].ms / cached[i].ms, cached[i].digest == cold[i].digest ? "same" : "DIFFER");
    }
    return same;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: bench_cache DEVICE SHAPE\n");
        return 2;
    }
    idem_model *model;
    idem_plan plan;
    idem_error err;
    require(idem_model_open_random(argv[2], NULL, &model, &err), &err);
    require(idem_engine_plan(model, &(idem_engine_options){.device = argv[1]}, &plan, &err), &err);
    struct bench bench = {model, .sizes = strncmp(plan.device, "cpu", 3) == 0 ? CPU_SIZES : GPU_SIZES};
    struct sizes *sizes = &bench.sizes;
    sizes->conversation = MIN(sizes->conversation, idem_model_describe(model)->max_context - 2 * FOLLOW_UP);
    bench.ids = malloc((size_t)(sizes->conversation + FOLLOW_UP) * sizeof *bench.ids);
    if (!bench.ids) return EXIT_FAILURE;
    printf("%s on %s: %s kernels, %s math, chunk %d, %d sequences\n\n", argv[2], plan.device, plan.kernels,
           plan.math, plan.chunk, plan.max_sequences);

    struct timing cached[N_FIGURES], cold[N_FIGURES];
    double growth[2];
    measure(&bench, argv[1], true, cached, growth);
    measure(&bench, argv[1], false, cold, (double[2]){0});
    bool same = print_rows(sizes, cached, cold);
    fflush(stdout);
    same &= measure_spill(&bench, argv[1], cold[FOLLOW]);
    double short_rate = sizes->n_short * SHORT / cached[SHORTS].ms;
    printf("\nWith the cache, the short prompts ran at %.0f tokens/s: %.0f%% of one prompt of %d with it, "
           "and %.0f%% of one "
           "without.\n",
           short_rate * 1e3, 100 * short_rate * cached[ONE_PROMPT].ms / sizes->one_prompt, sizes->one_prompt,
           100 * short_rate * cold[ONE_PROMPT].ms / sizes->one_prompt);
    printf("While scoring with it, GPU memory grew by %.0f MiB and the process's peak by %.0f MiB.\n",
           growth[0], growth[1]);
    free(bench.ids);
    idem_model_close(model);
    return same ? EXIT_SUCCESS : EXIT_FAILURE;
}
