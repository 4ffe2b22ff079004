/* Checks that an answer cannot tell where the layers or the KV pages are. */
#include <stdio.h>
#include <string.h>

#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

enum { N_SHORT = 3, N_MORE = 2, MAX_LIST = IDEM_MAX_DEVICES * 32, LARGE_MODEL = 50000000 /* parameters */ };

struct lengths {
    int prompt, generated, chunk;
};

struct subject {
    const struct tiny_model *tiny; /* NULL if the caller gave a model */
    const idem_model *model;
    idem_engine_options options;
    bool is_brief, is_mixed; /* a token takes 10 ms or more; the devices are of different kinds */
};

static void close_model(void *model) { idem_model_close(model); }

static struct script *open_script(struct trial *trial, const struct subject *s, struct lengths lengths) {
    const idem_model *model = s->model;
    if (!model) {
        idem_model *tiny = tiny_model_open(trial, s->tiny, s->options.math);
        trial_hold(trial, tiny, close_model);
        model = tiny;
    }
    if (model->config.max_context < lengths.prompt + 2 * lengths.generated + N_MORE)
        trial_skip(trial, "the model's context is too short");
    return script_open(trial, model, 4);
}

/* Records a request whose prompt starts with all the tokens of `earlier`, unless that is NULL. */
static struct line *record(struct script *script, const struct line *earlier, int n_new, int n_generated,
                           bool scores) {
    size_t n_old = earlier ? earlier->n_tokens : 0, n_prompt = n_old + (size_t)n_new;
    int32_t *ids = trial_host(script->trial, n_prompt, sizeof *ids);
    for (size_t i = 0; i < n_prompt; i++)
        ids[i] = i < n_old ? earlier->ids[i]
                           : (int32_t)(trial_key(script->trial) % (uint64_t)script->model->config.n_vocab);
    idem_request request = {.prompt = ids,
                            .n_prompt = n_prompt,
                            .max_tokens = n_generated,
                            .prompt_logprobs = scores,
                            .temperature = 1,
                            .ignore_eos = true};
    struct line *line = script_add(script, request, false);
    line_record(script, line);
    return line;
}

static void play_together(struct script *script, struct line *first, struct line *second) {
    line_start(script, first);
    line_start(script, second);
    line_finish(script, first);
    line_finish(script, second);
}

/* ---- Layers on several devices ---- */

static int count_devices(const char *list) {
    int count = 1;
    for (; *list; list++) count += *list == ',';
    return count;
}

/* Names n_devices, going round the list. */
static const char *name_devices(struct trial *trial, const char *list, int n_devices) {
    char *names = trial_host(trial, MAX_LIST, 1);
    const char *next = list;
    for (int i = 0, used = 0; i < n_devices && used < MAX_LIST; i++) {
        int length = (int)strcspn(next, ",");
        used += snprintf(names + used, (size_t)(MAX_LIST - used), "%s%.*s", i ? "," : "", length, next);
        next = next[length] ? next + length + 1 : list;
    }
    return names;
}

/* A short request and a long one share passes. Two more then push the long one's last page and its state out
 * to the host, from where its second turn must get them. */
enum { SHORT, LONG, OTHER, SECOND_TURN };

static void record_turns(struct script *script, idem_engine_options options, struct lengths lengths) {
    options.no_cache = true;
    script_use(script, &options);
    script->n_lines = 0;
    record(script, NULL, N_SHORT, 1, true);
    const struct line *first_turn = record(script, NULL, lengths.prompt, lengths.generated, true);
    record(script, NULL, 1, 1, false);
    record(script, first_turn, N_MORE, 1, false);
}

static void play_turns(struct script *script, idem_engine_options options) {
    struct line *lines = script->lines;
    script_use(script, &options);
    play_together(script, &lines[SHORT], &lines[LONG]);
    lines[SHORT].request.cache_salt = "apart";
    play_together(script, &lines[SHORT], &lines[OTHER]);
    lines[SHORT].request.cache_salt = NULL;
    line_start(script, &lines[SECOND_TURN]);
    size_t n_cached = line_finish(script, &lines[SECOND_TURN]);
    const idem_plan *plan = idem_engine_describe(script->engine);
    size_t n_spills = idem_engine_statistics(script->engine).n_spills;
    /* The last state is not worth spilling if there is a snapshot shortly before it
     * (engine/cache/snapshots.c). */
    if (!n_cached || n_cached + 2 * PAGE_TOKENS < lines[LONG].n_tokens || !n_spills ||
        plan->piece_rows >= (int)lines[LONG].request.n_prompt)
        trial_fail(script->trial, "too little was tested: %zu tokens reused, %zu spills, pieces of %d rows",
                   n_cached, n_spills, plan->piece_rows);
}

/* Devices of different kinds are compared with themselves, and so must keep one split. */
static void try_split(struct script *script, const struct subject *s, idem_engine_options options,
                      struct lengths lengths) {
    idem_plan plan;
    idem_error err;
    options.cache_memory = options.cache_host_memory = 1;
    trial_require(script->trial, idem_engine_plan(script->model, &options, &plan, &err), &err);
    memcpy(options.split, plan.split, sizeof plan.split);
    options.cache_host_memory = 4 * MAX(plan.kv_bytes, plan.state_bytes);
    if (s->is_mixed) record_turns(script, options, lengths);
    play_turns(script, options);
}

static void split_layers(struct trial *trial, const void *parameters) {
    /* On a real card a piece has 256 rows or more. */
    static const struct lengths BRIEF = {22, 1, 48}, SMALL = {270, 3, 512}, FULL = {2200, 8, 2048};
    const struct subject *s = parameters;
    struct lengths lengths = trial->full ? FULL : s->is_brief ? BRIEF : SMALL;
    struct script *script = open_script(trial, s, lengths);
    int n_layers = script->model->config.n_layers;
    if (n_layers < 2) trial_skip(trial, "the model has one layer");
    idem_engine_options options = s->options, alone;
    options.chunk = lengths.chunk;
    options.context = lengths.prompt + PAGE_TOKENS;
    options.max_sequences = 2;
    options.no_cache = false;
    options.kv_memory = 0;
    alone = options;
    alone.device = name_devices(trial, options.device, 1);
    memset(alone.split, 0, sizeof alone.split);
    if (!s->is_mixed) record_turns(script, alone, lengths);

    if (s->model) {
        options.device = name_devices(trial, s->options.device, MAX(count_devices(s->options.device), 2));
        try_split(script, s, options, lengths);
        return;
    }
    /* A device for each layer has every boundary. Then each is tried alone. */
    options.device = name_devices(trial, s->options.device, n_layers);
    try_split(script, s, options, lengths);
    options.device = name_devices(trial, s->options.device, 2);
    for (int first = 1; first < n_layers && n_layers > 2 && !s->is_brief; first++) {
        options.split[0] = first;
        options.split[1] = n_layers - first;
        try_split(script, s, options, lengths);
    }
}

/* ---- Pages in host memory ---- */

/* A prompt comes twice at once, so that two running jobs share its pages. */
static void limit_pages(struct trial *trial, const void *parameters) {
    static const struct lengths BRIEF = {65, 2, 48}, FULL = {4300, 70, 1000};
    const struct subject *s = parameters;
    struct lengths lengths = trial->full ? FULL : BRIEF;
    struct script *script = open_script(trial, s, lengths);
    int n_pages = CEIL_DIV(lengths.prompt + lengths.generated, PAGE_TOKENS);
    idem_engine_options options = s->options;
    options.chunk = lengths.chunk;
    options.context = (n_pages + 3) * PAGE_TOKENS;
    options.max_sequences = 2;
    options.no_cache = true;
    options.kv_memory = options.cache_memory = options.cache_host_memory = 0;
    script_use(script, &options);
    struct line *line = record(script, NULL, lengths.prompt, lengths.generated, true);
    struct line *twin = script_add(script, line->request, false);
    twin->digest = line->digest;
    const idem_plan *plan = idem_engine_describe(script->engine);
    uint64_t page_bytes = plan->kv_bytes / (uint64_t)(n_pages + 3) / (uint64_t)plan->n_devices;
    if (!page_bytes) trial_skip(trial, "the model has no KV");
    memcpy(options.split, plan->split, sizeof plan->split);
    /* `auto` would sooner drop the draft layer than send a few pages to the host. */
    if (strstr(plan->draft, "mtp")) options.draft = IDEM_DRAFT_MTP;

    const int limits[] = {1, n_pages / 3, n_pages - 1};
    options.no_cache = false;
    for (size_t i = 0; i < (trial->full && !s->model ? COUNT_OF(limits) : 1); i++) {
        options.kv_memory = (uint64_t)limits[i] * page_bytes;
        script_use(script, &options);
        play_together(script, line, twin);
        size_t n_reused = idem_engine_statistics(script->engine).n_reused;
        if (!idem_engine_describe(script->engine)->kv_host_bytes || n_reused < PAGE_TOKENS)
            trial_fail(trial, "too little was tested: no page was on the host, or %zu tokens were reused",
                       n_reused);
    }
}

static void check_subject(struct harness *harness, struct subject s, const char *name, bool is_gpu) {
    trial_run(harness, split_layers, &s, "split/%s/layers", name);
    /* Two of the tiny models have all that pages can differ in.  */
    bool is_sparse = s.tiny && s.tiny->budget;
    if (!is_gpu || (s.tiny && !is_sparse && !harness->full && strcmp(name, "tiny-plain") != 0)) return;
    char first_device[MAX_LIST];
    snprintf(first_device, sizeof first_device, "%.*s", (int)strcspn(s.options.device, ","),
             s.options.device);
    if (s.model) {
        trial_run(harness, limit_pages, &s, "kv-host/model");
        return;
    }
    s.options.device = first_device;
    for (s.options.kv = IDEM_KV_AUTO; s.options.kv <= IDEM_KV_INT8; s.options.kv++)
        trial_run(harness, limit_pages, &s, "kv-host/%s/%s", name, s.options.kv ? "int8" : "plain");
}

void check_split(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                 struct device_traits traits) {
    struct subject s = {.model = model, .options = *options, .is_mixed = traits.is_mixed};
    s.is_brief = traits.is_gpu ? traits.is_emulated : model && model->info.n_parameters > LARGE_MODEL;
    s.is_brief &= !harness->full;
    if (model) check_subject(harness, s, "model", traits.is_gpu);
    for (int i = 0; !model && i < count_tiny_models(harness); i++) {
        s.tiny = &TINY_MODELS[i];
        check_subject(harness, s, s.tiny->name, traits.is_gpu);
    }
}
