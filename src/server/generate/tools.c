#include "server/generate/tools.h"

#include <stdlib.h>
#include <string.h>

#include "base/json/python.h"
#include "server/limits.h"

idem_status toolset_read_name(const struct fields *fields, const char *key, const char **name) {
    TRY(field_needed_text(fields, key, name));
    if (**name && strlen(*name) <= IDEM_MAX_NAME) return IDEM_OK;
    return FAIL(fields->err, IDEM_ERR_ARGUMENT, "'%s%s' must have 1 to %d bytes", fields->prefix, key,
                IDEM_MAX_NAME);
}

size_t toolset_count(const struct toolset *toolset) { return toolset->definitions.size / sizeof(char *); }

const char *toolset_definition(const struct toolset *toolset, size_t index) {
    return ((char **)toolset->definitions.data)[index];
}

idem_status toolset_add(struct toolset *toolset, struct exchange *exchange, json_t *definition,
                        idem_error *err) {
    if (toolset_count(toolset) == MAX_TOOLS)
        return FAIL(err, IDEM_ERR_ARGUMENT, "'tools' must hold at most %d tools", MAX_TOOLS);
    struct buffer text = {0};
    size_t cost = 0;
    python_json_append_exact(&text, definition, exchange->spellings, KEYS_AS_GIVEN);
    idem_status status = text.failed ? FAIL_NO_MEMORY(err, "the tools")
                                     : body_measure("a tool", text.data, text.size, &cost, err);
    if (status == IDEM_OK) status = exchange_reserve(exchange, BUDGET_BYTES, cost, err);
    if (status == IDEM_OK) buffer_append(&toolset->definitions, &text.data, sizeof text.data);
    if (toolset->strict.size) buffer_append(&toolset->strict, &(bool){false}, sizeof(bool));
    if (toolset->definitions.failed) status = FAIL_NO_MEMORY(err, "the tools");
    if (status != IDEM_OK) buffer_free(&text);
    toolset->cost += cost;
    return status;
}

idem_status toolset_add_function(struct toolset *toolset, struct exchange *exchange, const char *name,
                                 const char *description, json_t *schema, idem_error *err) {
    json_t *definition = json_pack("{s:s, s:{s:s, s:s*, s:O*}}", "type", "function", "function", "name", name,
                                   "description", description, "parameters", schema);
    idem_status status =
        definition ? toolset_add(toolset, exchange, definition, err) : FAIL_NO_MEMORY(err, "the tools");
    json_decref(definition);
    return status;
}

idem_status toolset_read_strict(struct toolset *toolset, const struct fields *tool) {
    bool is_strict = false;
    TRY(field_bool(tool, "strict", &is_strict));
    while (is_strict && toolset->strict.size < toolset_count(toolset) && !toolset->strict.failed)
        buffer_append(&toolset->strict, &(bool){false}, sizeof(bool));
    if (toolset->strict.failed) return FAIL_NO_MEMORY(tool->err, "the tools");
    if (is_strict) ((bool *)toolset->strict.data)[toolset_count(toolset) - 1] = true;
    return IDEM_OK;
}

const bool *toolset_strictness(const struct toolset *toolset) { return (const bool *)toolset->strict.data; }

void toolset_require(struct toolset *toolset, const char *name) {
    buffer_append_text(&toolset->must_call, name);
    toolset->definitions.failed |= toolset->must_call.failed;
    toolset->single |= *name != '\0';
}

idem_status toolset_read_openai_choice(struct toolset *toolset, const struct fields *body) {
    bool parallel = true;
    TRY(field_bool(body, "parallel_tool_calls", &parallel));
    toolset->single |= !parallel;
    if (!field_get(body, "tool_choice") || json_is_object(field_get(body, "tool_choice"))) return IDEM_OK;
    if (field_is(body, "tool_choice", "none"))
        toolset->forbidden = true;
    else if (field_is(body, "tool_choice", "required"))
        toolset_require(toolset, "");
    else if (!field_is(body, "tool_choice", "auto"))
        return field_refuse(body, "tool_choice", "none, auto, required or an object that names a tool");
    return IDEM_OK;
}

idem_tools toolset_view(const struct toolset *toolset, bool with_hidden) {
    if (toolset->forbidden) return (idem_tools){0};
    return (idem_tools){.definitions = (const char *const *)toolset->definitions.data,
                        .n_definitions = toolset_count(toolset) - (with_hidden ? 0 : toolset->n_hidden),
                        .must_call = toolset->must_call.data};
}

void toolset_free(struct toolset *toolset) {
    for (size_t i = 0; i < toolset_count(toolset); i++) free((char *)toolset_definition(toolset, i));
    buffer_free(&toolset->definitions);
    buffer_free(&toolset->strict);
    buffer_free(&toolset->must_call);
}
