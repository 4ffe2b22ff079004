/* The conversation of Anthropic's messages. */
#include <string.h>

#include "server/api/inputs.h"
#include "server/generate/content.h"
#include "server/generate/template_options.h"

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

static idem_status read_thinking(struct conversation *conversation, const struct fields *body) {
    idem_chat_options *options = &conversation->options;
    struct inner_fields inner;
    TRY(field_inner(body, "output_config", &inner));
    TRY(conversation_read_effort(conversation, &inner.fields, "effort"));
    TRY(field_inner(body, "thinking", &inner));
    const char *type = "disabled";
    if (inner.fields.object) TRY(field_needed_text(&inner.fields, "type", &type));
    options->thinking = strcmp(type, "disabled") == 0 ? IDEM_OFF : IDEM_ON;
    TRY(field_inner(body, "context_management", &inner));
    TRY(read_edits(&inner.fields, options));
    return conversation_read_kwargs(conversation, body);
}

/* ---- Blocks ---- */

static void read_reference(struct reader *reader, const json_t *reference) {
    struct view name = view_of_string(json_object_get(reference, "tool_name"));
    const json_t *place = json_object_get(reader->unshown, name.data);
    const struct toolset *tools = &reader->conversation->tools;
    content_add_text(reader->conversation,
                     place ? view_of(toolset_definition(tools, (size_t)json_integer_value(place))) : name);
    content_add_text(reader->conversation, view_of("\n"));
    json_object_del(reader->unshown, name.data);
}

static bool has_type(json_t *block, const char *type) {
    return field_is(&(struct fields){block, "", NULL}, "type", type);
}

static idem_status read_result(struct reader *reader, const struct fields *block) {
    struct conversation *conversation = reader->conversation;
    TRY(conversation_open_result(conversation, field_get(block, "tool_use_id"), block->err));
    if (json_is_true(field_get(block, "is_error")))
        content_add_text(conversation, view_of("[The call failed.]\n"));
    json_t *content = field_get(block, "content");
    if (!json_is_array(content)) content_add_field(conversation, block, "content");
    for (size_t i = 0; i < json_array_size(content); i++) {
        if (has_type(json_array_get(content, i), "tool_reference"))
            read_reference(reader, json_array_get(content, i));
        else
            content_add_item(conversation, block, "content", i);
    }
    return IDEM_OK;
}

/* A user's message gives a turn for each result, and then one for all of its text. */
static idem_status read_results(struct reader *reader, const struct fields *message, size_t *n_results) {
    json_t *blocks = field_get(message, "content");
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        struct inner_fields block;
        if (!has_type(json_array_get(blocks, i), "tool_result")) continue;
        TRY(field_item(message, "content", i, &block));
        TRY(read_result(reader, &block.fields));
        ++*n_results;
    }
    return IDEM_OK;
}

static idem_status read_message(struct reader *reader, const struct fields *message) {
    struct conversation *conversation = reader->conversation;
    json_t *blocks = field_get(message, "content");
    enum role role;
    size_t n_blocks = json_array_size(blocks), n_results = 0;
    TRY(conversation_read_role(message, false, &role));
    if (role == ROLE_USER) TRY(read_results(reader, message, &n_results));
    if (n_results && n_results == n_blocks) return IDEM_OK;
    TRY(role == ROLE_ASSISTANT ? conversation_enter_reply(conversation, message->err)
                               : conversation_open_turn(conversation, role, message->err));
    if (n_blocks == 0) content_add_field(conversation, message, "content");
    for (size_t i = 0; i < n_blocks; i++) {
        json_t *block = json_array_get(blocks, i);
        if (role == ROLE_ASSISTANT && has_type(block, "tool_use"))
            TRY(conversation_add_call(conversation, json_object_get(block, "id"),
                                      view_of_string(json_object_get(block, "name")),
                                      json_object_get(block, "input"), message->err));
        else if (role != ROLE_USER || !has_type(block, "tool_result"))
            content_add_item(conversation, message, "content", i);
    }
    return IDEM_OK;
}

/* Each block counts as a system message of its own. */
static idem_status read_system(struct conversation *conversation, const struct fields *body) {
    json_t *system = field_get(body, "system");
    if (system && !json_is_array(system)) {
        if (!json_is_string(system)) return field_refuse(body, "system", "a string or a list of blocks");
        TRY(conversation_open_turn(conversation, ROLE_SYSTEM, body->err));
        content_add_value(conversation, system);
    }
    for (size_t i = 0; i < json_array_size(system); i++) {
        TRY(conversation_open_turn(conversation, ROLE_SYSTEM, body->err));
        content_add_item(conversation, body, "system", i);
    }
    return IDEM_OK;
}

static idem_status read_all(struct reader *reader, const struct fields *body) {
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    TRY(read_thinking(reader->conversation, body));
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
