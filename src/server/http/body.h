/* Reading a JSON object, and its fields. Every failure names the field. */
#ifndef IDEM_SERVER_HTTP_BODY_H
#define IDEM_SERVER_HTTP_BODY_H

#include <jansson.h>

#include "base/error.h"

/* Checks the limits on nesting and values, and estimates the memory for the text, without parsing it. */
idem_status body_measure(const char *source, const char *text, size_t n_bytes, size_t *cost, idem_error *err);
/* As json_read_exact, for an object. `source` starts the messages. Release *out with json_decref. */
idem_status body_parse(const char *source, const char *text, size_t n_bytes, json_t **out, json_t **spellings,
                       idem_error *err);

struct fields {
    json_t *object;     /* may be NULL */
    const char *prefix; /* of its keys in messages, as "messages[2]." */
    idem_error *err;
};

json_t *field_get(const struct fields *fields, const char *key); /* NULL if it is absent or null */
/* Fails with "'KEY' must be WANTED". */
static inline idem_status field_refuse(const struct fields *fields, const char *key, const char *wanted) {
    return FAIL(fields->err, IDEM_ERR_ARGUMENT, "'%s%s' must be %s", fields->prefix, key, wanted);
}

/* These leave *out as it was if the field is absent or null. */
idem_status field_bool(const struct fields *fields, const char *key, bool *out);
idem_status field_int(const struct fields *fields, const char *key, int64_t low, int64_t high, int64_t *out);
idem_status field_float(const struct fields *fields, const char *key, double low, double high, float *out);
idem_status field_text(const struct fields *fields, const char *key, const char **out); /* refuses NUL */
idem_status field_object(const struct fields *fields, const char *key, json_t **out);
idem_status field_needed_text(const struct fields *fields, const char *key, const char **out);
bool field_is(const struct fields *fields, const char *key, const char *text);
/* Fails with "'type' is 'X', which is not supported: INSTEAD". */
static inline idem_status field_refuse_type(const struct fields *fields, const char *instead) {
    const char *type;
    TRY(field_needed_text(fields, "type", &type));
    return FAIL(fields->err, IDEM_ERR_UNSUPPORTED, "'%stype' is '%.40s', which is not supported: %s",
                fields->prefix, type, instead);
}

/* The fields of an object inside another. It points into itself, so do not copy it. */
struct inner_fields {
    struct fields fields;
    char prefix[120];
};

idem_status field_inner(const struct fields *fields, const char *key,
                        struct inner_fields *out);                                     /* may be absent */
idem_status field_list(const struct fields *fields, const char *key, size_t *n_items); /* 0 if it is absent */
idem_status field_item(const struct fields *fields, const char *key, size_t index, struct inner_fields *out);

/* Reads a list of token ids, named `name` in messages. Free *ids, after a failure too. */
idem_status read_token_ids(const json_t *list, const char *name, int32_t n_vocab, int32_t **ids,
                           idem_error *err);

/* A field of other servers that would change the reply. Ignoring it would mislead. */
struct unsupported_field {
    const char *key;
    const char *harmless; /* a JSON list of values that ask for nothing, besides false, 0 and empty ones */
};

idem_status fields_refuse_unsupported(const struct fields *fields, const struct unsupported_field *list,
                                      size_t n_fields);

#endif
