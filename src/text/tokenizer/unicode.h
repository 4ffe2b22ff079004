/* UTF-8 and normalization. */
#ifndef IDEM_TEXT_TOKENIZER_UNICODE_H
#define IDEM_TEXT_TOKENIZER_UNICODE_H

#include <string.h>

#include "base/buffer.h"

/* Bytes that someone else owns. They may hold NULs, and need not end in one. */
struct view {
    const char *data;
    size_t size;
};

static inline struct view view_of(const char *text) { return (struct view){text, strlen(text)}; }

static inline struct view view_slice(struct view text, size_t start, size_t end) {
    return (struct view){text.data + start, end - start};
}

static inline bool view_equal(struct view a, struct view b) {
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

/* The offset of the first `needle`, or text.size if there is none. */
static inline size_t view_find(struct view text, const char *needle) {
    const char *found = memmem(text.data, text.size, needle, strlen(needle));
    return found ? (size_t)(found - text.data) : text.size;
}

/* White space as JSON has it. */
static inline bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

enum { UTF8_INVALID = -1, UTF8_INCOMPLETE = -2 };

/* Reads the character at *at, which is inside the text, and steps past it. Where there is none it steps past
 * the longest start of one (at least a byte), which is what one U+FFFD replaces. */
int32_t utf8_next(struct view text, size_t *at);
/* Bytes up to the first that is not part of a whole character. */
size_t utf8_valid_prefix(struct view text);
/* The start of the character that holds byte `at` of valid UTF-8. */
size_t utf8_start(struct view text, size_t at);

/* Appends the NFC form of valid UTF-8. */
void nfc_append(struct buffer *out, struct view text);

#endif
