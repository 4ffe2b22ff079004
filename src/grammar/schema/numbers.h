/* The numbers that schemas allow, as regular languages of their decimal spellings. */
#ifndef IDEM_GRAMMAR_SCHEMA_NUMBERS_H
#define IDEM_GRAMMAR_SCHEMA_NUMBERS_H

#include "grammar/schema/conjunction.h"

/* A `multipleOf`: significand * 10^exponent. The significand does not end in 0. */
struct divisor {
    int32_t significand;
    int exponent;
};

bool divisor_read(const json_t *number, struct divisor *out); /* false if its automaton would be too large */

/* Holds every 64-bit integer and every double exactly. */
long double number_value(const json_t *number);
/* Is the value within the schema's bounds? If not, *broken is the keyword. */
bool number_is_within(const json_t *schema, long double value, const char **broken);
/* Integers fit in 64 bits. Other numbers have at most 18 digits before the point and 20 after it. */
term numbers_term(struct terms *terms, const struct conjunction *all, bool only_integers);

#endif
