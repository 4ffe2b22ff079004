#include "grammar/schema/keywords.h"

#include <math.h>
#include <stdio.h>

#include "base/json/reference.h"
#include "grammar/regular/regex.h"
#include "grammar/schema/numbers.h"

enum { MAX_CHAIN = 32, MAX_SUBSCHEMAS = 100 * 1000 };

enum form {
    FORM_REFUSED,
    FORM_VALUE,
    FORM_TYPE,
    FORM_VALUES,
    FORM_NAMES,
    FORM_TEXT,
    FORM_PATTERN,
    FORM_BOOLEAN,
    FORM_COUNT,
    FORM_NUMBER,
    FORM_EXCLUSIVE, /* a number, or as in draft 4 a boolean */
    FORM_DIVISOR,
    FORM_NEVER, /* `not`, of a schema that allows everything */
    FORM_REFERENCE,
    FORM_COMBINATION,
    FORM_SCHEMA,
    FORM_SCHEMAS,
    FORM_ITEMS, /* either of those two */
    FORM_PROPERTIES,
    FORM_PATTERN_PROPERTIES
};

enum { TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION };

static const struct {
    const char *name;
    enum form form;
    unsigned types; /* that it speaks of */
} KEYWORDS[] = {{"type", FORM_TYPE, 0},
                {"enum", FORM_VALUES, 0},
                {"const", FORM_VALUE, 0},
                {"$ref", FORM_REFERENCE, 0},
                {"allOf", FORM_COMBINATION, 0},
                {"anyOf", FORM_COMBINATION, 0},
                {"oneOf", FORM_COMBINATION, 0},
                {"not", FORM_NEVER, 0},
                {"minimum", FORM_NUMBER, TYPE_NUMBER},
                {"maximum", FORM_NUMBER, TYPE_NUMBER},
                {"exclusiveMinimum", FORM_EXCLUSIVE, TYPE_NUMBER},
                {"exclusiveMaximum", FORM_EXCLUSIVE, TYPE_NUMBER},
                {"multipleOf", FORM_DIVISOR, TYPE_NUMBER},
                {"minLength", FORM_COUNT, TYPE_STRING},
                {"maxLength", FORM_COUNT, TYPE_STRING},
                {"pattern", FORM_PATTERN, TYPE_STRING},
                {"format", FORM_TEXT, 0},
                {"items", FORM_ITEMS, TYPE_ARRAY},
                {"prefixItems", FORM_SCHEMAS, TYPE_ARRAY},
                {"additionalItems", FORM_SCHEMA, TYPE_ARRAY},
                {"minItems", FORM_COUNT, TYPE_ARRAY},
                {"maxItems", FORM_COUNT, TYPE_ARRAY},
                {"uniqueItems", FORM_BOOLEAN, TYPE_ARRAY},
                {"properties", FORM_PROPERTIES, TYPE_OBJECT},
                {"patternProperties", FORM_PATTERN_PROPERTIES, TYPE_OBJECT},
                {"additionalProperties", FORM_SCHEMA, TYPE_OBJECT},
                {"propertyNames", FORM_SCHEMA, TYPE_OBJECT},
                {"required", FORM_NAMES, TYPE_OBJECT},
                {"minProperties", FORM_COUNT, TYPE_OBJECT},
                {"maxProperties", FORM_COUNT, TYPE_OBJECT},
                {"if", FORM_REFUSED, 0},
                {"contains", FORM_REFUSED, 0},
                {"dependencies", FORM_REFUSED, 0},
                {"dependentRequired", FORM_REFUSED, 0},
                {"dependentSchemas", FORM_REFUSED, 0},
                {"unevaluatedItems", FORM_REFUSED, 0},
                {"unevaluatedProperties", FORM_REFUSED, 0},
                {"$dynamicRef", FORM_REFUSED, 0},
                {"$recursiveRef", FORM_REFUSED, 0}};

/* ---- Reading keywords ---- */

static unsigned types_of_name(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } NAMES[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(NAMES) && json_is_string(name); i++)
        if (view_equal(json_view(name), view_of(NAMES[i].name))) return NAMES[i].types;
    return 0;
}

unsigned schema_types(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    unsigned types = type ? types_of_name(type) : TYPE_ANY;
    for (size_t i = 0; i < json_array_size(type); i++) types |= types_of_name(json_array_get(type, i));
    return types;
}

unsigned schema_hinted_types(const json_t *schema) {
    unsigned types = 0;
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++)
        if (json_object_get(schema, KEYWORDS[i].name)) types |= KEYWORDS[i].types;
    return types;
}

size_t schema_count_leading_items(const json_t *schema) {
    return MAX(json_array_size(json_object_get(schema, "prefixItems")),
               json_array_size(json_object_get(schema, "items")));
}

json_t *schema_of_item(const json_t *schema, size_t index) {
    json_t *items = json_object_get(schema, "items");
    bool is_tuple = json_is_array(items); /* as before 2020 */
    json_t *own = json_array_get(is_tuple ? items : json_object_get(schema, "prefixItems"), index);
    return own ? own : is_tuple ? json_object_get(schema, "additionalItems") : items;
}

int32_t schema_count(const json_t *schema, const char *keyword, int32_t by_default) {
    const json_t *count = json_object_get(schema, keyword);
    return count ? (int32_t)MIN(json_number_value(count), UNBOUNDED) : by_default;
}

/* ---- Checking ---- */

struct place {
    json_t *schema;
    char path[160]; /* cut short if need be */
};

enum { UNSEEN = -1, BEING_CHECKED, CHECKED };

/* Schemas of the same value are checked by recursion, and those of values within it are queued. So a schema
 * that is met while it is being checked refers to itself without end. */
struct checker {
    struct terms *terms;
    json_t *root;
    const char *name;
    struct intern_table seen;
    struct buffer queue; /* of struct place */
    idem_error *err;
};

static idem_status check_place(struct checker *checker, const struct place *place, int depth);

static idem_status refuse(const struct checker *checker, const struct place *place, const char *keyword,
                          const char *problem) {
    return FAIL(checker->err, IDEM_ERR_ARGUMENT, "%s: '%s' at %s %s", checker->name, keyword, place->path,
                problem);
}

static struct place place_within(const struct place *outer, const char *keyword, const char *name,
                                 json_t *schema) {
    struct place place = {.schema = schema};
    snprintf(place.path, sizeof place.path, "%.90s/%.20s%s%.45s", outer->path, keyword, name ? "/" : "",
             name ? name : "");
    return place;
}

static idem_status enqueue(struct checker *checker, struct place place) {
    if (checker->queue.size / sizeof place == MAX_SUBSCHEMAS)
        return FAIL(checker->err, IDEM_ERR_ARGUMENT, "%s must hold at most %d schemas", checker->name,
                    MAX_SUBSCHEMAS);
    buffer_append(&checker->queue, &place, sizeof place);
    return checker->queue.failed ? FAIL_NO_MEMORY(checker->err, "a schema") : IDEM_OK;
}

static idem_status check_pattern(struct checker *checker, const struct place *place, const char *keyword,
                                 struct view pattern) {
    idem_error cause;
    term language;
    if (regex_read(checker->terms, pattern, REGEX_ANYWHERE, &language, &cause) == IDEM_OK) return IDEM_OK;
    return FAIL(checker->err, cause.status, "%s: '%s' at %s: %s", checker->name, keyword, place->path,
                cause.message);
}

static idem_status check_list(struct checker *checker, const struct place *place, const char *keyword,
                              enum form form, const json_t *list, int depth) {
    if (!json_is_array(list)) return refuse(checker, place, keyword, "must be a list of schemas");
    for (size_t i = 0; i < json_array_size(list); i++) {
        char index[24];
        snprintf(index, sizeof index, "%zu", i);
        struct place inner = place_within(place, keyword, index, json_array_get(list, i));
        TRY(form == FORM_COMBINATION ? check_place(checker, &inner, depth + 1) : enqueue(checker, inner));
    }
    return IDEM_OK;
}

static idem_status check_properties(struct checker *checker, const struct place *place, const char *keyword,
                                    enum form form, json_t *properties) {
    if (!json_is_object(properties)) return refuse(checker, place, keyword, "must be an object");
    const char *name;
    json_t *schema;
    json_object_foreach(properties, name, schema) {
        if (form == FORM_PATTERN_PROPERTIES) TRY(check_pattern(checker, place, keyword, view_of(name)));
        TRY(enqueue(checker, place_within(place, keyword, name, schema)));
    }
    return IDEM_OK;
}

static idem_status check_reference(struct checker *checker, const struct place *place, int depth) {
    struct place target = {.schema = schema_referent(checker->root, place->schema)};
    if (!target.schema)
        return refuse(checker, place, "$ref", "must point into this schema, as \"#/$defs/Name\" does");
    snprintf(target.path, sizeof target.path, "%s",
             json_string_value(json_object_get(place->schema, "$ref")));
    return check_place(checker, &target, depth + 1);
}

/* Is the test true of the value, or of any within it? */
static bool holds(const json_t *value, bool (*test)(const json_t *)) {
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)value, name, member) {
        if (holds(member, test)) return true;
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        if (holds(json_array_get(value, i), test)) return true;
    return test(value);
}

/* Such a number may have been rounded as it was read. */
static bool is_huge(const json_t *value) { return fabs(json_real_value(value)) >= 0x1p63; }

static bool has_reference(const json_t *value) { return json_is_string(json_object_get(value, "$ref")); }

static bool is_type(const json_t *type) {
    for (size_t i = 0; i < json_array_size(type); i++)
        if (!types_of_name(json_array_get(type, i))) return false;
    return json_is_array(type) || types_of_name(type);
}

static bool is_list_of_names(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        struct view name = json_view(json_array_get(list, i));
        if (!name.data || strlen(name.data) != name.size) return false;
    }
    return json_is_array(list);
}

/* NULL if the value has this form. */
static const char *find_problem(enum form form, const json_t *value) {
    double number = json_number_value(value);
    struct divisor divisor;
    switch (form) {
    case FORM_REFUSED: return "is not supported";
    case FORM_NEVER:
        return json_is_true(value) || (json_is_object(value) && !json_object_size(value))
                   ? NULL
                   : "is not supported";
    case FORM_TYPE:
        return is_type(value)
                   ? NULL
                   : "must be null, boolean, integer, number, string, array, object, or a list of those";
    case FORM_VALUES: return json_is_array(value) ? find_problem(FORM_VALUE, value) : "must be a list";
    case FORM_VALUE: return holds(value, is_huge) ? "must hold no number beyond 64 bits" : NULL;
    case FORM_NAMES: return is_list_of_names(value) ? NULL : "must be a list of names";
    case FORM_TEXT:
    case FORM_PATTERN: return json_is_string(value) ? NULL : "must be a string";
    case FORM_BOOLEAN: return json_is_boolean(value) ? NULL : "must be true or false";
    case FORM_COUNT:
        return json_is_number(value) && number >= 0 && number == floor(number) ? NULL : "must be a count";
    case FORM_NUMBER: return json_is_number(value) ? NULL : "must be a number";
    case FORM_EXCLUSIVE: return json_is_number(value) || json_is_boolean(value) ? NULL : "must be a number";
    case FORM_DIVISOR:
        return divisor_read(value, &divisor)
                   ? NULL
                   : "must be a number from 1e-9 to 1e9, with at most 3 significant digits";
    default: return NULL;
    }
}

static idem_status check_keyword(struct checker *checker, const struct place *place, const char *keyword,
                                 enum form form, json_t *value, int depth) {
    const char *problem = find_problem(form, value);
    if (problem) return refuse(checker, place, keyword, problem);
    if (form == FORM_ITEMS && json_is_array(value) && json_object_get(place->schema, "prefixItems"))
        return refuse(checker, place, keyword, "must be one schema beside 'prefixItems'");
    if (form == FORM_ITEMS) form = json_is_array(value) ? FORM_SCHEMAS : FORM_SCHEMA;
    switch (form) {
    case FORM_PATTERN: return check_pattern(checker, place, keyword, json_view(value));
    case FORM_REFERENCE: return check_reference(checker, place, depth);
    case FORM_SCHEMA: return enqueue(checker, place_within(place, keyword, NULL, value));
    case FORM_SCHEMAS:
    case FORM_COMBINATION: return check_list(checker, place, keyword, form, value, depth);
    case FORM_PROPERTIES:
    case FORM_PATTERN_PROPERTIES: return check_properties(checker, place, keyword, form, value);
    default: return IDEM_OK;
    }
}

static idem_status check_place(struct checker *checker, const struct place *place, int depth) {
    if (json_is_boolean(place->schema)) return IDEM_OK;
    if (!json_is_object(place->schema))
        return FAIL(checker->err, IDEM_ERR_ARGUMENT, "%s: %s must be a schema: an object, true or false",
                    checker->name, place->path);
    const uintptr_t address = (uintptr_t)place->schema;
    int32_t entry = intern(&checker->seen, &address, sizeof address);
    if (entry < 0) return FAIL_NO_MEMORY(checker->err, "a schema");
    if (checker->seen.entries[entry].value == CHECKED) return IDEM_OK;
    if (checker->seen.entries[entry].value == BEING_CHECKED || depth > MAX_CHAIN)
        return FAIL(checker->err, IDEM_ERR_ARGUMENT,
                    "%s: '$ref', 'allOf', 'anyOf' and 'oneOf' lead to %s in a circle, or through more than "
                    "%d schemas",
                    checker->name, place->path, MAX_CHAIN);
    checker->seen.entries[entry].value = BEING_CHECKED;
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++) {
        json_t *value = json_object_get(place->schema, KEYWORDS[i].name);
        if (value) TRY(check_keyword(checker, place, KEYWORDS[i].name, KEYWORDS[i].form, value, depth));
    }
    checker->seen.entries[entry].value = CHECKED;
    return IDEM_OK;
}

/* Under an inner `$id`, a `$ref` starts from that schema and not from the root. */
static bool rebases_a_reference(const json_t *value, const json_t *root) {
    const char *id = json_string_value(json_object_get(value, "$id")), *name;
    if (value != root && id && id[0] != '#') return holds(value, has_reference);
    json_t *member;
    json_object_foreach((json_t *)value, name, member) {
        if (rebases_a_reference(member, root)) return true;
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        if (rebases_a_reference(json_array_get(value, i), root)) return true;
    return false;
}

idem_status schema_check(struct terms *terms, json_t *root, const char *name, idem_error *err) {
    if (rebases_a_reference(root, root))
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: '$ref' under an inner '$id' is not supported", name);
    struct checker checker = {.terms = terms, .root = root, .name = name, .err = err};
    idem_status status = enqueue(&checker, (struct place){root, "#"});
    for (size_t i = 0; status == IDEM_OK && i < checker.queue.size / sizeof(struct place); i++) {
        const struct place place = ((const struct place *)checker.queue.data)[i];
        status = check_place(&checker, &place, 0);
    }
    intern_free(&checker.seen);
    buffer_free(&checker.queue);
    return status;
}
