#include "model/load/config_fields.h"

const json_t *config_get(const struct config_fields *fields, const char *key) {
    const json_t *value = json_object_get(fields->object, key);
    return json_is_null(value) ? NULL : value;
}

idem_status config_refuse_kind(const struct config_fields *fields, const char *key, const char *kind) {
    return FAIL(fields->err, IDEM_ERR_FORMAT, "%s: '%s' must be %s", fields->path, key, kind);
}

idem_status config_size(const struct config_fields *fields, const char *key, int fallback, int high,
                        int *out) {
    const json_t *value = config_get(fields, key);
    if (!value && fallback == REQUIRED)
        return FAIL(fields->err, IDEM_ERR_FORMAT, "%s: '%s' is missing", fields->path, key);
    int64_t size = fallback;
    if (value && !json_whole_number(value, 1, high, &size))
        return FAIL(fields->err, IDEM_ERR_FORMAT, "%s: '%s' must be a whole number from 1 to %d",
                    fields->path, key, high);
    *out = (int)size;
    return IDEM_OK;
}

idem_status config_number(const struct config_fields *fields, const char *key, double *out) {
    const json_t *value = config_get(fields, key);
    if (value && !json_is_number(value)) return config_refuse_kind(fields, key, "a number");
    if (value) *out = json_number_value(value);
    return IDEM_OK;
}

idem_status config_text(const struct config_fields *fields, const char *key, const char **out) {
    const json_t *value = config_get(fields, key);
    if (value && !json_is_string(value)) return config_refuse_kind(fields, key, "a string");
    if (value) *out = json_string_value(value);
    return IDEM_OK;
}

idem_status config_flag(const struct config_fields *fields, const char *key, bool *out) {
    const json_t *value = config_get(fields, key);
    if (value && !json_is_boolean(value)) return config_refuse_kind(fields, key, "true or false");
    if (value) *out = json_is_true(value);
    return IDEM_OK;
}

idem_status config_object(const struct config_fields *fields, const char *key, struct config_fields *out) {
    const json_t *value = config_get(fields, key);
    if (value && !json_is_object(value)) return config_refuse_kind(fields, key, "an object");
    if (json_object_size(value)) out->object = value;
    return IDEM_OK;
}

idem_status config_refuse_feature(const struct config_fields *fields, const char *key, const char *feature) {
    return FAIL(fields->err, IDEM_ERR_UNSUPPORTED,
                "%s: '%s' asks for %s, which is not supported in this version", fields->path, key, feature);
}

idem_status config_check_fixed(const struct config_fields *fields, const struct fixed_field *fixed,
                               size_t n_fixed) {
    for (size_t i = 0; i < n_fixed; i++) {
        const json_t *value = config_get(fields, fixed[i].key);
        if (!value) continue;
        bool is_scalar = json_is_boolean(value) || json_is_number(value);
        if (!is_scalar || (json_is_true(value) ? 1 : json_number_value(value)) != fixed[i].value)
            return config_refuse_feature(fields, fixed[i].key, fixed[i].feature);
    }
    return IDEM_OK;
}
