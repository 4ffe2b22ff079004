/* One JSON record of an input, and reading its fields. A field that is absent leaves its value as it was. */
#ifndef IDEM_CLI_RECORD_H
#define IDEM_CLI_RECORD_H

#include "base/json/reader.h"

/* Its pointers are valid until the next is taken. */
struct record {
    size_t number; /* of the line where it starts, from 1; 0 if there was no record */
    struct view text;
    json_t *json;     /* NULL if the text is not JSON; every number is a real */
    const char *id;   /* its "id" field as JSON, or NULL */
    idem_error error; /* why it is not JSON */
};

bool is_among(const char *key, const char *const *keys); /* the list ends in NULL */

/* NULL if it is absent or null, which tables written as JSON put in the columns that a row lacks. */
json_t *member(const json_t *object, const char *key);
static inline json_t *record_field(const struct record *record, const char *key) {
    return member(record->json, key);
}

/* Finds which of the keys it has, which must be exactly one. */
idem_status record_choose(const struct record *record, const char *const *keys, const char **key,
                          idem_error *err);

idem_status record_read_bool(const struct record *record, const char *key, bool *value, idem_error *err);
idem_status record_read_int(const struct record *record, const char *key, int32_t min, int32_t *value,
                            idem_error *err);
idem_status record_read_float(const struct record *record, const char *key, double min, double max,
                              float *value, idem_error *err);
idem_status record_read_string(const struct record *record, const char *key, const char **value,
                               idem_error *err);
/* Of any value: fails unless it is a string without a NUL. `name` is for the message. */
idem_status check_string(const json_t *value, const char *name, idem_error *err);

/* These append to a buffer of int32_t. The field must be there. */
idem_status record_read_ids(const struct record *record, const char *key, const idem_model *model,
                            struct buffer *ids, idem_error *err);
idem_status record_read_text(const struct record *record, const char *key, const idem_model *model,
                             idem_tags tags, struct buffer *ids, idem_error *err);
idem_status append_ids(const json_t *array, const char *name, const idem_model *model, struct buffer *ids,
                       idem_error *err);
static inline size_t count_ids(const struct buffer *ids) { return ids->size / sizeof(int32_t); }

#endif
