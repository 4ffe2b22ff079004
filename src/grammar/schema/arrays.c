/* Arrays. Items are counted by a chain of rules: XGrammar's own repeats of a rule can take seconds for a
 * mask. */
#include "grammar/schema/translator.h"
#include "grammar/schema/validate.h"

enum { MAX_COUNTED_ITEMS = 4096, MAX_SET_VALUES = 8 };

static struct conjunction item_at(const struct conjunction *all, size_t index) {
    struct conjunction item = {.root = all->root};
    for (size_t i = 0; i < all->n_members; i++)
        conjunction_add(&item, schema_of_item(all->members[i], index));
    return item;
}

static bool must_differ(const struct conjunction *all) {
    for (size_t i = 0; i < all->n_members; i++)
        if (json_is_true(json_object_get(all->members[i], "uniqueItems"))) return true;
    return false;
}

/* `after` is the rule for what may follow n_items items. */
static void add_end(struct translator *translator, rule after, int32_t n_items, struct bounds count) {
    rule gap = translator_gap(translator);
    if (n_items >= count.min) ebnf_add(translator->ebnf, after, "@%d \"]\"", gap);
}

static void start_item(struct translator *translator, rule after, int32_t n_items) {
    rule gap = translator_gap(translator);
    ebnf_add(translator->ebnf, after, "%s @%d", n_items ? "\",\"" : "", gap);
}

/* Items that differ, from a few values: there is a rule for each set of those that has been used. */
static rule set_rules(struct translator *translator, const json_t *values, struct bounds count) {
    size_t n_values = json_array_size(values);
    rule after = ebnf_new_rules(translator->ebnf, (size_t)1 << n_values);
    unsigned repeated = 0;
    for (size_t i = 0; i < n_values; i++)
        for (size_t j = 0; j < i; j++)
            if (values_are_equal(&translator->ebnf->terms, json_array_get(values, i),
                                 json_array_get(values, j)))
                repeated |= 1U << i;
    for (unsigned used = 0; used < 1U << n_values; used++) {
        int32_t n_items = __builtin_popcount(used);
        add_end(translator, after + (rule)used, n_items, count);
        for (size_t i = 0; i < n_values && n_items < count.max; i++) {
            if ((used | repeated) >> i & 1) continue;
            start_item(translator, after + (rule)used, n_items);
            translator_append_value(translator, json_array_get(values, i), SYNTAX_JSON);
            ebnf_append(translator->ebnf, "@%d", after + (rule)(used | 1U << i));
        }
    }
    return after;
}

/* The same from more values, which then keep the order of their list: a rule for each count and next value.
 */
static rule ordered_set_rules(struct translator *translator, const json_t *values, struct bounds count) {
    struct ebnf *ebnf = translator->ebnf;
    int32_t n_values = (int32_t)json_array_size(values);
    int32_t last_count = MIN(count.max < n_values ? count.max : MAX(count.min, 1), n_values);
    rule after = ebnf_new_rules(ebnf, ((size_t)last_count + 1) * ((size_t)n_values + 1));
    for (int32_t n_items = 0; n_items <= last_count && !ebnf_has_failed(ebnf); n_items++) {
        rule row = after + n_items * (n_values + 1),
             next_row = after + MIN(n_items + 1, last_count) * (n_values + 1);
        add_end(translator, row + n_values, n_items, count);
        for (int32_t i = 0; i < n_values; i++) {
            ebnf_add(ebnf, row + i, "@%d", row + i + 1);
            if (n_items == count.max) continue;
            start_item(translator, row + i, n_items);
            translator_append_value(translator, json_array_get(values, (size_t)i), SYNTAX_JSON);
            ebnf_append(ebnf, "@%d", next_row + i + 1);
        }
    }
    return after;
}

static rule list_rules(struct translator *translator, const struct conjunction *all, size_t n_leading,
                       struct bounds count) {
    if (count.max > MAX(MAX_COUNTED_ITEMS, count.min)) count.max = UNBOUNDED;
    int32_t last = count.max < UNBOUNDED ? count.max : MAX(MAX(count.min, (int32_t)n_leading), 1);
    rule after = ebnf_new_rules(translator->ebnf, (size_t)last + 1), item = 0;
    for (int32_t n_items = 0; n_items <= last && !ebnf_has_failed(translator->ebnf); n_items++) {
        add_end(translator, after + n_items, n_items, count);
        if (n_items == count.max) break;
        if ((size_t)n_items <= n_leading) {
            const struct conjunction schemas = item_at(all, (size_t)n_items);
            item = translator_rule(translator, &schemas, SYNTAX_JSON);
        }
        start_item(translator, after + n_items, n_items);
        ebnf_append(translator->ebnf, "@%d @%d", item, after + MIN(n_items + 1, last));
    }
    return after;
}

void arrays_add(struct translator *translator, rule owner, const struct conjunction *all) {
    struct bounds count = conjunction_bounds(all, "minItems", "maxItems");
    size_t n_leading = 0;
    for (size_t i = 0; i < all->n_members; i++)
        n_leading = MAX(n_leading, schema_count_leading_items(all->members[i]));
    const struct conjunction item = item_at(all, 0);
    json_t *values = n_leading == 0 && must_differ(all) ? translator_list_values(translator, &item) : NULL;
    rule rest = !values                                     ? list_rules(translator, all, n_leading, count)
                : json_array_size(values) <= MAX_SET_VALUES ? set_rules(translator, values, count)
                                                            : ordered_set_rules(translator, values, count);
    json_decref(values);
    ebnf_add(translator->ebnf, owner, "\"[\" @%d", rest);
}
