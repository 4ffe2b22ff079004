/* The schemas that one value must satisfy together, with `$ref` and `allOf` followed. */
#ifndef IDEM_GRAMMAR_SCHEMA_CONJUNCTION_H
#define IDEM_GRAMMAR_SCHEMA_CONJUNCTION_H

#include "grammar/schema/keywords.h"

enum { MAX_MEMBERS = 48 };

/* Zero it but for the root. With no members it allows everything. */
struct conjunction {
    json_t *root; /* that references point into */
    size_t n_members;
    json_t *members[MAX_MEMBERS]; /* objects */
    bool allows_nothing;
    bool is_too_long;
};

void conjunction_add(struct conjunction *all, json_t *schema); /* NULL allows everything */
/* The first member's value for the keyword, or NULL. */
json_t *conjunction_get(const struct conjunction *all, const char *keyword);
/* The first `anyOf` or `oneOf` that has none of its branches among the members, or NULL. */
json_t *conjunction_open_choice(const struct conjunction *all);
/* If no member has a `type`, those that their keywords speak of, or else all. */
unsigned conjunction_types(const struct conjunction *all);

struct bounds {
    int32_t min, max;
};
struct bounds conjunction_bounds(const struct conjunction *all, const char *min_keyword,
                                 const char *max_keyword);

#endif
