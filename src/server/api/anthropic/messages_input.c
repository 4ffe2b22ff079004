/* The conversation of Anthropic's messages. */
#include <string.h>

#include "server/api/inputs.h"
#include "server/generate/sampling.h"

static const struct unsupported_field UNSUPPORTED[] = {{"mcp_servers", NULL}, {"container", NULL}};

struct reader {
    struct conversation *conversation;
    /* From the name of each deferred tool that no result has shown yet to its place among the tools. A
     * definition that joined the system turn in mid-conversation would lose the whole cached prefix. */
    json_t *unshown;
};

/* ---- Tools and thinking ---- */

static idem_status read_tool(struct reader *reader, const struct fields *tool, bool wants_deferred) {
    struct toolset *tools = &reader->conversation->tools;
    const char *name, *description = NULL;
    json_t *schema = NULL;
    bool deferred = false;
    if (field_get(tool, "type") && !field_is(tool, "type", "custom"))
        return field_refuse_type(tool, "only tools with a schema of their own are");
    TRY(field_bool(tool, "defer_loading", &deferred));
    if (deferred != wants_deferred) return IDEM_OK;
    TRY(toolset_read_name(tool, "name", &name));
    TRY(field_text(tool, "description", &description));
    TRY(field_object(tool, "input_schema", &schema));
    if (deferred &&
        json_object_set_new(reader->unshown, name, json_integer((json_int_t)toolset_count(tools))) != 0)
        return FAIL_NO_MEMORY(tool->err, "the tools");
    TRY(toolset_add_function(tools, reader->conversation->exchange, name, description, schema, tool->err));
    tools->n_hidden += deferred;
    return toolset_read_strict(tools, tool);
}

static idem_status read_choice(struct toolset *tools, const struct fields *choice) {
    const char *name = "";
    TRY(field_bool(choice, "disable_parallel_tool_use", &tools->single));
    tools->forbidden = field_is(choice, "type", "none");
    if (!choice->object || tools->forbidden || field_is(choice, "type", "auto")) return IDEM_OK;
    if (field_is(choice, "type", "tool"))
        TRY(toolset_read_name(choice, "name", &name));
    else if (!field_is(choice, "type", "any"))
        return field_refuse(choice, "type", "auto, any, tool or none");
    toolset_require(tools, name);
    return IDEM_OK;
}

static idem_status read_tools(struct reader *reader, const struct fields *body) {
    struct inner_fields inner;
    size_t n_tools;
    TRY(field_list(body, "tools", &n_tools));
    for (size_t i = 0; i < 2 * n_tools; i++) {
        TRY(field_item(body, "tools", i % n_tools, &inner));
        TRY(read_tool(reader, &inner.fields, i >= n_tools));
    }
    if (n_tools && reader->conversation->tools.n_hidden == n_tools)
        return field_refuse(body, "tools", "a list with a tool that is not deferred");
    TRY(field_inner(body, "tool_choice", &inner));
    return read_choice(&reader->conversation->tools, &inner.fields);
}

static idem_status read_edits(const struct fields *management, idem_chat_options *options) {
    size_t n_edits;
    TRY(field_list(management, "edits", &n_edits));
    for (size_t i = 0; i < n_edits; i++) {
        struct inner_fields edit;
        TRY(field_item(management, "edits", i, &edit));
        if (!field_is(&edit.fields, "type", "clear_thinking_20251015"))
            return field_refuse_type(&edit.fields, "only clear_thinking_20251015 is");
        const struct fields keep = {field_get(&edit.fields, "keep"), "", NULL};
        bool keeps_all = field_is(&edit.fields, "keep", "all") || field_is(&keep, "type", "all");
        options->preserve_thinking = keeps_all ? IDEM_ON : IDEM_OFF;
    }
    return IDEM_OK;
}

static idem_status read_thinking(const struct fields *body, idem_chat_options *options) {
    struct inner_fields inner;
    TRY(field_inner(body, "output_config", &inner));
    TRY(settings_read_effort(&inner.fields, "effort", options));
    TRY(field_inner(body, "thinking", &inner));
    const char *type = "disabled";
    if (inner.fields.object) TRY(field_needed_text(&inner.fields, "type", &type));
    options->thinking = strcmp(type, "disabled") == 0 ? IDEM_OFF : IDEM_ON;
    TRY(field_inner(body, "context_management", &inner));
    TRY(read_edits(&inner.fields, options));
    return settings_read_template(body, options);
}

/* ---- Blocks ---- */

static idem_status read_reference(struct reader *reader, const struct fields *reference) {
    const char *name;
    TRY(toolset_read_name(reference, "tool_name", &name));
    const json_t *place = json_object_get(reader->unshown, name);
    const char *text =
        place ? toolset_definition(&reader->conversation->tools, (size_t)json_integer_value(place)) : name;
    json_object_del(reader->unshown, name);
    conversation_add_text(reader->conversation, text, strlen(text));
    conversation_add_text(reader->conversation, "\n", 1);
    return IDEM_OK;
}

static idem_status read_result(struct reader *reader, const struct fields *block) {
    const char *id = NULL;
    TRY(field_text(block, "tool_use_id", &id));
    TRY(conversation_open_result(reader->conversation, id, block->err));
    const json_t *content = field_get(block, "content");
    if (content && !json_is_array(content))
        return conversation_read_content(reader->conversation, block, "content");
    for (size_t i = 0; i < json_array_size(content); i++) {
        struct inner_fields part;
        TRY(field_item(block, "content", i, &part));
        TRY(field_is(&part.fields, "type", "tool_reference")
                ? read_reference(reader, &part.fields)
                : conversation_read_part(reader->conversation, &part.fields));
    }
    return IDEM_OK;
}

static idem_status read_reply_block(struct conversation *conversation, const struct fields *block) {
    if (field_is(block, "type", "thinking"))
        return conversation_read_reasoning(conversation, block, "thinking");
    if (field_is(block, "type", "redacted_thinking")) return IDEM_OK;
    if (!field_is(block, "type", "tool_use")) return conversation_read_part(conversation, block);
    const char *id = NULL, *name;
    json_t *input = NULL;
    TRY(field_text(block, "id", &id));
    TRY(toolset_read_name(block, "name", &name));
    TRY(field_object(block, "input", &input));
    return conversation_add_call(conversation, id, name, input, block->err);
}

/* A user's message gives a turn for each result, and then one for all of its text. */
static idem_status read_results(struct reader *reader, const struct fields *message, size_t *n_results) {
    for (size_t i = 0; i < json_array_size(field_get(message, "content")); i++) {
        struct inner_fields block;
        TRY(field_item(message, "content", i, &block));
        if (!field_is(&block.fields, "type", "tool_result")) continue;
        TRY(read_result(reader, &block.fields));
        ++*n_results;
    }
    return IDEM_OK;
}

static idem_status read_message(struct reader *reader, const struct fields *message) {
    struct conversation *conversation = reader->conversation;
    enum role role;
    size_t n_blocks = json_array_size(field_get(message, "content")), n_results = 0;
    TRY(conversation_read_role(message, false, &role));
    if (role == ROLE_USER) TRY(read_results(reader, message, &n_results));
    if (n_results && n_results == n_blocks) return IDEM_OK;
    TRY(role == ROLE_ASSISTANT ? conversation_enter_reply(conversation, message->err)
                               : conversation_open_turn(conversation, role, message->err));
    if (n_blocks == 0) return conversation_read_content(conversation, message, "content");
    for (size_t i = 0; i < n_blocks; i++) {
        struct inner_fields block;
        TRY(field_item(message, "content", i, &block));
        if (role == ROLE_ASSISTANT)
            TRY(read_reply_block(conversation, &block.fields));
        else if (role != ROLE_USER || !field_is(&block.fields, "type", "tool_result"))
            TRY(conversation_read_part(conversation, &block.fields));
    }
    return IDEM_OK;
}

/* Each block counts as a system message of its own. */
static idem_status read_system(struct conversation *conversation, const struct fields *body) {
    const json_t *system = field_get(body, "system");
    if (system && !json_is_array(system)) {
        TRY(conversation_open_turn(conversation, ROLE_SYSTEM, body->err));
        return conversation_read_content(conversation, body, "system");
    }
    for (size_t i = 0; i < json_array_size(system); i++) {
        struct inner_fields block;
        TRY(field_item(body, "system", i, &block));
        TRY(conversation_open_turn(conversation, ROLE_SYSTEM, body->err));
        TRY(conversation_read_part(conversation, &block.fields));
    }
    return IDEM_OK;
}

static idem_status read_all(struct reader *reader, const struct fields *body) {
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    TRY(read_thinking(body, &reader->conversation->options));
    TRY(read_tools(reader, body));
    TRY(read_system(reader->conversation, body));
    size_t n_messages = json_array_size(field_get(body, "messages"));
    if (n_messages == 0) return field_refuse(body, "messages", "a list of at least one message");
    for (size_t i = 0; i < n_messages; i++) {
        struct inner_fields message;
        TRY(field_item(body, "messages", i, &message));
        TRY(read_message(reader, &message.fields));
    }
    return IDEM_OK;
}

idem_status messages_input_read(struct conversation *conversation, const struct fields *body) {
    struct reader reader = {conversation, json_object()};
    conversation->continues = true;
    idem_status status = reader.unshown ? read_all(&reader, body) : FAIL_NO_MEMORY(body->err, "the tools");
    json_decref(reader.unshown);
    return status;
}
