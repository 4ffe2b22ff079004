/* Does a value satisfy a schema? This picks the values of an `enum` that the keywords beside it allow, and it
 * checks each finished reply, for what a grammar cannot promise: `uniqueItems`, that just one branch of a
 * `oneOf` holds, and very large maxima. A `format` is an annotation here. */
#ifndef IDEM_GRAMMAR_SCHEMA_VALIDATE_H
#define IDEM_GRAMMAR_SCHEMA_VALIDATE_H

#include "grammar/schema/keywords.h"

struct validator {
    struct terms *terms;
    json_t *root;                  /* that references point into */
    const json_t *source, *listed; /* an `enum` and a value from it, which saves a search; or NULL */
};

/* Returns NULL, or the keyword that is broken. If the work is too much, terms->failed is set. */
const char *schema_find_violation(const struct validator *validator, json_t *schema, json_t *value);
/* As JSON Schema compares them: 1 equals 1.0. */
bool values_are_equal(struct terms *terms, json_t *a, json_t *b);

#endif
