#include "base/json/python.h"

#include <stdlib.h>
#include <string.h>

#include "base/json/exact.h"
#include "base/json/writer.h"

void python_json_escape(struct buffer *out, const char *bytes, size_t n_bytes) {
    json_append_escaped(out, (struct view){bytes, n_bytes}, JSON_PYTHON);
}

static void append_string(struct buffer *out, const char *bytes, size_t n_bytes) {
    buffer_append_text(out, "\"");
    python_json_escape(out, bytes, n_bytes);
    buffer_append_text(out, "\"");
}

/* UTF-8 sorts by bytes as its characters do by code. */
static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void append_object(struct buffer *out, json_t *object, const json_t *spellings, enum key_order order) {
    const char **keys = malloc((json_object_size(object) + 1) * sizeof *keys);
    if (!keys) {
        out->failed = true;
        return;
    }
    size_t n_keys = 0;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        keys[n_keys++] = json_object_iter_key(at);
    if (order == KEYS_SORTED) qsort(keys, n_keys, sizeof *keys, compare_keys);
    buffer_append_text(out, "{");
    for (size_t i = 0; i < n_keys; i++) {
        if (i) buffer_append_text(out, ", ");
        append_string(out, keys[i], strlen(keys[i]));
        buffer_append_text(out, ": ");
        python_json_append_exact(out, json_object_get(object, keys[i]), spellings, order);
    }
    buffer_append_text(out, "}");
    free(keys);
}

static void append_array(struct buffer *out, json_t *array, const json_t *spellings, enum key_order order) {
    buffer_append_text(out, "[");
    for (size_t i = 0; i < json_array_size(array); i++) {
        if (i) buffer_append_text(out, ", ");
        python_json_append_exact(out, json_array_get(array, i), spellings, order);
    }
    buffer_append_text(out, "]");
}

void python_json_append_exact(struct buffer *out, json_t *value, const json_t *spellings,
                              enum key_order order) {
    const char *spelling = json_is_real(value) ? json_spelling(spellings, value) : NULL;
    if (spelling) {
        buffer_append_text(out, spelling);
        return;
    }
    switch (json_typeof(value)) {
    case JSON_OBJECT: append_object(out, value, spellings, order); break;
    case JSON_ARRAY: append_array(out, value, spellings, order); break;
    case JSON_STRING: append_string(out, json_string_value(value), json_string_length(value)); break;
    case JSON_INTEGER: buffer_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value)); break;
    case JSON_REAL: json_append_double(out, json_real_value(value)); break;
    case JSON_TRUE: buffer_append_text(out, "true"); break;
    case JSON_FALSE: buffer_append_text(out, "false"); break;
    case JSON_NULL: buffer_append_text(out, "null"); break;
    }
}

void python_json_append(struct buffer *out, json_t *value, enum key_order order) {
    python_json_append_exact(out, value, NULL, order);
}

void python_json_append_text(struct buffer *out, json_t *value, enum key_order order) {
    if (json_is_string(value))
        buffer_append(out, json_string_value(value), json_string_length(value));
    else
        python_json_append(out, value, order);
}
