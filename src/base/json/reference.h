/* The `$ref` of JSON Schema, within one schema. Nothing outside it is ever fetched. */
#ifndef IDEM_BASE_JSON_REFERENCE_H
#define IDEM_BASE_JSON_REFERENCE_H

#include <jansson.h>

/* The part of `root` that the schema's `$ref` points to, as "#/$defs/Name" does; NULL if there is none. */
json_t *schema_referent(json_t *root, const json_t *schema);

#endif
