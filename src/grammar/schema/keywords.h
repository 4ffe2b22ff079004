/* JSON Schema, drafts 4 to 2020-12: which keywords are enforced, and which are refused. Unknown ones are
 * annotations, as the standard says. The rest of this folder takes only schemas that have passed
 * schema_check. */
#ifndef IDEM_GRAMMAR_SCHEMA_KEYWORDS_H
#define IDEM_GRAMMAR_SCHEMA_KEYWORDS_H

#include <jansson.h>

#include "base/error.h"
#include "grammar/regular/term.h"

/* Bits of a set of types. A "number" is both an integer and a fraction. */
enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127
};

/* `name` starts the messages, which give the keyword and its place. */
idem_status schema_check(struct terms *terms, json_t *root, const char *name, idem_error *err);

unsigned schema_types(const json_t *schema);        /* that its `type` allows */
unsigned schema_hinted_types(const json_t *schema); /* that its other keywords speak of */
/* The schema of an array's item; NULL if there is none. */
json_t *schema_of_item(const json_t *schema, size_t index);
size_t schema_count_leading_items(const json_t *schema); /* that have schemas of their own */
/* A keyword such as `maxItems`, clamped to UNBOUNDED. */
int32_t schema_count(const json_t *schema, const char *keyword, int32_t by_default);

static inline struct view json_view(const json_t *string) {
    return (struct view){json_string_value(string), json_string_length(string)};
}

#endif
