#include "grammar/regular/automaton.h"

#include <stdlib.h>

enum { MAX_STATES = 20 * 1000 };

struct automaton {
    struct buffer spans; /* of struct class_span */
    int32_t n_classes;
    struct intern_table states; /* of terms; the first is the start */
    struct buffer targets;      /* of int32_t [state][class]; -1 where there is no way on */
};

static const struct class_span *spans_of(const struct automaton *automaton, size_t *n_spans) {
    *n_spans = automaton->spans.size / sizeof(struct class_span);
    return (const struct class_span *)automaton->spans.data;
}

static term term_of(const struct automaton *automaton, int32_t state) {
    return *(const term *)automaton->states.entries[state].key;
}

/* Returns false if it has too many states. */
static bool explore(struct terms *terms, term language, int32_t max_states, struct automaton *automaton) {
    *automaton = (struct automaton){0};
    automaton->n_classes = term_classes(terms, language, &automaton->spans);
    size_t n_spans;
    const struct class_span *spans = spans_of(automaton, &n_spans);
    terms->failed |= intern(&automaton->states, &language, sizeof language) < 0;
    for (int32_t state = 0; state < automaton->states.n_entries && !terms->failed; state++) {
        if (automaton->states.n_entries > max_states) return false;
        int32_t next_class = 0;
        for (size_t i = 0; i < n_spans; i++) {
            if (spans[i].class != next_class) continue;
            next_class++;
            term rest = term_derive(terms, term_of(automaton, state), spans[i].range.first);
            int32_t target = rest == TERM_NOTHING ? -1 : intern(&automaton->states, &rest, sizeof rest);
            buffer_append(&automaton->targets, &target, sizeof target);
            terms->failed |= automaton->targets.failed || (target < 0 && rest != TERM_NOTHING);
        }
    }
    return !terms->failed;
}

static void automaton_free(struct automaton *automaton) {
    buffer_free(&automaton->spans);
    intern_free(&automaton->states);
    buffer_free(&automaton->targets);
}

bool automaton_fits(struct terms *terms, term language, int32_t max_states) {
    struct automaton automaton;
    bool fits = explore(terms, language, max_states, &automaton);
    automaton_free(&automaton);
    return fits;
}

bool automaton_is_usable(struct terms *terms, term language, int32_t max_states) {
    struct automaton automaton;
    bool fits = explore(terms, language, max_states, &automaton), accepts = false;
    for (int32_t state = 0; state < automaton.states.n_entries; state++)
        accepts |= term_takes_empty(terms, term_of(&automaton, state));
    automaton_free(&automaton);
    return fits && accepts;
}

/* ---- Rules ---- */

static void add_overlap(struct buffer *out, struct range range, int32_t first, int32_t last) {
    ranges_add(out, MAX(range.first, first), MIN(range.last, last));
}

/* The characters of a step, by how they are written. */
struct step {
    struct buffer plain;
    struct buffer letters;     /* after a backslash */
    struct buffer controls[2]; /* the last digits of \u000X and \u001X */
};

static void add_escaped(struct step *step, struct range range) {
    static const char CHARACTERS[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt", DIGITS[] = "0123456789abcdef";
    for (int32_t character = MAX(range.first, 1); character <= MIN(range.last, '\\'); character++) {
        const char *known = strchr(CHARACTERS, character);
        if (known)
            ranges_add(&step->letters, LETTERS[known - CHARACTERS], LETTERS[known - CHARACTERS]);
        else if (character < ' ')
            ranges_add(&step->controls[character / 16], DIGITS[character % 16], DIGITS[character % 16]);
        else
            ranges_add(&step->plain, character, character);
    }
}

static void write_way(struct ebnf *ebnf, rule from, const char *prefix, struct buffer *ranges, rule to) {
    ebnf->failed |= ranges->failed;
    if (ranges->size) {
        ranges_normalize(ranges);
        ebnf_add(ebnf, from, "%s", prefix);
        ebnf_append_class(ebnf, ranges);
        ebnf_append(ebnf, "@%d", to);
    }
    buffer_free(ranges);
}

static void write_step(struct ebnf *ebnf, const struct automaton *automaton, const int32_t *targets,
                       int32_t target, enum spelling spelling, rule from, rule to) {
    struct step step = {0};
    size_t n_spans;
    const struct class_span *spans = spans_of(automaton, &n_spans);
    for (size_t i = 0; i < n_spans; i++) {
        if (targets[spans[i].class] != target) continue;
        if (spelling != SPELL_PLAIN) add_escaped(&step, spans[i].range);
        add_overlap(&step.plain, spans[i].range, spelling == SPELL_PLAIN ? 1 : '\\' + 1, 0xD7FF);
        add_overlap(&step.plain, spans[i].range, 0xE000, LAST_CODE_POINT);
    }
    write_way(ebnf, from, "", &step.plain, to);
    write_way(ebnf, from, "\"\\\\\"", &step.letters, to);
    write_way(ebnf, from, "\"\\\\u000\"", &step.controls[0], to);
    write_way(ebnf, from, "\"\\\\u001\"", &step.controls[1], to);
}

static void write_states(struct ebnf *ebnf, const struct automaton *automaton, enum spelling spelling,
                         rule start) {
    rule others = ebnf_new_rules(ebnf, (size_t)automaton->states.n_entries - 1) - 1;
    for (int32_t state = 0; state < automaton->states.n_entries && !ebnf_has_failed(ebnf); state++) {
        const int32_t *targets =
            (const int32_t *)automaton->targets.data + (size_t)state * automaton->n_classes;
        rule from = state ? others + state : start;
        if (term_takes_empty(&ebnf->terms, term_of(automaton, state)))
            ebnf_add(ebnf, from, "%s", spelling == SPELL_QUOTED ? "\"\\\"\"" : "\"\"");
        for (int32_t class = 0; class < automaton->n_classes; class ++) {
            int32_t target = targets[class];
            /* An entry's value marks the last state that has been given its step there. */
            if (target < 0 || automaton->states.entries[target].value == state) continue;
            automaton->states.entries[target].value = state;
            write_step(ebnf, automaton, targets, target, spelling, from, target ? others + target : start);
        }
    }
}

rule automaton_rule(struct ebnf *ebnf, term language, enum spelling spelling) {
    const int32_t key[] = {'A', language, spelling};
    rule start;
    if (!ebnf_share(ebnf, key, sizeof key, &start)) return start;
    struct automaton automaton;
    if (explore(&ebnf->terms, language, MAX_STATES, &automaton))
        write_states(ebnf, &automaton, spelling, start);
    else
        ebnf->failed = true;
    automaton_free(&automaton);
    return start;
}
