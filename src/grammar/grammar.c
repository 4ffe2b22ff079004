#include "grammar/grammar.h"

#include <stdlib.h>

#include "base/float_environment.h"
#include "base/json/exact.h"
#include "grammar/gbnf.h"
#include "grammar/schema/validate.h"

/* An integer beyond 64 bits is the nearest real. */
static json_t *load_json(struct view text, json_error_t *error) {
    json_t *spellings = NULL;
    json_t *value = json_read_exact(text, JSON_DECODE_ANY, &spellings, error);
    json_decref(spellings);
    return value;
}

static idem_status read_json(const char *text, const char *name, json_t **out, idem_error *err) {
    json_error_t error;
    *out = load_json(view_of(text), &error);
    if (*out) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "%s is not JSON: line %d, column %d: %s", name, error.line,
                error.column, error.text);
}

/* ---- Opening ---- */

static idem_status read_format(idem_grammar *grammar, idem_error *err) {
    const idem_grammar_options *options = &grammar->options;
    if (options->format == IDEM_FORMAT_TEXT) return IDEM_OK;
    if (options->format == IDEM_FORMAT_JSON)
        return read_json(options->text ? options->text : "{\"type\": \"object\"}", "the schema",
                         &grammar->format, err);
    if ((unsigned)options->format > IDEM_FORMAT_GBNF || !options->text)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the format must be one of idem_format, with its text");
    return options->format == IDEM_FORMAT_CHOICE
               ? read_json(options->text, "the list of choices", &grammar->format, err)
               : IDEM_OK;
}

/* A tool that has no schema takes no arguments. */
static idem_status add_tool(json_t *tools, const json_t *definition, bool is_strict, idem_error *err) {
    const json_t *function =
        json_object_get(definition, "function") ? json_object_get(definition, "function") : definition;
    const char *name = json_string_value(json_object_get(function, "name"));
    if (!name) return FAIL(err, IDEM_ERR_ARGUMENT, "each tool needs a name");
    json_t *schema = json_object_get(function, "parameters");
    json_t *tool = schema && !json_is_null(schema)
                       ? json_pack("{s:O, s:b}", "parameters", schema, "strict", is_strict)
                       : json_pack("{s:{s:{}}, s:b}", "parameters", "properties", "strict", is_strict);
    return json_object_set_new(tools, name, tool) == 0 ? IDEM_OK : FAIL_NO_MEMORY(err, "the tools");
}

static idem_status read_tools(idem_grammar *grammar, const idem_tools *tools, idem_error *err) {
    grammar->tools = json_object();
    const bool *strict = grammar->options.strict;
    for (size_t i = 0; i < tools->n_definitions; i++) {
        json_t *definition;
        TRY(read_json(tools->definitions[i], "the definition of a tool", &definition, err));
        idem_status status = add_tool(grammar->tools, definition, strict && strict[i], err);
        json_decref(definition);
        TRY(status);
    }
    return IDEM_OK;
}

/* A call that must be made has been opened by the prompt. A build without XGrammar leaves the rest to the
 * model. */
static bool needs_rules(const idem_grammar_options *options, const idem_tools *tools) {
    for (size_t i = 0; tools && options->strict && i < tools->n_definitions; i++)
        if (options->strict[i]) return true;
    return options->format != IDEM_FORMAT_TEXT || (tools && tools->must_call && xgrammar_version());
}

static idem_status prepare(idem_grammar *grammar, idem_error *err) {
    const idem_grammar_options *options = &grammar->options;
    const idem_tools *tools = options->reply.plain ? NULL : options->reply.tools;
    if (tools && tools->n_definitions == 0) tools = NULL;
    bool has_rules = needs_rules(options, tools);
    if (options->limits_reasoning && options->max_reasoning_tokens < 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "max_reasoning_tokens must not be negative");
    if (has_rules || options->limits_reasoning) TRY(compiler_prepare_lexicon(grammar->compiler, err));
    if (!has_rules) return IDEM_OK;
    TRY(read_format(grammar, err));
    if (tools && options->format == IDEM_FORMAT_GBNF)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "a grammar in GBNF rules the whole reply, so there can be no tools beside it");
    if (tools) TRY(read_tools(grammar, tools, err));
    struct buffer ebnf = {0};
    idem_status status = options->format == IDEM_FORMAT_GBNF ? gbnf_rewrite(options->text, &ebnf, err)
                                                             : grammar_write_rules(grammar, &ebnf, err);
    if (status == IDEM_OK) status = compiler_compile(grammar->compiler, ebnf.data, &grammar->compiled, err);
    buffer_free(&ebnf);
    return status;
}

idem_status idem_grammar_open(idem_grammar_compiler *compiler, const idem_grammar_options *options,
                              idem_grammar **out, idem_error *err) {
    *out = malloc(sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the grammar");
    **out = (idem_grammar){.compiler = compiler, .options = options ? *options : (idem_grammar_options){0}};
    const fenv_t callers = float_environment_reset();
    idem_status status = prepare(*out, err);
    fesetenv(&callers);
    if (status != IDEM_OK) {
        idem_grammar_close(*out);
        *out = NULL;
    }
    return status;
}

bool idem_grammar_has_rules(const idem_grammar *grammar) { return grammar->compiled != NULL; }

void idem_grammar_close(idem_grammar *grammar) {
    if (!grammar) return;
    xgrammar_grammar_close(grammar->compiled);
    json_decref(grammar->format);
    json_decref(grammar->tools);
    free(grammar);
}

/* ---- Checking a reply ---- */

static idem_status check_part(const idem_part *part, json_t *schema, idem_error *err) {
    json_error_t error;
    json_t *value = load_json((struct view){part->text, part->n_bytes}, &error);
    struct terms terms;
    terms_open(&terms);
    const char *broken =
        value ? schema_find_violation(&(struct validator){.terms = &terms, .root = schema}, schema, value)
              : NULL;
    bool is_unreadable = !value || terms.failed;
    terms_close(&terms);
    json_decref(value);
    const char *what = part->kind == IDEM_PART_CALL ? "a call of " : "the answer";
    if (is_unreadable)
        return FAIL(err, IDEM_ERR_CHECK, "the model wrote %s%s, which cannot be checked against its schema",
                    what, part->name);
    if (!broken) return IDEM_OK;
    return FAIL(err, IDEM_ERR_CHECK,
                "the model wrote %s%s, which breaks the schema's '%s'; another seed or prompt may do", what,
                part->name, broken);
}

bool grammar_rules_bytes(const idem_grammar *grammar) {
    const idem_grammar_options *options = &grammar->options;
    return !options->reply.plain && !grammar->tools &&
           (options->format == IDEM_FORMAT_REGEX || options->format == IDEM_FORMAT_CHOICE);
}

static idem_status check_parts(const idem_grammar *grammar, idem_reply *reply, struct view text,
                               idem_error *err) {
    TRY(idem_reply_push(reply, text.data, text.size, err));
    TRY(idem_reply_finish(reply, false, err));
    const idem_part *part = idem_reply_part(reply, 0);
    if (grammar_rules_bytes(grammar) &&
        (!part || part->kind != IDEM_PART_ANSWER || part->n_bytes != text.size))
        return FAIL(err, IDEM_ERR_CHECK,
                    "the model began its answer with a think tag, which a chat takes for reasoning; only a "
                    "raw prompt's format can start so");
    for (size_t i = 0; (part = idem_reply_part(reply, i)); i++) {
        const json_t *tool = json_object_get(grammar->tools, part->name);
        if (part->kind == IDEM_PART_CALL && json_is_true(json_object_get(tool, "strict")))
            TRY(check_part(part, json_object_get(tool, "parameters"), err));
        if (part->kind == IDEM_PART_ANSWER && grammar->options.format == IDEM_FORMAT_JSON)
            TRY(check_part(part, grammar->format, err));
    }
    return IDEM_OK;
}

idem_status grammar_check_reply(const idem_grammar *grammar, struct view text, idem_error *err) {
    idem_reply_options options = grammar->options.reply;
    options.in_reasoning = false;
    idem_reply *reply;
    TRY(idem_reply_open(grammar->compiler->model, &options, &reply, err));
    idem_status status = check_parts(grammar, reply, text, err);
    idem_reply_close(reply);
    return status;
}
