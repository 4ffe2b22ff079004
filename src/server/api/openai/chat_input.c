/* The conversation of OpenAI's chat completions. */
#include "server/api/inputs.h"
#include "server/generate/sampling.h"

static const struct unsupported_field UNSUPPORTED[] = {{"function_call", NULL}, {"audio", NULL}};

/* Tools, calls and choices all have the form {"type": "function", "function": {"name": ...}}. */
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

static idem_status read_call(struct conversation *conversation, const struct fields *call) {
    struct inner_fields function;
    const char *id = NULL, *name;
    TRY(field_text(call, "id", &id));
    TRY(read_function(call, &function, &name));
    json_t *arguments = field_get(&function.fields, "arguments");
    if (arguments && !json_is_string(arguments) && !json_is_object(arguments))
        return field_refuse(&function.fields, "arguments", "a string of JSON");
    return conversation_add_call(conversation, id, name, arguments, call->err);
}

static idem_status read_reply(struct conversation *conversation, const struct fields *message) {
    const char *key = field_get(message, "reasoning_content") ? "reasoning_content" : "reasoning";
    if (field_get(message, key)) TRY(conversation_read_reasoning(conversation, message, key));
    if (field_get(message, "content")) TRY(conversation_read_content(conversation, message, "content"));
    size_t n_calls;
    TRY(field_list(message, "tool_calls", &n_calls));
    for (size_t i = 0; i < n_calls; i++) {
        struct inner_fields call;
        TRY(field_item(message, "tool_calls", i, &call));
        TRY(read_call(conversation, &call.fields));
    }
    return IDEM_OK;
}

static idem_status read_message(struct conversation *conversation, const struct fields *message) {
    enum role role;
    const char *id = NULL;
    TRY(fields_refuse_unsupported(message, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    TRY(conversation_read_role(message, true, &role));
    TRY(field_text(message, "tool_call_id", &id));
    TRY(role == ROLE_TOOL ? conversation_open_result(conversation, id, message->err)
                          : conversation_open_turn(conversation, role, message->err));
    if (role == ROLE_ASSISTANT) return read_reply(conversation, message);
    if (json_array_size(field_get(message, "tool_calls")))
        return field_refuse(message, "role", "assistant for 'tool_calls'");
    return conversation_read_content(conversation, message, "content");
}

idem_status chat_input_read(struct conversation *conversation, const struct fields *body) {
    bool opens_reply = true;
    TRY(field_bool(body, "add_generation_prompt", &opens_reply));
    conversation->options.no_generation_prompt = !opens_reply;
    TRY(settings_read_effort(body, "reasoning_effort", &conversation->options));
    TRY(settings_read_template(body, &conversation->options));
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
