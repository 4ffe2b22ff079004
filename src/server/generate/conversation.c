#include "server/generate/conversation.h"

#include <stdlib.h>

#include "base/json/exact.h"
#include "base/json/python.h"
#include "server/generate/arrangement.h"
#include "server/generate/content.h"

/* ---- Turns ---- */

idem_status conversation_read_role(const struct fields *message, bool may_be_tool, enum role *role) {
    *role = ROLE_SYSTEM;
    if (field_is(message, "role", "developer")) return IDEM_OK;
    for (; *role <= (may_be_tool ? ROLE_TOOL : ROLE_ASSISTANT); ++*role)
        if (field_is(message, "role", ROLE_NAMES[*role])) return IDEM_OK;
    *role = ROLE_TOOL;
    if (may_be_tool && field_is(message, "role", "function")) return IDEM_OK;
    return field_refuse(message, "role",
                        may_be_tool ? "system, developer, user, assistant or tool"
                                    : "system, developer, user or assistant");
}

/* The templates take one system message at the top. Later ones stay where they are: moving one up would
 * change the start of the prompt, and so lose all of its cached prefix. */
idem_status conversation_open_turn(struct conversation *conversation, enum role role, idem_error *err) {
    bool joins = role == ROLE_SYSTEM && conversation_count_turns(conversation) == 1 &&
                 conversation_ends_with(conversation, role);
    conversation->gap = joins ? "\n\n" : NULL;
    if (joins) return IDEM_OK;
    conversation->has_history |= role == ROLE_ASSISTANT || role == ROLE_TOOL;
    conversation->unreadable.status = IDEM_OK;
    conversation->bad_image.status = IDEM_OK;
    const struct turn turn = {
        .role = role, .call = SIZE_MAX, .first_image = album_count(&conversation->album)};
    buffer_append(&conversation->turns, &turn, sizeof turn);
    return conversation->turns.failed ? FAIL_NO_MEMORY(err, "the messages") : IDEM_OK;
}

idem_status conversation_enter_reply(struct conversation *conversation, idem_error *err) {
    if (conversation_ends_with(conversation, ROLE_ASSISTANT)) return IDEM_OK;
    return conversation_open_turn(conversation, ROLE_ASSISTANT, err);
}

idem_status conversation_open_result(struct conversation *conversation, const json_t *id, idem_error *err) {
    TRY(conversation_open_turn(conversation, ROLE_TOOL, err));
    struct view key = view_of_string(id);
    const json_t *place = json_object_get(conversation->call_places, key.data);
    if (place) conversation_last_turn(conversation)->call = (size_t)json_integer_value(place);
    return IDEM_OK;
}

/* ---- Calls ---- */

/* Clients send back what a model wrote, also a call that was cut off. What is no JSON object, or is one past
 * the limits on a body, is kept as the value of one argument. */
static idem_status write_arguments(struct exchange *exchange, json_t *given, struct buffer *out,
                                   idem_error *err) {
    struct view text = view_of_string(given);
    json_t *parsed = NULL, *spellings = NULL;
    size_t cost;
    if (text.size && body_measure("the arguments", text.data, text.size, &cost, NULL) == IDEM_OK) {
        TRY(exchange_reserve(exchange, BUDGET_BYTES, cost, err));
        parsed = json_read_exact(text, JSON_DECODE_ANY, &spellings, NULL);
    }
    bool is_empty =
        !given || json_is_null(given) || json_is_null(parsed) || (json_is_string(given) && !text.size);
    if (json_is_object(parsed)) {
        python_json_append_exact(out, parsed, spellings, KEYS_AS_GIVEN);
    } else if (!is_empty) {
        if (!json_is_object(given)) buffer_append_text(out, "{\"arguments\": ");
        python_json_append_exact(out, given, exchange->spellings, KEYS_AS_GIVEN);
        if (!json_is_object(given)) buffer_append_text(out, "}");
    }
    json_decref(parsed);
    json_decref(spellings);
    return IDEM_OK;
}

static bool note_place(struct conversation *conversation, struct view id) {
    if (!conversation->call_places) conversation->call_places = json_object();
    json_t *place = json_integer((json_int_t)conversation_count_calls(conversation));
    return json_object_set_new(conversation->call_places, id.data, place) == 0;
}

idem_status conversation_add_call(struct conversation *conversation, const json_t *id, struct view name,
                                  json_t *arguments, idem_error *err) {
    if (json_string_length(id) && !note_place(conversation, view_of_string(id)))
        return FAIL_NO_MEMORY(err, "the calls");
    struct buffer kept_name = {0}, text = {0};
    TRY(write_arguments(conversation->exchange, arguments, &text, err));
    append_without_nul(&kept_name, name.size ? name : view_of("unnamed"));
    const idem_tool_call call = {conversation_count_turns(conversation) - 1, kept_name.data, text.data};
    bool is_made = !kept_name.failed && !text.failed;
    if (is_made) buffer_append(&conversation->calls, &call, sizeof call);
    if (is_made && !conversation->calls.failed) return IDEM_OK;
    buffer_free(&kept_name);
    buffer_free(&text);
    return FAIL_NO_MEMORY(err, "the calls");
}

/* ---- The prompt ---- */

static bool is_prefilled(const struct conversation *conversation) {
    const idem_tool_call *calls = (const idem_tool_call *)conversation->calls.data;
    size_t n_calls = conversation_count_calls(conversation);
    bool ends_in_call = n_calls && calls[n_calls - 1].message + 1 == conversation_count_turns(conversation);
    return conversation->continues && conversation_ends_with(conversation, ROLE_ASSISTANT) && !ends_in_call;
}

bool conversation_is_continued(const struct conversation *conversation) {
    return conversation->options.continue_final_message || is_prefilled(conversation);
}

/* About as many bytes as the prompt will have. */
static size_t estimate_bytes(const struct conversation *conversation, const struct arrangement *arranged) {
    enum { BYTES_OF_FRAME = 64 }; /* of a message or a call */
    size_t n_bytes = conversation->kwargs.size + BYTES_OF_FRAME * (arranged->n_messages + arranged->n_calls);
    for (size_t i = 0; i < conversation_count_turns(conversation); i++) {
        const struct turn *turn = (const struct turn *)conversation->turns.data + i;
        n_bytes += turn->content.size + turn->reasoning.size + turn->name.size;
    }
    for (size_t i = 0; i < arranged->n_calls; i++) {
        const idem_tool_call *call = &arranged->calls[i];
        n_bytes += strlen(call->name) + (call->arguments ? strlen(call->arguments) : 0);
    }
    for (size_t i = 0; i < toolset_count(&conversation->tools); i++)
        n_bytes += strlen(toolset_definition(&conversation->tools, i));
    return n_bytes;
}

static idem_status encode_messages(const struct conversation *conversation,
                                   const struct arrangement *arranged, int32_t **ids, size_t *n_ids,
                                   bool *in_reasoning, idem_error *err) {
    struct exchange *exchange = conversation->exchange;
    idem_tools tools = toolset_view(&conversation->tools, false);
    tools.calls = arranged->calls;
    tools.n_calls = arranged->n_calls;
    idem_chat_options options = conversation->options;
    options.names = arranged->names;
    options.images = (idem_image *const *)arranged->images.data;
    options.image_places = (const idem_image_place *)arranged->image_places.data;
    options.n_images = album_count(&conversation->album);
    options.lenient = true;
    if (is_prefilled(conversation)) {
        options.continue_final_message = true;
        options.thinking = IDEM_OFF;
    }
    if (options.continue_final_message && tools.must_call)
        return FAIL(err, IDEM_ERR_ARGUMENT, "'tool_choice' cannot require a call after the start of a reply");
    size_t n_bytes = estimate_bytes(conversation, arranged);
    TRY(exchange_start_tokenizing(exchange, n_bytes, err));
    idem_status status = idem_chat_encode(exchange->service->model, arranged->messages, arranged->n_messages,
                                          &tools, &options, ids, n_ids, in_reasoning, err);
    exchange_end_tokenizing(exchange, n_bytes, *n_ids);
    return status;
}

/* Whoever opens a conversation with what the model cannot read, or has just sent a bad image, is told so. No
 * work is lost by that. */
idem_status conversation_encode(struct conversation *conversation, int32_t **ids, size_t *n_ids,
                                bool *in_reasoning, idem_error *err) {
    *ids = NULL;
    TRY(error_pass_on(&conversation->failure, err));
    TRY(error_pass_on(&conversation->bad_image, err));
    if (!conversation->has_history && conversation->unreadable.status != IDEM_OK)
        return error_pass_on(&conversation->unreadable, err);
    if (conversation->tools.definitions.failed) return FAIL_NO_MEMORY(err, "the tools");
    struct arrangement arranged;
    idem_status status = arrangement_make(conversation, &arranged, err);
    if (status == IDEM_OK) status = encode_messages(conversation, &arranged, ids, n_ids, in_reasoning, err);
    conversation->images = arranged.images;
    arranged.images = (struct buffer){0};
    arrangement_free(&arranged);
    return status;
}

void conversation_free(struct conversation *conversation) {
    for (size_t i = 0; i < conversation_count_turns(conversation); i++) {
        struct turn *turn = (struct turn *)conversation->turns.data + i;
        buffer_free(&turn->content);
        buffer_free(&turn->reasoning);
        buffer_free(&turn->name);
        buffer_free(&turn->image_offsets);
    }
    for (size_t i = 0; i < conversation_count_calls(conversation); i++) {
        const idem_tool_call *call = (const idem_tool_call *)conversation->calls.data + i;
        free((char *)call->name);
        free((char *)call->arguments);
    }
    buffer_free(&conversation->turns);
    buffer_free(&conversation->calls);
    buffer_free(&conversation->kwargs);
    buffer_free(&conversation->images);
    album_free(&conversation->album);
    json_decref(conversation->call_places);
    toolset_free(&conversation->tools);
}
