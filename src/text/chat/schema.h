/* Typing a tool's arguments. A model writes each as bare text, and only the JSON Schema tells whether 12 is a
 * number or a string. */
#ifndef IDEM_TEXT_CHAT_SCHEMA_H
#define IDEM_TEXT_CHAT_SCHEMA_H

#include <jansson.h>

#include "text/tokenizer/unicode.h"

/* Bits of a set of types. */
enum {
    KIND_STRING = 1,
    KIND_INTEGER = 2,
    KIND_FRACTION = 4,
    KIND_BOOLEAN = 8,
    KIND_NULL = 16,
    KIND_ARRAY = 32,
    KIND_OBJECT = 64,
    KIND_ANY = 127
};

/* The types that a property may have; all of them if the schema, which may be NULL, does not tell. */
unsigned schema_kinds(json_t *schema, const char *key);
bool schema_declares(json_t *schema, const char *key);
/* Appends the JSON that a value's text stands for. Returns false, with nothing appended, if it is a string.
 */
bool schema_write_value(unsigned kinds, struct view text, struct buffer *out);

#endif
