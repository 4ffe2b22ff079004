/* idem bench. A run submits its sequences at once. Prefill lasts until each has its first new token, and
 * decode is the steps after that, in which all of them generate. */
#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/json/writer.h"
#include "base/random.h"
#include "base/size.h"
#include "cli/cli.h"
#include "cli/images.h"

enum { PREFILL, DECODE, N_PHASES };
enum {
    WARM_UP_STEPS = 4,
    WARM_UP_PROMPT = 128, /* with several sequences, whose prompts would take long to read once more */
    PAGE_TOKENS = 64,     /* a sequence takes its context in pages */
    /* The fewest prompt tokens that a pass is taken to read beside generating sequences, without --chunk. */
    LEAST_PROMPT_ROWS = 128
};
static const char *const PHASE_NAMES[N_PHASES] = {"prefill", "decode"};

/* Of offloaded weights. */
struct traffic {
    uint64_t n_bytes;
    double hit_rate; /* NaN without offloaded experts */
};

struct workload {
    int n_sequences;
    int n_prompt; /* tokens of each sequence */
    int n_steps;  /* of decode */
};

/* What is measured in a run. */
enum { PREFILL_SECONDS, STEP_SECONDS, PASS_SECONDS, TOTAL_SECONDS, N_TIMES };

struct bench {
    const struct options *options;
    int32_t n_vocab;
    idem_engine *engine;
    struct image_list images;
    int32_t pad_id;
    int n_pads; /* with which each prompt starts */
    int32_t *prompt;
    idem_job **jobs;
    double *times[N_TIMES];                   /* of each repeat */
    struct traffic traffic[N_PHASES];         /* of the last repeat */
    uint64_t n_passes, n_drafted, n_accepted; /* of its decode */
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

static void put_drafts(struct bench *bench, double pass_seconds) {
    struct buffer *out = &bench->out;
    if (!bench->options->json) {
        buffer_printf(out, "\n    accepted %llu of %llu drafts in %llu passes of %.3f ms",
                      (unsigned long long)bench->n_accepted, (unsigned long long)bench->n_drafted,
                      (unsigned long long)bench->n_passes, pass_seconds * 1e3);
        return;
    }
    json_begin(out, "drafts", '{');
    json_put_int(out, "proposed", (int64_t)bench->n_drafted);
    json_put_int(out, "accepted", (int64_t)bench->n_accepted);
    json_put_int(out, "passes", (int64_t)bench->n_passes);
    json_put_float(out, "pass_ms", (float)(pass_seconds * 1e3));
    json_end(out, '}');
}

/* ---- One run ---- */

/* A bound on the tokens that the first sequence generates while the other prompts are being read, if it gets
 * one in each pass. */
static int64_t head_start(const struct options *options, struct workload load) {
    int chunk = options->engine.chunk;
    int prompt_rows = chunk ? MIN(MAX(chunk - load.n_sequences, 1), LEAST_PROMPT_ROWS) : LEAST_PROMPT_ROWS;
    return load.n_sequences == 1 ? 0 : CEIL_DIV((int64_t)load.n_sequences * load.n_prompt, prompt_rows);
}

static idem_request make_request(const struct bench *bench, struct workload load) {
    const struct options *options = bench->options;
    bool truncates = options->top_p != UNSET || options->top_k != UNSET;
    int64_t max_tokens = 1 + load.n_steps + head_start(options, load);
    /* Drafts may take one sequence far ahead of the others. */
    if (load.n_sequences > 1 && options->engine.draft != IDEM_DRAFT_OFF) max_tokens *= 1 + IDEM_MAX_DRAFTS;
    idem_request request = {.prompt = bench->prompt,
                            .n_prompt = (size_t)load.n_prompt,
                            .images = images_of(&bench->images),
                            .n_images = count_images(&bench->images),
                            .max_tokens = (int32_t)MIN(max_tokens, INT32_MAX),
                            .ignore_eos = true,
                            .temperature = truncates ? 1 : 0,
                            .top_p = options->top_p == UNSET ? 1 : (float)options->top_p,
                            .top_k = options->top_k == UNSET ? 0 : options->top_k,
                            .seed = options->seed.value};
    if (options->temperature != UNSET) request.temperature = (float)options->temperature;
    if (options->top_p == 0) request.temperature = 0; /* the best token alone, as in `run` */
    return request;
}

static idem_status submit(struct bench *bench, struct workload load, idem_error *err) {
    idem_request request = make_request(bench, load);
    for (int sequence = 0; sequence < load.n_sequences; sequence++) {
        for (int i = 0; i < load.n_prompt; i++) {
            uint64_t bits = random_bits((uint64_t)sequence, (uint64_t)i);
            int32_t id = (int32_t)(bits % (uint64_t)bench->n_vocab);
            bench->prompt[i] = i < bench->n_pads ? bench->pad_id : id == bench->pad_id ? 0 : id;
        }
        request.choice = (uint32_t)sequence;
        TRY(idem_job_open(bench->engine, &request, &bench->jobs[sequence], err));
    }
    return IDEM_OK;
}

struct tally {
    int64_t n_generated;
    int n_started; /* sequences that have a new token */
    idem_job *finished;
};

static struct tally count_tokens(const struct bench *bench, struct workload load) {
    struct tally tally = {0};
    for (int sequence = 0; sequence < load.n_sequences; sequence++) {
        const idem_result *result = idem_job_result(bench->jobs[sequence]);
        tally.n_generated += (int64_t)(result->n_tokens - result->n_prompt);
        tally.n_started += result->n_tokens > result->n_prompt;
        if (result->finish) tally.finished = bench->jobs[sequence];
    }
    return tally;
}

/* Steps until every sequence has started, and they have generated `n_wanted` tokens in all. It fails
 * rather than time a step that lacks a sequence. */
static idem_status step_until(struct bench *bench, struct workload load, int64_t n_wanted,
                              struct tally *tally, idem_error *err) {
    uint64_t n_preemptions = idem_engine_statistics(bench->engine).n_preemptions;
    while (tally->n_started < load.n_sequences || tally->n_generated < n_wanted) {
        if (tally->finished) TRY(idem_job_wait(tally->finished, err));
        if (tally->finished || idem_engine_statistics(bench->engine).n_preemptions != n_preemptions)
            return FAIL(err, IDEM_ERR_CONTEXT,
                        "%d sequences of %d tokens did not all generate together; raise --context or --chunk",
                        load.n_sequences, load.n_prompt);
        TRY(idem_engine_step(bench->engine, err));
        *tally = count_tokens(bench, load);
    }
    return IDEM_OK;
}

static idem_status time_phases(struct bench *bench, struct workload load, bool profile, double *times,
                               idem_error *err) {
    double start = clock_seconds(), ends[N_PHASES];
    int64_t n_generated[N_PHASES]; /* by the end of each phase */
    struct tally tally = {0};
    TRY(submit(bench, load, err));
    for (int phase = 0; phase < N_PHASES; phase++) {
        idem_engine_profile(bench->engine, profile);
        idem_statistics before = idem_engine_statistics(bench->engine);
        int64_t n_wanted = phase == DECODE ? tally.n_generated + (int64_t)load.n_sequences * load.n_steps : 0;
        TRY(step_until(bench, load, n_wanted, &tally, err));
        ends[phase] = clock_seconds();
        n_generated[phase] = tally.n_generated;
        idem_statistics after = idem_engine_statistics(bench->engine);
        bench->traffic[phase] = traffic_between(before, after);
        bench->n_passes = after.n_passes - before.n_passes;
        bench->n_drafted = after.n_drafted - before.n_drafted;
        bench->n_accepted = after.n_accepted - before.n_accepted;
        if (profile) put_stages(bench, phase);
    }
    double n_steps = (double)(n_generated[DECODE] - n_generated[PREFILL]) / load.n_sequences;
    times[PREFILL_SECONDS] = ends[PREFILL] - start;
    times[STEP_SECONDS] = load.n_steps ? (ends[DECODE] - ends[PREFILL]) / n_steps : 0;
    times[PASS_SECONDS] = load.n_steps ? (ends[DECODE] - ends[PREFILL]) / (double)bench->n_passes : 0;
    times[TOTAL_SECONDS] = ends[DECODE] - start;
    return IDEM_OK;
}

static idem_status run_once(struct bench *bench, struct workload load, bool profile, double *times,
                            idem_error *err) {
    idem_status status = time_phases(bench, load, profile, times, err);
    for (int sequence = 0; sequence < load.n_sequences; sequence++) {
        idem_job_close(bench->jobs[sequence]);
        bench->jobs[sequence] = NULL;
    }
    return status;
}

/* ---- The rows of the result ---- */

/* Timing each stage slows a GPU, so the profile is of a run of its own. */
static idem_status put_profile(struct bench *bench, struct workload load, idem_error *err) {
    double times[N_TIMES];
    if (bench->options->json)
        json_begin(&bench->out, "profile", '{');
    else
        buffer_append_text(&bench->out, "\n");
    TRY(run_once(bench, load, true, times, err));
    if (bench->options->json) json_end(&bench->out, '}');
    return IDEM_OK;
}

static idem_status median_times(struct bench *bench, struct workload load, double *times, idem_error *err) {
    struct workload warm_up = load;
    warm_up.n_steps = MIN(load.n_steps, WARM_UP_STEPS);
    if (load.n_sequences > 1) warm_up.n_prompt = MIN(load.n_prompt, bench->n_pads + WARM_UP_PROMPT);
    TRY(run_once(bench, warm_up, false, times, err));
    for (int repeat = 0; repeat < bench->options->repeat; repeat++) {
        TRY(run_once(bench, load, false, times, err));
        for (int i = 0; i < N_TIMES; i++) bench->times[i][repeat] = times[i];
    }
    for (int i = 0; i < N_TIMES; i++)
        times[i] = quantile(bench->times[i], (size_t)bench->options->repeat, 0.5);
    return IDEM_OK;
}

static idem_status put_row(struct bench *bench, struct workload load, idem_error *err) {
    const struct options *options = bench->options;
    double times[N_TIMES];
    TRY(median_times(bench, load, times, err));
    double step_seconds = load.n_steps ? times[STEP_SECONDS] : NAN;

    struct buffer *out = &bench->out;
    if (options->json) {
        json_begin(out, NULL, '{');
        json_put_int(out, "prompt_tokens", load.n_prompt);
        json_put_int(out, "sequences", load.n_sequences);
        json_put_float(out, "prefill_ms", (float)(times[PREFILL_SECONDS] * 1e3));
        json_put_float(out, "decode_tokens_per_s", (float)(load.n_sequences / step_seconds));
        json_put_float(out, "step_ms", (float)(step_seconds * 1e3));
        json_put_float(out, "total_ms", (float)(times[TOTAL_SECONDS] * 1e3));
    } else {
        buffer_printf(out, "%13d %10d %12.2f %17.1f", load.n_prompt, load.n_sequences,
                      times[PREFILL_SECONDS] * 1e3,
                      (double)load.n_sequences * load.n_prompt / times[PREFILL_SECONDS]);
        if (load.n_steps)
            buffer_printf(out, " %16.1f %10.3f", load.n_sequences / step_seconds, step_seconds * 1e3);
    }
    if (bench->n_drafted) put_drafts(bench, times[PASS_SECONDS]);
    if (idem_engine_describe(bench->engine)->streamed_bytes) put_traffic(bench);
    if (options->profile) TRY(put_profile(bench, load, err));
    if (options->json) json_end(out, '}');
    return IDEM_OK;
}

/* Each row is printed as soon as it is known. In JSON the rows are one list, with a line for each. */
static idem_status print_rows(struct bench *bench, idem_error *err) {
    const struct options *options = bench->options;
    const idem_plan *plan = idem_engine_describe(bench->engine);
    if (options->json)
        printf("[\n");
    else
        printf("prompt tokens  sequences   prefill ms  prefill tokens/s%s\n",
               options->generate ? "  decode tokens/s  ms a step" : "");
    int n_rows = options->prompts.count * options->sequences.count;
    for (int row = 0; row < n_rows; row++) {
        struct workload load = {.n_sequences = options->sequences.values[row % options->sequences.count],
                                .n_prompt = options->prompts.values[row / options->sequences.count],
                                .n_steps = options->generate};
        if (load.n_sequences > MIN(plan->max_sequences, plan->chunk))
            return FAIL(err, IDEM_ERR_ARGUMENT, "%d sequences do not fit a chunk of %d; raise --chunk",
                        load.n_sequences, plan->chunk);
        TRY(put_row(bench, load, err));
        if (options->json) buffer_append_text(&bench->out, row + 1 < n_rows ? "," : "\n]");
        TRY(print_line(&bench->out, err));
    }
    return IDEM_OK;
}

/* ---- Setting up ---- */

static int largest(const struct int_list *list) {
    int value = 1;
    for (int i = 0; i < list->count; i++) value = MAX(value, list->values[i]);
    return value;
}

/* Takes no more memory than the largest workload needs. The default chunk follows the context. */
static idem_status size_engine(const struct options *options, const idem_model_info *info,
                               struct workload most, idem_engine_options *engine, idem_error *err) {
    *engine = options->engine;
    int length = most.n_prompt + 1 + most.n_steps;
    int limit = engine->context ? MIN(engine->context, info->max_context) : info->max_context;
    if (length > limit)
        return FAIL(err, IDEM_ERR_CONTEXT,
                    "a prompt of %d tokens and %d new ones need a context of %d, but it is %d; %s",
                    most.n_prompt, 1 + most.n_steps, length, limit,
                    length > info->max_context ? "--yarn stretches the model's" : "raise --context");
    /* Sequences start one after another, so on average they have half of the first one's head start. */
    int64_t share = ROUND_UP(length + CEIL_DIV(head_start(options, most), 2), PAGE_TOKENS) + PAGE_TOKENS;
    int64_t needed = most.n_sequences == 1 ? length : most.n_sequences * share;
    if (!engine->context) engine->context = (int32_t)MIN(needed, INT32_MAX);
    /* Drafts that cross a chunk of the recurrence need a spare state. */
    engine->max_sequences = most.n_sequences + (most.n_sequences == 1 && engine->draft != IDEM_DRAFT_OFF);
    engine->no_cache = true;
    return IDEM_OK;
}

static idem_status measure(struct bench *bench, const idem_model_info *info, struct workload most,
                           idem_error *err) {
    bench->n_vocab = info->n_vocab;
    bench->prompt = malloc((size_t)most.n_prompt * sizeof *bench->prompt);
    bench->jobs = calloc((size_t)most.n_sequences, sizeof(idem_job *));
    bool has_memory = bench->prompt && bench->jobs;
    for (int i = 0; i < N_TIMES; i++) {
        bench->times[i] = malloc((size_t)bench->options->repeat * sizeof(double));
        has_memory &= bench->times[i] != NULL;
    }
    if (!has_memory) return FAIL_NO_MEMORY(err, "the benchmark");
    const idem_plan *plan = idem_engine_describe(bench->engine);
    notice("%s on %s: %s kernels, %s math, chunk %d, %d threads, median of %d", info->name, plan->device,
           plan->kernels, plan->math, plan->chunk, plan->n_threads, bench->options->repeat);
    return print_rows(bench, err);
}

static idem_status read_images(struct bench *bench, const idem_model *model, idem_error *err) {
    const struct options *options = bench->options;
    if (options->images.count == 0) return IDEM_OK;
    for (size_t i = 0; i < options->images.count; i++) {
        TRY(images_add_file(&bench->images, model, options->images.values[i], err));
        bench->n_pads += idem_image_describe(images_of(&bench->images)[i])->n_tokens;
    }
    for (int i = 0; i < options->prompts.count; i++)
        if (options->prompts.values[i] < bench->n_pads)
            return FAIL(err, IDEM_ERR_ARGUMENT, "--prompt counts the images' tokens, which are %d",
                        bench->n_pads);
    bench->pad_id = idem_model_describe(model)->image_pad_id;
    return IDEM_OK;
}

int bench_main(const struct options *options) {
    idem_model *model;
    int code = open_model(options, &model);
    if (code != EXIT_SUCCESS) return code;
    const idem_model_info *info = idem_model_describe(model);
    struct workload most = {.n_sequences = largest(&options->sequences),
                            .n_prompt = largest(&options->prompts),
                            .n_steps = options->generate};
    struct bench bench = {.options = options, .pad_id = -1};
    idem_engine_options engine;
    idem_error err;
    code = exit_status(size_engine(options, info, most, &engine, &err), &err);
    if (code == EXIT_SUCCESS) code = exit_status(read_images(&bench, model, &err), &err);
    if (code == EXIT_SUCCESS) code = open_engine(model, &engine, &bench.engine);
    if (code == EXIT_SUCCESS) code = exit_status(measure(&bench, info, most, &err), &err);
    for (int i = 0; i < N_TIMES; i++) free(bench.times[i]);
    free(bench.jobs);
    free(bench.prompt);
    images_free(&bench.images);
    buffer_free(&bench.out);
    idem_engine_close(bench.engine);
    idem_model_close(model);
    return code;
}
