/* Following Markdown far enough to tell whether a place in it shows an example: in a fence, between
 * backticks, in an indented block, or in a quotation. */
#ifndef IDEM_TEXT_CHAT_MARKDOWN_H
#define IDEM_TEXT_CHAT_MARKDOWN_H

#include "base/view.h"

/* A zeroed one is at the start of a text. */
struct markdown {
    struct fence {
        char mark; /* '`' or '~' */
        size_t length;
    } fence; /* that is open; its length is 0 if none is */
    struct markdown_line {
        size_t n_columns; /* of white space at its start */
        bool has_ink;     /* anything but white space */
        bool is_quoted;
        bool is_past_margin; /* which is white space and the marks of lists and quotations */
        struct fence run;    /* of marks, that is being read */
        bool run_is_first;   /* past the margin */
        struct fence lead;   /* the first run, if it can be a fence */
        bool has_info;       /* text after that */
        size_t n_ticks;      /* that opened a span of code, which is still open */
    } line;
};

void markdown_read(struct markdown *markdown, struct view text);
/* Of the place after the text so far. */
bool markdown_shows_example(const struct markdown *markdown);
static inline bool markdown_starts_line(const struct markdown *markdown) { return !markdown->line.has_ink; }

#endif
