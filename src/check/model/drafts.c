/* The promise with drafts: a reply is the one that the request gets without them, wherever they go wrong. */
#include <string.h>

#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

struct drafts_size {
    int n_sequences;
    int first_prompt, length_step; /* the prompts' lengths wrap around within one chunk of the recurrence */
    int n_generated;
};

/* A brief run still ends its spans on each side of a chunk's boundary. */
static const struct drafts_size FULL = {64, 1, 1, 140}, SMALL = {64, 1, 1, 20}, BRIEF = {4, 53, 2, 13};

enum { LARGE_MODEL = 50000000, N_KINDS = 8, KEPT_PAGES = 2 };

struct variant {
    const char *name;
    idem_draft mode;
    enum { OWN_DRAFTS, RIGHT_DRAFTS, MIXED_DRAFTS, WRONG_DRAFTS } script;
    bool is_cramped; /* jobs are preempted, and resume from the cache; no state is spare */
};

static const struct variant VARIANTS[] = {
    {"mixed", IDEM_DRAFT_AUTO, MIXED_DRAFTS, false},  {"mtp", IDEM_DRAFT_MTP, OWN_DRAFTS, false},
    {"right", IDEM_DRAFT_AUTO, RIGHT_DRAFTS, false},  {"wrong", IDEM_DRAFT_AUTO, WRONG_DRAFTS, false},
    {"lookup", IDEM_DRAFT_LOOKUP, OWN_DRAFTS, false}, {"cramped", IDEM_DRAFT_AUTO, MIXED_DRAFTS, true},
};
enum { N_BRIEF_VARIANTS = 2 };

struct drafts_case {
    const idem_model *model; /* or NULL, and then: */
    const struct tiny_model *tiny;
    idem_engine_options options;
    bool is_emulated;
};

static void close_model(void *model) { idem_model_close(model); }

static size_t draft_rightly(void *user, const int32_t *generated, size_t n_generated, int32_t *drafts,
                            size_t max_drafts) {
    (void)generated;
    const struct line *line = user;
    size_t start = line->request.n_prompt + n_generated, count = MIN(max_drafts, line->n_tokens - start);
    memcpy(drafts, line->ids + start, count * sizeof *drafts);
    return count;
}

static size_t draft_wrongly(void *user, const int32_t *generated, size_t n_generated, int32_t *drafts,
                            size_t max_drafts) {
    size_t count = draft_rightly(user, generated, n_generated, drafts, max_drafts);
    for (size_t i = 0; i < count; i++) drafts[i] = drafts[i] ? drafts[i] - 1 : 1;
    return count;
}

/* Any number of right drafts, and then wrong ones. */
static size_t draft_mixed(void *user, const int32_t *generated, size_t n_generated, int32_t *drafts,
                          size_t max_drafts) {
    const struct line *line = user;
    uint64_t bits = random_bits(line->request.seed, n_generated);
    size_t count = draft_wrongly(user, generated, n_generated, drafts, 1 + bits % max_drafts);
    draft_rightly(user, generated, n_generated, drafts, (bits >> 32) % (count + 1));
    return count;
}

/* Allows two ids in three, by the token before. Now and then it is not ready at first. */
static idem_status allow_most(void *user, const int32_t *generated, size_t n_generated, idem_mask *mask,
                              idem_error *err) {
    (void)err;
    size_t *n_calls = user;
    mask->kind = ++*n_calls % 5 ? IDEM_MASK_BITS : IDEM_MASK_NOT_READY;
    for (size_t word = 0; word < mask->n_words; word++)
        mask->bits[word] = 0xDB6DB6DBU >> (n_generated ? generated[n_generated - 1] % 3 : 0);
    return IDEM_OK;
}

static void add_line(struct script *script, const struct drafts_size *size, int index, const int32_t *ids) {
    /* Two favoured tokens make a reply that repeats itself, for lookup to find. */
    static const idem_bias FAVOURED[] = {{5, 20}, {6, 20}};
    idem_request request = {.prompt = ids + index,
                            .n_prompt =
                                (size_t)(1 + (size->first_prompt + index * size->length_step) % PAGE_TOKENS),
                            .max_tokens = size->n_generated,
                            .ignore_eos = true,
                            .temperature = index % 3 ? 1 : 0,
                            .top_k = index % 2 ? 20 : 0,
                            .top_p = 0.9f,
                            .seed = (uint64_t)index};
    switch (index % N_KINDS) {
    case 1:
        request.on_mask = allow_most;
        request.mask_user = trial_host(script->trial, 1, sizeof(size_t));
        memset(request.mask_user, 0, sizeof(size_t));
        break;
    case 2: request.presence_penalty = 1.5f; break;
    case 3: request.n_top = 3; break;
    case 5: request.min_tokens = size->n_generated / 2; /* fall through */
    case 4:
        request.logit_bias = FAVOURED;
        request.n_logit_bias = COUNT_OF(FAVOURED);
        request.stop_token_ids = &FAVOURED[0].id;
        request.n_stop_token_ids = request.min_tokens > 0;
        break;
    default: break;
    }
    line_record(script, script_add(script, request, index % N_KINDS == 6));
}

static void expect_counts(struct trial *trial, const struct variant *variant, idem_statistics counts) {
    bool has_right = variant->script == RIGHT_DRAFTS || variant->script == MIXED_DRAFTS ||
                     variant->mode == IDEM_DRAFT_LOOKUP;
    bool has_wrong = variant->script == WRONG_DRAFTS || variant->script == MIXED_DRAFTS;
    if (!counts.n_drafted || (has_right && !counts.n_accepted) ||
        (has_wrong && counts.n_accepted == counts.n_drafted) ||
        (variant->script == WRONG_DRAFTS && counts.n_accepted))
        trial_fail(trial, "%s drafts: %llu of %llu were accepted", variant->name,
                   (unsigned long long)counts.n_accepted, (unsigned long long)counts.n_drafted);
    if (variant->is_cramped && !counts.n_preemptions) trial_fail(trial, "no job was preempted");
}

static void play_variant(struct script *script, const struct variant *variant, idem_engine_options options) {
    options.draft = variant->mode;
    if (variant->is_cramped) {
        options.no_cache = false;
        options.cache_memory = options.cache_host_memory = 1;
        options.max_sequences = N_KINDS;
        options.context = (N_KINDS + KEPT_PAGES) * PAGE_TOKENS;
    }
    script_use(script, &options);
    for (struct line *line = script->lines; line < script->lines + script->n_lines; line++) {
        line->request.on_draft = variant->script == RIGHT_DRAFTS   ? draft_rightly
                                 : variant->script == MIXED_DRAFTS ? draft_mixed
                                 : variant->script == WRONG_DRAFTS ? draft_wrongly
                                                                   : NULL;
    }
    line_start(script, script->lines);
    line_finish(script, script->lines);
    for (int i = 1; i < script->n_lines; i++) line_start(script, &script->lines[i]);
    for (int i = 1; i < script->n_lines; i++) line_finish(script, &script->lines[i]);
    expect_counts(script->trial, variant, idem_engine_statistics(script->engine));
}

static void play(struct trial *trial, const void *parameters) {
    const struct drafts_case *c = parameters;
    const idem_model *model = c->model;
    if (!model) {
        idem_model *own = tiny_model_open(trial, c->tiny, c->options.math);
        trial_hold(trial, own, close_model);
        model = own;
    }
    bool is_large = model->info.n_parameters > LARGE_MODEL,
         is_brief = !trial->full && (is_large || c->is_emulated);
    const struct drafts_size size = is_brief ? BRIEF : trial->full && !is_large ? FULL : SMALL;
    int length = PAGE_TOKENS + size.n_generated, n_ids = PAGE_TOKENS + size.n_sequences;
    if (model->info.max_context < length) trial_skip(trial, "the model's context is too short");
    int32_t *ids = trial_host(trial, (size_t)n_ids, sizeof *ids);
    for (int i = 0; i < n_ids; i++) ids[i] = (int32_t)(trial_key(trial) % (uint64_t)model->info.n_vocab);

    idem_engine_options options = c->options;
    options.no_cache = true;
    options.draft = IDEM_DRAFT_OFF;
    options.chunk = size.n_sequences * MAX_TENTATIVE_ROWS;
    options.context = 2 * size.n_sequences * ROUND_UP(length, PAGE_TOKENS);
    options.max_sequences = 2 * size.n_sequences;
    while (options.max_sequences > 1 && idem_engine_plan(model, &options, &(idem_plan){0}, NULL) != IDEM_OK) {
        options.max_sequences /= 2;
        options.context /= 2;
    }
    struct script *script = script_open(trial, model, size.n_sequences);
    script_use(script, &options);
    for (int i = 0; i < size.n_sequences; i++) add_line(script, &size, i, ids);
    for (int i = 0; i < (is_brief ? N_BRIEF_VARIANTS : (int)COUNT_OF(VARIANTS)); i++)
        if (model->draft || VARIANTS[i].mode != IDEM_DRAFT_MTP) play_variant(script, &VARIANTS[i], options);
}

void check_drafts(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                  bool is_emulated) {
    struct drafts_case c = {model, NULL, *options, is_emulated};
    if (model) trial_run(harness, play, &c, "promise/model/drafts");
    for (int i = 0; !model && i < N_TINY_SHAPES; i++) {
        c.tiny = &TINY_MODELS[i];
        trial_run(harness, play, &c, "promise/%s/drafts", c.tiny->name);
    }
}
