/* Values as text, spelled as Python's str and json.dumps spell them. */
#ifndef IDEM_TEXT_JINJA_PRINT_H
#define IDEM_TEXT_JINJA_PRINT_H

#include "text/jinja/value.h"

struct text value_to_text(struct run *run, struct value value);

struct json_style {
    bool ascii_only, sorts_keys, indents;
    struct text indent, comma, colon;
};

struct text value_to_json(struct run *run, struct value value, const struct json_style *style);
struct text text_escape_html(struct run *run, struct text text);

#endif
