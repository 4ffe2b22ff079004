/* JSON as Python's json.dumps(value, ensure_ascii=False) spells it, which is the spelling that models were
 * trained on. */
#ifndef IDEM_BASE_JSON_PYTHON_H
#define IDEM_BASE_JSON_PYTHON_H

#include <jansson.h>

#include "base/buffer.h"

enum key_order { KEYS_AS_GIVEN, KEYS_SORTED };

void python_json_append(struct buffer *out, json_t *value, enum key_order order);
/* The same, with the digits that json_read_exact noted. */
void python_json_append_exact(struct buffer *out, json_t *value, const json_t *spellings,
                              enum key_order order);
/* The same, except that a string is appended as it is. */
void python_json_append_text(struct buffer *out, json_t *value, enum key_order order);
/* What stands between the quotes of a string. The bytes may start or end inside a character. */
void python_json_escape(struct buffer *out, const char *bytes, size_t n_bytes);

#endif
