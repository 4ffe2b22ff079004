/* The conversation of OpenAI's chat completions. */
#include "server/api/inputs.h"
#include "server/generate/content.h"
#include "server/generate/template_options.h"

/* Tools and choices both have the form {"type": "function", "function": {"name": ...}}. */
static idem_status read_function(const struct fields *outer, struct inner_fields *function,
                                 const char **name) {
    TRY(field_inner(outer, "function", function));
    *name = "";
    if (field_get(outer, "type") && !field_is(outer, "type", "function"))
        return field_refuse_type(outer, "only function is");
    return toolset_read_name(&function->fields, "name", name);
}

static idem_status read_tools(struct conversation *conversation, const struct fields *body) {
    struct inner_fields outer, function;
    const char *name;
    size_t n_tools;
    TRY(field_list(body, "tools", &n_tools));
    for (size_t i = 0; i < n_tools; i++) {
        json_t *schema;
        TRY(field_item(body, "tools", i, &outer));
        TRY(read_function(&outer.fields, &function, &name));
        TRY(field_object(&function.fields, "parameters", &schema));
        TRY(toolset_add(&conversation->tools, conversation->exchange, outer.fields.object, body->err));
        TRY(toolset_read_strict(&conversation->tools, &function.fields));
    }
    TRY(toolset_read_openai_choice(&conversation->tools, body));
    if (!json_is_object(field_get(body, "tool_choice"))) return IDEM_OK;
    TRY(field_inner(body, "tool_choice", &outer));
    TRY(read_function(&outer.fields, &function, &name));
    toolset_require(&conversation->tools, name);
    return IDEM_OK;
}

/* The name and the arguments are under "function" or "custom", or else in the call itself. */
static idem_status read_call(struct conversation *conversation, json_t *call, idem_error *err) {
    json_t *custom = json_object_get(call, "custom"), *inner = json_object_get(call, "function");
    if (!json_is_object(inner)) inner = json_is_object(custom) ? custom : call;
    json_t *arguments = json_is_object(call) ? json_object_get(inner, "arguments") : call;
    json_t *input = json_object_get(inner, "input");
    json_t *wrapped = input && !arguments ? json_pack("{s:O}", CUSTOM_TOOL_KEY, input) : NULL;
    if (input && !arguments && !wrapped) return FAIL_NO_MEMORY(err, "the calls");
    idem_status status = conversation_add_call(conversation, json_object_get(call, "id"),
                                               view_of_string(json_object_get(inner, "name")),
                                               wrapped ? wrapped : arguments, err);
    json_decref(wrapped);
    return status;
}

static idem_status read_reply(struct conversation *conversation, const struct fields *message) {
    json_t *reasoning = field_get(message, "reasoning_content");
    if (!reasoning ||
        (json_is_string(reasoning) && !json_string_length(reasoning) && field_get(message, "reasoning")))
        reasoning = field_get(message, "reasoning");
    content_add_reasoning(conversation, reasoning);
    content_add_field(conversation, message, "content");
    content_add_value(conversation, field_get(message, "refusal"));
    content_add_value(conversation, json_object_get(field_get(message, "audio"), "transcript"));
    json_t *older_call = field_get(message, "function_call"), *calls = field_get(message, "tool_calls");
    if (json_object_size(older_call)) TRY(read_call(conversation, older_call, message->err));
    if (json_object_size(calls)) TRY(read_call(conversation, calls, message->err));
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!json_is_null(json_array_get(calls, i)))
            TRY(read_call(conversation, json_array_get(calls, i), message->err));
    if (json_string_length(calls)) content_add_value(conversation, calls);
    return IDEM_OK;
}

static idem_status read_message(struct conversation *conversation, const struct fields *message) {
    enum role role;
    TRY(conversation_read_role(message, true, &role));
    TRY(role == ROLE_TOOL
            ? conversation_open_result(conversation, field_get(message, "tool_call_id"), message->err)
            : conversation_open_turn(conversation, role, message->err));
    struct view name = view_of_string(field_get(message, "name"));
    struct buffer *kept_name = &conversation_last_turn(conversation)->name;
    if (name.size && !kept_name->size) append_without_nul(kept_name, name);
    if (role == ROLE_ASSISTANT) return read_reply(conversation, message);
    if (json_array_size(field_get(message, "tool_calls")))
        return field_refuse(message, "role", "assistant for 'tool_calls'");
    content_add_field(conversation, message, "content");
    return IDEM_OK;
}

idem_status chat_input_read(struct conversation *conversation, const struct fields *body) {
    bool opens_reply = true;
    TRY(field_bool(body, "add_generation_prompt", &opens_reply));
    conversation->options.no_generation_prompt = !opens_reply;
    TRY(conversation_read_effort(conversation, body, "reasoning_effort"));
    TRY(field_bool(body, "continue_final_message", &conversation->options.continue_final_message));
    TRY(conversation_read_kwargs(conversation, body));
    TRY(read_tools(conversation, body));
    if (!opens_reply && conversation->tools.must_call.data)
        return field_refuse(body, "add_generation_prompt", "true if 'tool_choice' requires a call");
    size_t n_messages = json_array_size(field_get(body, "messages"));
    if (n_messages == 0) return field_refuse(body, "messages", "a list of at least one message");
    for (size_t i = 0; i < n_messages; i++) {
        struct inner_fields message;
        TRY(field_item(body, "messages", i, &message));
        TRY(read_message(conversation, &message.fields));
    }
    return IDEM_OK;
}
