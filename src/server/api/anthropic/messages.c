/* POST /v1/messages and /v1/messages/count_tokens, in Anthropic's protocol. */
#include "server/api/inputs.h"
#include "server/api/routes.h"
#include "server/generate/content_blocks.h"
#include "server/generate/prompt_logprobs.h"
#include "server/generate/sampling.h"

/* Clients drop a thinking block that has none. Nothing is checked when it comes back. */
#define SIGNATURE "idem"

static const struct {
    const char *type, *delta_type, *delta_key;
} KINDS[] = {[IDEM_PART_REASONING] = {"thinking", "thinking_delta", "thinking"},
             [IDEM_PART_ANSWER] = {"text", "text_delta", "text"},
             [IDEM_PART_CALL] = {"tool_use", "input_json_delta", "partial_json"}};

/* ---- The message ---- */

static void put_block(struct block_call *call, const char *key, const struct block *block, bool is_whole) {
    struct buffer *out = &call->generation.exchange->out;
    const idem_part *part = block->part;
    json_begin(out, key, '{');
    json_put_text(out, "type", KINDS[part->kind].type);
    if (part->kind == IDEM_PART_CALL) {
        generation_put_call_id(&call->generation, "id", "toolu", 0, block->call);
        json_put_text(out, "name", part->name);
        json_begin(out, "input", '{');
        if (is_whole) buffer_append(out, part->text + 1, part->n_whole_bytes - 1);
        json_end(out, '}');
    } else {
        json_put_bytes(out, KINDS[part->kind].type, block->text.data, is_whole ? block->text.size : 0);
    }
    if (part->kind == IDEM_PART_REASONING) json_put_text(out, "signature", is_whole ? SIGNATURE : "");
    json_end(out, '}');
}

static void write_block(struct block_call *call, const struct block *block) {
    put_block(call, NULL, block, true);
}

static void put_ending(const struct generation *generation, struct buffer *out) {
    const struct transcript *transcript = &generation->transcripts[0];
    bool is_full = generation_usage(generation).n_generated < (size_t)generation->request.max_tokens;
    if (transcript->ending == ENDING_LENGTH && !transcript->stop)
        json_put_text(out, "stop_reason", is_full ? "model_context_window_exceeded" : "max_tokens");
    else if (transcript->ending == ENDING_CALLS)
        json_put_text(out, "stop_reason", "tool_use");
    else
        json_put_text(out, "stop_reason", transcript->stop ? "stop_sequence" : "end_turn");
    if (transcript->stop)
        json_put_bytes(out, "stop_sequence", transcript->stop->data, transcript->stop->size);
    else
        json_put_null(out, "stop_sequence");
}

/* The three input counts add up to the prompt. */
static void put_usage(struct usage usage, struct buffer *out) {
    json_begin(out, "usage", '{');
    json_put_int(out, "input_tokens", (int64_t)(usage.n_prompt - usage.n_cached));
    json_put_int(out, "cache_creation_input_tokens", 0);
    json_put_int(out, "cache_read_input_tokens", (int64_t)usage.n_cached);
    json_put_int(out, "output_tokens", (int64_t)usage.n_generated);
    json_end(out, '}');
}

static void put_message(struct block_call *call, const char *key, bool is_whole) {
    struct buffer *out = &call->generation.exchange->out;
    struct usage usage = generation_usage(&call->generation);
    json_begin(out, key, '{');
    generation_put_identity(&call->generation, "msg_");
    json_put_text(out, "type", "message");
    json_put_text(out, "role", "assistant");
    json_begin(out, "content", '[');
    if (is_whole) blocks_write_all(call, write_block);
    json_end(out, ']');
    if (is_whole) {
        put_ending(&call->generation, out);
        prompt_logprobs_put(&call->generation, 0);
    } else {
        json_put_null(out, "stop_reason");
        json_put_null(out, "stop_sequence");
        usage.n_generated = 0;
    }
    put_usage(usage, out);
    json_end(out, '}');
}

static void write_whole(struct block_call *call) { put_message(call, NULL, true); }

/* ---- Events ---- */

static void start(struct block_call *call) {
    blocks_begin_event(call, "message_start");
    put_message(call, "message", false);
    blocks_send_event(call);
}

static struct buffer *begin_block_event(struct block_call *call, const char *type,
                                        const struct block *block) {
    struct buffer *out = blocks_begin_event(call, type);
    json_put_int(out, "index", (int64_t)block->index);
    return out;
}

static void open_block(struct block_call *call, const struct block *block) {
    begin_block_event(call, "content_block_start", block);
    put_block(call, "content_block", block, false);
    blocks_send_event(call);
}

static void send_delta(struct block_call *call, const struct block *block, const char *type, const char *key,
                       struct view text) {
    struct buffer *out = begin_block_event(call, "content_block_delta", block);
    json_begin(out, "delta", '{');
    json_put_text(out, "type", type);
    json_put_bytes(out, key, text.data, text.size);
    json_end(out, '}');
    blocks_send_event(call);
}

static void extend_block(struct block_call *call, const struct block *block, struct view more) {
    send_delta(call, block, KINDS[block->part->kind].delta_type, KINDS[block->part->kind].delta_key, more);
}

static void close_block(struct block_call *call, const struct block *block) {
    if (block->part->kind == IDEM_PART_REASONING)
        send_delta(call, block, "signature_delta", "signature",
                   (struct view){SIGNATURE, sizeof SIGNATURE - 1});
    begin_block_event(call, "content_block_stop", block);
    blocks_send_event(call);
}

static void keep_alive(struct block_call *call) {
    blocks_begin_event(call, "ping");
    blocks_send_event(call);
}

static void finish(struct block_call *call) {
    struct buffer *out = blocks_begin_event(call, "message_delta");
    json_begin(out, "delta", '{');
    put_ending(&call->generation, out);
    json_end(out, '}');
    jobs_put_saturation(&call->generation.jobs);
    put_usage(generation_usage(&call->generation), out);
    blocks_send_event(call);
    blocks_begin_event(call, "message_stop");
}

/* ---- Routes ---- */

static idem_status read_constraints(struct constraints *constraints, const struct fields *body) {
    static const struct unsupported_field UNSUPPORTED[] = {{"compaction", NULL},
                                                           {"resumption", "[{\"type\": \"disabled\"}]"}};
    struct inner_fields inner;
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    TRY(field_inner(body, "thinking", &inner));
    TRY(constraints_read_budget(constraints, &inner.fields, "budget_tokens"));
    TRY(field_inner(body, "output_config", &inner));
    TRY(constraints_read_format(constraints, &inner.fields, "format"));
    return constraints_read_format(constraints, body, "output_format");
}

static idem_status answer(struct block_call *call, const struct fields *body) {
    TRY(settings_read(&call->generation, body, true));
    TRY(read_constraints(&call->generation.constraints, body));
    TRY(settings_read_stops(&call->generation, body, "stop_sequences"));
    TRY(settings_read_max_tokens(&call->generation, body, "max_tokens"));
    TRY(messages_input_read(&call->generation.conversation, body));
    return blocks_answer(call, body);
}

idem_status route_messages(struct exchange *exchange, idem_error *err) {
    static const struct block_dialect DIALECT = {start,      open_block, extend_block, close_block,
                                                 keep_alive, finish,     write_whole};
    struct block_call call = {.dialect = &DIALECT};
    idem_status status = generation_open(&call.generation, exchange, err);
    if (status == IDEM_OK) status = answer(&call, &(struct fields){exchange->body, "", err});
    generation_close(&call.generation);
    return status;
}

idem_status route_count_tokens(struct exchange *exchange, idem_error *err) {
    struct conversation conversation = {.exchange = exchange};
    int32_t *ids = NULL;
    size_t n_ids = 0;
    idem_status status = messages_input_read(&conversation, &(struct fields){exchange->body, "", err});
    if (status == IDEM_OK) status = conversation_encode(&conversation, &ids, &n_ids, NULL, err);
    if (status == IDEM_OK) buffer_printf(&exchange->out, "{\"input_tokens\":%zu}", n_ids);
    idem_free(ids);
    conversation_free(&conversation);
    return status;
}
