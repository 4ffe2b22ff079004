#include "cli/record.h"

#include <stdio.h>

bool is_among(const char *key, const char *const *keys) {
    for (; *keys; keys++)
        if (strcmp(key, *keys) == 0) return true;
    return false;
}

json_t *member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static idem_status refuse_none(const char *const *keys, idem_error *err) {
    char list[128] = "";
    for (size_t i = 0, size = 0; keys[i] && size < sizeof list; i++) {
        const char *separator = keys[i + 1] ? ", " : " or ";
        size += (size_t)snprintf(list + size, sizeof list - size, "%s\"%s\"", i ? separator : "", keys[i]);
    }
    return FAIL(err, IDEM_ERR_FORMAT, "found no %s field", list);
}

idem_status record_choose(const struct record *record, const char *const *keys, const char **key,
                          idem_error *err) {
    if (json_is_object(json_array_get(record->json, 0)))
        return FAIL(err, IDEM_ERR_FORMAT,
                    "found an array of objects: put each on a line of its own, as `jq -c '.[]'` does");
    *key = NULL;
    for (const char *const *next = keys; *next; next++) {
        if (!record_field(record, *next)) continue;
        if (*key)
            return FAIL(err, IDEM_ERR_FORMAT, "found both \"%s\" and \"%s\": give one of them", *key, *next);
        *key = *next;
    }
    return *key ? IDEM_OK : refuse_none(keys, err);
}

/* ---- Single values ---- */

static bool is_int(const json_t *value, int32_t min) {
    double number = json_number_value(value);
    return json_is_number(value) && number >= min && number <= INT32_MAX && number == (int32_t)number;
}

idem_status record_read_bool(const struct record *record, const char *key, bool *value, idem_error *err) {
    const json_t *field = record_field(record, key);
    if (field && !json_is_boolean(field))
        return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be true or false", key);
    if (field) *value = json_is_true(field);
    return IDEM_OK;
}

idem_status record_read_int(const struct record *record, const char *key, int32_t min, int32_t *value,
                            idem_error *err) {
    const json_t *field = record_field(record, key);
    if (field && !is_int(field, min))
        return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be a whole number from %d to %d", key, min, INT32_MAX);
    if (field) *value = (int32_t)json_number_value(field);
    return IDEM_OK;
}

idem_status record_read_float(const struct record *record, const char *key, double min, double max,
                              float *value, idem_error *err) {
    const json_t *field = record_field(record, key);
    double number = json_number_value(field);
    if (field && !(json_is_number(field) && number >= min && number <= max))
        return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be a number from %g to %g", key, min, max);
    if (field) *value = (float)number;
    return IDEM_OK;
}

idem_status check_string(const json_t *value, const char *name, idem_error *err) {
    if (!json_is_string(value)) return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be a string", name);
    if (strlen(json_string_value(value)) < json_string_length(value))
        return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" has a NUL, so it is not text", name);
    return IDEM_OK;
}

idem_status record_read_string(const struct record *record, const char *key, const char **value,
                               idem_error *err) {
    const json_t *field = record_field(record, key);
    if (!field) return IDEM_OK;
    TRY(check_string(field, key, err));
    *value = json_string_value(field);
    return IDEM_OK;
}

/* ---- Tokens ---- */

idem_status append_ids(const json_t *array, const char *name, const idem_model *model, struct buffer *ids,
                       idem_error *err) {
    if (!json_is_array(array))
        return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be an array of token ids", name);
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        if (!is_int(item, INT32_MIN))
            return FAIL(err, IDEM_ERR_FORMAT, "%s[%zu] is not a token id: it must be a whole number below %d",
                        name, i, idem_model_describe(model)->n_vocab);
        int32_t id = (int32_t)json_number_value(item);
        buffer_append(ids, &id, sizeof id);
    }
    return ids->failed ? FAIL_NO_MEMORY(err, "the record") : IDEM_OK;
}

idem_status record_read_ids(const struct record *record, const char *key, const idem_model *model,
                            struct buffer *ids, idem_error *err) {
    return append_ids(record_field(record, key), key, model, ids, err);
}

idem_status record_read_text(const struct record *record, const char *key, const idem_model *model,
                             idem_tags tags, struct buffer *ids, idem_error *err) {
    const json_t *text = record_field(record, key);
    if (!json_is_string(text)) return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be a string", key);
    const idem_text_piece piece = {json_string_value(text), json_string_length(text), tags};
    int32_t *tokens;
    size_t n_tokens;
    TRY(idem_tokenize_pieces(model, &piece, 1, &tokens, &n_tokens, err));
    buffer_append(ids, tokens, n_tokens * sizeof *tokens);
    idem_free(tokens);
    return ids->failed ? FAIL_NO_MEMORY(err, "the record") : IDEM_OK;
}
