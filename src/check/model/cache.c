/* Checks that the prefix cache and the scheduler reuse what they should, and cannot be told from an answer.
 */
#include <string.h>

#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

enum {
    MAX_PROMPT = 1500,
    N_CLIENTS = 64,
    TURN_TAG = 257,        /* <|im_start|> in a random model */
    LARGE_MODEL = 50000000 /* parameters */
};

struct size {
    int n_requests, max_prompt, max_generated, chunk;
    int n_budgets; /* that the workload is played under */
};

/* The least is for where a token takes 10 ms or more: the emulator, and a real model in the small size. */
static const struct size LEAST = {6, 72, 2, 64, 1}, SMALL = {66, 80, 6, 96, 2},
                         FULL = {300, MAX_PROMPT, 20, 512, 3},
                         FULL_FOR_LARGE_MODEL = {80, MAX_PROMPT, 6, 512, 1};

struct subject {
    const struct tiny_model *tiny; /* NULL if the caller gave a model */
    const idem_model *model;
    idem_engine_options options;
    const struct size *size;
};

static void close_model(void *model) { idem_model_close(model); }

static const idem_model *open_model(struct trial *trial, const struct subject *s) {
    if (s->model) return s->model;
    idem_model *model = tiny_model_open(trial, s->tiny, s->options.math);
    trial_hold(trial, model, close_model);
    return model;
}

/* Below `limit`. */
static int draw(struct trial *trial, int limit) { return (int)(trial_key(trial) % (uint64_t)limit); }

/* Never token 0, which one check spoils. */
static void draw_tokens(const struct script *script, int32_t *ids, int first, int end) {
    int n_vocab = script->model->config.n_vocab;
    for (int i = first; i < end; i++)
        ids[i] =
            draw(script->trial, 40) || n_vocab <= TURN_TAG ? 1 + draw(script->trial, n_vocab - 1) : TURN_TAG;
}

static void use_engine(struct script *script, const struct subject *s, int context, bool caches) {
    idem_engine_options options = s->options;
    options.context = context;
    options.chunk = options.max_sequences = 0;
    options.no_cache = !caches;
    options.cache_memory = options.cache_host_memory = 0;
    script_use(script, &options);
}

static void expect_at_most(struct trial *trial, const char *what, size_t count, size_t most) {
    if (count > most) trial_fail(trial, "%s: %zu, and at most %zu are allowed", what, count, most);
}

/* ---- A random workload ---- */

/* Most prompts start as an earlier request went, its reply included, and leave it anywhere, near its end or
 * not at all. Many end just before a page does, so that generating needs another. */
static int draw_prompt(const struct script *script, const struct size *size, int32_t *ids) {
    struct trial *trial = script->trial;
    int n_shared = 0;
    if (script->n_lines && draw(trial, 8)) {
        const struct line *earlier = &script->lines[draw(trial, script->n_lines)];
        int n_earlier = MIN((int)earlier->n_tokens, size->max_prompt), kind = draw(trial, 3);
        n_shared = n_earlier - (kind == 0 ? 0 : draw(trial, kind == 1 ? MIN(n_earlier, 8) : n_earlier));
        memcpy(ids, earlier->ids, (size_t)n_shared * sizeof *ids);
    }
    int n_more = draw(trial, 2) ? draw(trial, 12) : draw(trial, size->max_prompt);
    int n_prompt = MAX(n_shared + n_more, 1);
    if (draw(trial, 3) == 0 || !script->n_lines) n_prompt = ROUND_UP(n_prompt, PAGE_TOKENS) - draw(trial, 2);
    if (n_prompt > size->max_prompt) n_prompt = size->max_prompt - draw(trial, size->max_prompt / 2);
    draw_tokens(script, ids, n_shared, n_prompt);
    return n_prompt;
}

static void write_workload(struct script *script, const struct size *size) {
    static const int32_t LAST_IDS[] = {3, 1, 2};
    struct trial *trial = script->trial;
    int32_t ids[MAX_PROMPT];
    while (script->n_lines < size->n_requests) {
        idem_request request = {.prompt = ids, .last_ids = LAST_IDS, .ignore_eos = true};
        request.n_prompt = (size_t)draw_prompt(script, size, ids);
        request.max_tokens = draw(trial, size->max_generated + 1);
        request.prompt_logprobs = draw(trial, 3) == 0;
        request.n_top = draw(trial, 3);
        request.temperature = (float)draw(trial, 2);
        request.top_k = 20 * draw(trial, 2);
        request.seed = trial_key(trial);
        request.cache_salt = draw(trial, 12) ? NULL : "salt";
        request.presence_penalty = (float)draw(trial, 2);
        request.last_hidden = draw(trial, 4) == 0;
        request.n_last_ids = (size_t)draw(trial, COUNT_OF(LAST_IDS) + 1);
        line_record(script, script_add(script, request, draw(trial, 10) == 0));
    }
}

/* Budget 0 is short of pages, budget 1 of nothing, and budget 2 of snapshots. */
static void use_budget(struct script *script, const struct subject *s, int budget) {
    int n_longest = CEIL_DIV(s->size->max_prompt + s->size->max_generated, PAGE_TOKENS);
    int n_pages = budget ? N_CLIENTS * n_longest : s->size == &LEAST ? n_longest + 1 : 2 * n_longest;
    idem_engine_options options = s->options;
    options.context = n_pages * PAGE_TOKENS;
    options.chunk = s->size->chunk;
    options.max_sequences = budget == 2 ? 3 : N_CLIENTS;
    options.no_cache = false;
    options.cache_memory = budget == 1 ? 0 : 1;
    options.cache_host_memory = 1;
    idem_plan plan;
    idem_error err;
    trial_require(script->trial, idem_engine_plan(script->model, &options, &plan, &err), &err);
    options.cache_host_memory = 2 * MAX(plan.kv_bytes / (uint64_t)n_pages * (uint64_t)n_longest,
                                        3 * plan.state_bytes / (uint64_t)plan.max_sequences);
    script_use(script, &options);
}

/* Requests arrive in bursts while there are free clients, and now and then a client hangs up. */
static void play_workload(struct script *script) {
    struct trial *trial = script->trial;
    int n_started = 0, n_open = 0;
    while (n_started < script->n_lines || n_open) {
        int n_new = draw(trial, 4) ? draw(trial, 2) : draw(trial, script->n_lines);
        for (; n_new && n_started < script->n_lines && n_open < N_CLIENTS; n_new--, n_open++)
            line_start(script, &script->lines[n_started++]);
        script_step(script);
        int leaving = draw(trial, 3 * script->n_lines);
        for (int i = 0; i < n_started; i++) {
            struct line *line = &script->lines[i];
            if (!line->job || !(idem_job_result(line->job)->finish || i == leaving)) continue;
            if (idem_job_result(line->job)->finish) line_finish(script, line);
            line_cancel(line);
            n_open--;
        }
    }
}

static void workload(struct trial *trial, const void *parameters) {
    const struct subject *s = parameters;
    const idem_model *model = open_model(trial, s);
    int context = s->size->max_prompt + s->size->max_generated;
    if (model->config.max_context < context) trial_skip(trial, "the model's context is too short");
    struct script *script = script_open(trial, model, s->size->n_requests);
    use_engine(script, s, context, false);
    write_workload(script, s->size);
    for (int budget = 0; budget < s->size->n_budgets; budget++) {
        use_budget(script, s, budget);
        play_workload(script);
        idem_statistics seen = idem_engine_statistics(script->engine);
        bool is_tight = budget == 0 && s->size != &LEAST && !s->model;
        if (!seen.n_reused || (is_tight && !(seen.n_evictions && seen.n_spills && seen.n_preemptions)))
            trial_fail(
                trial,
                "budget %d tested too little: %zu tokens reused, %zu evictions, %zu spills, %zu preemptions",
                budget, (size_t)seen.n_reused, (size_t)seen.n_evictions, (size_t)seen.n_spills,
                (size_t)seen.n_preemptions);
    }
}

/* ---- What is reused ---- */

static size_t play(struct script *script, struct line *line) {
    line_start(script, line);
    return line_finish(script, line);
}

static void second_turn(struct trial *trial, const void *parameters) {
    const struct subject *s = parameters;
    struct script *script = script_open(trial, open_model(trial, s), 2);
    enum { N_FIRST = 58, N_REPLY = 10, N_SECOND = 90 };
    int32_t ids[N_SECOND];
    draw_tokens(script, ids, 0, N_SECOND);
    idem_request request = {ids, N_FIRST, N_REPLY, .temperature = 1, .ignore_eos = true};
    use_engine(script, s, 512, false);
    struct line *first = script_add(script, request, true);
    line_record(script, first);
    memcpy(ids, first->ids, first->n_tokens * sizeof *ids);
    request.n_prompt = N_SECOND;
    struct line *second = script_add(script, request, true);
    line_record(script, second);

    use_engine(script, s, 512, true);
    play(script, first);
    expect_at_most(trial, "tokens of the first turn read again", first->n_tokens - play(script, second), 1);
}

/* The shortest prompt that needs a snapshot for this, and the one that lies farthest from it. */
static void other_tail(struct trial *trial, const void *parameters) {
    static const int LENGTHS[] = {97, 160};
    enum { N_TAIL = 32, N_LINES = 2 * COUNT_OF(LENGTHS) };
    const struct subject *s = parameters;
    struct script *script = script_open(trial, open_model(trial, s), N_LINES);
    int32_t ids[160];
    use_engine(script, s, 1024, false);
    for (int i = 0; i < N_LINES; i++) {
        int n_prompt = LENGTHS[i / 2];
        draw_tokens(script, ids, i % 2 ? n_prompt - N_TAIL : 0, n_prompt);
        idem_request request = {ids, (size_t)n_prompt, 1, .prompt_logprobs = true};
        line_record(script, script_add(script, request, false));
    }
    use_engine(script, s, 1024, true);
    for (int i = 0; i < N_LINES; i += 2) {
        play(script, &script->lines[i]);
        size_t n_shared = (size_t)LENGTHS[i / 2] - N_TAIL, n_cached = play(script, &script->lines[i + 1]);
        expect_at_most(trial, "shared tokens read again", n_shared - MIN(n_cached, n_shared), 64);
    }
}

/* Reading them all cold would take too long in the small size, so there only the last is compared. */
static void shared_prefix(struct trial *trial, const void *parameters) {
    enum { N_PROMPTS = 200, N_SHARED = 369, N_OWN = 1 };
    const struct subject *s = parameters;
    struct script *script = script_open(trial, open_model(trial, s), N_PROMPTS);
    int32_t ids[N_SHARED + N_OWN];
    draw_tokens(script, ids, 0, N_SHARED + N_OWN);
    use_engine(script, s, 4096, false);
    for (int i = 0; i < N_PROMPTS; i++) {
        ids[N_SHARED] = 1 + i;
        struct line *line = script_add(script, (idem_request){ids, N_SHARED + N_OWN, .max_tokens = 1}, false);
        if (trial->full || i == N_PROMPTS - 1) line_record(script, line);
    }
    use_engine(script, s, 4096, true);
    for (int i = 0; i < N_PROMPTS; i++) line_start(script, &script->lines[i]);
    while (idem_engine_busy(script->engine)) script_step(script);
    for (int i = 0; i < N_PROMPTS; i++)
        if (script->lines[i].n_tokens) line_finish(script, &script->lines[i]);
    expect_at_most(trial, "tokens read", idem_engine_statistics(script->engine).n_read,
                   N_SHARED + N_PROMPTS * N_OWN);
}

/* Past the budget of sparse attention, each prompt goes on where the last one ended: at every offset of an
 * indexer block, and within what PLE remembers of the restore before. One more then leaves them after the
 * first, where the page holds keys of blocks that are not its own. */
static void restores(struct trial *trial, const void *parameters) {
    enum { STEP = QSA_BLOCK + 1, N_CHAINED = QSA_BLOCK + 1 };
    const struct subject *s = parameters;
    const idem_model *model = open_model(trial, s);
    int n_first = model->info.attention_budget + STEP, n_longest = n_first + (N_CHAINED - 1) * STEP;
    if (model->config.max_context <= n_longest) trial_skip(trial, "the model's context is too short");
    struct script *script = script_open(trial, model, N_CHAINED + 1);
    int32_t *ids = trial_host(trial, (size_t)n_longest, sizeof *ids);
    for (int i = 0; i < n_longest; i++) ids[i] = 1 + draw(trial, MIN(model->config.n_vocab, TURN_TAG) - 1);
    ids[n_first + STEP - 1] = model->config.ngrams.eos;
    use_engine(script, s, n_longest + 8 * PAGE_TOKENS, false);
    for (int i = 0; i <= N_CHAINED; i++) {
        if (i == N_CHAINED) draw_tokens(script, ids, n_first, n_longest);
        int n_prompt = n_first + STEP * (i < N_CHAINED ? i : 2);
        line_record(script, script_add(script, (idem_request){ids, (size_t)n_prompt, .max_tokens = 1}, true));
    }
    use_engine(script, s, n_longest + 8 * PAGE_TOKENS, true);
    play(script, &script->lines[0]);
    for (int i = 1; i <= N_CHAINED; i++) {
        size_t n_cached = play(script, &script->lines[i]),
               n_known = script->lines[i < N_CHAINED ? i - 1 : 0].request.n_prompt;
        if (n_cached != n_known)
            trial_fail(trial, "request %d resumed at token %zu, not %zu", i, n_cached, n_known);
    }
}

/* ---- A request that fails ---- */

/* A copy of the model in which token 0 is NaN. */
static const idem_model *spoil(struct trial *trial, const idem_model *sound) {
    idem_model *model = memcpy(trial_host(trial, 1, sizeof *model), sound, sizeof *model);
    struct tensor *table = &model->embedding.parts[0];
    size_t row_bytes = tensor_row_bytes(table);
    uint8_t *rows = trial_host(trial, (size_t)table->n_rows, row_bytes);
    for (int id = 1; id < table->n_rows; id++)
        memcpy(rows + id * row_bytes, tensor_row(table, id), row_bytes);
    table->data = memset(rows, NAN_BYTE, row_bytes);
    table->n_windows = 0;
    model->tied = false;
    return model;
}

static void expect_failure(struct script *script, struct line *line) {
    if (idem_job_wait(line->job, NULL) != IDEM_ERR_NOT_FINITE)
        trial_fail(script->trial, "a prompt with a NaN in it did not fail as not finite");
    line_cancel(line);
}

static void expect_empty(struct script *script, const char *what) {
    idem_statistics seen = idem_engine_statistics(script->engine);
    expect_at_most(script->trial, what, (size_t)seen.n_pages_used + (size_t)seen.n_snapshots_used, 0);
}

/* Chunks end before the NaN and after it, and no logits are read until the prompt's end. */
static void not_finite(struct trial *trial, const void *parameters) {
    enum { CHUNK = 8, N_SHARED = CHUNK + 3, N_PROMPT = 2 * CHUNK + 2 };
    const struct subject *s = parameters;
    struct script *script = script_open(trial, spoil(trial, open_model(trial, s)), 2);
    int32_t ids[N_PROMPT];
    draw_tokens(script, ids, 0, N_PROMPT);
    struct line *good = script_add(script, (idem_request){ids, N_SHARED + 2, .max_tokens = 1}, true);
    ids[N_SHARED] = 0;
    struct line *bad = script_add(script, (idem_request){ids, .n_prompt = N_PROMPT}, false);
    use_engine(script, s, 256, false);
    line_record(script, good);
    script_use(script, &(idem_engine_options){.device = s->options.device,
                                              .kernels = s->options.kernels,
                                              .math = s->options.math,
                                              .context = 256,
                                              .chunk = CHUNK,
                                              .n_threads = s->options.n_threads,
                                              .kv = s->options.kv});
    line_start(script, bad);
    expect_failure(script, bad);
    expect_empty(script, "pages and snapshots left by a failed request");

    line_start(script, bad);
    line_start(script, good);
    script_step(script);
    line_finish(script, good);
    expect_failure(script, bad);

    bad->request.cache_salt = "apart";
    line_start(script, bad);
    script_step(script);
    script_step(script);
    line_cancel(bad);
    line_start(script, bad);
    script_step(script);
    size_t n_cached = idem_job_result(bad->job)->n_cached;
    if (n_cached > N_SHARED)
        trial_fail(trial, "a cancelled request left a state that is not finite in the cache, at token %zu",
                   n_cached);
}

void check_cache(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                 bool is_emulated) {
    bool large = model && model->info.n_parameters > LARGE_MODEL;
    struct subject s = {.model = model, .options = *options};
    s.size =
        harness->full ? (large ? &FULL_FOR_LARGE_MODEL : &FULL) : (large || is_emulated ? &LEAST : &SMALL);
    if (model) trial_run(harness, workload, &s, "cache/model/workload");
    if (model && model->info.attention_budget && (harness->full || !large))
        trial_run(harness, restores, &s, "cache/model/restores");
    for (int i = 0; !model && i < count_tiny_models(harness); i++) {
        s.tiny = &TINY_MODELS[i];
        const char *name = s.tiny->name;
        if (s.tiny->budget) trial_run(harness, restores, &s, "cache/%s/restores", name);
        /* The other checks would stay within the real budget, and take too long in an emulator. */
        if (s.tiny->budget > MAX_PROMPT || (s.tiny->has_experts && s.size == &LEAST)) continue;
        trial_run(harness, workload, &s, "cache/%s/workload", name);
        trial_run(harness, not_finite, &s, "cache/%s/not-finite", name);
        if (s.size == &LEAST || s.tiny->has_experts) continue;
        trial_run(harness, second_turn, &s, "cache/%s/second-turn", name);
        trial_run(harness, other_tail, &s, "cache/%s/other-tail", name);
        trial_run(harness, shared_prefix, &s, "cache/%s/shared-prefix", name);
    }
}
