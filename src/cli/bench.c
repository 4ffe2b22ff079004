/* idem bench. Prefill is the time from submitting a prompt to its first new token; decode is the steps after.
 */
#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/json/writer.h"
#include "base/random.h"
#include "base/size.h"
#include "cli/cli.h"

enum { PREFILL, DECODE, N_PHASES };
enum { WARM_UP_STEPS = 4 };
static const char *const PHASE_NAMES[N_PHASES] = {"prefill", "decode"};

/* Of streamed weights. */
struct traffic {
    uint64_t n_bytes;
    double hit_rate; /* NaN without streamed experts */
};

struct bench {
    const struct options *options;
    idem_engine *engine;
    int32_t *prompt;
    double *seconds[N_PHASES];        /* of each repeat */
    struct traffic traffic[N_PHASES]; /* of the last */
    struct buffer out;
};

static void put_stages(struct bench *bench, int phase) {
    size_t n_stages;
    const idem_stage *stages = idem_engine_stages(bench->engine, &n_stages);
    struct buffer *out = &bench->out;
    double total = 0;
    for (size_t i = 0; i < n_stages; i++) total += stages[i].seconds;
    if (bench->options->json) {
        json_begin(out, PHASE_NAMES[phase], '[');
        for (size_t i = 0; i < n_stages; i++) {
            json_begin(out, NULL, '{');
            json_put_text(out, "stage", stages[i].name);
            json_put_float(out, "ms", (float)(stages[i].seconds * 1e3));
            json_put_int(out, "calls", (int64_t)stages[i].n_calls);
            json_end(out, '}');
        }
        json_end(out, ']');
    } else if (n_stages) {
        buffer_printf(out, "\n    %-20s %12s %7s %8s\n", PHASE_NAMES[phase], "ms", "share", "calls");
        for (size_t i = 0; i < n_stages; i++)
            buffer_printf(out, "      %-18s %12.3f %6.1f%% %8llu\n", stages[i].name, stages[i].seconds * 1e3,
                          100 * stages[i].seconds / total, (unsigned long long)stages[i].n_calls);
        buffer_printf(out, "      %-18s %12.3f\n", "total", total * 1e3);
    }
}

static struct traffic traffic_between(idem_statistics before, idem_statistics after) {
    uint64_t n_uses = after.n_expert_uses - before.n_expert_uses;
    return (struct traffic){after.n_streamed_bytes - before.n_streamed_bytes,
                            n_uses ? (double)(after.n_expert_hits - before.n_expert_hits) / (double)n_uses
                                   : NAN};
}

static void put_traffic(struct bench *bench) {
    struct buffer *out = &bench->out;
    if (bench->options->json) json_begin(out, "streaming", '{');
    for (int phase = 0; phase < (bench->options->generate ? N_PHASES : DECODE); phase++) {
        struct traffic traffic = bench->traffic[phase];
        if (bench->options->json) {
            json_begin(out, PHASE_NAMES[phase], '{');
            json_put_int(out, "bytes", (int64_t)traffic.n_bytes);
            json_put_float(out, "hit_rate", (float)traffic.hit_rate);
            json_end(out, '}');
            continue;
        }
        buffer_printf(out, "\n    %s streamed %s", PHASE_NAMES[phase], size_text(traffic.n_bytes).text);
        if (!isnan(traffic.hit_rate))
            buffer_printf(out, ", and found %.1f%% of its experts cached", 100 * traffic.hit_rate);
    }
    if (bench->options->json) json_end(out, '}');
}

static idem_status time_phases(struct bench *bench, idem_job *job, bool profile, double start,
                               double *seconds, idem_error *err) {
    const idem_result *result = idem_job_result(job);
    for (int phase = 0; phase < N_PHASES; phase++) {
        idem_engine_profile(bench->engine, profile);
        idem_statistics before = idem_engine_statistics(bench->engine);
        while (!result->finish && (phase == DECODE || result->n_tokens == result->n_prompt))
            TRY(idem_engine_step(bench->engine, err));
        double end = clock_seconds();
        seconds[phase] = end - start;
        start = end;
        bench->traffic[phase] = traffic_between(before, idem_engine_statistics(bench->engine));
        if (profile) put_stages(bench, phase);
    }
    return idem_job_wait(job, err);
}

static idem_status run_once(struct bench *bench, int n_prompt, int n_steps, bool profile, double *seconds,
                            idem_error *err) {
    const idem_request request = {
        .prompt = bench->prompt, .n_prompt = (size_t)n_prompt, .max_tokens = n_steps + 1, .ignore_eos = true};
    double start = clock_seconds();
    idem_job *job;
    TRY(idem_job_open(bench->engine, &request, &job, err));
    idem_status status = time_phases(bench, job, profile, start, seconds, err);
    idem_job_close(job);
    return status;
}

/* Timing each stage slows a GPU, so the profile is of a run of its own. */
static idem_status put_profile(struct bench *bench, int n_prompt, idem_error *err) {
    double seconds[N_PHASES];
    if (bench->options->json)
        json_begin(&bench->out, "profile", '{');
    else
        buffer_append_text(&bench->out, "\n");
    TRY(run_once(bench, n_prompt, bench->options->generate, true, seconds, err));
    if (bench->options->json) json_end(&bench->out, '}');
    return IDEM_OK;
}

static idem_status measure(struct bench *bench, int n_prompt, idem_error *err) {
    const struct options *options = bench->options;
    double seconds[N_PHASES];
    TRY(run_once(bench, n_prompt, MIN(options->generate, WARM_UP_STEPS), false, seconds, err));
    for (int i = 0; i < options->repeat; i++) {
        TRY(run_once(bench, n_prompt, options->generate, false, seconds, err));
        for (int phase = 0; phase < N_PHASES; phase++) bench->seconds[phase][i] = seconds[phase];
    }
    for (int phase = 0; phase < N_PHASES; phase++)
        seconds[phase] = quantile(bench->seconds[phase], (size_t)options->repeat, 0.5);
    double decode_speed = options->generate ? options->generate / seconds[DECODE] : NAN;

    struct buffer *out = &bench->out;
    if (options->json) {
        json_begin(out, NULL, '{');
        json_put_int(out, "prompt_tokens", n_prompt);
        json_put_float(out, "prefill_ms", (float)(seconds[PREFILL] * 1e3));
        json_put_float(out, "decode_tokens_per_s", (float)decode_speed);
    } else {
        buffer_printf(out, "%13d %12.2f %17.1f", n_prompt, seconds[PREFILL] * 1e3,
                      n_prompt / seconds[PREFILL]);
        if (options->generate) buffer_printf(out, " %16.1f", decode_speed);
    }
    if (idem_engine_describe(bench->engine)->streamed_bytes) put_traffic(bench);
    if (options->profile) TRY(put_profile(bench, n_prompt, err));
    if (!options->json) return print_line(out, err);
    json_end(out, '}');
    return IDEM_OK;
}

static idem_status measure_all(struct bench *bench, const idem_model_info *info, int longest,
                               idem_error *err) {
    const struct options *options = bench->options;
    bench->prompt = malloc((size_t)longest * sizeof *bench->prompt);
    for (int phase = 0; phase < N_PHASES; phase++)
        bench->seconds[phase] = malloc((size_t)options->repeat * sizeof(double));
    if (!bench->prompt || !bench->seconds[PREFILL] || !bench->seconds[DECODE])
        return FAIL_NO_MEMORY(err, "the benchmark");
    for (int i = 0; i < longest; i++)
        bench->prompt[i] = (int32_t)(random_bits(0, (uint64_t)i) % (uint64_t)info->n_vocab);

    const idem_plan *plan = idem_engine_describe(bench->engine);
    notice("%s on %s: %s kernels, %s math, chunk %d, %d threads, median of %d", info->name, plan->device,
           plan->kernels, plan->math, plan->chunk, plan->n_threads, options->repeat);
    if (options->json)
        json_begin(&bench->out, NULL, '[');
    else
        printf("prompt tokens   prefill ms  prefill tokens/s%s\n",
               options->generate ? "  decode tokens/s" : "");
    for (int i = 0; i < options->prompts.count; i++) TRY(measure(bench, options->prompts.values[i], err));
    if (!options->json) return IDEM_OK;
    json_end(&bench->out, ']');
    return print_line(&bench->out, err);
}

/* Takes no more memory than the longest prompt needs. The default chunk follows the context. */
static idem_status size_engine(const struct options *options, const idem_model_info *info, int longest,
                               idem_engine_options *engine, idem_error *err) {
    *engine = options->engine;
    int needed = longest + 1 + options->generate;
    int limit = engine->context ? MIN(engine->context, info->max_context) : info->max_context;
    if (needed > limit)
        return FAIL(err, IDEM_ERR_CONTEXT,
                    "a prompt of %d tokens and %d new ones need a context of %d, but it is %d; %s", longest,
                    1 + options->generate, needed, limit,
                    needed > info->max_context ? "--yarn stretches the model's" : "raise --context");
    if (!engine->context) engine->context = needed;
    if (!engine->max_sequences) engine->max_sequences = 1;
    engine->no_cache = true;
    return IDEM_OK;
}

int bench_main(const struct options *options) {
    idem_model *model;
    int code = open_model(options, &model);
    if (code != EXIT_SUCCESS) return code;
    const idem_model_info *info = idem_model_describe(model);
    int longest = 1;
    for (int i = 0; i < options->prompts.count; i++) longest = MAX(longest, options->prompts.values[i]);
    struct bench bench = {.options = options};
    idem_engine_options engine;
    idem_error err;
    code = exit_status(size_engine(options, info, longest, &engine, &err), &err);
    if (code == EXIT_SUCCESS) code = open_engine(model, &engine, &bench.engine);
    if (code == EXIT_SUCCESS) code = exit_status(measure_all(&bench, info, longest, &err), &err);
    for (int phase = 0; phase < N_PHASES; phase++) free(bench.seconds[phase]);
    free(bench.prompt);
    buffer_free(&bench.out);
    idem_engine_close(bench.engine);
    idem_model_close(model);
    return code;
}
