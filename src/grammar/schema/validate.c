#include "grammar/schema/validate.h"

#include <math.h>

#include "base/json/reference.h"
#include "grammar/regular/regex.h"
#include "grammar/schema/numbers.h"

/* Each check returns NULL, or the keyword that is broken. */
static const char *check(const struct validator *validator, json_t *schema, json_t *value,
                         const char *keyword);

static bool have_equal_members(struct terms *terms, json_t *a, json_t *b) {
    const char *name;
    json_t *member;
    json_object_foreach(a, name, member) {
        if (!values_are_equal(terms, member, json_object_get(b, name))) return false;
    }
    for (size_t i = 0; i < json_array_size(a); i++)
        if (!values_are_equal(terms, json_array_get(a, i), json_array_get(b, i))) return false;
    return json_object_size(a) == json_object_size(b) && json_array_size(a) == json_array_size(b);
}

bool values_are_equal(struct terms *terms, json_t *a, json_t *b) {
    if (!terms_enter(terms)) return false;
    bool are_equal;
    if (json_is_number(a) && json_is_number(b))
        are_equal = number_value(a) == number_value(b);
    else if ((json_is_object(a) && json_is_object(b)) || (json_is_array(a) && json_is_array(b)))
        are_equal = have_equal_members(terms, a, b);
    else
        are_equal = json_equal(a, b);
    terms_leave(terms);
    return are_equal;
}

static unsigned type_of(const json_t *value) {
    if (json_is_number(value))
        return number_value(value) == floorl(number_value(value)) ? TYPE_INTEGER : TYPE_FRACTION;
    if (json_is_string(value)) return TYPE_STRING;
    if (json_is_boolean(value)) return TYPE_BOOLEAN;
    return json_is_array(value) ? TYPE_ARRAY : json_is_object(value) ? TYPE_OBJECT : TYPE_NULL;
}

static const char *check_count(const json_t *schema, size_t count, const char *min_keyword,
                               const char *max_keyword) {
    if (count < (size_t)schema_count(schema, min_keyword, 0)) return min_keyword;
    return count > (size_t)schema_count(schema, max_keyword, UNBOUNDED) ? max_keyword : NULL;
}

static const char *check_number(const json_t *schema, const json_t *value) {
    const char *broken;
    if (!number_is_within(schema, number_value(value), &broken)) return broken;
    const json_t *divisor = json_object_get(schema, "multipleOf");
    if (!divisor) return NULL;
    /* 0.07 is a multiple of 0.01, though their doubles are not. */
    long double quotient = number_value(value) / number_value(divisor);
    return fabsl(quotient - roundl(quotient)) <= fabsl(quotient) * 0x1p-51 ? NULL : "multipleOf";
}

static bool matches(struct terms *terms, struct view pattern, struct view text) {
    return term_matches(terms, regex_term(terms, pattern, REGEX_ANYWHERE), text);
}

static const char *check_string(struct terms *terms, const json_t *schema, struct view text) {
    const json_t *pattern = json_object_get(schema, "pattern");
    if (pattern && !matches(terms, json_view(pattern), text)) return "pattern";
    size_t n_characters = 0;
    for (size_t i = 0; i < text.size; i++) n_characters += (text.data[i] & 0xC0) != 0x80;
    terms->n_steps += text.size / 64;
    return check_count(schema, n_characters, "minLength", "maxLength");
}

static const char *check_array(const struct validator *validator, const json_t *schema, const json_t *array) {
    bool must_differ = json_is_true(json_object_get(schema, "uniqueItems"));
    const char *broken = check_count(schema, json_array_size(array), "minItems", "maxItems");
    for (size_t i = 0; i < json_array_size(array) && !broken && !validator->terms->failed; i++) {
        broken = check(validator, schema_of_item(schema, i), json_array_get(array, i), "items");
        for (size_t j = 0; j < i && must_differ; j++)
            if (values_are_equal(validator->terms, json_array_get(array, i), json_array_get(array, j)))
                return "uniqueItems";
    }
    return broken;
}

static const char *check_member(const struct validator *validator, const json_t *schema, const char *name,
                                json_t *value) {
    json_t *own = json_object_get(json_object_get(schema, "properties"), name), *by_pattern;
    const char *broken = check(validator, own, value, "properties"), *pattern;
    bool is_additional = !own;
    json_object_foreach(json_object_get(schema, "patternProperties"), pattern, by_pattern) {
        if (broken || !matches(validator->terms, view_of(pattern), view_of(name))) continue;
        is_additional = false;
        broken = check(validator, by_pattern, value, "patternProperties");
    }
    if (broken || !is_additional) return broken;
    return check(validator, json_object_get(schema, "additionalProperties"), value, "additionalProperties");
}

static const char *check_object(const struct validator *validator, const json_t *schema, json_t *object) {
    const json_t *required = json_object_get(schema, "required");
    for (size_t i = 0; i < json_array_size(required); i++)
        if (!json_object_get(object, json_string_value(json_array_get(required, i)))) return "required";
    json_t *names = json_object_get(schema, "propertyNames"), *value;
    const char *name;
    json_object_foreach(object, name, value) {
        json_t *key = names ? json_string(name) : NULL;
        bool is_allowed = !names || (key && !check(validator, names, key, "propertyNames"));
        json_decref(key);
        const char *broken = is_allowed ? check_member(validator, schema, name, value) : "propertyNames";
        if (broken) return broken;
    }
    return check_count(schema, json_object_size(object), "minProperties", "maxProperties");
}

static size_t count_satisfied(const struct validator *validator, const json_t *branches, json_t *value,
                              size_t enough) {
    size_t n_satisfied = 0;
    for (size_t i = 0; i < json_array_size(branches) && n_satisfied < enough; i++)
        n_satisfied += !check(validator, json_array_get(branches, i), value, "anyOf");
    return n_satisfied;
}

static const char *check_combinations(const struct validator *validator, const json_t *schema,
                                      json_t *value) {
    const json_t *all = json_object_get(schema, "allOf"), *any = json_object_get(schema, "anyOf");
    const json_t *one = json_object_get(schema, "oneOf");
    const char *broken = check(validator, schema_referent(validator->root, schema), value, "$ref");
    for (size_t i = 0; i < json_array_size(all) && !broken; i++)
        broken = check(validator, json_array_get(all, i), value, "allOf");
    if (broken) return broken;
    if (any && count_satisfied(validator, any, value, 1) == 0) return "anyOf";
    if (one && count_satisfied(validator, one, value, 2) != 1) return "oneOf";
    return json_object_get(schema, "not") ? "not" : NULL;
}

static bool is_listed(struct terms *terms, const json_t *list, json_t *value) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (values_are_equal(terms, json_array_get(list, i), value)) return true;
    return false;
}

static const char *check_keywords(const struct validator *validator, const json_t *schema, json_t *value) {
    json_t *only = json_object_get(schema, "const"), *list = json_object_get(schema, "enum");
    if (!(schema_types(schema) & type_of(value))) return "type";
    if (only && !values_are_equal(validator->terms, only, value)) return "const";
    if (list && !(list == validator->source && value == validator->listed) &&
        !is_listed(validator->terms, list, value))
        return "enum";
    const char *broken = NULL;
    if (json_is_number(value)) broken = check_number(schema, value);
    if (json_is_string(value)) broken = check_string(validator->terms, schema, json_view(value));
    if (json_is_array(value)) broken = check_array(validator, schema, value);
    if (json_is_object(value)) broken = check_object(validator, schema, value);
    return broken ? broken : check_combinations(validator, schema, value);
}

/* `keyword` is the one that holds the schema, which may be NULL. */
static const char *check(const struct validator *validator, json_t *schema, json_t *value,
                         const char *keyword) {
    if (!json_is_object(schema)) return json_is_false(schema) ? keyword : NULL;
    if (!terms_enter(validator->terms)) return keyword;
    validator->terms->n_steps += 8; /* looking up the keywords takes about as long as that many derivatives */
    const char *broken = check_keywords(validator, schema, value);
    terms_leave(validator->terms);
    return broken;
}

const char *schema_find_violation(const struct validator *validator, json_t *schema, json_t *value) {
    return check(validator, schema, value, "false");
}
