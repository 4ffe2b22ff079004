/* Strings that are borrowed. */
#ifndef IDEM_BASE_VIEW_H
#define IDEM_BASE_VIEW_H

#include <string.h>

#include "base/common.h"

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

static inline bool view_starts_with(struct view text, struct view start) {
    return text.size >= start.size && memcmp(text.data, start.data, start.size) == 0;
}

/* The offset of the first `needle`, or text.size if there is none. */
static inline size_t view_find(struct view text, const char *needle) {
    const char *found = memmem(text.data, text.size, needle, strlen(needle));
    return found ? (size_t)(found - text.data) : text.size;
}

/* White space as JSON has it. */
static inline bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

#endif
