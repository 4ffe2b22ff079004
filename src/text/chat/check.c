#include "text/chat/check.h"

#include "text/chat/tools.h"

static bool is_utf8(const char *text) { return !text || !text[utf8_valid_prefix(view_of(text))]; }

static idem_status check_field(const char *text, size_t index, const char *name, idem_error *err) {
    if (is_utf8(text)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "messages[%zu].%s is not valid UTF-8 at byte offset %zu; convert it to UTF-8", index, name,
                utf8_valid_prefix(view_of(text)));
}

static idem_status check_message(const struct chat *chat, size_t index, idem_error *err) {
    const idem_message *message = &chat->messages[index];
    if (!message->role) return FAIL(err, IDEM_ERR_ARGUMENT, "messages[%zu] has no role", index);
    TRY(check_field(message->role, index, "role", err));
    TRY(check_field(message->content, index, "content", err));
    TRY(check_field(message->reasoning, index, "reasoning", err));
    if (chat->options->names) TRY(check_field(chat->options->names[index], index, "name", err));
    if (has_role(message, "system") || has_role(message, "user") || has_role(message, "assistant") ||
        has_role(message, "tool"))
        return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "messages[%zu] has the role '%s'; use system, user, assistant or tool", index, message->role);
}

static idem_status check_call(const struct chat *chat, size_t index, idem_error *err) {
    const idem_tool_call *call = &chat->tools->calls[index];
    if (call->message >= chat->n_messages || !has_role(&chat->messages[call->message], "assistant"))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "call %zu belongs to messages[%zu], which is no assistant message", index, call->message);
    if (index > 0 && call->message < call[-1].message)
        return FAIL(err, IDEM_ERR_ARGUMENT, "call %zu belongs to an earlier message than the one before it",
                    index);
    if (!call->name || !*call->name || !is_utf8(call->name))
        return FAIL(err, IDEM_ERR_ARGUMENT, "call %zu needs a name in UTF-8", index);
    if (!call->arguments || !*call->arguments) return IDEM_OK;
    json_t *arguments;
    TRY(read_json_object(call->arguments, "the arguments of call", index, &arguments, err));
    json_decref(arguments);
    return IDEM_OK;
}

static idem_status check_tools(const struct chat *chat, idem_error *err) {
    const idem_tools *tools = chat->tools;
    if ((tools->n_definitions && chat->template->loses_definitions) ||
        (tools->n_calls && chat->template->loses_calls && !chat->options->lenient))
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "this model's chat template has no tools; leave them out");
    for (size_t i = 0; i < tools->n_calls; i++) TRY(check_call(chat, i, err));
    json_t *schemas;
    TRY(tools_read_schemas(tools, &schemas, err));
    json_decref(schemas);
    return tools->must_call ? tools_need_dialect(chat->template->dialect, err) : IDEM_OK;
}

static idem_status check_image(const struct chat *chat, size_t index, idem_error *err) {
    const idem_image_place *place = &chat->options->image_places[index];
    const idem_message *message = place->message < chat->n_messages ? &chat->messages[place->message] : NULL;
    if (!message || !(has_role(message, "user") || has_role(message, "tool")))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "image %zu is in messages[%zu], which is neither a user's nor a tool's", index,
                    place->message);
    const struct view content = view_of(message->content ? message->content : "");
    if (place->offset > content.size || (content.data[place->offset] & 0xC0) == 0x80)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "image %zu stands at byte %zu of its message, where no character starts", index,
                    place->offset);
    bool is_early = index > 0 && (place->message == place[-1].message ? place->offset < place[-1].offset
                                                                      : place->message < place[-1].message);
    return is_early ? FAIL(err, IDEM_ERR_ARGUMENT, "image %zu stands before the one before it", index)
                    : IDEM_OK;
}

static idem_status check_kwargs(const char *text, idem_error *err) {
    static const char *const RESERVED[] = {"messages", "tools", "add_generation_prompt"};
    if (!text || !*text) return IDEM_OK;
    json_t *kwargs;
    TRY(read_json_object(text, "the template's variables", SIZE_MAX, &kwargs, err));
    const char *reserved = NULL;
    for (size_t i = 0; i < COUNT_OF(RESERVED); i++)
        if (json_object_get(kwargs, RESERVED[i])) reserved = RESERVED[i];
    json_decref(kwargs);
    if (!reserved) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "the template's variable '%s' comes from the conversation, and cannot be set", reserved);
}

static idem_status check_continuing(const struct chat *chat, idem_error *err) {
    const idem_tools *tools = chat->tools;
    if (tools->must_call)
        return FAIL(err, IDEM_ERR_ARGUMENT, "a call cannot be required after the start of a reply");
    if (tools->n_calls && tools->calls[tools->n_calls - 1].message + 1 == chat->n_messages)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the last message ends in a call, so it cannot be continued");
    return IDEM_OK;
}

idem_status chat_check(const struct chat *chat, idem_error *err) {
    if (chat->n_messages == 0) return FAIL(err, IDEM_ERR_ARGUMENT, "the conversation has no messages");
    for (size_t i = 0; i < chat->n_messages; i++) TRY(check_message(chat, i, err));
    TRY(check_tools(chat, err));
    if (chat->options->n_images && !chat->options->image_places)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the images have no image_places");
    for (size_t i = 0; i < chat->options->n_images; i++) TRY(check_image(chat, i, err));
    if (chat->options->continue_final_message) TRY(check_continuing(chat, err));
    if (!is_utf8(chat->options->reasoning_effort))
        return FAIL(err, IDEM_ERR_ARGUMENT, "the reasoning effort is not valid UTF-8");
    return check_kwargs(chat->options->template_kwargs, err);
}
