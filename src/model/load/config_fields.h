/* Reading the fields of a model's JSON files. Every failure names the file and the field. */
#ifndef IDEM_MODEL_LOAD_CONFIG_FIELDS_H
#define IDEM_MODEL_LOAD_CONFIG_FIELDS_H

#include "formats/json_file.h"

enum { REQUIRED = -1 };

struct config_fields {
    const json_t *object; /* may be NULL */
    const char *path;
    idem_error *err;
};

/* A field that changes the computation unless it has the value that idem assumes. False counts as 0. */
struct fixed_field {
    const char *key;
    double value;
    const char *feature;
};

const json_t *config_get(const struct config_fields *fields, const char *key); /* NULL if absent or null */
/* From 1 to `high`. The fallback may be REQUIRED. */
idem_status config_size(const struct config_fields *fields, const char *key, int fallback, int high,
                        int *out);
/* These four leave *out as it was if the field is absent. */
idem_status config_number(const struct config_fields *fields, const char *key, double *out);
idem_status config_text(const struct config_fields *fields, const char *key, const char **out);
idem_status config_flag(const struct config_fields *fields, const char *key, bool *out);
idem_status config_object(const struct config_fields *fields, const char *key, struct config_fields *out);
idem_status config_check_fixed(const struct config_fields *fields, const struct fixed_field *fixed,
                               size_t n_fixed);
/* These two always fail. */
idem_status config_refuse_kind(const struct config_fields *fields, const char *key, const char *kind);
idem_status config_refuse_feature(const struct config_fields *fields, const char *key, const char *feature);

#endif
