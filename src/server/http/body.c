#include "server/http/body.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json/exact.h"
#include "server/limits.h"

idem_status body_measure(const char *source, const char *text, size_t n_bytes, size_t *cost,
                         idem_error *err) {
    size_t n_values = 1;
    int depth = 0;
    bool in_string = false;
    for (size_t at = 0; at < n_bytes; at++) {
        char c = text[at];
        if (in_string) {
            at += c == '\\';
            in_string = c != '"';
        } else if (c == '[' || c == '{') {
            n_values += 4;
            if (++depth > MAX_NESTING)
                return FAIL(err, IDEM_ERR_ARGUMENT, "there are more than %d levels of nesting in %s",
                            MAX_NESTING, source);
        } else {
            depth -= c == ']' || c == '}';
            n_values += c == ',' || c == ':';
            in_string = c == '"';
        }
    }
    if (n_values > MAX_JSON_VALUES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "there are more than %d JSON values in %s; split the request",
                    MAX_JSON_VALUES, source);
    *cost = n_bytes * COST_OF_BODY_BYTE + n_values * COST_OF_JSON_VALUE;
    return IDEM_OK;
}

idem_status body_parse(const char *source, const char *text, size_t n_bytes, json_t **out, json_t **spellings,
                       idem_error *err) {
    *out = NULL;
    if (n_bytes == 0) return FAIL(err, IDEM_ERR_ARGUMENT, "%s is empty; it must be a JSON object", source);
    if (memchr(text, '\0', MIN(n_bytes, 4)))
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s is UTF-16, compressed or binary; it must be JSON in UTF-8",
                    source);
    size_t start = n_bytes >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_error_t problem;
    json_t *root = json_read_exact((struct view){text + start, n_bytes - start},
                                   JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, spellings, &problem);
    if (!root && json_error_code(&problem) == json_error_out_of_memory) return FAIL_NO_MEMORY(err, source);
    if (!root)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s is not valid JSON at line %d, column %d: %s", source,
                    problem.line, problem.column, problem.text);
    if (!json_is_object(root)) {
        json_decref(root);
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s must be a JSON object", source);
    }
    *out = root;
    return IDEM_OK;
}

/* ---- Fields ---- */

json_t *field_get(const struct fields *fields, const char *key) {
    json_t *value = json_object_get(fields->object, key);
    return json_is_null(value) ? NULL : value;
}

idem_status field_bool(const struct fields *fields, const char *key, bool *out) {
    const json_t *value = field_get(fields, key);
    if (value && !json_is_boolean(value)) return field_refuse(fields, key, "true or false");
    if (value) *out = json_is_true(value);
    return IDEM_OK;
}

/* Some languages write 5 as 5.0. Beyond 2^53 such a number may have lost digits. */
static bool read_whole(const json_t *value, int64_t low, int64_t high, int64_t *out) {
    double real = json_real_value(value);
    bool whole =
        json_is_integer(value) || (json_is_real(value) && real == floor(real) && fabs(real) <= 0x1p53);
    if (!whole) return false;
    *out = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
    return *out >= low && *out <= high;
}

idem_status field_int(const struct fields *fields, const char *key, int64_t low, int64_t high, int64_t *out) {
    const json_t *value = field_get(fields, key);
    if (!value || read_whole(value, low, high, out)) return IDEM_OK;
    return FAIL(fields->err, IDEM_ERR_ARGUMENT, "'%s%s' must be a whole number from %" PRId64 " to %" PRId64,
                fields->prefix, key, low, high);
}

idem_status field_float(const struct fields *fields, const char *key, double low, double high, float *out) {
    const json_t *value = field_get(fields, key);
    if (!value) return IDEM_OK;
    if (!json_is_number(value) || json_number_value(value) < low || json_number_value(value) > high)
        return FAIL(fields->err, IDEM_ERR_ARGUMENT, "'%s%s' must be a number from %g to %g", fields->prefix,
                    key, low, high);
    *out = (float)json_number_value(value);
    return IDEM_OK;
}

idem_status field_text(const struct fields *fields, const char *key, const char **out) {
    const json_t *value = field_get(fields, key);
    if (!value) return IDEM_OK;
    if (!json_is_string(value)) return field_refuse(fields, key, "a string");
    if (strlen(json_string_value(value)) < json_string_length(value))
        return field_refuse(fields, key, "free of NUL characters");
    *out = json_string_value(value);
    return IDEM_OK;
}

idem_status field_object(const struct fields *fields, const char *key, json_t **out) {
    json_t *value = field_get(fields, key);
    if (value && !json_is_object(value)) return field_refuse(fields, key, "an object");
    if (value) *out = value;
    return IDEM_OK;
}

idem_status field_needed_text(const struct fields *fields, const char *key, const char **out) {
    *out = "";
    return field_get(fields, key) ? field_text(fields, key, out) : field_refuse(fields, key, "a string");
}

bool field_is(const struct fields *fields, const char *key, const char *text) {
    const json_t *value = field_get(fields, key);
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

idem_status field_inner(const struct fields *fields, const char *key, struct inner_fields *out) {
    snprintf(out->prefix, sizeof out->prefix, "%s%s.", fields->prefix, key);
    out->fields = (struct fields){NULL, out->prefix, fields->err};
    return field_object(fields, key, &out->fields.object);
}

idem_status field_list(const struct fields *fields, const char *key, size_t *n_items) {
    const json_t *value = field_get(fields, key);
    *n_items = json_array_size(value);
    return !value || json_is_array(value) ? IDEM_OK : field_refuse(fields, key, "a list");
}

idem_status field_item(const struct fields *fields, const char *key, size_t index, struct inner_fields *out) {
    snprintf(out->prefix, sizeof out->prefix, "%s%s[%zu].", fields->prefix, key, index);
    out->fields = (struct fields){json_array_get(field_get(fields, key), index), out->prefix, fields->err};
    if (json_is_object(out->fields.object)) return IDEM_OK;
    return FAIL(fields->err, IDEM_ERR_ARGUMENT, "'%s%s[%zu]' must be an object", fields->prefix, key, index);
}

idem_status read_token_ids(const json_t *list, const char *name, int32_t n_vocab, int32_t **ids,
                           idem_error *err) {
    *ids = NULL;
    if (!json_is_array(list)) return FAIL(err, IDEM_ERR_ARGUMENT, "'%s' must be a list of token ids", name);
    *ids = malloc((json_array_size(list) + 1) * sizeof **ids);
    if (!*ids) return FAIL_NO_MEMORY(err, "token ids");
    for (size_t i = 0; i < json_array_size(list); i++) {
        int64_t id;
        if (!read_whole(json_array_get(list, i), 0, n_vocab - 1, &id))
            return FAIL(err, IDEM_ERR_ARGUMENT, "'%s[%zu]' must be a token id from 0 to %d", name, i,
                        n_vocab - 1);
        (*ids)[i] = (int32_t)id;
    }
    return IDEM_OK;
}

static bool is_harmless(const json_t *value, const char *harmless) {
    if (!json_is_true(value) && json_number_value(value) == 0 && !json_string_length(value) &&
        !json_array_size(value) && !json_object_size(value))
        return true;
    json_t *list = harmless ? json_loads(harmless, 0, NULL) : NULL;
    bool found = false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *other = json_array_get(list, i);
        found |= json_is_number(other) ? json_number_value(other) == json_number_value(value)
                                       : json_equal(other, value);
    }
    json_decref(list);
    return found;
}

idem_status fields_refuse_unsupported(const struct fields *fields, const struct unsupported_field *list,
                                      size_t n_fields) {
    for (size_t i = 0; i < n_fields; i++)
        if (!is_harmless(field_get(fields, list[i].key), list[i].harmless))
            return FAIL(fields->err, IDEM_ERR_UNSUPPORTED, "'%s%s' is not supported; leave it out",
                        fields->prefix, list[i].key);
    return IDEM_OK;
}
