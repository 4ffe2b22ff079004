/* Matching the tags of a reply whose end has not come yet. Once a step fails or runs out of text, the later
 * ones do nothing. Each looks at a bounded number of bytes, so asking again after every token is cheap. */
#ifndef IDEM_TEXT_CHAT_TAG_SCANNER_H
#define IDEM_TEXT_CHAT_TAG_SCANNER_H

#include "text/tokenizer/unicode.h"

enum match { MATCH_NO, MATCH_MAYBE /* with more text */, MATCH_YES };

struct scanner {
    struct view text;
    size_t at;
    enum match match;
};

static inline struct scanner scanner_of(struct view text) { return (struct scanner){text, 0, MATCH_YES}; }

void scan_text(struct scanner *scanner, const char *text);
void scan_newline(struct scanner *scanner); /* one, if it is there */
void scan_gap(struct scanner *scanner);     /* a little white space, if there is any */
/* A gap and a tag such as <function=NAME>, given as "<function=". Returns the name. */
struct view scan_named_tag(struct scanner *scanner, const char *start);
/* What follows a call's name or one of its values: the next argument's tag, whose key it returns, or the end
 * of the call, for which the key is empty. */
struct view scan_next_key(struct scanner *scanner);

#endif
