#include "grammar/schema/conjunction.h"

#include "base/json/reference.h"

static bool has_member(const struct conjunction *all, const json_t *schema) {
    for (size_t i = 0; i < all->n_members; i++)
        if (all->members[i] == schema) return true;
    return false;
}

void conjunction_add(struct conjunction *all, json_t *schema) {
    all->allows_nothing |= json_is_false(schema) || json_object_get(schema, "not");
    if (!json_is_object(schema) || has_member(all, schema)) return;
    all->is_too_long |= all->n_members == MAX_MEMBERS;
    if (all->is_too_long) return;
    all->members[all->n_members++] = schema;
    conjunction_add(all, schema_referent(all->root, schema));
    const json_t *others = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(others); i++) conjunction_add(all, json_array_get(others, i));
}

json_t *conjunction_get(const struct conjunction *all, const char *keyword) {
    json_t *value = NULL;
    for (size_t i = 0; i < all->n_members && !value; i++) value = json_object_get(all->members[i], keyword);
    return value;
}

static bool is_open(const struct conjunction *all, const json_t *branches) {
    for (size_t i = 0; i < json_array_size(branches); i++)
        if (json_is_true(json_array_get(branches, i)) || has_member(all, json_array_get(branches, i)))
            return false;
    return branches != NULL;
}

json_t *conjunction_open_choice(const struct conjunction *all) {
    for (size_t i = 0; i < all->n_members; i++) {
        json_t *any = json_object_get(all->members[i], "anyOf"),
               *one = json_object_get(all->members[i], "oneOf");
        if (is_open(all, any)) return any;
        if (is_open(all, one)) return one;
    }
    return NULL;
}

unsigned conjunction_types(const struct conjunction *all) {
    unsigned types = TYPE_ANY, hinted = 0;
    for (size_t i = 0; i < all->n_members; i++) types &= schema_types(all->members[i]);
    for (size_t i = 0; i < all->n_members && types == TYPE_ANY; i++)
        hinted |= schema_hinted_types(all->members[i]);
    return hinted ? hinted : types;
}

struct bounds conjunction_bounds(const struct conjunction *all, const char *min_keyword,
                                 const char *max_keyword) {
    struct bounds bounds = {0, UNBOUNDED};
    for (size_t i = 0; i < all->n_members; i++) {
        bounds.min = MAX(bounds.min, schema_count(all->members[i], min_keyword, 0));
        bounds.max = MIN(bounds.max, schema_count(all->members[i], max_keyword, UNBOUNDED));
    }
    return bounds;
}
