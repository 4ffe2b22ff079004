#include "text/jinja/value.h"

#include <xxhash.h>

void value_fail(struct run *run, const char *action, struct value value) {
    static const char *const NAMES[] = {[VALUE_ABSENT] = "a missing argument",
                                        [VALUE_NONE] = "none",
                                        [VALUE_BOOL] = "a boolean",
                                        [VALUE_INT] = "an integer",
                                        [VALUE_FLOAT] = "a float",
                                        [VALUE_TEXT] = "a string",
                                        [VALUE_LIST] = "a list",
                                        [VALUE_TUPLE] = "a tuple",
                                        [VALUE_RANGE] = "a range",
                                        [VALUE_VIEW] = "a view of a mapping",
                                        [VALUE_GENERATOR] = "a generator",
                                        [VALUE_DICT] = "a mapping",
                                        [VALUE_NAMESPACE] = "a namespace",
                                        [VALUE_LOOP] = "a loop",
                                        [VALUE_MACRO] = "a macro",
                                        [VALUE_FUNCTION] = "a function",
                                        [VALUE_METHOD] = "a method"};
    if (value.kind == VALUE_UNDEFINED)
        RUN_WRONG(run, "'%.*s' is undefined", (int)MIN(value.name.size, 80), value.name.data);
    RUN_WRONG(run, "cannot %s %s", action, NAMES[value.kind]);
}

int64_t value_as_int(struct run *run, struct value value) {
    if (!value_is_whole(value)) value_fail(run, "take for an integer", value);
    return value.integer;
}

struct text value_as_text(struct run *run, struct value value) {
    if (value.kind != VALUE_TEXT) value_fail(run, "take for a string", value);
    return value.text;
}

/* ---- Lists ---- */

struct list_store {
    size_t n_used, capacity;
    bool is_spent; /* the generator that was made with it has been read */
    struct value items[];
};

void list_append(struct run *run, struct list *list, struct value item) {
    struct list_store *store = list->store;
    run_step(run, 1);
    if (!store || list->items + list->size != store->items + store->n_used ||
        store->n_used == store->capacity) {
        size_t capacity = MAX(2 * list->size, 2);
        store = run_alloc(run, sizeof *store + capacity * sizeof item);
        *store = (struct list_store){.n_used = list->size, .capacity = capacity};
        run_step(run, list->size);
        if (list->size) memcpy(store->items, list->items, list->size * sizeof item);
        list->items = store->items;
        list->store = store;
    }
    store->items[store->n_used++] = item;
    list->size++;
}

/* In Jinja a second reader gets only what the first has left. */
static void spend_generator(struct run *run, struct list items) {
    if (items.size == 0) return;
    if (items.store->is_spent) RUN_REFUSE(run, "reading a generator twice is not supported");
    items.store->is_spent = true;
}

struct list value_items(struct run *run, struct value value) {
    struct list items = {0};
    if (value.kind == VALUE_GENERATOR) spend_generator(run, value.list);
    if (value_has_list(value)) return value.list;
    if (value.kind == VALUE_DICT) return value.dict->keys;
    if (value.kind == VALUE_UNDEFINED) return items;
    if (value.kind != VALUE_TEXT) value_fail(run, "loop over", value);
    for (size_t start = 0, end = 0; start < value.text.view.size; start = end) {
        utf8_next(value.text.view, &end);
        list_append(run, &items, value_text(text_slice(value.text, start, end)));
    }
    return items;
}

size_t value_length(struct run *run, struct value value) {
    if (value.kind == VALUE_TEXT) return text_count_codes(run, value.text);
    if (value.kind == VALUE_DICT) return value.dict->keys.size;
    if (value.kind == VALUE_UNDEFINED) return 0;
    if (!value_has_list(value) || value.kind == VALUE_GENERATOR) value_fail(run, "take the length of", value);
    return value.list.size;
}

/* A merge sort of places, since qsort is not stable and must not be left by longjmp. */
struct list list_sort(struct run *run, struct list items, struct list keys, bool reverse) {
    size_t n = items.size;
    size_t *from = run_alloc(run, n * sizeof *from), *to = run_alloc(run, n * sizeof *to);
    for (size_t i = 0; i < n; i++) from[i] = i;
    for (size_t width = 1; width < n; width *= 2) {
        for (size_t start = 0; start < n; start += 2 * width) {
            size_t middle = MIN(start + width, n), end = MIN(middle + width, n);
            for (size_t left = start, right = middle, out = start; out < end; out++) {
                bool takes_right = left == middle;
                if (left < middle && right < end) {
                    int order = value_compare(run, keys.items[from[right]], keys.items[from[left]]);
                    takes_right = reverse ? order > 0 : order < 0;
                }
                to[out] = takes_right ? from[right++] : from[left++];
            }
        }
        memcpy(from, to, n * sizeof *from);
    }
    struct list sorted = {0};
    for (size_t i = 0; i < n; i++) list_append(run, &sorted, items.items[from[i]]);
    return sorted;
}

/* ---- Dicts ---- */

struct value value_new_dict(struct run *run) {
    return (struct value){VALUE_DICT, .dict = run_alloc_zeroed(run, sizeof(struct dict))};
}

static uint64_t hash_key(struct run *run, struct value key) {
    if (value_is_number(key)) {
        double real = value_real(key) + 0.0; /* the sum turns -0 into 0 */
        return XXH3_64bits(&real, sizeof real);
    }
    if (key.kind != VALUE_TEXT) return 0;
    run_step_over(run, key.text.view.size);
    return XXH3_64bits(key.text.view.data, key.text.view.size);
}

static uint32_t *find_slot(struct run *run, const struct dict *dict, struct value key) {
    for (uint64_t i = hash_key(run, key);; i++) {
        uint32_t *slot = &dict->slots[i & (dict->n_slots - 1)];
        if (!*slot || value_equal(run, dict->keys.items[*slot - 1], key)) return slot;
    }
}

const struct value *dict_find(struct run *run, const struct dict *dict, struct value key) {
    uint32_t place = dict->n_slots ? *find_slot(run, dict, key) : 0;
    return place ? &dict->values.items[place - 1] : NULL;
}

void dict_set(struct run *run, struct dict *dict, struct value key, struct value value) {
    if (2 * dict->keys.size >= dict->n_slots) {
        dict->n_slots = MAX(2 * dict->n_slots, 8);
        dict->slots = run_alloc_zeroed(run, dict->n_slots * sizeof *dict->slots);
        for (uint32_t i = 0; i < dict->keys.size; i++) *find_slot(run, dict, dict->keys.items[i]) = i + 1;
    }
    uint32_t *slot = find_slot(run, dict, key);
    if (*slot) {
        dict->values.items[*slot - 1] = value;
        return;
    }
    list_append(run, &dict->keys, key);
    list_append(run, &dict->values, value);
    *slot = (uint32_t)dict->keys.size;
}

struct list dict_pairs(struct run *run, const struct dict *dict) {
    struct list pairs = {0};
    for (size_t i = 0; i < dict->keys.size; i++) {
        struct list pair = {0};
        list_append(run, &pair, dict->keys.items[i]);
        list_append(run, &pair, dict->values.items[i]);
        list_append(run, &pairs, value_list(VALUE_TUPLE, pair));
    }
    return pairs;
}

/* ---- Truth and order ---- */

bool value_is_true(struct value value) {
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOL:
    case VALUE_INT: return value.integer != 0;
    case VALUE_FLOAT: return value.real != 0;
    case VALUE_TEXT: return value.text.view.size > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW: return value.list.size > 0;
    case VALUE_DICT: return value.dict->keys.size > 0;
    default: return true;
    }
}

static int compare_numbers(struct value a, struct value b) {
    if (value_is_whole(a) && value_is_whole(b)) return (a.integer > b.integer) - (a.integer < b.integer);
    return (value_real(a) > value_real(b)) - (value_real(a) < value_real(b));
}

/* The length of their common start. */
static size_t count_equal(struct run *run, struct list a, struct list b) {
    size_t n_equal = 0;
    while (n_equal < MIN(a.size, b.size) && value_equal(run, a.items[n_equal], b.items[n_equal])) n_equal++;
    return n_equal;
}

static bool dicts_equal(struct run *run, const struct dict *a, const struct dict *b) {
    if (a->keys.size != b->keys.size) return false;
    for (size_t i = 0; i < a->keys.size; i++) {
        const struct value *other = dict_find(run, b, a->keys.items[i]);
        if (!other || !value_equal(run, a->values.items[i], *other)) return false;
    }
    return true;
}

static bool equal_in_kind(struct run *run, struct value a, struct value b) {
    if (value_has_list(a))
        return a.list.size == b.list.size && count_equal(run, a.list, b.list) == a.list.size;
    switch (a.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: return true;
    case VALUE_TEXT:
        if (a.text.view.size == b.text.view.size) run_step_over(run, a.text.view.size);
        return view_equal(a.text.view, b.text.view);
    case VALUE_DICT: return dicts_equal(run, a.dict, b.dict);
    case VALUE_NAMESPACE: return a.dict == b.dict;
    default: return false;
    }
}

bool value_equal(struct run *run, struct value a, struct value b) {
    run_enter(run);
    bool equal = value_is_number(a) && value_is_number(b) ? compare_numbers(a, b) == 0
                                                          : a.kind == b.kind && equal_in_kind(run, a, b);
    run_leave(run);
    return equal;
}

/* UTF-8 sorts by bytes as its characters do by code. */
int value_compare(struct run *run, struct value a, struct value b) {
    run_step(run, 1);
    if (value_is_number(a) && value_is_number(b)) return compare_numbers(a, b);
    if (a.kind == VALUE_TEXT && b.kind == VALUE_TEXT) {
        struct view left = a.text.view, right = b.text.view;
        run_step_over(run, MIN(left.size, right.size));
        int order = memcmp(left.data, right.data, MIN(left.size, right.size));
        return order ? order : (left.size > right.size) - (left.size < right.size);
    }
    if (a.kind != b.kind || (a.kind != VALUE_LIST && a.kind != VALUE_TUPLE))
        value_fail(run, "compare with", a.kind == VALUE_UNDEFINED ? a : b);
    size_t n_equal = count_equal(run, a.list, b.list);
    if (n_equal == MIN(a.list.size, b.list.size))
        return (a.list.size > b.list.size) - (a.list.size < b.list.size);
    run_enter(run);
    int order = value_compare(run, a.list.items[n_equal], b.list.items[n_equal]);
    run_leave(run);
    return order;
}
