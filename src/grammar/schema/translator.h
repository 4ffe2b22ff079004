/* From schemas to rules. Whatever the rules allow is valid, but for what validate.h names. They allow less
 * than the schema in that properties keep their order, and an object that lists its properties has no others
 * unless `additionalProperties` or `patternProperties` invites them. */
#ifndef IDEM_GRAMMAR_SCHEMA_TRANSLATOR_H
#define IDEM_GRAMMAR_SCHEMA_TRANSLATOR_H

#include "grammar/ebnf.h"
#include "grammar/schema/conjunction.h"

/* A regular expression for each tag at which the reader of a reply may start a call. */
#define CALL_OPENINGS "<tool_call>|<function=|<(function|invoke) name="

enum syntax {
    SYNTAX_JSON,
    SYNTAX_PARAMETERS, /* the arguments of a call in Qwen's XML, each as
                          <parameter=NAME>\nVALUE\n</parameter>\n */
    SYNTAX_VALUE       /* one such value: a string is bare, and anything else is JSON */
};

/* Zero it but for the grammar, and always finish it. */
struct translator {
    struct ebnf *ebnf;
    struct buffer queue; /* of the rules that have been named, and are yet to be filled */
};

/* Gives a rule, which translator_finish fills. */
rule translator_rule(struct translator *translator, const struct conjunction *all, enum syntax syntax);
void translator_finish(struct translator *translator);

/* ---- Within this folder ---- */

/* Optional white space in JSON. It is bounded, since a model may otherwise write it without end. */
rule translator_gap(struct translator *translator);
/* Does the value satisfy all the members? `source` is as in struct validator. */
bool translator_allows(struct translator *translator, const struct conjunction *all, json_t *value,
                       const json_t *source);
/* Unless there is no `const` or `enum`, returns a new array of the values that are allowed. */
json_t *translator_list_values(struct translator *translator, const struct conjunction *all);
void translator_append_value(struct translator *translator, json_t *value, enum syntax syntax);

/* The strings that patterns, formats and the least length allow. */
term strings_term(struct terms *terms, const struct conjunction *all);
/* What follows the opening quote of such a string. */
rule strings_quoted_rule(struct ebnf *ebnf, term strings);
/* These add alternatives to `owner`. */
void strings_add(struct translator *translator, rule owner, const struct conjunction *all,
                 enum syntax syntax);
void arrays_add(struct translator *translator, rule owner, const struct conjunction *all);
void objects_add(struct translator *translator, rule owner, const struct conjunction *all,
                 enum syntax syntax);

#endif
