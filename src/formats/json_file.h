/* JSON files that hold one object, as a model's configuration files do. */
#ifndef IDEM_FORMATS_JSON_FILE_H
#define IDEM_FORMATS_JSON_FILE_H

#include "base/error.h"

#include <jansson.h>

/* As text_file_read and json_read: every number is a real, and NaN is an empty list. A string value may hold
 * NUL. Release *out with json_decref. */
idem_status json_file_read(const char *path, json_t **out, idem_error *err);

/* Is `value` a whole number from `low` to `high` (both within 2^53)? If so, stores it. Accepts NULL. */
bool json_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *out);

#endif
