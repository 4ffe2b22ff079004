/* Reading what a model meant as JSON. */
#ifndef IDEM_TEXT_CHAT_NEAR_JSON_H
#define IDEM_TEXT_CHAT_NEAR_JSON_H

#include <jansson.h>

#include "base/view.h"

/* A client sends a call back inside its next request, whose own nesting is limited to 64. */
enum { NEAR_JSON_MAX_DEPTH = 48 };

/* Takes JSON, and also: Python's quotes, literals and tuples; keys without quotes; comments; a comma too
 * many, or a line end in its place; raw control characters and stray backslashes in strings; numbers such as
 * +1, .5 and 007; closing brackets that are missing or doubled at the end; and a Markdown fence around it
 * all. NULL if it is none of these. The spellings are as for json_read_exact. */
json_t *near_json_read(struct view text, json_t **spellings);

#endif
