/* A template's strings: valid UTF-8 in which every byte carries a mark of where it came from. The template's
 * own bytes have mark 0, and every operation passes the other marks on. */
#ifndef IDEM_TEXT_JINJA_TEXT_H
#define IDEM_TEXT_JINJA_TEXT_H

#include "text/jinja/run.h"
#include "text/tokenizer/unicode.h"

struct text {
    struct view view;
    struct text_store *store; /* NULL for bytes that outlive the run and have no marks */
};

static inline struct text text_of(const char *bytes) { return (struct text){view_of(bytes), NULL}; }

static inline struct text text_slice(struct text text, size_t start, size_t end) {
    return (struct text){view_slice(text.view, start, end), text.store};
}

static inline struct text text_rest(struct text text, size_t start) {
    return text_slice(text, start, text.view.size);
}

/* For "%.*s". */
#define TEXT_EXCERPT(text, most_bytes) (int)MIN((text).view.size, most_bytes), (text).view.data

struct text text_copy(struct run *run, struct view bytes, uint8_t mark);
uint8_t text_mark(struct text text, size_t at);

/* Appending never changes another text, and building one from n bytes takes O(n). */
void text_append(struct run *run, struct text *text, struct text more);
void text_append_marked(struct run *run, struct text *text, struct view bytes, uint8_t mark);
void text_append_own(struct run *run, struct text *text, const char *bytes); /* with mark 0 */
void text_append_code(struct run *run, struct text *text, int32_t code, uint8_t mark);

/* The offset of the first `needle` from `start` on, or SIZE_MAX. */
size_t text_find(struct run *run, struct text text, size_t start, struct view needle);
size_t text_count_codes(struct run *run, struct text text);

bool is_python_space(int32_t code);
enum text_side { SIDE_START = 1, SIDE_END = 2, SIDE_BOTH = 3 };
/* Strips the characters in `set`, or white space if that is NULL. */
struct text text_strip(struct run *run, struct text text, enum text_side side, const struct view *set);

enum text_case { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZED };
struct text text_change_case(struct run *run, struct text text, enum text_case wanted);
/* A negative count replaces all. */
struct text text_replace(struct run *run, struct text text, struct view old, struct text with, int64_t count);

#endif
