/* A regular language as rules, one for each state of its deterministic automaton. XGrammar keeps a mask for
 * each rule, and so has little to do in a state that it has been in before. */
#ifndef IDEM_GRAMMAR_REGULAR_AUTOMATON_H
#define IDEM_GRAMMAR_REGULAR_AUTOMATON_H

#include "grammar/ebnf.h"

enum spelling {
    SPELL_PLAIN,
    SPELL_ESCAPED, /* as inside a JSON string */
    SPELL_QUOTED   /* the same, and then the closing quote */
};

/* NUL and surrogates are never allowed. */
rule automaton_rule(struct ebnf *ebnf, term language, enum spelling spelling);
bool automaton_fits(struct terms *terms, term language, int32_t max_states);
/* Does it fit, and accept some text? */
bool automaton_is_usable(struct terms *terms, term language, int32_t max_states);

#endif
