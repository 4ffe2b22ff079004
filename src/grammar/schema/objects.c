/* Objects, and the arguments of a call in XML: first the named properties, in their order, and then any
 * others. */
#include "grammar/regular/automaton.h"
#include "grammar/regular/regex.h"
#include "grammar/schema/translator.h"

enum { MAX_COUNTED_PROPERTIES = 256 };

struct object {
    struct translator *translator;
    const struct conjunction *all;
    enum syntax syntax;
    json_t *named;            /* from each name to whether it is required */
    struct conjunction names; /* of `propertyNames` */
};

static void list_named(struct object *object) {
    bool failed = !object->named;
    for (size_t i = 0; i < object->all->n_members; i++) {
        const char *name;
        json_t *schema;
        json_object_foreach(json_object_get(object->all->members[i], "properties"), name, schema) {
            failed |= json_object_set_new(object->named, name, json_false()) != 0;
        }
        conjunction_add(&object->names, json_object_get(object->all->members[i], "propertyNames"));
    }
    for (size_t i = 0; i < object->all->n_members; i++) {
        const json_t *required = json_object_get(object->all->members[i], "required");
        for (size_t j = 0; j < json_array_size(required); j++)
            failed |= json_object_set_new(object->named, json_string_value(json_array_get(required, j)),
                                          json_true()) != 0;
    }
    object->translator->ebnf->failed |= failed || object->names.is_too_long;
}

static term pattern_term(const struct object *object, const char *pattern) {
    return regex_term(&object->translator->ebnf->terms, view_of(pattern), REGEX_ANYWHERE);
}

/* The rule for the value of the property with this name; or without one, of a property whose name matches
 * just the pattern `matched`, or none if that is NULL too. */
static rule value_rule(const struct object *object, const char *name, const char *matched) {
    struct terms *terms = &object->translator->ebnf->terms;
    struct conjunction value = {.root = object->all->root};
    for (size_t i = 0; i < object->all->n_members; i++) {
        const json_t *member = object->all->members[i];
        json_t *own = name ? json_object_get(json_object_get(member, "properties"), name) : NULL, *schema;
        bool is_additional = !own;
        conjunction_add(&value, own);
        const char *pattern;
        json_object_foreach(json_object_get(member, "patternProperties"), pattern, schema) {
            bool applies = name ? term_matches(terms, pattern_term(object, pattern), view_of(name))
                                : matched && strcmp(pattern, matched) == 0;
            if (applies) conjunction_add(&value, schema);
            is_additional &= !applies;
            if (terms->failed) break;
        }
        if (is_additional) conjunction_add(&value, json_object_get(member, "additionalProperties"));
    }
    return translator_rule(object->translator, &value,
                           object->syntax == SYNTAX_JSON ? SYNTAX_JSON : SYNTAX_VALUE);
}

/* After the name. */
static void append_value(const struct object *object, rule value) {
    if (object->syntax == SYNTAX_JSON)
        ebnf_append(object->translator->ebnf, "\":\" \" \"? @%d", value);
    else
        ebnf_append(object->translator->ebnf, "@%d \"\\n</parameter>\\n\"", value);
}

static rule named_rule(const struct object *object, const char *name) {
    struct translator *translator = object->translator;
    rule property = ebnf_new_rules(translator->ebnf, 1), value = value_rule(object, name, NULL);
    json_t *key = json_string(name);
    translator->ebnf->failed |= !key;
    if (key && translator_allows(translator, &object->names, key, NULL)) {
        ebnf_add(translator->ebnf, property, "%s", object->syntax == SYNTAX_JSON ? "" : "\"<parameter=\"");
        translator_append_value(translator, key, object->syntax == SYNTAX_JSON ? SYNTAX_JSON : SYNTAX_VALUE);
        append_value(object, value);
    }
    json_decref(key);
    return property;
}

/* ---- Other properties ---- */

static term allowed_names(struct translator *translator, const struct conjunction *names) {
    struct terms *terms = &translator->ebnf->terms;
    json_t *values = translator_list_values(translator, names);
    const json_t *branches = values ? NULL : conjunction_open_choice(names);
    term allowed = TERM_NOTHING;
    for (size_t i = 0; i < json_array_size(values); i++)
        if (json_is_string(json_array_get(values, i)))
            allowed = term_or(terms, allowed, term_text(terms, json_view(json_array_get(values, i))));
    for (size_t i = 0; i < json_array_size(branches) && !ebnf_has_failed(translator->ebnf); i++) {
        struct conjunction branch = *names;
        conjunction_add(&branch, json_array_get(branches, i));
        translator->ebnf->failed |= branch.is_too_long;
        terms->n_steps += 64;
        if (branch.allows_nothing || branch.is_too_long || !terms_enter(terms)) continue;
        allowed = term_or(terms, allowed, allowed_names(translator, &branch));
        terms_leave(terms);
    }
    if (!values && !branches && !names->allows_nothing && conjunction_types(names) & TYPE_STRING) {
        int32_t max_length = conjunction_bounds(names, "minLength", "maxLength").max;
        allowed =
            term_and(terms, strings_term(terms, names), term_repeat(terms, TERM_CHARACTER, 0, max_length));
    }
    json_decref(values);
    return allowed;
}

static term unnamed_names(const struct object *object) {
    struct terms *terms = &object->translator->ebnf->terms;
    term named = TERM_NOTHING;
    const char *name;
    json_t *is_required;
    json_object_foreach(object->named, name, is_required) {
        named = term_or(terms, named, term_text(terms, view_of(name)));
    }
    term names = term_and(terms, allowed_names(object->translator, &object->names), term_not(terms, named));
    if (object->syntax == SYNTAX_JSON) return names;
    return term_and(terms, names, regex_term(terms, view_of("[\\w.-]{1,64}"), REGEX_WHOLE));
}

/* Those of `names` that match no pattern but `matched`, which may be NULL. */
static void add_other(const struct object *object, rule other, term names, const char *matched) {
    struct ebnf *ebnf = object->translator->ebnf;
    for (size_t i = 0; i < object->all->n_members; i++) {
        const char *pattern;
        json_t *schema;
        json_object_foreach(json_object_get(object->all->members[i], "patternProperties"), pattern, schema) {
            if (ebnf_has_failed(ebnf)) return;
            term matching = pattern_term(object, pattern);
            bool must_match = matched && strcmp(pattern, matched) == 0;
            names = term_and(&ebnf->terms, names, must_match ? matching : term_not(&ebnf->terms, matching));
        }
    }
    rule value = value_rule(object, NULL, matched);
    bool is_json = object->syntax == SYNTAX_JSON;
    rule name = is_json ? strings_quoted_rule(ebnf, names) : automaton_rule(ebnf, names, SPELL_PLAIN);
    ebnf_add(ebnf, other, "%s @%d", is_json ? "\"\\\"\"" : "\"<parameter=\"", name);
    append_value(object, value);
}

/* Returns -1 if there can be no other property. */
static rule other_rule(const struct object *object, struct bounds count) {
    const struct conjunction *all = object->all;
    bool has_patterns = conjunction_get(all, "patternProperties"), is_closed = false;
    for (size_t i = 0; i < all->n_members; i++)
        is_closed |= json_is_false(json_object_get(all->members[i], "additionalProperties"));
    bool is_invited = conjunction_get(all, "additionalProperties") ||
                      (size_t)count.min > json_object_size(object->named) ||
                      (!conjunction_get(all, "properties") && !has_patterns);
    if ((is_closed || !is_invited) && !has_patterns) return -1;
    rule other = ebnf_new_rules(object->translator->ebnf, 1);
    term names = unnamed_names(object);
    if (is_invited && !is_closed) add_other(object, other, names, NULL);
    for (size_t i = 0; i < all->n_members; i++) {
        const char *pattern;
        json_t *schema;
        json_object_foreach(json_object_get(all->members[i], "patternProperties"), pattern, schema) {
            add_other(object, other, names, pattern);
        }
    }
    return other;
}

/* ---- The whole ---- */

/* A row of rules has one for each count of the properties so far, up to last_count. */
struct rows {
    struct bounds count;
    int32_t last_count;
};

static void add_property(const struct object *object, struct rows rows, rule row, rule property,
                         rule next_row) {
    rule gap = translator_gap(object->translator);
    for (int32_t n_before = 0; n_before <= rows.last_count && n_before < rows.count.max; n_before++) {
        rule next = next_row + MIN(n_before + 1, rows.last_count);
        if (object->syntax == SYNTAX_JSON)
            ebnf_add(object->translator->ebnf, row + n_before, "%s @%d @%d @%d", n_before ? "\",\"" : "", gap,
                     property, next);
        else
            ebnf_add(object->translator->ebnf, row + n_before, "@%d @%d", property, next);
    }
}

static void add_rows(const struct object *object, rule owner) {
    struct ebnf *ebnf = object->translator->ebnf;
    struct bounds count = conjunction_bounds(object->all, "minProperties", "maxProperties");
    rule other = other_rule(object, count), gap = translator_gap(object->translator);
    if (count.max > MAX(MAX_COUNTED_PROPERTIES, count.min) ||
        (other < 0 && (size_t)count.max >= json_object_size(object->named)))
        count.max = UNBOUNDED;
    const struct rows rows = {count, count.max < UNBOUNDED ? count.max : MAX(count.min, 1)};
    size_t row_size = (size_t)rows.last_count + 1;
    rule row = ebnf_new_rules(ebnf, row_size);
    ebnf_add(ebnf, owner, "%s @%d", object->syntax == SYNTAX_JSON ? "\"{\"" : "", row);
    const char *name;
    json_t *is_required;
    json_object_foreach(object->named, name, is_required) {
        rule next_row = ebnf_new_rules(ebnf, row_size);
        if (ebnf_has_failed(ebnf)) return;
        add_property(object, rows, row, named_rule(object, name), next_row);
        for (int32_t i = 0; i <= rows.last_count && json_is_false(is_required); i++)
            ebnf_add(ebnf, row + i, "@%d", next_row + i);
        row = next_row;
    }
    if (ebnf_has_failed(ebnf)) return;
    if (other >= 0) add_property(object, rows, row, other, row);
    for (int32_t i = count.min; i <= rows.last_count; i++) {
        if (object->syntax == SYNTAX_JSON)
            ebnf_add(ebnf, row + i, "@%d \"}\"", gap);
        else
            ebnf_add(ebnf, row + i, "\"\"");
    }
}

void objects_add(struct translator *translator, rule owner, const struct conjunction *all,
                 enum syntax syntax) {
    struct object object = {translator, all, syntax, json_object(), {.root = all->root}};
    list_named(&object);
    add_rows(&object, owner);
    json_decref(object.named);
}
