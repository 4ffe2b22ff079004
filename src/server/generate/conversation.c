#include "server/generate/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "base/json/python.h"

/* Claude Code starts its system prompt with this and a value that changes with every request. */
#define BILLING_STAMP "x-anthropic-billing-header:"

static const char *const ROLES[] = {"system", "user", "assistant", "tool"};

struct turn {
    enum role role;
    struct buffer content, reasoning;
    size_t place, rank; /* as given, and of the call that a result answers */
};

static size_t count_turns(const struct conversation *conversation) {
    return conversation->turns.size / sizeof(struct turn);
}

static size_t count_calls(const struct conversation *conversation) {
    return conversation->calls.size / sizeof(idem_tool_call);
}

static struct turn *turn_at(const struct conversation *conversation, size_t index) {
    return (struct turn *)conversation->turns.data + index;
}

static struct turn *last_turn(const struct conversation *conversation) {
    return turn_at(conversation, count_turns(conversation) - 1);
}

static bool ends_with(const struct conversation *conversation, enum role role) {
    return count_turns(conversation) && last_turn(conversation)->role == role;
}

/* ---- Turns ---- */

idem_status conversation_read_role(const struct fields *message, bool may_be_tool, enum role *role) {
    *role = ROLE_SYSTEM;
    if (field_is(message, "role", "developer")) return IDEM_OK;
    for (; *role <= (may_be_tool ? ROLE_TOOL : ROLE_ASSISTANT); ++*role)
        if (field_is(message, "role", ROLES[*role])) return IDEM_OK;
    return field_refuse(message, "role",
                        may_be_tool ? "system, developer, user, assistant or tool"
                                    : "system, developer, user or assistant");
}

/* The templates take one system message at the top. Later ones stay where they are: moving one up would
 * change the start of the prompt, and so lose all of its cached prefix. */
idem_status conversation_open_turn(struct conversation *conversation, enum role role, idem_error *err) {
    conversation->wants_gap =
        role == ROLE_SYSTEM && count_turns(conversation) == 1 && ends_with(conversation, role);
    if (conversation->wants_gap) return IDEM_OK;
    const struct turn turn = {.role = role, .place = count_turns(conversation), .rank = SIZE_MAX};
    buffer_append(&conversation->turns, &turn, sizeof turn);
    return conversation->turns.failed ? FAIL_NO_MEMORY(err, "the messages") : IDEM_OK;
}

idem_status conversation_enter_reply(struct conversation *conversation, idem_error *err) {
    return ends_with(conversation, ROLE_ASSISTANT)
               ? IDEM_OK
               : conversation_open_turn(conversation, ROLE_ASSISTANT, err);
}

idem_status conversation_open_result(struct conversation *conversation, const char *id, idem_error *err) {
    TRY(conversation_open_turn(conversation, ROLE_TOOL, err));
    const json_t *rank = id ? json_object_get(conversation->call_ranks, id) : NULL;
    if (rank) last_turn(conversation)->rank = (size_t)json_integer_value(rank);
    return IDEM_OK;
}

/* ---- Text ---- */

/* A prompt can hold no NUL. */
static void append_clean(struct buffer *out, const char *text, size_t n_bytes) {
    for (const char *nul; (nul = memchr(text, '\0', n_bytes)); text = nul + 1) {
        buffer_append(out, text, (size_t)(nul - text));
        buffer_append_text(out, "\xEF\xBF\xBD");
        n_bytes -= (size_t)(nul - text) + 1;
    }
    buffer_append(out, text, n_bytes);
}

void conversation_add_text(struct conversation *conversation, const char *text, size_t n_bytes) {
    struct buffer *content = &last_turn(conversation)->content;
    if (n_bytes == 0) return;
    if (conversation->wants_gap && content->size) buffer_append_text(content, "\n\n");
    conversation->wants_gap = false;
    append_clean(content, text, n_bytes);
}

/* A NUL from a tool or from the model is replaced: to refuse it would end the conversation for good. */
idem_status conversation_read_text(struct conversation *conversation, const struct fields *fields,
                                   const char *key) {
    const json_t *given = field_get(fields, key);
    if (!json_is_string(given)) return field_refuse(fields, key, "a string");
    const char *text = json_string_value(given), *end = text + json_string_length(given);
    bool is_system = ends_with(conversation, ROLE_SYSTEM);
    if (is_system || ends_with(conversation, ROLE_USER)) TRY(field_text(fields, key, &text));
    /* Only the stamp's line goes, since a proxy may have joined the rest of the prompt to it. */
    if (is_system && strncmp(text, BILLING_STAMP, strlen(BILLING_STAMP)) == 0) {
        text += strcspn(text, "\n");
        text += strspn(text, "\n");
    }
    conversation_add_text(conversation, text, (size_t)(end - text));
    return IDEM_OK;
}

idem_status conversation_read_reasoning(struct conversation *conversation, const struct fields *fields,
                                        const char *key) {
    const json_t *given = field_get(fields, key);
    if (!json_is_string(given)) return field_refuse(fields, key, "a string");
    struct buffer *reasoning = &last_turn(conversation)->reasoning;
    if (reasoning->size) buffer_append_text(reasoning, "\n\n");
    append_clean(reasoning, json_string_value(given), json_string_length(given));
    return IDEM_OK;
}

idem_status conversation_read_part(struct conversation *conversation, const struct fields *part) {
    if (field_is(part, "type", "refusal")) return conversation_read_text(conversation, part, "refusal");
    if (field_is(part, "type", "text") || field_is(part, "type", "input_text") ||
        field_is(part, "type", "output_text"))
        return conversation_read_text(conversation, part, "text");
    return field_refuse_type(part, "only text is");
}

idem_status conversation_read_content(struct conversation *conversation, const struct fields *fields,
                                      const char *key) {
    const json_t *content = field_get(fields, key);
    if (json_is_string(content)) return conversation_read_text(conversation, fields, key);
    if (!json_is_array(content)) return field_refuse(fields, key, "a string or a list of text parts");
    for (size_t i = 0; i < json_array_size(content); i++) {
        struct inner_fields part;
        TRY(field_item(fields, key, i, &part));
        TRY(conversation_read_part(conversation, &part.fields));
    }
    return IDEM_OK;
}

/* ---- Calls ---- */

/* Clients send back what a model wrote, also a call that was cut off. Text that is no JSON object is kept as
 * the value of one argument, so that the conversation can go on. */
static idem_status write_arguments(struct exchange *exchange, json_t *given, struct buffer *out,
                                   idem_error *err) {
    json_t *parsed = NULL;
    if (json_string_length(given)) {
        size_t cost;
        TRY(body_measure("the arguments of a call", json_string_value(given), json_string_length(given),
                         &cost, err));
        TRY(exchange_reserve(exchange, BUDGET_BYTES, cost, err));
        parsed = json_loadb(json_string_value(given), json_string_length(given), JSON_ALLOW_NUL, NULL);
    }
    if (json_is_object(given) || json_is_object(parsed)) {
        python_json_append(out, parsed ? parsed : given, KEYS_AS_GIVEN);
    } else if (json_string_length(given)) {
        buffer_append_text(out, "{\"arguments\": ");
        python_json_append(out, given, KEYS_AS_GIVEN);
        buffer_append_text(out, "}");
    }
    json_decref(parsed);
    return IDEM_OK;
}

static bool note_rank(struct conversation *conversation, const char *id) {
    if (!conversation->call_ranks) conversation->call_ranks = json_object();
    return json_object_set_new(conversation->call_ranks, id,
                               json_integer((json_int_t)count_calls(conversation))) == 0;
}

idem_status conversation_add_call(struct conversation *conversation, const char *id, const char *name,
                                  json_t *arguments, idem_error *err) {
    if (id && !note_rank(conversation, id)) return FAIL_NO_MEMORY(err, "the calls");
    struct buffer text = {0};
    TRY(write_arguments(conversation->exchange, arguments, &text, err));
    const idem_tool_call call = {count_turns(conversation) - 1, strdup(name), text.data};
    bool is_made = call.name && !text.failed;
    if (is_made) buffer_append(&conversation->calls, &call, sizeof call);
    if (is_made && !conversation->calls.failed) return IDEM_OK;
    free((char *)call.name);
    buffer_free(&text);
    return FAIL_NO_MEMORY(err, "the calls");
}

/* ---- The prompt ---- */

static int compare_results(const void *left, const void *right) {
    const struct turn *a = left, *b = right;
    if (a->rank != b->rank) return a->rank < b->rank ? -1 : 1;
    return (a->place > b->place) - (a->place < b->place);
}

/* A prompt has no ids, so only their order ties results to calls. Clients list them as they finished. */
static void order_results(struct conversation *conversation) {
    for (size_t first = 0, end; first < count_turns(conversation); first = end + 1) {
        end = first;
        while (end < count_turns(conversation) && turn_at(conversation, end)->role == ROLE_TOOL) end++;
        qsort(turn_at(conversation, first), end - first, sizeof(struct turn), compare_results);
    }
}

bool conversation_is_continued(const struct conversation *conversation) {
    const idem_tool_call *calls = (const idem_tool_call *)conversation->calls.data;
    bool ends_in_call = count_calls(conversation) &&
                        calls[count_calls(conversation) - 1].message + 1 == count_turns(conversation);
    return conversation->continues && ends_with(conversation, ROLE_ASSISTANT) && !ends_in_call;
}

static idem_status render(const struct conversation *conversation, idem_message *messages,
                          struct buffer *prompt, bool *in_reasoning, idem_error *err) {
    bool continued = conversation_is_continued(conversation), failed = conversation->tools.definitions.failed;
    for (size_t i = 0; i < count_turns(conversation); i++) {
        const struct turn *turn = turn_at(conversation, i);
        messages[i] = (idem_message){ROLES[turn->role], turn->content.data, turn->reasoning.data};
        failed |= turn->content.failed || turn->reasoning.failed;
    }
    if (failed) return FAIL_NO_MEMORY(err, "the messages");
    idem_tools tools = toolset_view(&conversation->tools, false);
    tools.calls = (const idem_tool_call *)conversation->calls.data;
    tools.n_calls = count_calls(conversation);
    if (continued && tools.must_call)
        return FAIL(err, IDEM_ERR_ARGUMENT, "'tool_choice' cannot require a call after the start of a reply");
    idem_chat_options options = conversation->options;
    options.late_system_messages = true;
    if (continued) options.thinking = IDEM_OFF;
    char *text;
    TRY(idem_chat_render_with_tools(conversation->exchange->service->model, messages,
                                    count_turns(conversation) - continued, &tools, &options, &text,
                                    in_reasoning, err));
    buffer_append_text(prompt, text);
    idem_free(text);
    if (continued)
        buffer_append(prompt, last_turn(conversation)->content.data, last_turn(conversation)->content.size);
    return prompt->failed ? FAIL_NO_MEMORY(err, "the prompt") : IDEM_OK;
}

idem_status conversation_encode(struct conversation *conversation, int32_t **ids, size_t *n_ids,
                                bool *in_reasoning, idem_error *err) {
    *ids = NULL;
    order_results(conversation);
    idem_message *messages = calloc(count_turns(conversation) + 1, sizeof *messages);
    struct buffer prompt = {0};
    idem_status status = messages ? render(conversation, messages, &prompt, in_reasoning, err)
                                  : FAIL_NO_MEMORY(err, "the messages");
    if (status == IDEM_OK)
        status = exchange_tokenize(conversation->exchange, prompt.data, prompt.size, ids, n_ids, err);
    buffer_free(&prompt);
    free(messages);
    return status;
}

void conversation_free(struct conversation *conversation) {
    for (size_t i = 0; i < count_turns(conversation); i++) {
        buffer_free(&turn_at(conversation, i)->content);
        buffer_free(&turn_at(conversation, i)->reasoning);
    }
    for (size_t i = 0; i < count_calls(conversation); i++) {
        const idem_tool_call *call = (const idem_tool_call *)conversation->calls.data + i;
        free((char *)call->name);
        free((char *)call->arguments);
    }
    buffer_free(&conversation->turns);
    buffer_free(&conversation->calls);
    json_decref(conversation->call_ranks);
    toolset_free(&conversation->tools);
}
