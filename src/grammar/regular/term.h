/* Regular languages over code points, with intersection and complement, and their Brzozowski derivatives: the
 * derivative of a language by a character is what may follow that character. Equal terms have equal numbers,
 * so the derivatives of a term are the states of a deterministic automaton. */
#ifndef IDEM_GRAMMAR_REGULAR_TERM_H
#define IDEM_GRAMMAR_REGULAR_TERM_H

#include "base/buffer.h"
#include "base/view.h"
#include "grammar/intern.h"

typedef int32_t term;

enum {
    TERM_NOTHING,   /* no text at all */
    TERM_EMPTY,     /* the empty text */
    TERM_CHARACTER, /* any one character */
    TERM_ANYTHING
};

enum { LAST_CODE_POINT = 0x10FFFF, UNBOUNDED = INT32_MAX };

struct range {
    int32_t first, last;
};

struct terms {
    struct intern_table nodes, derivatives;
    struct intern_table patterns; /* from the text of a schema's pattern to its term */
    int depth;
    size_t n_steps;
    bool failed; /* a limit was reached, and terms made since then mean nothing */
};

void terms_open(struct terms *terms);
void terms_close(struct terms *terms);
/* Counts a recursive call against the limits on depth and work. Unless this returns false, leave it again. */
bool terms_enter(struct terms *terms);
void terms_leave(struct terms *terms);

/* Sorts and merges a buffer of struct range. */
void ranges_normalize(struct buffer *ranges);
void ranges_add(struct buffer *ranges, int32_t first, int32_t last);
/* Adds what is not in `ranges`, which are normalized. */
void ranges_add_complement(struct buffer *out, const struct buffer *ranges);

term term_set(struct terms *terms, struct buffer *ranges); /* one character of these; it normalizes them */
term term_range(struct terms *terms, int32_t first, int32_t last);
term term_text(struct terms *terms, struct view text); /* UTF-8 */
term term_then(struct terms *terms, term first, term second);
term term_or(struct terms *terms, term a, term b);
term term_and(struct terms *terms, term a, term b);
term term_not(struct terms *terms, term a);
term term_repeat(struct terms *terms, term a, int32_t min, int32_t max);
/* Any text whose decimal digits, read as one number, are a multiple of `divisor`. */
term term_multiple(struct terms *terms, int32_t divisor);

bool term_takes_empty(const struct terms *terms, term a);
term term_derive(struct terms *terms, term a, int32_t character);
bool term_matches(struct terms *terms, term a, struct view text);

/* Splits the code points into classes, within each of which all have the same derivatives in `a` and in its
 * derivatives. Fills `spans`, in rising order, and returns the number of classes. */
struct class_span {
    struct range range;
    int32_t class; /* numbered in the order of their first spans */
};
int32_t term_classes(struct terms *terms, term a, struct buffer *spans);

#endif
