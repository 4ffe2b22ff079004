#include "text/chat/schema.h"

#include <math.h>

#include "base/json/python.h"
#include "base/json/reference.h"
#include "text/chat/near_json.h"

/* References may form loops, or double the work at each level. */
enum { MAX_STEPS = 512 };

static const char *const COMBINERS[] = {"anyOf", "oneOf", "allOf"};

struct walk {
    json_t *root;
    int n_steps;
};

static bool take_step(struct walk *walk) { return walk->n_steps++ < MAX_STEPS; }

static struct view view_of_json(const json_t *string) {
    return (struct view){json_is_string(string) ? json_string_value(string) : "", json_string_length(string)};
}

static unsigned kind_of_value(const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == floor(json_number_value(value)) ? KIND_INTEGER : KIND_FRACTION;
    if (json_is_string(value)) return KIND_STRING;
    if (json_is_boolean(value)) return KIND_BOOLEAN;
    return json_is_array(value) ? KIND_ARRAY : json_is_object(value) ? KIND_OBJECT : KIND_NULL;
}

static unsigned kinds_of_name(const json_t *name) {
    static const struct {
        const char *name;
        unsigned kinds;
    } NAMES[] = {
        {"string", KIND_STRING},   {"integer", KIND_INTEGER}, {"number", KIND_INTEGER | KIND_FRACTION},
        {"boolean", KIND_BOOLEAN}, {"null", KIND_NULL},       {"array", KIND_ARRAY},
        {"object", KIND_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (view_equal(view_of_json(name), view_of(NAMES[i].name))) return NAMES[i].kinds;
    return 0;
}

static unsigned own_kinds(struct walk *walk, const json_t *schema) {
    const json_t *type = json_object_get(schema, "type"), *values = json_object_get(schema, "enum");
    const json_t *value = json_object_get(schema, "const");
    unsigned kinds = kinds_of_name(type);
    for (size_t i = 0; i < json_array_size(type) && take_step(walk); i++)
        kinds |= kinds_of_name(json_array_get(type, i));
    if (kinds) return kinds;
    for (size_t i = 0; i < json_array_size(values) && take_step(walk); i++)
        kinds |= kind_of_value(json_array_get(values, i));
    return value ? kind_of_value(value) : kinds;
}

/* The types that a schema names for its value or, given a key, for that property of it; 0 if it names none.
 */
static unsigned find_kinds(struct walk *walk, const json_t *schema, const char *key) {
    if (!take_step(walk) || !json_is_object(schema)) return 0;
    const json_t *property = key ? json_object_get(json_object_get(schema, "properties"), key) : NULL;
    if (property) return find_kinds(walk, property, NULL);
    unsigned kinds = key ? 0 : own_kinds(walk, schema);
    if (kinds) return kinds;
    kinds = find_kinds(walk, schema_referent(walk->root, schema), key);
    for (size_t i = 0; i < COUNT_OF(COMBINERS); i++) {
        const json_t *list = json_object_get(schema, COMBINERS[i]);
        for (size_t j = 0; j < json_array_size(list) && walk->n_steps < MAX_STEPS; j++)
            kinds |= find_kinds(walk, json_array_get(list, j), key);
    }
    if (kinds || !key) return kinds;
    /* No pattern is matched here, so any of them may be this key's. */
    json_t *patterns = json_object_get(schema, "patternProperties");
    for (void *at = json_object_iter(patterns); at && walk->n_steps < MAX_STEPS;
         at = json_object_iter_next(patterns, at))
        kinds |= find_kinds(walk, json_object_iter_value(at), NULL);
    return kinds | find_kinds(walk, json_object_get(schema, "additionalProperties"), NULL);
}

unsigned schema_kinds(json_t *schema, const char *key) {
    unsigned kinds = find_kinds(&(struct walk){.root = schema}, schema, key);
    if (kinds == 0) return KIND_ANY;
    return kinds;
}

bool schema_declares(json_t *schema, const char *key) {
    return json_object_get(json_object_get(schema, "properties"), key) ||
           schema_kinds(schema, key) != KIND_ANY;
}

/* ---- Values ---- */

static struct view trim(struct view text) {
    while (text.size && is_blank(text.data[text.size - 1])) text.size--;
    while (text.size && is_blank(text.data[0])) text = view_slice(text, 1, text.size);
    return text;
}

/* Jansson would take a NUL for the end. */
static bool is_strict_json(struct view text) {
    if (memchr(text.data, '\0', text.size)) return false;
    json_t *value =
        json_loadb(text.data, text.size, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    bool is_json = value != NULL;
    json_decref(value);
    return is_json;
}

static bool is_python_literal(struct view text) {
    return view_equal(text, view_of("True")) || view_equal(text, view_of("False")) ||
           view_equal(text, view_of("None"));
}

/* Text that may be a string is one, unless it is plainly something else. Text that may not is read for what
 * was meant, also out of quotes. JSON is passed on as it was written. */
bool schema_write_value(unsigned kinds, struct view text, struct buffer *out) {
    text = trim(text);
    bool is_strict = is_strict_json(text), may_be_string = kinds & KIND_STRING;
    if (may_be_string && !is_strict && !is_python_literal(text)) return false;
    json_t *spellings = NULL;
    json_t *value = near_json_read(text, &spellings);
    json_t *inner =
        json_is_string(value) && !may_be_string ? near_json_read(view_of_json(value), &spellings) : NULL;
    json_t *meant = inner ? inner : value;
    bool fits = meant && (kinds & ~KIND_STRING & kind_of_value(meant));
    bool is_passed_on = value && is_strict && (fits ? !inner : !may_be_string);
    if (is_passed_on)
        buffer_append(out, text.data, text.size);
    else if (fits)
        python_json_append_exact(out, meant, spellings, KEYS_AS_GIVEN);
    json_decref(inner);
    json_decref(value);
    json_decref(spellings);
    return is_passed_on || fits;
}
