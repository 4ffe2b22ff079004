/* POST /v1/completions */
#include <stdio.h>
#include <string.h>

#include "server/api/openai/openai.h"
#include "server/api/routes.h"
#include "server/generate/sampling.h"

static const struct unsupported_field UNSUPPORTED[] = {{"suffix", NULL}};

static idem_status read_prompt(struct exchange *exchange, const json_t *given, const char *name,
                               struct prompt *prompt, idem_error *err) {
    if (json_is_string(given))
        return exchange_tokenize(exchange, json_string_value(given), json_string_length(given), &prompt->ids,
                                 &prompt->n_ids, err);
    if (!json_is_array(given))
        return FAIL(err, IDEM_ERR_ARGUMENT, "'%s' must be a string or a list of token ids", name);
    prompt->n_ids = json_array_size(given);
    return read_token_ids(given, name, exchange->service->info->n_vocab, &prompt->ids, err);
}

/* Text, token ids, or a list of either. */
static idem_status read_prompts(struct generation *generation, const struct fields *body) {
    const json_t *given = field_get(body, "prompt");
    bool several = json_array_size(given) && !json_is_number(json_array_get(given, 0));
    size_t n_prompts = several ? json_array_size(given) : 1;
    if (n_prompts > MAX_JOBS)
        return FAIL(body->err, IDEM_ERR_ARGUMENT, "'prompt' must be a list of at most %d prompts", MAX_JOBS);
    TRY(generation_add_prompts(generation, n_prompts, body->err));
    for (size_t i = 0; i < n_prompts; i++) {
        char name[32] = "prompt";
        if (several) snprintf(name, sizeof name, "prompt[%zu]", i);
        TRY(read_prompt(generation->exchange, several ? json_array_get(given, i) : given, name,
                        &generation->prompts[i], body->err));
        if (generation->prompts[i].n_ids == 0)
            return FAIL(body->err, IDEM_ERR_ARGUMENT, "'%s' is empty: it needs at least one token", name);
    }
    return IDEM_OK;
}

static idem_status read_completion(struct openai_call *call, const struct fields *body) {
    struct generation *generation = &call->generation;
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    generation->request.max_tokens = 16;
    TRY(settings_read_max_tokens(generation, body, "max_tokens"));
    TRY(openai_read_n_top(call, body, "logprobs"));
    TRY(field_bool(body, "echo", &generation->rules.echo));
    call->logprobs = field_get(body, "logprobs") != NULL;
    generation->request.prompt_logprobs = generation->rules.echo && call->logprobs;
    return read_prompts(generation, body);
}

/* ---- Logprobs, as four lists with an entry for each token ---- */

struct lister {
    const idem_model *model;
    const struct piece *piece;
    struct buffer *out;
    struct buffer name;
};

static const char *name_token(struct lister *lister, int32_t id) {
    buffer_clear(&lister->name);
    openai_name_token(lister->model, id, &lister->name);
    lister->out->failed |= lister->name.failed;
    return lister->name.failed ? "" : lister->name.data;
}

static void put_token(struct lister *lister, size_t position) {
    json_put_text(lister->out, NULL, name_token(lister, lister->piece->task->ids[position]));
}

static void put_logprob(struct lister *lister, size_t position) {
    json_put_float(lister->out, NULL, lister->piece->task->logprobs[position]);
}

static void put_offset(struct lister *lister, size_t position) {
    json_put_int(lister->out, NULL, (int64_t)lister->piece->offsets[position]);
}

static bool have_same_bytes(const idem_model *model, int32_t a, int32_t b) {
    size_t n_a, n_b;
    const char *bytes_a = idem_token_bytes(model, a, &n_a), *bytes_b = idem_token_bytes(model, b, &n_b);
    return n_a == n_b && memcmp(bytes_a, bytes_b, n_a) == 0;
}

/* A vocabulary may spell two ids alike. The later one is then named by its id, since keys must differ. */
static void put_entry(struct lister *lister, idem_choice entry, const idem_choice *earlier,
                      size_t n_earlier) {
    char by_id[24];
    const char *key = name_token(lister, entry.id);
    for (size_t i = 0; i < n_earlier && key != by_id; i++) {
        if (!have_same_bytes(lister->model, earlier[i].id, entry.id)) continue;
        snprintf(by_id, sizeof by_id, "token_id:%d", entry.id);
        key = by_id;
    }
    json_put_float(lister->out, key, entry.logprob);
}

/* The best tokens, and the one that stands there if it is not among them. */
static void put_top(struct lister *lister, size_t position) {
    const struct task *task = lister->piece->task;
    if (position == 0) {
        json_put_null(lister->out, NULL);
        return;
    }
    size_t n_top = (size_t)task->request.n_top;
    const idem_choice *top = n_top ? task->top + position * n_top : NULL;
    bool listed = false;
    json_begin(lister->out, NULL, '{');
    for (size_t i = 0; i < n_top; i++) {
        put_entry(lister, top[i], top, i);
        listed |= top[i].id == task->ids[position];
    }
    if (!listed) put_entry(lister, (idem_choice){task->ids[position], task->logprobs[position]}, top, n_top);
    json_end(lister->out, '}');
}

static void write_completion(const struct openai_call *call, const struct piece *piece, struct buffer *out) {
    static const struct {
        const char *key;
        void (*put)(struct lister *lister, size_t position);
    } LISTS[] = {{"tokens", put_token},
                 {"token_logprobs", put_logprob},
                 {"top_logprobs", put_top},
                 {"text_offset", put_offset}};
    openai_put_text(piece, IDEM_PART_ANSWER, "text", true, out);
    if (!call->logprobs) {
        json_put_null(out, "logprobs");
        return;
    }
    struct lister lister = {.model = call->generation.exchange->service->model, .piece = piece, .out = out};
    json_begin(out, "logprobs", '{');
    for (size_t i = 0; i < COUNT_OF(LISTS); i++) {
        json_begin(out, LISTS[i].key, '[');
        for (size_t position = piece->first; position < piece->end; position++) {
            LISTS[i].put(&lister, position);
            exchange_spill(call->generation.exchange);
        }
        json_end(out, ']');
    }
    json_end(out, '}');
    buffer_free(&lister.name);
}

idem_status route_completions(struct exchange *exchange, idem_error *err) {
    static const struct openai_dialect DIALECT = {"cmpl-",           "text_completion",
                                                  "text_completion", read_completion,
                                                  write_completion,  .uses_model_sampling = false};
    return openai_answer(exchange, &DIALECT, err);
}
