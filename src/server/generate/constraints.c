#include "server/generate/constraints.h"

#include <stdio.h>

#include "base/json/python.h"
#include "server/limits.h"

/* ---- Formats ---- */

/* A schema may come as its JSON text, as vLLM allows. Without a value, any object will do. */
static idem_status set_format(struct constraints *constraints, const struct fields *owner, const char *key,
                              idem_format format, json_t *value) {
    if (constraints->options.format != IDEM_FORMAT_TEXT)
        return FAIL(owner->err, IDEM_ERR_ARGUMENT, "'%s' and '%s%s' both give a format; leave one out",
                    constraints->format_field, owner->prefix, key);
    snprintf(constraints->format_field, sizeof constraints->format_field, "%s%s", owner->prefix, key);
    constraints->options.format = format;
    if (!value) return IDEM_OK;
    const char *text;
    if (json_is_string(value) || format == IDEM_FORMAT_REGEX || format == IDEM_FORMAT_GBNF)
        TRY(field_text(owner, key, &text));
    python_json_append_text(&constraints->text, value, KEYS_AS_GIVEN);
    constraints->options.text = constraints->text.data;
    if (constraints->text.failed) return FAIL_NO_MEMORY(owner->err, "the format");
    if (constraints->text.size <= MAX_FORMAT_BYTES) return IDEM_OK;
    return FAIL(owner->err, IDEM_ERR_ARGUMENT, "'%s' must have at most %d bytes", constraints->format_field,
                MAX_FORMAT_BYTES);
}

/* Clients that offer these fields send an empty string for one that is not in use. */
static idem_status read_field(struct constraints *constraints, const struct fields *owner, const char *key,
                              idem_format format) {
    json_t *value = field_get(owner, key);
    return !value || field_is(owner, key, "") ? IDEM_OK : set_format(constraints, owner, key, format, value);
}

idem_status constraints_read_format(struct constraints *constraints, const struct fields *owner,
                                    const char *key) {
    struct inner_fields format, inner;
    TRY(field_inner(owner, key, &format));
    if (json_object_size(format.fields.object) == 0 || field_is(&format.fields, "type", "text"))
        return IDEM_OK;
    bool needs_schema = field_is(&format.fields, "type", "json_schema");
    if (!needs_schema && !field_is(&format.fields, "type", "json_object"))
        return field_refuse_type(&format.fields, "only text, json_object and json_schema are");
    /* Chat completions have the schema one level further down. */
    TRY(field_inner(&format.fields, "json_schema", &inner));
    const struct fields *holder = inner.fields.object ? &inner.fields : &format.fields;
    json_t *schema = field_get(holder, "schema");
    if (schema) return set_format(constraints, holder, "schema", IDEM_FORMAT_JSON, schema);
    return needs_schema ? field_refuse(holder, "schema", "a JSON Schema")
                        : set_format(constraints, owner, key, IDEM_FORMAT_JSON, NULL);
}

static idem_status read_structured_outputs(struct constraints *constraints, const struct fields *body) {
    static const struct unsupported_field UNSUPPORTED[] = {
        {"structural_tag", NULL}, {"whitespace_pattern", NULL}, {"disable_any_whitespace", NULL}};
    struct inner_fields outputs;
    const struct fields *fields = &outputs.fields;
    bool wants_object = false;
    TRY(field_inner(body, "structured_outputs", &outputs));
    TRY(fields_refuse_unsupported(fields, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    TRY(field_bool(fields, "json_object", &wants_object));
    if (wants_object) TRY(set_format(constraints, fields, "json_object", IDEM_FORMAT_JSON, NULL));
    TRY(read_field(constraints, fields, "json", IDEM_FORMAT_JSON));
    TRY(read_field(constraints, fields, "regex", IDEM_FORMAT_REGEX));
    TRY(read_field(constraints, fields, "choice", IDEM_FORMAT_CHOICE));
    return read_field(constraints, fields, "grammar", IDEM_FORMAT_GBNF);
}

/* ---- All of the fields ---- */

idem_status constraints_read_budget(struct constraints *constraints, const struct fields *owner,
                                    const char *key) {
    int64_t budget = -1;
    TRY(field_int(owner, key, -1, INT64_MAX, &budget));
    if (budget < 0) return IDEM_OK;
    constraints->options.limits_reasoning = true;
    constraints->options.max_reasoning_tokens = (int32_t)MIN(budget, INT32_MAX);
    return IDEM_OK;
}

idem_status constraints_read(struct constraints *constraints, const struct fields *body) {
    static const struct {
        const char *key;
        idem_format format;
    } FIELDS[] = {{"json_schema", IDEM_FORMAT_JSON},     {"grammar", IDEM_FORMAT_GBNF},
                  {"guided_json", IDEM_FORMAT_JSON},     {"guided_regex", IDEM_FORMAT_REGEX},
                  {"guided_choice", IDEM_FORMAT_CHOICE}, {"guided_grammar", IDEM_FORMAT_GBNF}};
    static const char *const BUDGETS[] = {"thinking_token_budget", "reasoning_budget_tokens",
                                          "thinking_budget_tokens"};
    TRY(constraints_read_format(constraints, body, "response_format"));
    TRY(read_structured_outputs(constraints, body));
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++)
        TRY(read_field(constraints, body, FIELDS[i].key, FIELDS[i].format));
    for (size_t i = 0; i < COUNT_OF(BUDGETS); i++) {
        TRY(constraints_read_budget(constraints, body, BUDGETS[i]));
    }
    return IDEM_OK;
}

/* ---- Enforcing them ---- */

idem_status constraints_compile(struct constraints *constraints, idem_grammar_compiler *compiler,
                                idem_error *err) {
    if (constraints->options.limits_reasoning && constraints->options.reply.plain)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "'thinking_token_budget' and 'reasoning_budget_tokens' are for chats: a raw prompt has "
                    "no reasoning");
    idem_error cause;
    idem_status status = idem_grammar_open(compiler, &constraints->options, &constraints->grammar, &cause);
    if (status == IDEM_OK) return IDEM_OK;
    if (!constraints->format_field[0] || constraints->options.strict) return error_pass_on(&cause, err);
    return FAIL(err, status, "'%s': %s", constraints->format_field, cause.message);
}

idem_status constraints_apply(struct constraints *constraints, idem_request *request, idem_error *err) {
    idem_matcher *matcher;
    TRY(idem_matcher_open(constraints->grammar, request, &matcher, err));
    buffer_append(&constraints->matchers, (const void *)&matcher, sizeof(idem_matcher *));
    if (!constraints->matchers.failed) return IDEM_OK;
    idem_matcher_close(matcher);
    return FAIL_NO_MEMORY(err, "the grammar");
}

void constraints_close(struct constraints *constraints) {
    for (size_t i = 0; i < constraints->matchers.size / sizeof(idem_matcher *); i++)
        idem_matcher_close(((idem_matcher **)constraints->matchers.data)[i]);
    buffer_free(&constraints->matchers);
    idem_grammar_close(constraints->grammar);
    buffer_free(&constraints->text);
}
