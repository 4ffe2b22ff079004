/* POST /v1/chat/completions */
#include "server/api/inputs.h"
#include "server/api/openai/openai.h"
#include "server/api/routes.h"
#include "server/generate/sampling.h"

/* clang-format off */
static const struct unsupported_field UNSUPPORTED[] = {
    {"functions", NULL}, {"function_call", "[\"none\", \"auto\"]"},
    {"audio", NULL}, {"modalities", "[[\"text\"]]"}, {"web_search_options", NULL},
    /* vLLM's */
    {"echo", NULL}, {"chat_template", NULL}, {"documents", NULL},
};
/* clang-format on */

static idem_status read_chat(struct openai_call *call, const struct fields *body) {
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    TRY(settings_read_max_tokens(&call->generation, body, "max_tokens"));
    TRY(settings_read_max_tokens(&call->generation, body, "max_completion_tokens"));
    call->include_reasoning = true;
    TRY(field_bool(body, "include_reasoning", &call->include_reasoning));
    TRY(field_bool(body, "logprobs", &call->logprobs));
    TRY(openai_read_n_top(call, body, "top_logprobs"));
    if (call->n_top && !call->logprobs) return field_refuse(body, "logprobs", "true for 'top_logprobs'");
    TRY(chat_input_read(&call->generation.conversation, body));
    return generation_add_chat(&call->generation, body->err);
}

/* Leaves the object open. */
static void begin_token(const idem_model *model, idem_choice token, struct buffer *out) {
    struct buffer name = {0};
    token_name_append(model, token.id, &name);
    out->failed |= name.failed;
    json_begin(out, NULL, '{');
    json_put_bytes(out, "token", name.data, name.size);
    json_put_float(out, "logprob", token.logprob);
    size_t n_bytes;
    const char *bytes = idem_token_bytes(model, token.id, &n_bytes);
    json_begin(out, "bytes", '[');
    for (size_t i = 0; i < n_bytes; i++) json_put_int(out, NULL, (uint8_t)bytes[i]);
    json_end(out, ']');
    buffer_free(&name);
}

static void write_logprobs(const struct openai_call *call, const struct piece *piece, struct buffer *out) {
    struct exchange *exchange = call->generation.exchange;
    const idem_model *model = exchange->service->model;
    const struct task *task = piece->task;
    json_begin(out, "logprobs", '{');
    json_begin(out, "content", '[');
    for (size_t position = piece->first; position < piece->end; position++) {
        begin_token(model, (idem_choice){task->ids[position], task->logprobs[position]}, out);
        json_begin(out, "top_logprobs", '[');
        for (size_t i = 0; i < call->n_top; i++) {
            begin_token(model, task->top[position * (size_t)task->request.n_top + i], out);
            json_end(out, '}');
        }
        json_end(out, ']');
        json_end(out, '}');
        exchange_spill(exchange);
    }
    json_end(out, ']');
    json_put_null(out, "refusal");
    json_end(out, '}');
}

static void write_call(const struct openai_call *call, size_t choice, const struct stretch *stretch,
                       struct buffer *out) {
    bool opens = stretch->start.offset == 0;
    json_begin(out, NULL, '{');
    if (call->stream) json_put_int(out, "index", (int64_t)stretch->start.n_calls);
    if (opens) generation_put_call_id(&call->generation, "id", "call", choice, stretch->start.n_calls);
    if (opens) json_put_text(out, "type", "function");
    json_begin(out, "function", '{');
    if (opens) json_put_text(out, "name", stretch->part->name);
    json_put_bytes(out, "arguments", stretch->text.data, stretch->text.size);
    json_end(out, '}');
    json_end(out, '}');
}

static void write_calls(const struct openai_call *call, const struct piece *piece, struct buffer *out) {
    struct stretch stretch;
    size_t n_written = 0;
    for (struct place at = piece->from; piece_next(piece, &at, &stretch);) {
        if (stretch.part->kind != IDEM_PART_CALL) continue;
        if (n_written++ == 0) json_begin(out, "tool_calls", '[');
        write_call(call, piece->index, &stretch, out);
        exchange_spill(call->generation.exchange);
    }
    if (n_written) json_end(out, ']');
}

static void write_chat(const struct openai_call *call, const struct piece *piece, struct buffer *out) {
    json_begin(out, call->stream ? "delta" : "message", '{');
    if (piece->opens) json_put_text(out, "role", "assistant");
    if (call->include_reasoning) openai_put_text(piece, IDEM_PART_REASONING, "reasoning_content", false, out);
    openai_put_text(piece, IDEM_PART_ANSWER, "content", piece->opens, out);
    write_calls(call, piece, out);
    json_end(out, '}');
    if (call->logprobs)
        write_logprobs(call, piece, out);
    else
        json_put_null(out, "logprobs");
}

idem_status route_chat_completions(struct exchange *exchange, idem_error *err) {
    static const struct openai_dialect DIALECT = {"chatcmpl-", "chat.completion", "chat.completion.chunk",
                                                  read_chat,   write_chat,        .is_chat = true};
    return openai_answer(exchange, &DIALECT, err);
}
