#include "server/generate/generation.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

#include "base/clock.h"
#include "base/random.h"

idem_status generation_open(struct generation *generation, struct exchange *exchange, idem_error *err) {
    *generation = (struct generation){.exchange = exchange,
                                      .n_draws = 1,
                                      .request.max_tokens = INT32_MAX,
                                      .rules.reply.plain = true,
                                      .conversation.exchange = exchange,
                                      .created = time(NULL)};
    uint64_t fresh[3];
    if (getrandom(fresh, sizeof fresh, 0) != sizeof fresh)
        return FAIL(err, IDEM_ERR_IO, "cannot draw a random seed");
    generation->request.seed = fresh[0] >> 11; /* 53 bits pass through clients whose numbers are doubles */
    snprintf(generation->id, sizeof generation->id, "%016" PRIx64 "%016" PRIx64, fresh[1], fresh[2]);
    return IDEM_OK;
}

idem_status generation_add_prompts(struct generation *generation, size_t n_prompts, idem_error *err) {
    generation->prompts = calloc(n_prompts, sizeof *generation->prompts);
    if (!generation->prompts) return FAIL_NO_MEMORY(err, "the prompts");
    generation->n_prompts = n_prompts;
    return IDEM_OK;
}

idem_status generation_add_chat(struct generation *generation, idem_error *err) {
    const struct toolset *tools = &generation->conversation.tools;
    TRY(generation_add_prompts(generation, 1, err));
    struct prompt *prompt = generation->prompts;
    bool in_reasoning;
    TRY(conversation_encode(&generation->conversation, &prompt->ids, &prompt->n_ids, &in_reasoning, err));
    generation->request.images = (idem_image *const *)generation->conversation.images.data;
    generation->request.n_images = album_count(&generation->conversation.album);
    generation->tools = toolset_view(tools, true);
    generation->rules.reply = (idem_reply_options){.tools = &generation->tools, .in_reasoning = in_reasoning};
    generation->rules.single_call = tools->single;
    generation->chat_hash = generation->request.seed;
    for (size_t i = 0; i < prompt->n_ids; i++)
        generation->chat_hash = random_bits(generation->chat_hash, (uint64_t)prompt->ids[i]);
    /* The parser of each draw has a copy of the schemas. */
    return exchange_reserve(generation->exchange, BUDGET_BYTES, generation->n_draws * tools->cost, err);
}

idem_status generation_write_prompts(const struct generation *generation) {
    struct buffer *out = &generation->exchange->out;
    bool is_chat = !generation->rules.reply.plain;
    if (!is_chat) json_begin(out, NULL, '[');
    for (const struct prompt *prompt = generation->prompts;
         prompt < generation->prompts + generation->n_prompts; prompt++) {
        json_begin(out, NULL, '{');
        exchange_put_ids(generation->exchange, "token_ids", prompt->ids, prompt->n_ids);
        json_end(out, '}');
    }
    if (!is_chat) json_end(out, ']');
    return IDEM_OK;
}

/* Where there are rules, they end a reply after its only call, and the call is checked before the reply ends.
 */
static idem_status compile_constraints(struct generation *generation, idem_error *err) {
    const struct toolset *tools = &generation->conversation.tools;
    idem_grammar_options *options = &generation->constraints.options;
    options->reply = generation->rules.reply;
    options->strict = toolset_strictness(tools);
    options->single_call = tools->single;
    generation->rules.has_format = options->format != IDEM_FORMAT_TEXT;
    if (generation->rules.has_format && conversation_is_continued(&generation->conversation))
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "'%s' rules a whole answer, so it cannot continue the last message",
                    generation->constraints.format_field);
    const struct exchange *exchange = generation->exchange;
    TRY(constraints_compile(&generation->constraints, exchange->service->grammars[exchange->tenant->index],
                            err));
    if (!idem_grammar_has_rules(generation->constraints.grammar)) return IDEM_OK;
    generation->rules.single_call = false;
    size_t n_choices = generation->n_prompts * generation->n_draws;
    return exchange_reserve(generation->exchange, BUDGET_BYTES, n_choices * COST_OF_MATCHER + tools->cost,
                            err);
}

static idem_status add_choices(struct generation *generation, idem_error *err) {
    const struct service *service = generation->exchange->service;
    size_t n_choices = generation->n_prompts * generation->n_draws;
    TRY(jobs_open(&generation->jobs, generation->exchange, n_choices, err));
    generation->transcripts = calloc(n_choices, sizeof *generation->transcripts);
    if (!generation->transcripts) return FAIL_NO_MEMORY(err, "the reply");
    generation->n_choices = n_choices;
    for (size_t i = 0; i < n_choices; i++) {
        idem_request request = generation->request;
        request.prompt = generation->prompts[i / generation->n_draws].ids;
        request.n_prompt = generation->prompts[i / generation->n_draws].n_ids;
        request.choice = (uint32_t)(i % generation->n_draws);
        TRY(constraints_apply(&generation->constraints, &request, err));
        TRY(jobs_add(&generation->jobs, &request, err));
        TRY(transcript_open(&generation->transcripts[i], &generation->rules, service->model,
                            &generation->jobs.list.tasks[i], err));
    }
    return IDEM_OK;
}

struct delivery {
    const struct generation *generation;
    piece_handler *on_piece;
    void *user;
    bool opened;
    double deadline; /* for the next piece */
};

static struct piece empty_piece(const struct generation *generation, size_t index, bool opens) {
    return (struct piece){.index = index, .task = &generation->jobs.list.tasks[index], .opens = opens};
}

/* Nothing is opened until there is something to say, so that an early failure can be a plain HTTP error. */
static idem_status deliver(struct delivery *delivery, const struct piece *piece, idem_error *err) {
    delivery->deadline = clock_seconds() + KEEP_ALIVE_SECONDS;
    if (!delivery->on_piece) return IDEM_OK;
    for (size_t i = 0; i < delivery->generation->n_choices && !delivery->opened; i++) {
        struct piece opening = empty_piece(delivery->generation, i, true);
        TRY(delivery->on_piece(delivery->user, &opening, err));
    }
    delivery->opened = true;
    return delivery->on_piece(delivery->user, piece, err);
}

static idem_status catch_up(struct generation *generation, size_t index, struct delivery *delivery,
                            idem_error *err) {
    while (transcript_can_advance(&generation->transcripts[index])) {
        struct piece piece;
        TRY(transcript_advance(&generation->transcripts[index], &piece, err));
        piece.index = index;
        TRY(deliver(delivery, &piece, err));
    }
    return IDEM_OK;
}

idem_status generation_run(struct generation *generation, piece_handler *on_piece, void *user,
                           idem_error *err) {
    TRY(compile_constraints(generation, err));
    TRY(add_choices(generation, err));
    jobs_start(&generation->jobs, on_piece || generation->rules.n_stops);
    struct delivery delivery = {generation, on_piece, user, .deadline = clock_seconds() + KEEP_ALIVE_SECONDS};
    for (size_t first = 0; first < generation->n_choices;) { /* the first choice that has not ended */
        if (clock_seconds() >= delivery.deadline) {
            struct piece nothing = empty_piece(generation, first, false);
            TRY(deliver(&delivery, &nothing, err));
        }
        TRY(jobs_wait(&generation->jobs, delivery.deadline, err));
        for (size_t i = first; i < generation->n_choices; i++) TRY(catch_up(generation, i, &delivery, err));
        while (first < generation->n_choices && generation->transcripts[first].ending) first++;
    }
    return IDEM_OK;
}

struct piece generation_whole(const struct generation *generation, size_t index) {
    struct piece piece = transcript_whole(&generation->transcripts[index]);
    piece.index = index;
    return piece;
}

/* Draws share their prompt with each other. What was cached before the request is the least that one reused.
 */
struct usage generation_usage(const struct generation *generation) {
    struct usage usage = {0};
    for (size_t i = 0; i < generation->n_prompts; i++) {
        size_t n_prompt = generation->prompts[i].n_ids, n_cached = n_prompt;
        for (size_t draw = 0; draw < generation->n_draws; draw++) {
            const struct transcript *transcript = &generation->transcripts[i * generation->n_draws + draw];
            n_cached = MIN(n_cached, transcript->task->seen.n_cached);
            usage.n_generated += transcript->n_taken - n_prompt;
            usage.n_reasoning += transcript->n_reasoning_tokens;
        }
        usage.n_prompt += n_prompt;
        usage.n_cached += n_cached;
    }
    return usage;
}

void generation_put_identity(const struct generation *generation, const char *id_prefix) {
    const struct service *service = generation->exchange->service;
    struct buffer *out = &generation->exchange->out;
    char id[48];
    snprintf(id, sizeof id, "%s%s", id_prefix, generation->id);
    json_put_text(out, "id", id);
    json_put_text(out, "model", service->info->name);
    json_put_text(out, "system_fingerprint", service->fingerprint);
    json_put_int(out, "seed", (int64_t)generation->request.seed);
    jobs_put_saturation(&generation->jobs);
}

void generation_put_call_id(const struct generation *generation, const char *key, const char *prefix,
                            size_t choice, size_t call) {
    char id[32];
    snprintf(id, sizeof id, "%s_%016" PRIx64, prefix,
             random_bits(random_bits(generation->chat_hash, choice), call));
    json_put_text(&generation->exchange->out, key, id);
}

void generation_close(struct generation *generation) {
    jobs_close(&generation->jobs);
    constraints_close(&generation->constraints);
    conversation_free(&generation->conversation);
    for (size_t i = 0; i < generation->n_choices; i++) transcript_close(&generation->transcripts[i]);
    for (size_t i = 0; i < generation->n_prompts; i++) free(generation->prompts[i].ids);
    free(generation->transcripts);
    free(generation->prompts);
    free((idem_bias *)generation->request.logit_bias);
    free((int32_t *)generation->request.stop_token_ids);
}
