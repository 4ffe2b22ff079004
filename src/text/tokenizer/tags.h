/* Finding added tokens, such as <|im_start|>, in text. */
#ifndef IDEM_TEXT_TOKENIZER_TAGS_H
#define IDEM_TEXT_TOKENIZER_TAGS_H

#include "base/error.h"
#include "text/tokenizer/unicode.h"

/* Bounds the work for each byte of text. */
#define MAX_TAG_BYTES 256

/* A tag becomes its token only where the marks of all its bytes allow it. */
struct marked_text {
    struct view bytes;
    const uint8_t *marks; /* the idem_tags of each byte; NULL allows all */
};

static inline struct marked_text marked_slice(struct marked_text text, size_t start, size_t end) {
    return (struct marked_text){view_slice(text.bytes, start, end), text.marks ? text.marks + start : NULL};
}

/* A trie. A zeroed one is empty. Adding never reports failure: test `nodes.failed`, and free `nodes`. */
struct tag_set {
    uint32_t roots[256]; /* by first byte; links count from 1, and 0 is none */
    struct buffer nodes; /* struct tag_node */
};

struct tag_match {
    size_t start, end; /* both the size of the text if there is no tag in it */
    int32_t id;
};

void tag_set_add(struct tag_set *tags, struct view text, int32_t id,
                 bool is_control); /* `text` is not empty */
/* The leftmost tag, and the longest of those that start there. */
struct tag_match tag_set_find(const struct tag_set *tags, struct marked_text text);

#endif
