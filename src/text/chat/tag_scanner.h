/* Recognizing the tags of a reply whose end may not have come yet. Each call looks at a bounded number of
 * bytes, so asking again after every token is cheap, and more text never changes an answer but "wait". */
#ifndef IDEM_TEXT_CHAT_TAG_SCANNER_H
#define IDEM_TEXT_CHAT_TAG_SCANNER_H

#include <jansson.h>

#include "base/view.h"

enum match { MATCH_NO, MATCH_WAIT, MATCH_YES };

struct scanner {
    struct view text;
    bool ended;
    const json_t *schemas; /* by the names of the tools */
    const char *key;       /* of the argument that is open, which a model may use to close it; or "" */
};

/* Most have the spellings of other formats, and slips, besides the one shown. */
enum tag_kind {
    TAG_NONE,
    TAG_WAIT,
    TAG_REPLY_END, /* nothing follows, or only a tag that is cut off, which is then the name */
    TAG_THINK,
    TAG_THINK_END,
    TAG_CALL, /* <tool_call> */
    TAG_CALL_END,
    TAG_FUNCTION, /* <function=NAME> */
    TAG_FUNCTION_END,
    TAG_PARAMETER, /* <parameter=NAME> */
    TAG_PARAMETER_END,
    TAG_ODD_PARAMETER_END, /* such as </param> or </NAME> */
    TAG_BRACE              /* the start of a JSON object; the tag ends before it */
};

struct tag {
    enum tag_kind kind;
    size_t start, end;
    struct view name;
};

static inline bool is_closing_tag(struct tag tag) {
    return tag.kind == TAG_CALL_END || tag.kind == TAG_FUNCTION_END || tag.kind == TAG_PARAMETER_END ||
           tag.kind == TAG_ODD_PARAMETER_END;
}

struct tag scan_tag(const struct scanner *scanner, size_t at);
struct tag scan_next_tag(const struct scanner *scanner, size_t at); /* after a little white space, if any */

/* The start of a call, up to its arguments. */
struct opening {
    enum match match;
    size_t end;
    struct view name; /* empty if it is in the JSON */
    bool is_json;
};

/* Without its <tool_call>, a <function=NAME> opens a call only if `may_be_bare` and there is such a tool. */
struct opening scan_opening(const struct scanner *scanner, size_t at, bool may_be_bare);
/* Does a call go on properly after an argument that ends here? */
enum match scan_sequel(const struct scanner *scanner, size_t at);
/* After a </function> that ends here, do only the tags between two calls lead to a defined tool's name? */
enum match scan_next_call(const struct scanner *scanner, size_t at);

#endif
