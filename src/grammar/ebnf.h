/* A grammar that is being written, in XGrammar's EBNF. Rules are numbers, and an alternative names one as
 * "@N". An alternative that names a rule with no way to end is dropped, so a matcher is never led into a dead
 * end. */
#ifndef IDEM_GRAMMAR_EBNF_H
#define IDEM_GRAMMAR_EBNF_H

#include "base/error.h"
#include "grammar/regular/term.h"

typedef int32_t rule;

/* Adding never reports failure: ebnf_write does. */
struct ebnf {
    struct terms terms;
    struct buffer rules, alternatives, text;
    struct intern_table shared;
    size_t analyzed_size; /* of the rules and the text, when it was last found which rules can end */
    /* XGrammar counts repeats quickly only in a grammar that has no limited rule. One that turns out to have
     * both is written again, without the repeats. */
    bool has_counts, has_limits, avoids_counts;
    bool failed; /* the grammar is too large */
};

void ebnf_open(struct ebnf *ebnf);
void ebnf_close(struct ebnf *ebnf);
bool ebnf_has_failed(const struct ebnf *ebnf);

/* Returns the first of n_rules new rules. They have no alternatives, and so match nothing. */
rule ebnf_new_rules(struct ebnf *ebnf, size_t n_rules);
/* Gives the rule that a key stands for. Returns true if that is new, for the caller to fill. */
bool ebnf_share(struct ebnf *ebnf, const void *key, size_t n_bytes, rule *out);
/* The rule ends as soon as it can once it has this many characters. */
void ebnf_limit(struct ebnf *ebnf, rule limited, int32_t max_characters);
/* Promises that the rule is followed by this static expression, or by the end. It only saves time. */
void ebnf_promise(struct ebnf *ebnf, rule followed, const char *expression);

/* Starts an alternative of a rule. The three calls below add to the latest alternative. */
void ebnf_add(struct ebnf *ebnf, rule owner, const char *format, ...) PRINTF_LIKE(3);
void ebnf_append(struct ebnf *ebnf, const char *format, ...) PRINTF_LIKE(2);
void ebnf_append_text(struct ebnf *ebnf, struct view text);
void ebnf_append_class(struct ebnf *ebnf, const struct buffer *ranges);

/* Can the rule match any text? */
bool ebnf_is_satisfiable(struct ebnf *ebnf, rule asked);
idem_status ebnf_write(struct ebnf *ebnf, rule root, struct buffer *out, idem_error *err);

#endif
