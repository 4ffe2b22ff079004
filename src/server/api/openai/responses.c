/* POST /v1/responses, in OpenAI's protocol. Nothing is stored: each request brings its whole conversation. */
#include <stdio.h>

#include "base/json/python.h"
#include "server/api/inputs.h"
#include "server/api/routes.h"
#include "server/generate/content_blocks.h"
#include "server/generate/prompt_logprobs.h"
#include "server/generate/sampling.h"

static const struct unsupported_field UNSUPPORTED[] = {
    {"previous_response_id", NULL}, {"conversation", NULL}, {"prompt", NULL},
    {"background", NULL},           {"top_logprobs", NULL}, {"truncation", "[\"disabled\"]"},
    {"context_management", NULL}};

enum item_kind { ITEM_REASONING, ITEM_MESSAGE, ITEM_FUNCTION, ITEM_CUSTOM };

static const struct {
    const char *type, *id_prefix, *part_type, *text_key, *delta_event, *done_event;
} KINDS[] = {
    [ITEM_REASONING] = {"reasoning", "rs", "reasoning_text", "text", "response.reasoning_text.delta",
                        "response.reasoning_text.done"},
    [ITEM_MESSAGE] = {"message", "msg", "output_text", "text", "response.output_text.delta",
                      "response.output_text.done"},
    [ITEM_FUNCTION] = {"function_call", "fc", NULL, "arguments", "response.function_call_arguments.delta",
                       "response.function_call_arguments.done"},
    [ITEM_CUSTOM] = {"custom_tool_call", "ctc", NULL, "input", "response.custom_tool_call_input.delta",
                     "response.custom_tool_call_input.done"}};

struct response {
    struct block_call call; /* first, so that one pointer is both */
    json_t *origins;        /* as responses_input_read fills it */
    int64_t n_events;
};

static struct buffer *output_of(struct block_call *call) { return &call->generation.exchange->out; }

/* ---- Items ---- */

/* NULL for a tool that the model made up. */
static const json_t *origin_of(const struct block_call *call, const struct block *block) {
    return json_object_get(((const struct response *)call)->origins, block->part->name);
}

static enum item_kind kind_of(const struct block_call *call, const struct block *block) {
    if (block->part->kind != IDEM_PART_CALL)
        return block->part->kind == IDEM_PART_REASONING ? ITEM_REASONING : ITEM_MESSAGE;
    return json_is_true(json_object_get(origin_of(call, block), "custom")) ? ITEM_CUSTOM : ITEM_FUNCTION;
}

static void put_item_id(struct block_call *call, const char *key, const struct block *block) {
    char id[64];
    snprintf(id, sizeof id, "%s_%s_%zu", KINDS[kind_of(call, block)].id_prefix, call->generation.id,
             block->index);
    json_put_text(output_of(call), key, id);
}

/* A custom tool's text is its one argument. A call that is cut off, or has others, is passed on as JSON, for
 * the tool to refuse. */
static void put_text(struct block_call *call, const char *key, const struct block *block, bool is_whole) {
    struct view text = {block->text.data, is_whole ? block->text.size : 0};
    json_t *arguments =
        kind_of(call, block) == ITEM_CUSTOM ? json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL) : NULL;
    const json_t *input = json_object_get(arguments, CUSTOM_TOOL_KEY);
    if (json_is_string(input) && json_object_size(arguments) == 1)
        text = (struct view){json_string_value(input), json_string_length(input)};
    json_put_bytes(output_of(call), key, text.data, text.size);
    json_decref(arguments);
}

static void put_empty_list(struct buffer *out, const char *key) {
    json_begin(out, key, '[');
    json_end(out, ']');
}

static void put_part(struct block_call *call, const char *key, const struct block *block, bool is_whole) {
    struct buffer *out = output_of(call);
    json_begin(out, key, '{');
    json_put_text(out, "type", KINDS[kind_of(call, block)].part_type);
    put_text(call, "text", block, is_whole);
    if (block->part->kind == IDEM_PART_ANSWER) put_empty_list(out, "annotations");
    json_end(out, '}');
}

static void put_call(struct block_call *call, const struct block *block, bool is_whole) {
    const json_t *origin = origin_of(call, block), *space = json_object_get(origin, "namespace");
    generation_put_call_id(&call->generation, "call_id", "call", 0, block->call);
    json_put_text(output_of(call), "name",
                  origin ? json_string_value(json_object_get(origin, "name")) : block->part->name);
    if (space) json_put_text(output_of(call), "namespace", json_string_value(space));
    put_text(call, KINDS[kind_of(call, block)].text_key, block, is_whole);
}

static bool is_cut_off(const struct block_call *call, const struct block *block) {
    const struct transcript *transcript = &call->generation.transcripts[0];
    if (block->part->kind != IDEM_PART_ANSWER) return !block->part->complete;
    return transcript->ending == ENDING_LENGTH &&
           block->part == idem_reply_part(transcript->reply, transcript->settled.part);
}

static void put_item(struct block_call *call, const char *key, const struct block *block, bool is_whole) {
    struct buffer *out = output_of(call);
    enum item_kind kind = kind_of(call, block);
    json_begin(out, key, '{');
    put_item_id(call, "id", block);
    json_put_text(out, "type", KINDS[kind].type);
    json_put_text(out, "status",
                  !is_whole                 ? "in_progress"
                  : is_cut_off(call, block) ? "incomplete"
                                            : "completed");
    if (kind == ITEM_REASONING) put_empty_list(out, "summary");
    if (kind == ITEM_MESSAGE) json_put_text(out, "role", "assistant");
    if (KINDS[kind].part_type) {
        json_begin(out, "content", '[');
        if (is_whole) put_part(call, NULL, block, true);
        json_end(out, ']');
    } else {
        put_call(call, block, is_whole);
    }
    json_end(out, '}');
}

static void write_item(struct block_call *call, const struct block *block) {
    put_item(call, NULL, block, true);
}

/* ---- The response ---- */

static void put_given(struct block_call *call, const char *key, const char *by_default) {
    json_t *value = field_get(&(struct fields){call->generation.exchange->body, "", NULL}, key);
    buffer_printf(output_of(call), ",\"%s\":%s", key, value ? "" : by_default);
    if (value)
        python_json_append_exact(output_of(call), value, call->generation.exchange->spellings, KEYS_AS_GIVEN);
}

static void put_usage(struct usage usage, struct buffer *out) {
    json_begin(out, "usage", '{');
    json_put_int(out, "input_tokens", (int64_t)usage.n_prompt);
    json_begin(out, "input_tokens_details", '{');
    json_put_int(out, "cached_tokens", (int64_t)usage.n_cached);
    json_put_int(out, "cache_write_tokens", 0);
    json_end(out, '}');
    json_put_int(out, "output_tokens", (int64_t)usage.n_generated);
    json_begin(out, "output_tokens_details", '{');
    json_put_int(out, "reasoning_tokens", (int64_t)usage.n_reasoning);
    json_end(out, '}');
    json_put_int(out, "total_tokens", (int64_t)(usage.n_prompt + usage.n_generated));
    json_end(out, '}');
}

/* Leaves the object open. */
static void begin_response(struct block_call *call, const char *key, const char *status) {
    struct buffer *out = output_of(call);
    json_begin(out, key, '{');
    generation_put_identity(&call->generation, "resp_");
    json_put_text(out, "object", "response");
    json_put_int(out, "created_at", call->generation.created);
    json_put_text(out, "status", status);
    json_put_bool(out, "store", false);
    put_given(call, "tools", "[]");
    put_given(call, "tool_choice", "\"auto\"");
    put_given(call, "parallel_tool_calls", "true");
    put_given(call, "text", "{\"format\":{\"type\":\"text\"}}");
}

static bool is_incomplete(const struct block_call *call) {
    return call->generation.transcripts[0].ending == ENDING_LENGTH;
}

static void put_whole(struct block_call *call, const char *key) {
    struct buffer *out = output_of(call);
    begin_response(call, key, is_incomplete(call) ? "incomplete" : "completed");
    if (is_incomplete(call)) {
        json_begin(out, "incomplete_details", '{');
        json_put_text(out, "reason", "max_output_tokens");
        json_end(out, '}');
    }
    json_begin(out, "output", '[');
    blocks_write_all(call, write_item);
    json_end(out, ']');
    prompt_logprobs_put(&call->generation, 0);
    put_usage(generation_usage(&call->generation), out);
    json_end(out, '}');
}

static void write_whole(struct block_call *call) { put_whole(call, NULL); }

/* ---- Events ---- */

static struct buffer *begin_event(struct block_call *call, const char *type) {
    struct buffer *out = blocks_begin_event(call, type);
    json_put_int(out, "sequence_number", ((struct response *)call)->n_events++);
    return out;
}

static void send_state(struct block_call *call, const char *type, const idem_error *error) {
    struct buffer *out = begin_event(call, type);
    begin_response(call, "response", error ? "failed" : "in_progress");
    put_empty_list(out, "output");
    if (error) {
        json_begin(out, "error", '{');
        json_put_text(out, "code", "server_error");
        json_put_text(out, "message", error->message);
        json_end(out, '}');
    }
    json_end(out, '}');
    blocks_send_event(call);
}

static void start(struct block_call *call) { send_state(call, "response.created", NULL); }

static void keep_alive(struct block_call *call) { send_state(call, "response.in_progress", NULL); }

static void send_item(struct block_call *call, const char *type, const struct block *block, bool is_whole) {
    json_put_int(begin_event(call, type), "output_index", (int64_t)block->index);
    put_item(call, "item", block, is_whole);
    blocks_send_event(call);
}

static struct buffer *begin_item_event(struct block_call *call, const char *type, const struct block *block) {
    struct buffer *out = begin_event(call, type);
    put_item_id(call, "item_id", block);
    json_put_int(out, "output_index", (int64_t)block->index);
    if (block->part->kind != IDEM_PART_CALL) json_put_int(out, "content_index", 0);
    return out;
}

static void send_part(struct block_call *call, const char *type, const struct block *block, bool is_whole) {
    if (block->part->kind == IDEM_PART_CALL) return;
    begin_item_event(call, type, block);
    put_part(call, "part", block, is_whole);
    blocks_send_event(call);
}

static void open_item(struct block_call *call, const struct block *block) {
    send_item(call, "response.output_item.added", block, false);
    send_part(call, "response.content_part.added", block, false);
}

static void extend_item(struct block_call *call, const struct block *block, struct view more) {
    enum item_kind kind = kind_of(call, block);
    if (kind == ITEM_CUSTOM) return;
    struct buffer *out = begin_item_event(call, KINDS[kind].delta_event, block);
    json_put_bytes(out, "delta", more.data, more.size);
    if (kind == ITEM_MESSAGE) put_empty_list(out, "logprobs");
    blocks_send_event(call);
}

static void close_item(struct block_call *call, const struct block *block) {
    enum item_kind kind = kind_of(call, block);
    if (kind == ITEM_CUSTOM) {
        begin_item_event(call, KINDS[kind].delta_event, block);
        put_text(call, "delta", block, true);
        blocks_send_event(call);
    }
    struct buffer *out = begin_item_event(call, KINDS[kind].done_event, block);
    put_text(call, KINDS[kind].text_key, block, true);
    if (kind == ITEM_MESSAGE) put_empty_list(out, "logprobs");
    blocks_send_event(call);
    send_part(call, "response.content_part.done", block, true);
    send_item(call, "response.output_item.done", block, true);
}

static void finish(struct block_call *call) {
    begin_event(call, is_incomplete(call) ? "response.incomplete" : "response.completed");
    put_whole(call, "response");
}

/* ---- The route ---- */

static idem_status answer(struct response *response, const struct fields *body) {
    struct generation *generation = &response->call.generation;
    struct inner_fields text;
    const json_t *included = field_get(body, "include");
    for (size_t i = 0; i < json_array_size(included); i++) {
        const char *item = json_string_value(json_array_get(included, i));
        if (item && strcmp(item, "message.output_text.logprobs") == 0)
            return FAIL(body->err, IDEM_ERR_UNSUPPORTED,
                        "'include' asks for logprobs, which only the completion routes give");
    }
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    TRY(field_inner(body, "text", &text));
    TRY(constraints_read_format(&generation->constraints, &text.fields, "format"));
    TRY(settings_read(generation, body, true));
    TRY(settings_read_stops(generation, body, "stop"));
    TRY(settings_read_max_tokens(generation, body, "max_output_tokens"));
    TRY(responses_input_read(&generation->conversation, body, response->origins));
    return blocks_answer(&response->call, body);
}

idem_status route_responses(struct exchange *exchange, idem_error *err) {
    static const struct block_dialect DIALECT = {start,      open_item, extend_item, close_item,
                                                 keep_alive, finish,    write_whole};
    struct response response = {.call.dialect = &DIALECT, .origins = json_object()};
    idem_status status = generation_open(&response.call.generation, exchange, err);
    if (status == IDEM_OK && !response.origins) status = FAIL_NO_MEMORY(err, "the tools");
    if (status == IDEM_OK) status = answer(&response, &(struct fields){exchange->body, "", err});
    exchange->has_told_error = status != IDEM_OK && response.call.started;
    if (exchange->has_told_error) send_state(&response.call, "response.failed", err);
    generation_close(&response.call.generation);
    json_decref(response.origins);
    return status;
}
