/* Checks of the promise on a whole model, run through the public API. */
#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "base/half.h"
#include "check/harness/expect.h"
#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

enum {
    MAX_TOKENS = 6500,
    N_GENERATED = 10,
    N_SEQUENCES = 4,
    EOS_SPACING = 23,
    SHORT_CHUNK = 7,       /* cuts an indexer block at every offset, and is shorter than what PLE remembers */
    LARGE_MODEL = 50000000 /* parameters */
};

/* Tokens in each kind of run. Generation crosses `boundary`, where a GDN chunk and a KV page end, and where
 * possible a segment of attention. */
struct lengths {
    int whole, chunked, one_by_one, boundary;
};

static const struct lengths SMALL = {300, 135, 12, 128}, SMALL_FOR_LARGE_MODEL = {135, 70, 8, 64},
                            BRIEF = {48, 36, 0, 32}, FULL = {MAX_TOKENS, MAX_TOKENS, 1100, 6144},
                            FULL_FOR_LARGE_MODEL = {MAX_TOKENS, 1100, 135, 6144};

/* What a job saw. Entry i is about the logits that predict token i, so entry 0 is unused. */
struct record {
    int n_vocab, n_tokens, n_hashes;
    int32_t ids[MAX_TOKENS];
    uint64_t hashes[MAX_TOKENS];
    float logprobs[MAX_TOKENS];
};

/* A model, and what its checks share because making it takes seconds. */
struct subject {
    const struct tiny_model *tiny; /* to open on first use; NULL if the caller gave a model */
    bool is_brief;                 /* only what the dense models cannot show, for an emulator's sake */
    const idem_model *model;
    idem_model *own_model;
    idem_engine_options options;
    struct lengths lengths;
    double roundoff; /* of the math mode */
    idem_engine *engine;
    int chunk, n_threads;   /* as asked of that engine */
    struct record baseline; /* random tokens, read alone and whole; n_tokens is 0 until then */
};

struct variant {
    struct subject *subject;
    int chunk, n_threads; /* 0: whole, and as the caller asked */
};

static idem_engine *use_engine(struct trial *trial, const struct variant *variant) {
    struct subject *s = variant->subject;
    if (s->engine && s->chunk == variant->chunk && s->n_threads == variant->n_threads) return s->engine;
    idem_engine_close(s->engine);
    idem_engine_options options = s->options;
    options.chunk = variant->chunk ? variant->chunk : s->lengths.whole;
    if (variant->n_threads) options.n_threads = variant->n_threads;
    options.context = s->lengths.whole + N_SEQUENCES * 2 * PAGE_TOKENS;
    options.max_sequences = N_SEQUENCES;
    options.no_cache = true;
    s->chunk = variant->chunk;
    s->n_threads = variant->n_threads;
    idem_error err;
    trial_require(trial, idem_engine_open(s->model, &options, &s->engine, &err), &err);
    return s->engine;
}

static void hash_logits(void *user, size_t position, const float *logits) {
    struct record *record = user;
    record->hashes[position] = XXH3_64bits(logits, (size_t)record->n_vocab * sizeof *logits);
    record->n_hashes++;
}

static void close_job(void *job) { idem_job_close(job); }

struct reading {
    idem_job *job;
    struct record *record;
    int first; /* the first position with a logprob */
};

/* Scores a prompt, or with n_generated only what follows it. */
static struct reading start(struct trial *trial, const struct subject *s, idem_engine *engine,
                            const int32_t *prompt, int n_prompt, int n_generated) {
    struct reading reading = {NULL, trial_host(trial, 1, sizeof(struct record)), n_generated ? n_prompt : 1};
    reading.record->n_vocab = idem_model_describe(s->model)->n_vocab;
    reading.record->n_tokens = n_prompt + n_generated;
    idem_request request = {.prompt = prompt,
                            .n_prompt = (size_t)n_prompt,
                            .max_tokens = n_generated,
                            .prompt_logprobs = !n_generated,
                            .temperature = 1,
                            .ignore_eos = true,
                            .on_logits = hash_logits,
                            .user = reading.record};
    idem_error err;
    trial_require(trial, idem_job_open(engine, &request, &reading.job, &err), &err);
    trial_hold(trial, reading.job, close_job);
    return reading;
}

static const struct record *finish(struct trial *trial, struct reading reading) {
    idem_error err;
    trial_require(trial, idem_job_wait(reading.job, &err), &err);
    const idem_result *result = idem_job_result(reading.job);
    struct record *record = reading.record;
    if (result->n_tokens != (size_t)record->n_tokens || record->n_hashes != record->n_tokens - reading.first)
        trial_fail(trial, "a job gave %zu tokens and %d rows of logits, not %d and %d", result->n_tokens,
                   record->n_hashes, record->n_tokens, record->n_tokens - reading.first);
    memcpy(record->ids, result->ids, result->n_tokens * sizeof *result->ids);
    memcpy(record->logprobs, result->logprobs, result->n_tokens * sizeof *result->logprobs);
    return record;
}

static void expect_record(struct trial *trial, const char *what, const struct record *got,
                          const struct record *want) {
    for (int i = got->n_tokens - got->n_hashes; i < got->n_tokens; i++) {
        bool same_logits = got->hashes[i] == want->hashes[i];
        if (!same_logits || f32_to_bits(got->logprobs[i]) != f32_to_bits(want->logprobs[i]))
            trial_fail(trial, "%s: the %s for token %d of %d moved: its logprob is %.9g, and was %.9g", what,
                       same_logits ? "logprob" : "logits", i, got->n_tokens, got->logprobs[i],
                       want->logprobs[i]);
    }
    trial->n_identical += (size_t)got->n_hashes * (size_t)got->n_vocab;
}

static void open_model(struct trial *trial, struct subject *s) {
    if (!s->model) {
        s->own_model = tiny_model_open(trial, s->tiny, s->options.math);
        s->model = s->own_model;
    }
    const idem_model_info *info = idem_model_describe(s->model);
    bool large = info->n_parameters > LARGE_MODEL;
    s->lengths =
        trial->full ? (large ? FULL_FOR_LARGE_MODEL : FULL) : (large ? SMALL_FOR_LARGE_MODEL : SMALL);
    if (info->max_context < s->lengths.whole)
        s->lengths = info->max_context < SMALL.whole ? SMALL_FOR_LARGE_MODEL : SMALL;
    if (s->is_brief) s->lengths = BRIEF;
    if (info->max_context < s->lengths.whole) trial_skip(trial, "the model's context is too short to cut");
    /* Rows that select their blocks come only after the budget. */
    int past_budget = MIN(info->attention_budget + 3 * QSA_BLOCK, s->lengths.whole);
    if (!info->attention_budget || past_budget == s->lengths.whole) return;
    s->lengths.chunked =
        MAX(s->lengths.chunked, MIN(past_budget + 2 * PAGE_TOKENS * trial->full, s->lengths.whole));
    if (!large) s->lengths.one_by_one = MAX(s->lengths.one_by_one, past_budget);
}

static const struct record *baseline(struct trial *trial, struct subject *s) {
    if (s->baseline.n_tokens) return &s->baseline;
    open_model(trial, s);
    int32_t *ids = s->baseline.ids;
    for (int i = 0; i < s->lengths.whole; i++)
        ids[i] = (int32_t)(random_bits(0, (uint64_t)i) % (uint64_t)idem_model_describe(s->model)->n_vocab);
    for (int i = EOS_SPACING; s->model->config.ngrams.size && i < s->lengths.whole; i += EOS_SPACING)
        ids[i] = s->model->config.ngrams.eos;
    const struct holding *mark = trial->holdings;
    idem_engine *engine = use_engine(trial, &(struct variant){s, 0, 0});
    s->baseline = *finish(trial, start(trial, s, engine, ids, s->lengths.whole, 0));
    trial_release(trial, mark);
    return &s->baseline;
}

static void reread(struct trial *trial, const void *parameters) {
    const struct variant *variant = parameters;
    struct subject *s = variant->subject;
    const struct record *want = baseline(trial, s);
    int n_tokens = variant->chunk == 1 ? s->lengths.one_by_one : s->lengths.chunked;
    struct reading reading = start(trial, s, use_engine(trial, variant), want->ids, n_tokens, 0);
    expect_record(trial, "against the whole prompt", finish(trial, reading), want);
}

static void expect_rescored(struct trial *trial, const struct subject *s, idem_engine *engine,
                            const struct record *generated) {
    struct reading again = start(trial, s, engine, generated->ids, generated->n_tokens, 0);
    expect_record(trial, "generated against re-scored", generated, finish(trial, again));
}

static void generate(struct trial *trial, const void *parameters) {
    const struct variant *variant = parameters;
    struct subject *s = variant->subject;
    const int32_t *ids = baseline(trial, s)->ids;
    idem_engine *engine = use_engine(trial, variant);
    struct reading reading = start(trial, s, engine, ids, s->lengths.boundary - N_GENERATED / 2, N_GENERATED);
    expect_rescored(trial, s, engine, finish(trial, reading));
}

/* Prompts of three lengths join a job that is already generating from other tokens. */
static void batch(struct trial *trial, const void *parameters) {
    const struct variant *variant = parameters;
    struct subject *s = variant->subject;
    const struct record *want = baseline(trial, s);
    idem_engine *engine = use_engine(trial, variant);
    struct reading generating = start(trial, s, engine, want->ids + 1, 5, 4), prompts[N_SEQUENCES - 1];
    idem_error err;
    trial_require(trial, idem_engine_step(engine, &err), &err);
    int lengths[N_SEQUENCES - 1] = {21, s->lengths.boundary / 2 + 3, 2};
    for (int i = 0; i < N_SEQUENCES - 1; i++) prompts[i] = start(trial, s, engine, want->ids, lengths[i], 0);
    for (int i = 0; i < N_SEQUENCES - 1; i++)
        expect_record(trial, "in a batch against alone", finish(trial, prompts[i]), want);
    expect_rescored(trial, s, engine, finish(trial, generating));
}

static void close_engine(void *engine) { idem_engine_close(engine); }

/* A random model's logits have a deviation of 2, and the few dozen roundings on the way to one add in squares
 * to some 6 roundoffs. The mean error is the sharp test; single tokens err several times more. But a
 * rounding that changes an expert or a block moves a token by far more than itself. The odds of that follow
 * the roundoff, so in such a model a like share of the tokens may be beyond the tolerance. */
static void against_f32(struct trial *trial, const void *parameters) {
    struct subject *s = ((const struct variant *)parameters)->subject;
    const struct record *got = baseline(trial, s);
    idem_engine_options options = {
        .device = "cpu", .math = IDEM_MATH_F32, .context = got->n_tokens, .no_cache = true};
    idem_engine *engine;
    idem_error err;
    trial_require(trial, idem_engine_open(s->model, &options, &engine, &err), &err);
    trial_hold(trial, engine, close_engine);
    const struct record *want = finish(trial, start(trial, s, engine, got->ids, got->n_tokens, 0));

    double mean = 0, mean_tolerance = 16 * s->roundoff, tolerance = 8 * mean_tolerance;
    int n_excused =
        s->model->config.moe.n_experts ? (int)ceil(MIN(32 * s->roundoff, 0.125) * got->n_tokens) : 0;
    for (int i = 1; i < got->n_tokens; i++) {
        double error = fabs((double)got->logprobs[i] - want->logprobs[i]);
        if (error > tolerance && n_excused-- > 0) continue;
        if (!(error <= tolerance))
            trial_fail(trial, "the logprob of token %d is %.9g, not %.9g within %.2g", i, got->logprobs[i],
                       want->logprobs[i], tolerance);
        trial->worst_error = fmax(trial->worst_error, error);
        mean += error / (got->n_tokens - 1);
    }
    if (!(mean <= mean_tolerance))
        trial_fail(trial, "the logprobs are off by %.2g on average, and %.2g is allowed", mean,
                   mean_tolerance);
    trial->n_measured = (size_t)got->n_tokens - 1;
    trial->worst_share = fmax(trial->worst_error / tolerance, mean / mean_tolerance);
}

static void check_cuts(struct harness *harness, struct subject *s, const char *name, bool vary_threads) {
    static const int CHUNKS[] = {1, 63, 64, 65, 37}, THREADS[] = {1, 3};
    struct variant cut = {s, 0, 0};
    for (size_t i = 0; i < COUNT_OF(CHUNKS); i++) {
        cut.chunk = CHUNKS[i];
        trial_run(harness, reread, &cut, "promise/%s/chunk-%d", name, cut.chunk);
    }
    trial_run(harness, batch, &cut, "promise/%s/batch-in-chunks", name);
    for (size_t i = 0; vary_threads && i < COUNT_OF(THREADS); i++)
        trial_run(harness, reread, &(struct variant){s, 0, THREADS[i]}, "promise/%s/threads-%d", name,
                  THREADS[i]);
}

/* Checks that share an engine follow each other. */
static void check_subject(struct harness *harness, struct subject *s, const char *name, bool vary_threads) {
    struct variant whole = {s, 0, 0};
    if (s->tiny && s->roundoff > unit_roundoff(TYPE_F32))
        trial_run(harness, against_f32, &whole, "promise/%s/near-cpu-f32", name);
    if (!s->is_brief) trial_run(harness, generate, &whole, "promise/%s/generated", name);
    trial_run(harness, batch, &whole, "promise/%s/batch", name);
    if (s->tiny ? s->tiny->budget : s->model->info.attention_budget)
        trial_run(harness, reread, &(struct variant){s, SHORT_CHUNK, 0}, "promise/%s/chunk-%d", name,
                  SHORT_CHUNK);
    if (!s->is_brief) check_cuts(harness, s, name, vary_threads);
    idem_engine_close(s->engine);
    idem_model_close(s->own_model);
}

void check_promise(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                   bool is_gpu) {
    struct subject subject = {.model = model, .options = *options, .roundoff = math_roundoff(options->math)};
    if (options->kv == IDEM_KV_INT8) subject.roundoff = math_roundoff(IDEM_MATH_INT8);
    /* On a GPU the threads only load the weights, so they are varied only where that is quick. */
    if (model) check_subject(harness, &subject, "model", !is_gpu);
    for (int i = 0; !model && i < count_tiny_models(harness); i++) {
        struct subject s = subject;
        s.tiny = &TINY_MODELS[i];
        s.is_brief = s.tiny->has_experts && is_gpu && !harness->full;
        check_subject(harness, &s, s.tiny->name, !is_gpu || harness->full);
    }
}
