/* POST /v1/completions */
#include <stdio.h>
#include <string.h>

#include "server/api/openai/openai.h"
#include "server/api/routes.h"
#include "server/generate/raw_prompts.h"
#include "server/generate/sampling.h"

static const struct unsupported_field UNSUPPORTED[] = {{"suffix", NULL}};

static idem_status read_completion(struct openai_call *call, const struct fields *body) {
    struct generation *generation = &call->generation;
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    if (generation->constraints.options.format == IDEM_FORMAT_TEXT) generation->request.max_tokens = 16;
    TRY(settings_read_max_tokens(generation, body, "max_tokens"));
    TRY(openai_read_n_top(call, body, "logprobs"));
    TRY(field_bool(body, "echo", &generation->rules.echo));
    call->logprobs = field_get(body, "logprobs") != NULL;
    generation->request.prompt_logprobs |= generation->rules.echo && call->logprobs;
    return raw_prompts_read(generation, body, "prompt", NULL);
}

/* ---- Logprobs, as four lists with an entry for each token ---- */

struct lister {
    const idem_model *model;
    const struct piece *piece;
    size_t n_top;
    struct buffer *out;
    struct buffer name;
};

static const char *name_token(struct lister *lister, int32_t id) {
    buffer_clear(&lister->name);
    token_name_append(lister->model, id, &lister->name);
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
    size_t n_top = lister->n_top;
    const idem_choice *top = n_top ? task->top + position * (size_t)task->request.n_top : NULL;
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
    prompt_logprobs_put(&call->generation, piece->index);
    if (!call->logprobs) {
        json_put_null(out, "logprobs");
        return;
    }
    struct lister lister = {
        .model = call->generation.exchange->service->model, .piece = piece, .n_top = call->n_top, .out = out};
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
    static const struct openai_dialect DIALECT = {"cmpl-",         "text_completion", "text_completion",
                                                  read_completion, write_completion,  .is_chat = false};
    return openai_answer(exchange, &DIALECT, err);
}
