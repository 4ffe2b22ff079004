#include "server/dialogue.h"

#include <stdlib.h>
#include <string.h>

#include "base/python_json.h"

/* Claude Code starts its system prompt with this and a value that changes with every request. */
#define BILLING_STAMP "x-anthropic-billing-header:"

static const char *const ROLES[] = {"system", "user", "assistant", "tool"};

struct turn {
    enum role role;
    struct buffer content, reasoning;
    size_t place, rank; /* as given, and of the call that a result answers */
};

static size_t count_turns(const struct dialogue *dialogue) {
    return dialogue->turns.size / sizeof(struct turn);
}

static size_t count_calls(const struct dialogue *dialogue) {
    return dialogue->calls.size / sizeof(idem_tool_call);
}

static struct turn *turn_at(const struct dialogue *dialogue, size_t index) {
    return (struct turn *)dialogue->turns.data + index;
}

static struct turn *last_turn(const struct dialogue *dialogue) {
    return turn_at(dialogue, count_turns(dialogue) - 1);
}

static bool ends_with(const struct dialogue *dialogue, enum role role) {
    return count_turns(dialogue) && last_turn(dialogue)->role == role;
}

/* ---- Turns ---- */

idem_status dialogue_read_role(const struct fields *message, bool may_be_tool, enum role *role) {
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
idem_status dialogue_open_turn(struct dialogue *dialogue, enum role role, idem_error *err) {
    dialogue->wants_gap = role == ROLE_SYSTEM && count_turns(dialogue) == 1 && ends_with(dialogue, role);
    if (dialogue->wants_gap) return IDEM_OK;
    const struct turn turn = {.role = role, .place = count_turns(dialogue), .rank = SIZE_MAX};
    buffer_append(&dialogue->turns, &turn, sizeof turn);
    return dialogue->turns.failed ? FAIL_NO_MEMORY(err, "the messages") : IDEM_OK;
}

idem_status dialogue_enter_reply(struct dialogue *dialogue, idem_error *err) {
    return ends_with(dialogue, ROLE_ASSISTANT) ? IDEM_OK : dialogue_open_turn(dialogue, ROLE_ASSISTANT, err);
}

idem_status dialogue_open_result(struct dialogue *dialogue, const char *id, idem_error *err) {
    TRY(dialogue_open_turn(dialogue, ROLE_TOOL, err));
    const json_t *rank = id ? json_object_get(dialogue->call_ranks, id) : NULL;
    if (rank) last_turn(dialogue)->rank = (size_t)json_integer_value(rank);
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

void dialogue_add_text(struct dialogue *dialogue, const char *text, size_t n_bytes) {
    struct buffer *content = &last_turn(dialogue)->content;
    if (n_bytes == 0) return;
    if (dialogue->wants_gap && content->size) buffer_append_text(content, "\n\n");
    dialogue->wants_gap = false;
    append_clean(content, text, n_bytes);
}

/* A NUL from a tool or from the model is replaced: to refuse it would end the conversation for good. */
idem_status dialogue_read_text(struct dialogue *dialogue, const struct fields *fields, const char *key) {
    const json_t *given = field_get(fields, key);
    if (!json_is_string(given)) return field_refuse(fields, key, "a string");
    const char *text = json_string_value(given), *end = text + json_string_length(given);
    bool is_system = ends_with(dialogue, ROLE_SYSTEM);
    if (is_system || ends_with(dialogue, ROLE_USER)) TRY(field_text(fields, key, &text));
    /* Only the stamp's line goes, since a proxy may have joined the rest of the prompt to it. */
    if (is_system && strncmp(text, BILLING_STAMP, strlen(BILLING_STAMP)) == 0) {
        text += strcspn(text, "\n");
        text += strspn(text, "\n");
    }
    dialogue_add_text(dialogue, text, (size_t)(end - text));
    return IDEM_OK;
}

idem_status dialogue_read_reasoning(struct dialogue *dialogue, const struct fields *fields, const char *key) {
    const json_t *given = field_get(fields, key);
    if (!json_is_string(given)) return field_refuse(fields, key, "a string");
    struct buffer *reasoning = &last_turn(dialogue)->reasoning;
    if (reasoning->size) buffer_append_text(reasoning, "\n\n");
    append_clean(reasoning, json_string_value(given), json_string_length(given));
    return IDEM_OK;
}

idem_status dialogue_read_part(struct dialogue *dialogue, const struct fields *part) {
    if (field_is(part, "type", "refusal")) return dialogue_read_text(dialogue, part, "refusal");
    if (field_is(part, "type", "text") || field_is(part, "type", "input_text") ||
        field_is(part, "type", "output_text"))
        return dialogue_read_text(dialogue, part, "text");
    return field_refuse_type(part, "only text is");
}

idem_status dialogue_read_content(struct dialogue *dialogue, const struct fields *fields, const char *key) {
    const json_t *content = field_get(fields, key);
    if (json_is_string(content)) return dialogue_read_text(dialogue, fields, key);
    if (!json_is_array(content)) return field_refuse(fields, key, "a string or a list of text parts");
    for (size_t i = 0; i < json_array_size(content); i++) {
        struct inner_fields part;
        TRY(field_item(fields, key, i, &part));
        TRY(dialogue_read_part(dialogue, &part.fields));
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

static bool note_rank(struct dialogue *dialogue, const char *id) {
    if (!dialogue->call_ranks) dialogue->call_ranks = json_object();
    return json_object_set_new(dialogue->call_ranks, id, json_integer((json_int_t)count_calls(dialogue))) ==
           0;
}

idem_status dialogue_add_call(struct dialogue *dialogue, const char *id, const char *name, json_t *arguments,
                              idem_error *err) {
    if (id && !note_rank(dialogue, id)) return FAIL_NO_MEMORY(err, "the calls");
    struct buffer text = {0};
    TRY(write_arguments(dialogue->exchange, arguments, &text, err));
    const idem_tool_call call = {count_turns(dialogue) - 1, strdup(name), text.data};
    bool is_made = call.name && !text.failed;
    if (is_made) buffer_append(&dialogue->calls, &call, sizeof call);
    if (is_made && !dialogue->calls.failed) return IDEM_OK;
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
static void order_results(struct dialogue *dialogue) {
    for (size_t first = 0, end; first < count_turns(dialogue); first = end + 1) {
        end = first;
        while (end < count_turns(dialogue) && turn_at(dialogue, end)->role == ROLE_TOOL) end++;
        qsort(turn_at(dialogue, first), end - first, sizeof(struct turn), compare_results);
    }
}

static bool is_continued(const struct dialogue *dialogue) {
    const idem_tool_call *calls = (const idem_tool_call *)dialogue->calls.data;
    bool ends_in_call =
        count_calls(dialogue) && calls[count_calls(dialogue) - 1].message + 1 == count_turns(dialogue);
    return dialogue->continues && ends_with(dialogue, ROLE_ASSISTANT) && !ends_in_call;
}

static idem_status render(const struct dialogue *dialogue, idem_message *messages, struct buffer *prompt,
                          bool *in_reasoning, idem_error *err) {
    bool continued = is_continued(dialogue), failed = dialogue->tools.definitions.failed;
    for (size_t i = 0; i < count_turns(dialogue); i++) {
        const struct turn *turn = turn_at(dialogue, i);
        messages[i] = (idem_message){ROLES[turn->role], turn->content.data, turn->reasoning.data};
        failed |= turn->content.failed || turn->reasoning.failed;
    }
    if (failed) return FAIL_NO_MEMORY(err, "the messages");
    idem_tools tools = toolset_view(&dialogue->tools, false);
    tools.calls = (const idem_tool_call *)dialogue->calls.data;
    tools.n_calls = count_calls(dialogue);
    if (continued && tools.must_call)
        return FAIL(err, IDEM_ERR_ARGUMENT, "'tool_choice' cannot require a call after the start of a reply");
    idem_chat_options options = dialogue->options;
    options.late_system_messages = true;
    if (continued) options.thinking = IDEM_OFF;
    char *text;
    TRY(idem_chat_render_with_tools(dialogue->exchange->service->model, messages,
                                    count_turns(dialogue) - continued, &tools, &options, &text, in_reasoning,
                                    err));
    buffer_append_text(prompt, text);
    idem_free(text);
    if (continued)
        buffer_append(prompt, last_turn(dialogue)->content.data, last_turn(dialogue)->content.size);
    return prompt->failed ? FAIL_NO_MEMORY(err, "the prompt") : IDEM_OK;
}

idem_status dialogue_encode(struct dialogue *dialogue, int32_t **ids, size_t *n_ids, bool *in_reasoning,
                            idem_error *err) {
    *ids = NULL;
    order_results(dialogue);
    idem_message *messages = calloc(count_turns(dialogue) + 1, sizeof *messages);
    struct buffer prompt = {0};
    idem_status status = messages ? render(dialogue, messages, &prompt, in_reasoning, err)
                                  : FAIL_NO_MEMORY(err, "the messages");
    if (status == IDEM_OK)
        status = exchange_tokenize(dialogue->exchange, prompt.data, prompt.size, ids, n_ids, err);
    buffer_free(&prompt);
    free(messages);
    return status;
}

void dialogue_free(struct dialogue *dialogue) {
    for (size_t i = 0; i < count_turns(dialogue); i++) {
        buffer_free(&turn_at(dialogue, i)->content);
        buffer_free(&turn_at(dialogue, i)->reasoning);
    }
    for (size_t i = 0; i < count_calls(dialogue); i++) {
        const idem_tool_call *call = (const idem_tool_call *)dialogue->calls.data + i;
        free((char *)call->name);
        free((char *)call->arguments);
    }
    buffer_free(&dialogue->turns);
    buffer_free(&dialogue->calls);
    json_decref(dialogue->call_ranks);
    toolset_free(&dialogue->tools);
}
