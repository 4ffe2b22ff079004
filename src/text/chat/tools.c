#include "text/chat/tools.h"

#include "base/json/python.h"

/* The templates' own words, before and after the definitions. */
static const char *const OFFERS[][2] = {
    [CALLS_IN_JSON] =
        {"# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
         "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n",
         "</tools>\n\nFor each function call, return a json object with function name and "
         "arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n"
         "{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>"},
    [CALLS_IN_TAGS] = {"# Tools\n\nYou have access to the following functions:\n\n<tools>\n",
                       "</tools>\n\nIf you choose to call a function ONLY reply in the following format with "
                       "NO suffix:\n\n<tool_call>\n<function=example_function_name>\n"
                       "<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
                       "<parameter=example_parameter_2>\nThis is the value for the second parameter\n"
                       "that can span\nmultiple lines\n</parameter>\n</function>\n</tool_call>\n\n"
                       "<IMPORTANT>\nReminder:\n- Function calls MUST follow the specified format: an inner "
                       "<function=...></function> block must be nested within <tool_call></tool_call> XML "
                       "tags\n- Required parameters MUST be specified\n- You may provide optional reasoning "
                       "for your function call in natural language BEFORE the function call, but NOT after\n"
                       "- If there is no function call available, answer the question like normal with your "
                       "current knowledge and do not tell the user about function calls\n</IMPORTANT>"}};

enum call_format call_format_of(enum chat_style style) {
    switch (style) {
    case CHAT_STYLE_NONE:
    case CHAT_STYLE_UNKNOWN:
    case CHAT_STYLE_SMOLLM2: return CALLS_NONE;
    case CHAT_STYLE_QWEN3: return CALLS_IN_JSON;
    default: return CALLS_IN_TAGS;
    }
}

bool is_name_byte(char byte) { return (uint8_t)byte >= ' ' && byte != '<' && byte != '>'; }

bool is_tool_name(const json_t *name) {
    size_t n_bytes = json_string_length(name);
    for (size_t i = 0; i < n_bytes; i++)
        if (!is_name_byte(json_string_value(name)[i])) return false;
    return n_bytes > 0 && n_bytes <= IDEM_MAX_NAME;
}

/* ---- Reading ---- */

static idem_status load_object(const char *text, const char *what, size_t index, json_t **out,
                               idem_error *err) {
    json_error_t problem;
    *out = json_loads(text ? text : "", JSON_ALLOW_NUL | JSON_DECODE_ANY, &problem);
    if (json_is_object(*out)) return IDEM_OK;
    bool is_json = *out != NULL;
    json_decref(*out);
    *out = NULL;
    if (!is_json && json_error_code(&problem) == json_error_out_of_memory)
        return FAIL_NO_MEMORY(err, "the tools");
    return FAIL(err, IDEM_ERR_ARGUMENT, "%s %zu must be a JSON object%s%s", what, index, is_json ? "" : ": ",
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
        TRY(load_object(tools->definitions[i], "the definition of tool", i, &definition, err));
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

idem_status tools_read_schemas(enum chat_style style, const idem_tools *tools, json_t **schemas,
                               idem_error *err) {
    *schemas = NULL;
    if ((tools->n_definitions || tools->n_calls) && call_format_of(style) == CALLS_NONE)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "this model's chat template has no tools; leave them out");
    json_t *found = json_object();
    idem_status status = found ? fill_schemas(found, tools, err) : FAIL_NO_MEMORY(err, "the tools");
    if (status == IDEM_OK)
        *schemas = found;
    else
        json_decref(found);
    return status;
}

/* ---- Writing ---- */

idem_status tools_write_definitions(struct buffer *out, enum chat_style style, const idem_tools *tools,
                                    idem_error *err) {
    if (tools->n_definitions == 0) return IDEM_OK;
    buffer_append_text(out, OFFERS[call_format_of(style)][0]);
    for (size_t i = 0; i < tools->n_definitions; i++) {
        json_t *definition;
        TRY(load_object(tools->definitions[i], "the definition of tool", i, &definition, err));
        python_json_append(out, definition, KEYS_AS_GIVEN);
        buffer_append_text(out, "\n");
        json_decref(definition);
    }
    buffer_append_text(out, OFFERS[call_format_of(style)][1]);
    return IDEM_OK;
}

/* A prompt ends at its first NUL, so there must be none. */
static void write_string(struct buffer *out, struct view text) {
    for (const char *nul; (nul = memchr(text.data, '\0', text.size));) {
        buffer_append(out, text.data, (size_t)(nul - text.data));
        buffer_append_text(out, "\xEF\xBF\xBD");
        text = view_slice(text, (size_t)(nul - text.data) + 1, text.size);
    }
    buffer_append(out, text.data, text.size);
}

static void write_value(struct buffer *out, enum chat_style style, json_t *value) {
    bool as_python = style == CHAT_STYLE_QWEN35 || style == CHAT_STYLE_QWEN35_SMALL;
    if (json_is_string(value))
        write_string(out, (struct view){json_string_value(value), json_string_length(value)});
    else if (as_python && (json_is_boolean(value) || json_is_null(value)))
        buffer_append_text(out, json_is_null(value) ? "None" : json_is_true(value) ? "True" : "False");
    else
        python_json_append(out, value, KEYS_AS_GIVEN);
}

/* Without a name it stops where a token of the model's own would start. */
static void open_call(struct buffer *out, enum chat_style style, const char *name) {
    buffer_append_text(out, "<tool_call>\n");
    if (!*name) return;
    if (call_format_of(style) == CALLS_IN_JSON)
        buffer_printf(out, "{\"name\": \"%s\", \"arguments\":", name);
    else
        buffer_printf(out, "<function=%s>\n", name);
}

idem_status tools_write_call(struct buffer *out, enum chat_style style, const idem_tools *tools, size_t index,
                             idem_error *err) {
    const idem_tool_call *call = &tools->calls[index];
    if (!call->name || !*call->name || call->name[utf8_valid_prefix(view_of(call->name))])
        return FAIL(err, IDEM_ERR_ARGUMENT, "call %zu needs a name in UTF-8", index);
    json_t *arguments;
    TRY(load_object(call->arguments && *call->arguments ? call->arguments : "{}", "the arguments of call",
                    index, &arguments, err));
    open_call(out, style, call->name);
    if (call_format_of(style) == CALLS_IN_JSON) {
        buffer_append_text(out, " ");
        python_json_append(out, arguments, KEYS_AS_GIVEN);
        buffer_append_text(out, "}");
    } else {
        for (void *at = json_object_iter(arguments); at; at = json_object_iter_next(arguments, at)) {
            buffer_printf(out, "<parameter=%s>\n", json_object_iter_key(at));
            write_value(out, style, json_object_iter_value(at));
            buffer_append_text(out, "\n</parameter>\n");
        }
        buffer_append_text(out, "</function>");
    }
    buffer_append_text(out, "\n</tool_call>");
    json_decref(arguments);
    return IDEM_OK;
}

void tools_write_opening(struct buffer *out, enum chat_style style, const idem_tools *tools) {
    if (tools->must_call) open_call(out, style, tools->must_call);
}
