/* The rules for a whole reply after its reasoning: an answer in some format, calls of tools, or both. */
#include <stdio.h>

#include "grammar/grammar.h"
#include "grammar/regular/automaton.h"
#include "grammar/regular/regex.h"
#include "grammar/schema/translator.h"

struct writer {
    const idem_grammar *grammar;
    struct ebnf ebnf;
    idem_call_dialect dialect;
    json_t *any_object;
    bool follows_lax_tools; /* the schemas of tools that are not strict are enforced too */
    idem_error *err;
};

static idem_status add_schema(struct writer *writer, json_t *schema, const char *name, json_t *beside,
                              enum syntax syntax, rule *out) {
    TRY(schema_check(&writer->ebnf.terms, schema, name, writer->err));
    struct translator translator = {.ebnf = &writer->ebnf};
    struct conjunction all = {.root = schema};
    conjunction_add(&all, schema);
    conjunction_add(&all, beside);
    *out = translator_rule(&translator, &all, syntax);
    translator_finish(&translator);
    return IDEM_OK;
}

/* ---- The answer ---- */

static idem_status add_choices(struct writer *writer, const json_t *choices, rule *out) {
    *out = ebnf_new_rules(&writer->ebnf, 1);
    for (size_t i = 0; i < MAX(json_array_size(choices), 1); i++) {
        struct view choice = json_view(json_array_get(choices, i));
        if (!choice.data || strlen(choice.data) != choice.size)
            return FAIL(writer->err, IDEM_ERR_ARGUMENT, "the choices must be a list of one or more strings");
        ebnf_add(&writer->ebnf, *out, "%s", "");
        ebnf_append_text(&writer->ebnf, choice);
    }
    return IDEM_OK;
}

static idem_status add_answer(struct writer *writer, rule *out) {
    const idem_grammar *grammar = writer->grammar;
    struct terms *terms = &writer->ebnf.terms;
    if (grammar->options.format == IDEM_FORMAT_JSON)
        return add_schema(writer, grammar->format, "the schema", NULL, SYNTAX_JSON, out);
    if (grammar->options.format == IDEM_FORMAT_CHOICE) return add_choices(writer, grammar->format, out);
    term text;
    if (grammar->options.format == IDEM_FORMAT_REGEX)
        TRY(regex_read(terms, view_of(grammar->options.text), REGEX_WHOLE, &text, writer->err));
    else /* free text, which no reader can take for a call */
        text = term_not(terms, regex_term(terms, view_of(CALL_OPENINGS), REGEX_ANYWHERE));
    *out = automaton_rule(&writer->ebnf, text, SPELL_PLAIN);
    return IDEM_OK;
}

/* ---- Calls ---- */

/* What follows a tool's name. A prompt that forces a call of that tool ends just before it. */
static idem_status add_call_rest(struct writer *writer, const char *name, const json_t *tool, rule *out) {
    bool is_xml = writer->dialect == IDEM_CALLS_XML;
    bool is_enforced = writer->follows_lax_tools || json_is_true(json_object_get(tool, "strict"));
    char label[IDEM_MAX_NAME + 32];
    snprintf(label, sizeof label, "the schema of the tool '%s'", name);
    rule arguments;
    TRY(add_schema(writer, is_enforced ? json_object_get(tool, "parameters") : writer->any_object, label,
                   writer->any_object, is_xml ? SYNTAX_PARAMETERS : SYNTAX_JSON, &arguments));
    *out = ebnf_new_rules(&writer->ebnf, 1);
    ebnf_add(&writer->ebnf, *out,
             is_xml ? "@%d \"</function>\\n" CALL_END "\"" : "\" \" @%d \"}\\n" CALL_END "\"", arguments);
    return IDEM_OK;
}

static void add_named_call(struct writer *writer, rule call, const char *name, rule rest) {
    struct translator translator = {.ebnf = &writer->ebnf};
    bool is_xml = writer->dialect == IDEM_CALLS_XML;
    json_t *string = json_string(name);
    writer->ebnf.failed |= !string;
    if (!string) return;
    ebnf_add(&writer->ebnf, call, "%s", is_xml ? "\"<function=\"" : "\"{\\\"name\\\": \"");
    translator_append_value(&translator, string, is_xml ? SYNTAX_VALUE : SYNTAX_JSON);
    ebnf_append(&writer->ebnf, "%s @%d", is_xml ? "\">\\n\"" : "\", \\\"arguments\\\":\"", rest);
    json_decref(string);
}

/* Gives the rule for what follows the first line of any call that may be made, and for what follows the
 * prompt if that opens a call. */
static idem_status add_calls(struct writer *writer, const char *must_call, rule *any, rule *opened) {
    json_t *rests = json_object(), *tool, *rest;
    *any = *opened = ebnf_new_rules(&writer->ebnf, 1);
    idem_status status = IDEM_OK;
    const char *name;
    json_object_foreach(writer->grammar->tools, name, tool) {
        if (must_call && *must_call && strcmp(name, must_call) != 0) continue;
        rule after_name;
        status = add_call_rest(writer, name, tool, &after_name);
        if (status != IDEM_OK) break;
        add_named_call(writer, *any, name, after_name);
        if (must_call && *must_call) *opened = after_name;
        writer->ebnf.failed |= json_object_set_new(rests, name, json_integer(after_name)) != 0;
    }
    json_object_foreach(rests, name, rest) {
        if (status != IDEM_OK || ebnf_is_satisfiable(&writer->ebnf, (rule)json_integer_value(rest)) ||
            ebnf_has_failed(&writer->ebnf))
            continue;
        status = FAIL(writer->err, IDEM_ERR_ARGUMENT, "no arguments can satisfy the schema of the tool '%s'",
                      name);
    }
    json_decref(rests);
    return status;
}

/* Free text may stand around calls. An answer in a format stands in their place. */
static idem_status add_reply_with_tools(struct writer *writer, rule root) {
    const idem_grammar_options *options = &writer->grammar->options;
    const char *must_call = options->reply.tools->must_call;
    struct ebnf *ebnf = &writer->ebnf;
    rule call, opened, answer = 0, after_call = ebnf_new_rules(ebnf, 1);
    TRY(add_calls(writer, must_call, &call, &opened));
    if (!must_call) TRY(add_answer(writer, &answer));
    bool has_free_text = !must_call && options->format == IDEM_FORMAT_TEXT;
    if (must_call) {
        ebnf_add(ebnf, root, "@%d @%d", opened, after_call);
    } else {
        ebnf_add(ebnf, root, "@%d", answer);
        ebnf_add(ebnf, root, "%s", "");
        if (has_free_text) ebnf_append(ebnf, "@%d", answer);
        ebnf_append(ebnf, "\"" CALL_START "\\n\" @%d @%d", call, after_call);
    }
    if (has_free_text && !options->single_call) {
        ebnf_add(ebnf, after_call, "@%d", root);
        return IDEM_OK;
    }
    ebnf_add(ebnf, after_call, "\"\"");
    if (!options->single_call)
        ebnf_add(ebnf, after_call, "\"\\n" CALL_START "\\n\" @%d @%d", call, after_call);
    return IDEM_OK;
}

static idem_status write_rules(struct writer *writer, bool avoids_counts, struct buffer *out) {
    ebnf_open(&writer->ebnf);
    writer->ebnf.avoids_counts = avoids_counts;
    rule root = ebnf_new_rules(&writer->ebnf, 1);
    idem_status status =
        writer->grammar->tools ? add_reply_with_tools(writer, root) : add_answer(writer, &root);
    bool is_slow = status == IDEM_OK && writer->ebnf.has_counts && writer->ebnf.has_limits;
    if (status == IDEM_OK && !is_slow) status = ebnf_write(&writer->ebnf, root, out, writer->err);
    ebnf_close(&writer->ebnf);
    return is_slow ? write_rules(writer, true, out) : status;
}

/* A forced call follows its tool's schema even if that is not strict, unless the schema cannot be enforced.
 */
idem_status grammar_write_rules(const idem_grammar *grammar, struct buffer *out, idem_error *err) {
    idem_chat_info chat = {0};
    if (grammar->tools) TRY(idem_chat_describe(grammar->compiler->model, &chat, err));
    if (grammar->tools && chat.calls == IDEM_CALLS_NONE)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "this model's chat template has no tools; leave them out");
    struct writer writer = {.grammar = grammar,
                            .dialect = chat.calls,
                            .any_object = json_pack("{s:s}", "type", "object"),
                            .follows_lax_tools = grammar->tools && grammar->options.reply.tools->must_call,
                            .err = err};
    if (!writer.any_object) return FAIL_NO_MEMORY(err, "the grammar");
    idem_status status = write_rules(&writer, false, out);
    if (status == IDEM_ERR_ARGUMENT && writer.follows_lax_tools) {
        writer.follows_lax_tools = false;
        status = write_rules(&writer, false, out);
    }
    json_decref(writer.any_object);
    return status;
}
