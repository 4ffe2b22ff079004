/* The conversation of OpenAI's responses. */
#include <stdio.h>

#include "server/api/inputs.h"
#include "server/generate/content.h"
#include "server/generate/template_options.h"

/* Models know no namespaces, so a tool in one is offered as NAMESPACE.NAME. */
struct tool_name {
    const char *space, *own; /* the space may be NULL */
    char whole[2 * IDEM_MAX_NAME + 2];
};

static idem_status read_name(const struct fields *fields, const char *space, struct tool_name *name) {
    name->space = space;
    if (!space && field_get(fields, "namespace")) TRY(toolset_read_name(fields, "namespace", &name->space));
    TRY(toolset_read_name(fields, "name", &name->own));
    snprintf(name->whole, sizeof name->whole, "%s%s%s", name->space ? name->space : "",
             name->space ? "." : "", name->own);
    return IDEM_OK;
}

/* ---- Tools ---- */

/* A tool that takes free text becomes a function of one string. Its grammar is shown, not enforced. */
static idem_status add_custom_tool(struct conversation *conversation, const struct fields *tool,
                                   const char *name, const char *description) {
    struct inner_fields format;
    const char *grammar = NULL;
    TRY(field_inner(tool, "format", &format));
    TRY(field_text(&format.fields, "definition", &grammar));
    json_t *schema =
        json_pack("{s:s, s:{s:{s:s, s:s+}}, s:[s]}", "type", "object", "properties", CUSTOM_TOOL_KEY, "type",
                  "string", "description", grammar ? "Plain text in this grammar:\n" : "Plain text.",
                  grammar ? grammar : "", "required", CUSTOM_TOOL_KEY);
    idem_status status = schema ? toolset_add_function(&conversation->tools, conversation->exchange, name,
                                                       description, schema, tool->err)
                                : FAIL_NO_MEMORY(tool->err, "the tools");
    json_decref(schema);
    return status;
}

static idem_status read_tool(struct conversation *conversation, const struct fields *tool, const char *space,
                             json_t *origins) {
    const char *type, *description = NULL;
    TRY(field_needed_text(tool, "type", &type));
    bool custom = field_is(tool, "type", "custom");
    if (!custom && !field_is(tool, "type", "function")) return IDEM_OK;
    struct tool_name name;
    json_t *schema = NULL;
    TRY(read_name(tool, space, &name));
    TRY(field_text(tool, "description", &description));
    TRY(field_object(tool, "parameters", &schema));
    json_t *origin =
        json_pack("{s:s, s:s*, s:b}", "name", name.own, "namespace", name.space, "custom", custom);
    if (json_object_set_new(origins, name.whole, origin) != 0) return FAIL_NO_MEMORY(tool->err, "the tools");
    if (custom) return add_custom_tool(conversation, tool, name.whole, description);
    TRY(toolset_add_function(&conversation->tools, conversation->exchange, name.whole, description, schema,
                             tool->err));
    return toolset_read_strict(&conversation->tools, tool);
}

static idem_status read_tools(struct conversation *conversation, const struct fields *owner,
                              const char *space, json_t *origins) {
    size_t n_tools;
    TRY(field_list(owner, "tools", &n_tools));
    for (size_t i = 0; i < n_tools; i++) {
        struct inner_fields tool;
        const char *inner_space;
        TRY(field_item(owner, "tools", i, &tool));
        if (!field_is(&tool.fields, "type", "namespace")) {
            TRY(read_tool(conversation, &tool.fields, space, origins));
            continue;
        }
        if (space) return field_refuse(&tool.fields, "type", "function or custom");
        TRY(toolset_read_name(&tool.fields, "name", &inner_space));
        TRY(read_tools(conversation, &tool.fields, inner_space, origins));
    }
    return IDEM_OK;
}

static idem_status read_choice(struct toolset *tools, const struct fields *body) {
    TRY(toolset_read_openai_choice(tools, body));
    if (!json_is_object(field_get(body, "tool_choice"))) return IDEM_OK;
    struct inner_fields choice;
    struct tool_name name;
    TRY(field_inner(body, "tool_choice", &choice));
    if (!field_is(&choice.fields, "type", "function") && !field_is(&choice.fields, "type", "custom"))
        return field_refuse_type(&choice.fields, "only function and custom are");
    TRY(read_name(&choice.fields, NULL, &name));
    toolset_require(tools, name.whole);
    return IDEM_OK;
}

/* ---- Items ---- */

static idem_status read_message(struct conversation *conversation, const struct fields *item) {
    enum role role;
    TRY(conversation_read_role(item, false, &role));
    TRY(role == ROLE_ASSISTANT ? conversation_enter_reply(conversation, item->err)
                               : conversation_open_turn(conversation, role, item->err));
    content_add_field(conversation, item, "content");
    return IDEM_OK;
}

static idem_status read_reasoning(struct conversation *conversation, const struct fields *item) {
    json_t *parts = field_get(item, json_array_size(field_get(item, "content")) ? "content" : "summary");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        json_t *part = json_array_get(parts, i), *text = json_object_get(part, "text");
        TRY(conversation_enter_reply(conversation, item->err));
        content_add_reasoning(conversation, text ? text : part);
    }
    return IDEM_OK;
}

static idem_status read_call(struct conversation *conversation, const struct fields *item, bool custom) {
    TRY(conversation_enter_reply(conversation, item->err));
    struct view space = view_of_string(field_get(item, "namespace")),
                own = view_of_string(field_get(item, "name"));
    struct buffer name = {0};
    append_without_nul(&name, space);
    if (space.size) buffer_append_text(&name, ".");
    append_without_nul(&name, own);
    json_t *wrapped = custom ? json_pack("{s:O*}", CUSTOM_TOOL_KEY, field_get(item, "input")) : NULL;
    idem_status status =
        name.failed || (custom && !wrapped)
            ? FAIL_NO_MEMORY(item->err, "the calls")
            : conversation_add_call(conversation, field_get(item, "call_id"),
                                    (struct view){name.data, name.size},
                                    custom ? wrapped : field_get(item, "arguments"), item->err);
    json_decref(wrapped);
    buffer_free(&name);
    return status;
}

static bool ends_with(struct view text, const char *end) {
    return text.size >= strlen(end) &&
           view_equal(view_slice(text, text.size - strlen(end), text.size), view_of(end));
}

/* The traces of tools that OpenAI defines or hosts are shown as they are, as results or in a reply. */
static idem_status read_item(struct conversation *conversation, const struct fields *item) {
    if (!field_get(item, "type") || field_is(item, "type", "message"))
        return read_message(conversation, item);
    if (field_is(item, "type", "reasoning")) return read_reasoning(conversation, item);
    if (field_is(item, "type", "function_call")) return read_call(conversation, item, false);
    if (field_is(item, "type", "custom_tool_call")) return read_call(conversation, item, true);
    if (field_is(item, "type", "item_reference"))
        return field_refuse_type(item, "nothing is stored, so send the item itself");
    bool is_result = ends_with(view_of_string(field_get(item, "type")), "_output");
    TRY(is_result ? conversation_open_result(conversation, field_get(item, "call_id"), item->err)
                  : conversation_enter_reply(conversation, item->err));
    if (is_result && json_object_get(item->object, "output"))
        content_add_field(conversation, item, "output");
    else if (!field_is(item, "type", "function_call_output") &&
             !field_is(item, "type", "custom_tool_call_output"))
        content_add_part(conversation, item);
    return IDEM_OK;
}

static idem_status read_items(struct conversation *conversation, const struct fields *body) {
    const json_t *input = field_get(body, "input");
    if (json_is_string(input)) {
        TRY(conversation_open_turn(conversation, ROLE_USER, body->err));
        content_add_field(conversation, body, "input");
        return IDEM_OK;
    }
    if (json_array_size(input) == 0)
        return field_refuse(body, "input", "a string or a list of at least one item");
    for (size_t i = 0; i < json_array_size(input); i++) {
        struct inner_fields item;
        TRY(field_item(body, "input", i, &item));
        TRY(read_item(conversation, &item.fields));
    }
    return IDEM_OK;
}

idem_status responses_input_read(struct conversation *conversation, const struct fields *body,
                                 json_t *origins) {
    struct inner_fields reasoning;
    TRY(field_inner(body, "reasoning", &reasoning));
    TRY(conversation_read_effort(conversation, &reasoning.fields, "effort"));
    TRY(conversation_read_kwargs(conversation, body));
    TRY(read_tools(conversation, body, NULL, origins));
    TRY(read_choice(&conversation->tools, body));
    if (field_get(body, "instructions")) {
        TRY(conversation_open_turn(conversation, ROLE_SYSTEM, body->err));
        content_add_field(conversation, body, "instructions");
    }
    return read_items(conversation, body);
}
