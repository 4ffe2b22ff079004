/* Strings. XGrammar walks the whole vocabulary for each new state that takes almost any character, so a
 * length is counted by its own means where they serve, and by states only for a pattern. */
#include "grammar/regular/automaton.h"
#include "grammar/regular/regex.h"
#include "grammar/schema/formats.h"
#include "grammar/schema/translator.h"

enum { MAX_PRODUCT_STATES = 3000, MAX_PATTERN_LENGTH = 1000, N_UNITS = 32, MAX_UNIT_COUNTED = 512 };

#define QUOTE "\"\\\"\""
#define UNESCAPED "[^\"\\\\\\u0000-\\u001f\\ud800-\\udfff]"

/* A format is an annotation by the standard, so it gives way where the patterns leave it no room. */
term strings_term(struct terms *terms, const struct conjunction *all) {
    struct bounds length = conjunction_bounds(all, "minLength", "maxLength");
    term strings = term_repeat(terms, TERM_CHARACTER, length.min, UNBOUNDED);
    for (size_t i = 0; i < all->n_members; i++) {
        const json_t *pattern = json_object_get(all->members[i], "pattern");
        if (pattern)
            strings = term_and(terms, strings, regex_term(terms, json_view(pattern), REGEX_ANYWHERE));
    }
    const json_t *format = conjunction_get(all, "format");
    term formatted =
        format ? term_and(terms, strings, format_term(terms, json_string_value(format))) : strings;
    return formatted != strings && automaton_is_usable(terms, formatted, MAX_PRODUCT_STATES) ? formatted
                                                                                             : strings;
}

/* What follows a backslash: one character, but never NUL or half of a surrogate pair. */
static rule escape_rule(struct ebnf *ebnf) {
    static const char ESCAPES[] = "[\"\\\\/bfnrt]|u(?!0000|[dD][89a-fA-F])[\\da-fA-F]{4}|"
                                  "u[dD][89abAB][\\da-fA-F]{2}\\\\u[dD][c-fC-F][\\da-fA-F]{2}";
    return automaton_rule(ebnf, regex_term(&ebnf->terms, view_of(ESCAPES), REGEX_WHOLE), SPELL_PLAIN);
}

rule strings_quoted_rule(struct ebnf *ebnf, term strings) {
    if (strings != TERM_ANYTHING) return automaton_rule(ebnf, strings, SPELL_QUOTED);
    rule rest;
    if (!ebnf_share(ebnf, "string", 6, &rest)) return rest;
    rule escape = escape_rule(ebnf);
    ebnf_add(ebnf, rest, QUOTE);
    ebnf_add(ebnf, rest, UNESCAPED " @%d", rest);
    ebnf_add(ebnf, rest, "\"\\\\\" @%d @%d", escape, rest);
    ebnf_promise(ebnf, rest, "[,:}\\] \\n]");
    return rest;
}

/* The rest of a string of bounded length. XGrammar counts a run of unescaped characters quickly, but cannot
 * carry the count across an escape. So the length is in N_UNITS units, and a run with its escape uses up
 * whole ones. */
static rule counted_rule(struct ebnf *ebnf, struct bounds length) {
    const int32_t key[] = {'C', length.min, length.max};
    rule start;
    if (!ebnf_share(ebnf, key, sizeof key, &start)) return start;
    ebnf->has_counts = true;
    int32_t unit = MAX(CEIL_DIV(length.max, N_UNITS), 1), n_units = length.max / unit;
    rule escape = escape_rule(ebnf), after_units = ebnf_new_rules(ebnf, (size_t)n_units + 1);
    ebnf_add(ebnf, start, "@%d", after_units);
    for (int32_t n_used = 0; n_used <= n_units; n_used++) {
        int32_t least = MAX(length.min - n_used, 0), most = length.max - n_used * unit;
        if (least <= most) ebnf_add(ebnf, after_units + n_used, UNESCAPED "{%d,%d} " QUOTE, least, most);
        for (int32_t n_more = 1; n_used + n_more <= n_units; n_more++)
            ebnf_add(ebnf, after_units + n_used, UNESCAPED "{%d,%d} \"\\\\\" @%d @%d", (n_more - 1) * unit,
                     n_more * unit - 1, escape, after_units + n_used + n_more);
    }
    return start;
}

/* Qwen's XML has no escapes, so a bare string holds nothing that a reader would take for its end. */
static term bare_strings(struct terms *terms) {
    static const char ENDS[] =
        "</parameter>|<parameter( name)?=|</function>|</tool_call>|\\r$|" CALL_OPENINGS;
    return term_not(terms, regex_term(terms, view_of(ENDS), REGEX_ANYWHERE));
}

/* XGrammar ends a limited rule at the first place past the limit where it may end. That is exact unless there
 * is a pattern. Entering such a rule is slow for each token that could, so it starts with the string's
 * opening. */
static void add_limited(struct ebnf *ebnf, rule owner, term strings, int32_t max_length, bool is_bare) {
    rule content = automaton_rule(ebnf, strings, is_bare ? SPELL_PLAIN : SPELL_ESCAPED);
    rule limited = ebnf_new_rules(ebnf, 1);
    ebnf_limit(ebnf, limited, max_length + (is_bare ? 2 : 1));
    ebnf_add(ebnf, limited, "%s @%d", is_bare ? "\">\\n\"" : QUOTE, content);
    ebnf_add(ebnf, owner, "@%d %s", limited, is_bare ? "" : QUOTE);
}

void strings_add(struct translator *translator, rule owner, const struct conjunction *all,
                 enum syntax syntax) {
    struct ebnf *ebnf = translator->ebnf;
    struct terms *terms = &ebnf->terms;
    struct bounds length = conjunction_bounds(all, "minLength", "maxLength");
    if (length.min > length.max) return;
    term strings = strings_term(terms, all);
    bool is_bare = syntax == SYNTAX_VALUE;
    bool has_pattern = strings != term_repeat(terms, TERM_CHARACTER, length.min, UNBOUNDED);
    /* A larger maximum is left to the last check. */
    bool is_bounded = length.max <= (has_pattern ? MAX_PATTERN_LENGTH : UNBOUNDED / 2);
    if (is_bare) strings = term_and(terms, strings, bare_strings(terms));
    if (is_bounded && has_pattern) {
        term bounded = term_and(terms, strings, term_repeat(terms, TERM_CHARACTER, 0, length.max));
        is_bounded = !automaton_fits(terms, bounded, MAX_PRODUCT_STATES);
        if (!is_bounded) strings = bounded;
    }
    if (!is_bounded) {
        rule rest = is_bare ? automaton_rule(ebnf, strings, SPELL_PLAIN) : strings_quoted_rule(ebnf, strings);
        ebnf_add(ebnf, owner, "%s @%d", is_bare ? "\">\\n\"" : QUOTE, rest);
    } else if (has_pattern || is_bare || length.max > MAX_UNIT_COUNTED || ebnf->avoids_counts) {
        add_limited(ebnf, owner, strings, length.max, is_bare);
    } else {
        rule rest = counted_rule(ebnf, length);
        ebnf_add(ebnf, owner, QUOTE " @%d", rest);
    }
}
