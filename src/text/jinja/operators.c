#include "text/jinja/operators.h"

#include "text/jinja/print.h"

/* ---- Arithmetic ---- */

static struct value calculate_whole(struct run *run, enum operation operation, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows;
    if (operation == OP_ADD) {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (operation == OP_SUBTRACT) {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (operation == OP_MULTIPLY) {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else {
        if (b == 0) RUN_WRONG(run, "division by zero");
        overflows = a == INT64_MIN && b == -1;
        /* Python rounds down where C rounds toward zero. */
        bool rounded_up = !overflows && a % b != 0 && (a < 0) != (b < 0);
        if (!overflows) result = operation == OP_MODULO ? a % b + rounded_up * b : a / b - rounded_up;
    }
    if (overflows) RUN_REFUSE(run, "arithmetic beyond 64 bits is not supported");
    return value_int(result);
}

static struct value calculate(struct run *run, enum operation operation, struct value a, struct value b) {
    if (value_is_whole(a) && value_is_whole(b) && operation != OP_DIVIDE)
        return calculate_whole(run, operation, a.integer, b.integer);
    double x = value_real(a), y = value_real(b);
    switch (operation) {
    case OP_ADD: return value_float(x + y);
    case OP_SUBTRACT: return value_float(x - y);
    case OP_MULTIPLY: return value_float(x * y);
    case OP_DIVIDE:
        if (y == 0) RUN_WRONG(run, "division by zero");
        return value_float(x / y);
    default: RUN_REFUSE(run, "'//' and '%%' are not supported for floats");
    }
}

static bool is_sequence(struct value value) {
    return value.kind == VALUE_TEXT || value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

/* Of two sequences of one kind. */
static struct value join(struct run *run, struct value a, struct value b) {
    if (a.kind != VALUE_TEXT) {
        for (size_t i = 0; i < b.list.size; i++) list_append(run, &a.list, b.list.items[i]);
        return a;
    }
    if (a.is_markup != b.is_markup) {
        struct value *plain = a.is_markup ? &b : &a;
        plain->text = text_escape_html(run, plain->text);
        a.is_markup = true;
    }
    text_append(run, &a.text, b.text);
    return a;
}

static struct value repeat(struct run *run, struct value sequence, int64_t count) {
    struct value repeated = value_slice(run, sequence, value_none(), value_int(0), value_none());
    for (int64_t i = 0; i < count; i++) {
        run_step(run, 1);
        repeated = join(run, repeated, sequence);
    }
    return repeated;
}

void refuse_formatting(struct run *run) { RUN_REFUSE(run, "formatting with '%%' is not supported"); }

static struct value combine(struct run *run, enum operation operation, struct value a, struct value b) {
    if (value_is_number(a) && value_is_number(b)) return calculate(run, operation, a, b);
    if (operation == OP_ADD && is_sequence(a) && a.kind == b.kind) return join(run, a, b);
    if (operation == OP_MULTIPLY && is_sequence(a) && value_is_whole(b)) return repeat(run, a, b.integer);
    if (operation == OP_MULTIPLY && is_sequence(b) && value_is_whole(a)) return repeat(run, b, a.integer);
    if (operation == OP_MODULO && a.kind == VALUE_TEXT) refuse_formatting(run);
    bool blames_b = value_is_number(a) || is_sequence(a);
    value_fail(run, operation == OP_ADD ? "add" : "calculate with", blames_b ? b : a);
}

static bool contains(struct run *run, struct value whole, struct value part) {
    if (whole.kind == VALUE_TEXT)
        return text_find(run, whole.text, 0, value_as_text(run, part).view) != SIZE_MAX;
    if (whole.kind == VALUE_DICT) return dict_find(run, whole.dict, part) != NULL;
    struct list items = value_items(run, whole);
    for (size_t i = 0; i < items.size; i++)
        if (value_equal(run, items.items[i], part)) return true;
    return false;
}

struct value value_operate(struct run *run, enum operation operation, struct value a, struct value b) {
    switch (operation) {
    case OP_CONCATENATE:
        return join(run, value_text(value_to_text(run, a)), value_text(value_to_text(run, b)));
    case OP_EQUAL: return value_bool(value_equal(run, a, b));
    case OP_UNEQUAL: return value_bool(!value_equal(run, a, b));
    case OP_LESS: return value_bool(value_compare(run, a, b) < 0);
    case OP_AT_MOST: return value_bool(value_compare(run, a, b) <= 0);
    case OP_GREATER: return value_bool(value_compare(run, a, b) > 0);
    case OP_AT_LEAST: return value_bool(value_compare(run, a, b) >= 0);
    case OP_IN: return value_bool(contains(run, b, a));
    case OP_NOT_IN: return value_bool(!contains(run, b, a));
    default: return combine(run, operation, a, b);
    }
}

/* ---- Attributes and items ---- */

static bool is_named(struct view name, const char *word) { return view_equal(name, view_of(word)); }

/* In Jinja `schema.items` is the method even where there is such a key, and `schema['items']` is the method
 * where there is none. */
static bool is_method(struct value owner, struct view name) {
    static const char *const OF_DICTS[] = {"items", "keys", "values", "get", "copy", NULL};
    static const char *const OF_LISTS[] = {"count", "index", NULL};
    static const char *const OF_TEXTS[] = {"count",    "index", "title",   "format", "find",
                                           "join",     "lower", "upper",   "split",  "startswith",
                                           "endswith", "strip", "replace", NULL};
    if (owner.kind != VALUE_DICT && !is_sequence(owner)) return false;
    const char *const *names = owner.kind == VALUE_DICT   ? OF_DICTS
                               : owner.kind == VALUE_TEXT ? OF_TEXTS
                                                          : OF_LISTS;
    while (*names && !is_named(name, *names)) names++;
    return *names != NULL;
}

static struct value loop_attribute(struct value loop, struct view name) {
    int64_t index = (int64_t)loop.loop.index, size = (int64_t)loop.loop.size;
    if (is_named(name, "index0")) return value_int(index);
    if (is_named(name, "index")) return value_int(index + 1);
    if (is_named(name, "first")) return value_bool(index == 0);
    if (is_named(name, "last")) return value_bool(index + 1 == size);
    if (is_named(name, "length")) return value_int(size);
    if (is_named(name, "revindex")) return value_int(size - index);
    if (is_named(name, "revindex0")) return value_int(size - index - 1);
    if (is_named(name, "depth")) return value_int(1);
    if (is_named(name, "depth0")) return value_int(0);
    if (is_named(name, "previtem") && index > 0) return loop.loop.items[index - 1];
    if (is_named(name, "nextitem") && index + 1 < size) return loop.loop.items[index + 1];
    return value_undefined(name);
}

struct value value_attribute(struct run *run, struct value owner, struct value name) {
    if (is_method(owner, name.text.view)) return (struct value){.kind = VALUE_METHOD};
    return value_item(run, owner, name);
}

/* The offset of the character with this index, which is at most their number. */
static size_t offset_of_code(struct text text, int64_t index) {
    size_t at = 0;
    for (int64_t i = 0; i < index; i++) utf8_next(text.view, &at);
    return at;
}

static struct value slice_text(struct value owner, int64_t start, int64_t n_codes) {
    struct text rest = text_rest(owner.text, offset_of_code(owner.text, start));
    owner.text = text_slice(rest, 0, offset_of_code(rest, n_codes));
    return owner;
}

struct value value_item(struct run *run, struct value owner, struct value key) {
    if (owner.kind == VALUE_UNDEFINED) value_fail(run, "look into", owner);
    if (owner.kind == VALUE_DICT || owner.kind == VALUE_NAMESPACE) {
        const struct value *found = dict_find(run, owner.dict, key);
        if (found) return *found;
    }
    if ((is_sequence(owner) || owner.kind == VALUE_RANGE) && value_is_whole(key)) {
        int64_t size = (int64_t)value_length(run, owner);
        int64_t index = key.integer < 0 ? key.integer + size : key.integer;
        if (index >= 0 && index < size)
            return owner.kind == VALUE_TEXT ? slice_text(owner, index, 1) : owner.list.items[index];
    }
    if (key.kind != VALUE_TEXT) return value_undefined(view_of("an item"));
    if (owner.kind == VALUE_LOOP) return loop_attribute(owner, key.text.view);
    return is_method(owner, key.text.view) ? (struct value){.kind = VALUE_METHOD}
                                           : value_undefined(key.text.view);
}

/* ---- Slices ---- */

static int64_t clamp_bound(struct run *run, struct value bound, int64_t size, bool backward,
                           int64_t by_default) {
    if (bound.kind == VALUE_NONE) return by_default;
    int64_t index = value_as_int(run, bound);
    if (index < 0) index += size;
    return backward ? MIN(MAX(index, -1), size - 1) : MIN(MAX(index, 0), size);
}

struct value value_slice(struct run *run, struct value owner, struct value start, struct value stop,
                         struct value step) {
    if (!is_sequence(owner) && owner.kind != VALUE_RANGE) value_fail(run, "slice", owner);
    int64_t size = (int64_t)value_length(run, owner);
    int64_t stride = step.kind == VALUE_NONE ? 1 : value_as_int(run, step);
    if (stride == 0) RUN_WRONG(run, "a slice's step is zero");
    stride = MIN(MAX(stride, -size - 1), size + 1);
    bool backward = stride < 0;
    int64_t first = clamp_bound(run, start, size, backward, backward ? size - 1 : 0);
    int64_t end = clamp_bound(run, stop, size, backward, backward ? -1 : size);
    if (stride == 1 && owner.kind == VALUE_TEXT) return slice_text(owner, first, end - first);
    if (stride == 1 && end > first) {
        owner.list.items += first;
        owner.list.size = (size_t)(end - first);
        return owner;
    }
    struct list items = value_items(run, owner), chosen = {0};
    struct text text = text_of("");
    for (int64_t i = first; backward ? i > end : i < end; i += stride) {
        if (owner.kind == VALUE_TEXT)
            text_append(run, &text, items.items[i].text);
        else
            list_append(run, &chosen, items.items[i]);
    }
    return owner.kind == VALUE_TEXT ? value_text(text) : value_list(owner.kind, chosen);
}
