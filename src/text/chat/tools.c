#include "text/chat/tools.h"

#include <stdio.h>

#include "base/json/exact.h"
#include "base/json/python.h"

bool is_name_byte(char byte) { return (uint8_t)byte >= ' ' && byte != '<' && byte != '>'; }

bool is_tool_name(const json_t *name) {
    size_t n_bytes = json_string_length(name);
    for (size_t i = 0; i < n_bytes; i++)
        if (!is_name_byte(json_string_value(name)[i])) return false;
    return n_bytes > 0 && n_bytes <= IDEM_MAX_NAME;
}

idem_status read_json_object(const char *text, const char *what, size_t index, json_t **out,
                             idem_error *err) {
    json_error_t problem;
    json_t *spellings = NULL;
    *out = json_read_exact(view_of(text ? text : ""), JSON_DECODE_ANY, &spellings, &problem);
    json_decref(spellings);
    if (json_is_object(*out)) return IDEM_OK;
    bool is_json = *out != NULL;
    json_decref(*out);
    *out = NULL;
    if (!is_json && json_error_code(&problem) == json_error_out_of_memory) return FAIL_NO_MEMORY(err, what);
    char number[24] = "";
    if (index != SIZE_MAX) snprintf(number, sizeof number, " %zu", index);
    return FAIL(err, IDEM_ERR_ARGUMENT, "%s%s must be a JSON object%s%s", what, number, is_json ? "" : ": ",
                is_json ? "" : problem.text);
}

static idem_status add_schema(json_t *schemas, json_t *definition, size_t index, idem_error *err) {
    json_t *function = json_object_get(definition, "function");
    if (!function) function = definition;
    json_t *name = json_object_get(function, "name"), *schema = json_object_get(function, "parameters");
    if (!is_tool_name(name))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "tool %zu needs a name of 1 to %d bytes, without '<', '>' or control characters", index,
                    IDEM_MAX_NAME);
    if (json_object_get(schemas, json_string_value(name)))
        return FAIL(err, IDEM_ERR_ARGUMENT, "two tools are named '%s'", json_string_value(name));
    if (json_object_set(schemas, json_string_value(name), schema ? schema : json_null()) != 0)
        return FAIL_NO_MEMORY(err, "the tools");
    return IDEM_OK;
}

static idem_status fill_schemas(json_t *schemas, const idem_tools *tools, idem_error *err) {
    for (size_t i = 0; i < tools->n_definitions; i++) {
        json_t *definition;
        TRY(read_json_object(tools->definitions[i], "the definition of tool", i, &definition, err));
        idem_status status = add_schema(schemas, definition, i, err);
        json_decref(definition);
        if (status != IDEM_OK) return status;
    }
    if (tools->must_call && tools->n_definitions == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "a tool must be called, but there is none");
    if (tools->must_call && *tools->must_call && !json_object_get(schemas, tools->must_call))
        return FAIL(err, IDEM_ERR_ARGUMENT, "the tool '%s' must be called, but there is none of that name",
                    tools->must_call);
    return IDEM_OK;
}

idem_status tools_read_schemas(const idem_tools *tools, json_t **schemas, idem_error *err) {
    *schemas = NULL;
    json_t *found = json_object();
    idem_status status = found ? fill_schemas(found, tools, err) : FAIL_NO_MEMORY(err, "the tools");
    if (status == IDEM_OK)
        *schemas = found;
    else
        json_decref(found);
    return status;
}

idem_status tools_need_dialect(idem_call_dialect dialect, idem_error *err) {
    if (dialect != IDEM_CALLS_NONE) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "this model's chat template has no tools, or writes their calls as neither of Qwen's forms "
                "in " CALL_START "; leave them out");
}

/* Without a name it stops where a token of the model's own would start. */
void tools_write_opening(struct buffer *out, idem_call_dialect dialect, const idem_tools *tools) {
    const char *name = tools->must_call;
    if (!name) return;
    buffer_append_text(out, CALL_START "\n");
    if (!*name) return;
    if (dialect == IDEM_CALLS_XML) {
        buffer_printf(out, "<function=%s>\n", name);
    } else {
        buffer_append_text(out, "{\"name\": \"");
        python_json_escape(out, name, strlen(name));
        buffer_append_text(out, "\", \"arguments\":");
    }
}
