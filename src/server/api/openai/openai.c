#include "server/api/openai/openai.h"

#include "server/generate/sampling.h"

/* ---- The request ---- */

idem_status openai_read_n_top(struct openai_call *call, const struct fields *body, const char *key) {
    int64_t n_top = 0;
    TRY(field_int(body, key, 0, MIN(IDEM_MAX_TOP, call->generation.exchange->service->info->n_vocab),
                  &n_top));
    call->n_top = (size_t)n_top;
    call->generation.request.n_top = MAX(call->generation.request.n_top, (int32_t)n_top);
    return IDEM_OK;
}

static idem_status read_call(struct openai_call *call, const struct fields *body) {
    struct generation *generation = &call->generation;
    struct fields stream_options = {NULL, "stream_options.", body->err};
    int64_t n_draws = 1;
    TRY(settings_read(generation, body, call->dialect->is_chat));
    TRY(settings_read_stops(generation, body, "stop"));
    TRY(field_int(body, "n_cmpl", 1, MAX_CHOICES, &n_draws));
    TRY(field_int(body, "n", 1, MAX_CHOICES, &n_draws));
    generation->n_draws = (size_t)n_draws;
    TRY(field_bool(body, "stream", &call->stream));
    TRY(field_object(body, "stream_options", &stream_options.object));
    TRY(field_bool(&stream_options, "include_usage", &call->include_usage));
    TRY(field_bool(body, "return_token_ids", &call->token_ids));
    return call->dialect->read(call, body);
}

/* ---- The reply ---- */

void openai_put_text(const struct piece *piece, idem_part_kind kind, const char *key, bool even_if_empty,
                     struct buffer *out) {
    struct buffer text = {0};
    struct stretch stretch;
    for (struct place at = piece->from; piece_next(piece, &at, &stretch);)
        if (stretch.part->kind == kind) buffer_append(&text, stretch.text.data, stretch.text.size);
    if (text.size || even_if_empty) json_put_bytes(out, key, text.data, text.size);
    out->failed |= text.failed;
    buffer_free(&text);
}

static void begin_reply(const struct openai_call *call, struct buffer *out) {
    json_begin(out, NULL, '{');
    generation_put_identity(&call->generation, call->dialect->id_prefix);
    json_put_text(out, "object", call->stream ? call->dialect->chunk_object : call->dialect->object);
    json_put_int(out, "created", call->generation.created);
    json_begin(out, "choices", '[');
}

static void end_reply(const struct openai_call *call, bool with_usage, struct buffer *out) {
    json_end(out, ']');
    if (call->dialect->is_chat) prompt_logprobs_put(&call->generation, 0);
    if (with_usage) {
        struct usage usage = generation_usage(&call->generation);
        json_begin(out, "usage", '{');
        json_put_int(out, "prompt_tokens", (int64_t)usage.n_prompt);
        json_put_int(out, "completion_tokens", (int64_t)usage.n_generated);
        json_put_int(out, "total_tokens", (int64_t)(usage.n_prompt + usage.n_generated));
        json_begin(out, "prompt_tokens_details", '{');
        json_put_int(out, "cached_tokens", (int64_t)usage.n_cached);
        json_end(out, '}');
        json_end(out, '}');
    }
    json_end(out, '}');
}

static void write_choice(const struct openai_call *call, const struct piece *piece, struct buffer *out) {
    static const char *const REASONS[] = {
        [ENDING_STOP] = "stop", [ENDING_LENGTH] = "length", [ENDING_CALLS] = "tool_calls"};
    const idem_request *request = &piece->task->request;
    json_begin(out, NULL, '{');
    json_put_int(out, "index", (int64_t)piece->index);
    call->dialect->write(call, piece, out);
    if (call->token_ids) {
        size_t first = MIN(MAX(piece->first, request->n_prompt), piece->end);
        if (piece->opens)
            exchange_put_ids(call->generation.exchange, "prompt_token_ids", request->prompt,
                             request->n_prompt);
        exchange_put_ids(call->generation.exchange, "token_ids", piece->task->ids + first,
                         piece->end - first);
    }
    if (piece->ending)
        json_put_text(out, "finish_reason", REASONS[piece->ending]);
    else
        json_put_null(out, "finish_reason");
    json_end(out, '}');
}

static idem_status send_chunk(void *user, const struct piece *piece, idem_error *err) {
    const struct openai_call *call = user;
    struct exchange *exchange = call->generation.exchange;
    begin_reply(call, &exchange->out);
    if (piece) write_choice(call, piece, &exchange->out);
    end_reply(call, !piece, &exchange->out);
    return exchange_send_event(exchange, err);
}

static idem_status answer_streamed(struct openai_call *call, idem_error *err) {
    struct exchange *exchange = call->generation.exchange;
    exchange_use_events(exchange);
    TRY(generation_run(&call->generation, send_chunk, call, err));
    if (call->include_usage) TRY(send_chunk(call, NULL, err));
    buffer_append_text(&exchange->out, "[DONE]");
    return IDEM_OK;
}

static idem_status answer_whole(struct openai_call *call, idem_error *err) {
    struct exchange *exchange = call->generation.exchange;
    TRY(generation_run(&call->generation, NULL, NULL, err));
    begin_reply(call, &exchange->out);
    for (size_t i = 0; i < call->generation.n_choices; i++) {
        struct piece whole = generation_whole(&call->generation, i);
        write_choice(call, &whole, &exchange->out);
        exchange_spill(exchange);
    }
    end_reply(call, true, &exchange->out);
    return IDEM_OK;
}

static idem_status answer(struct openai_call *call, const struct fields *body) {
    TRY(read_call(call, body));
    if (call->generation.exchange->route->only_renders) return generation_write_prompts(&call->generation);
    return call->stream ? answer_streamed(call, body->err) : answer_whole(call, body->err);
}

idem_status openai_answer(struct exchange *exchange, const struct openai_dialect *dialect, idem_error *err) {
    struct openai_call call = {.dialect = dialect};
    idem_status status = generation_open(&call.generation, exchange, err);
    if (status == IDEM_OK) status = answer(&call, &(struct fields){exchange->body, "", err});
    generation_close(&call.generation);
    return status;
}
