/* Parsing the JSON that programs write, where Jansson alone would refuse it. */
#ifndef IDEM_BASE_JSON_EXACT_H
#define IDEM_BASE_JSON_EXACT_H

#include <jansson.h>

#include "base/view.h"

/* As json_loadb, and besides:
 * - An escape of half a surrogate pair is U+FFFD, and so is a NUL in a key. Values may hold NULs.
 * - A number that neither an int64_t nor a double holds is the nearest real, and its spelling is noted in
 *   *spellings. So are Python's NaN and Infinity, as the largest real.
 * *spellings starts as NULL, may serve several texts, and is released with json_decref. */
json_t *json_read_exact(struct view text, size_t flags, json_t **spellings, json_error_t *error);
/* NULL unless the number is one of those. The spellings may be NULL. */
const char *json_spelling(const json_t *spellings, const json_t *number);

#endif
