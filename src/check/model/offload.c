/* Checks of offloaded weights: under smaller memory budgets, requests get the answers that they got without.
 */
#include "check/model/script.h"
#include "check/suites.h"
#include "engine/plan/planner.h"
#include "forward/device_weights.h"

enum { N_LINES = 3, CACHED_SHARE = 3 };

/* A long prompt has rows enough for all experts to be copied ahead, and takes two passes. */
struct lengths {
    int chunk, long_prompt, short_prompt, n_generated;
};

static const struct lengths SMALL = {64, 66, 3, 2}, SMALL_DENSE = {8, 10, 3, 0}, FULL = {1024, 2100, 20, 12};

struct subject {
    const idem_model *model; /* NULL for a random one */
    const char *shape;
    idem_engine_options options;
};

static void close_model(void *model) { idem_model_close(model); }
static void close_backend(void *backend) { backend_close(backend); }

enum { MAX_BUDGETS = 3 };

struct budgets {
    size_t weight_bytes[MAX_BUDGETS], driver_bytes;
    int count;
};

/* What the weights take with a third of the experts cached, with a quarter of the other layers kept, and with
 * nothing kept. Each counts only if it is less than the one before. */
static struct budgets list_budgets(struct trial *trial, const idem_model *model,
                                   idem_engine_options options) {
    const struct holding *mark = trial->holdings;
    struct backend *backend;
    idem_error err;
    options.gpu_memory = UINT64_MAX;
    idem_model trunk = *model;
    trunk.draft = NULL;
    trunk.tower = NULL;
    trial_require(trial, plan_open_backend(model, &options, &backend, &err), &err);
    trial_hold(trial, backend, close_backend);
    int n_layers = model->config.n_layers, n_experts = model->config.moe.n_experts;
    int n_expert_layers = n_experts ? n_layers : 0;
    const struct placement placements[1 + MAX_BUDGETS] = {{0},
                                                          {n_expert_layers, n_experts / CACHED_SHARE, 0},
                                                          {0, 0, n_experts ? 0 : n_layers * 3 / 4},
                                                          {n_expert_layers, 0, n_layers}};
    struct budgets budgets = {.driver_bytes = backend->driver_bytes};
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < COUNT_OF(placements); i++) {
        struct offload_bytes bytes;
        trial_require(trial, device_weights_measure(&trunk, backend, placements[i], &bytes, &err), &err);
        if (bytes.device >= least || bytes.host > planner_host_room(0)) continue;
        least = bytes.device;
        if (i > 0) budgets.weight_bytes[budgets.count++] = least;
    }
    trial_release(trial, mark);
    return budgets;
}

/* The first request changes which experts are cached before the long one has the others copied. */
static void write_script(struct script *script, struct lengths lengths) {
    int32_t *ids = trial_host(script->trial, (size_t)lengths.long_prompt, sizeof *ids);
    const int n_prompts[N_LINES] = {lengths.short_prompt, lengths.long_prompt, 1};
    for (int i = 0; i < N_LINES; i++) {
        uint64_t key = trial_key(script->trial);
        for (int j = 0; j < n_prompts[i]; j++)
            ids[j] = (int32_t)(random_bits(key, (uint64_t)j) % (uint64_t)script->model->config.n_vocab);
        idem_request request = {.prompt = ids,
                                .n_prompt = (size_t)n_prompts[i],
                                .max_tokens = MAX(lengths.n_generated, 1),
                                .prompt_logprobs = true,
                                .temperature = 1,
                                .ignore_eos = true};
        line_record(script, script_add(script, request, true));
    }
}

static void play(struct script *script) {
    line_start(script, &script->lines[0]);
    line_finish(script, &script->lines[0]);
    for (int i = 1; i < N_LINES; i++) line_start(script, &script->lines[i]);
    for (int i = 1; i < N_LINES; i++) line_finish(script, &script->lines[i]);
    const idem_plan *plan = idem_engine_describe(script->engine);
    idem_statistics seen = idem_engine_statistics(script->engine);
    if (!plan->streamed_bytes || !seen.n_streamed_bytes) trial_fail(script->trial, "no weight was streamed");
    if ((plan->cached_experts > 0) != (seen.n_expert_hits > 0))
        trial_fail(script->trial, "with %d experts of a layer cached, %llu were found there",
                   plan->cached_experts, (unsigned long long)seen.n_expert_hits);
}

static void shrink_budget(struct trial *trial, const void *parameters) {
    const struct subject *subject = parameters;
    const idem_model *model = subject->model;
    if (!model) {
        idem_model *random;
        idem_error err;
        trial_require(trial, idem_model_open_random(subject->shape, NULL, &random, &err), &err);
        trial_hold(trial, random, close_model);
        model = random;
    }
    struct lengths lengths = trial->full ? FULL : model->config.moe.n_experts ? SMALL : SMALL_DENSE;
    if (lengths.long_prompt + lengths.n_generated >= model->config.max_context) lengths = SMALL_DENSE;
    idem_engine_options options = subject->options;
    options.chunk = lengths.chunk;
    options.context = lengths.long_prompt + N_LINES * PAGE_TOKENS;
    options.max_sequences = N_LINES - 1;
    options.no_cache = true;
    options.draft = IDEM_DRAFT_LOOKUP; /* the draft layer and the tower would give way first */
    options.vision = IDEM_OFF;
    struct budgets budgets = list_budgets(trial, model, options);
    if (!budgets.count)
        trial_skip(trial, "the model has too few layers to stream, or the host too little memory");

    struct script *script = script_open(trial, model, N_LINES);
    script_use(script, &options);
    write_script(script, lengths);
    const idem_plan *plan = idem_engine_describe(script->engine);
    size_t others = budgets.driver_bytes + plan->kv_bytes + plan->state_bytes + plan->scratch_bytes;
    for (int i = 0; i < budgets.count; i++) {
        options.gpu_memory = others + budgets.weight_bytes[i];
        script_use(script, &options);
        play(script);
    }
}

void check_memory(struct harness *harness, const idem_model *model, const idem_engine_options *options) {
    static const char *const SHAPES[][2] = {{"tiny", "tiny:q4_k_m"}, {"tiny-next", "tiny-next:iq3_s"}};
    struct subject subject = {model, NULL, *options};
    if (model) trial_run(harness, shrink_budget, &subject, "memory/model/budgets");
    for (size_t i = 0; !model && i < COUNT_OF(SHAPES); i++) {
        subject.shape = SHAPES[i][options->math != IDEM_MATH_BF16 && options->math != IDEM_MATH_FP8];
        trial_run(harness, shrink_budget, &subject, "memory/%s/budgets", SHAPES[i][0]);
    }
}
