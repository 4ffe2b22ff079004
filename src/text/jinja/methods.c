/* Python's methods of strings and dicts. None of them changes its owner, as in Jinja's immutable sandbox. */
#include "text/jinja/builtins.h"

static struct text own_text(const struct call *call) { return value_as_text(call->run, call->self); }

static struct text text_argument(const struct call *call, size_t index) {
    return value_as_text(call->run, call->args[index]);
}

static int64_t count_argument(const struct call *call, size_t index) {
    return value_is_given(call->args[index]) ? value_as_int(call->run, call->args[index]) : -1;
}

/* ---- Strings ---- */

static struct value strip(const struct call *call) {
    bool has_set = value_is_given(call->args[0]);
    struct view set = has_set ? text_argument(call, 0).view : view_of("");
    struct value stripped = call->self;
    stripped.text =
        text_strip(call->run, own_text(call), (enum text_side)call->variant, has_set ? &set : NULL);
    return stripped;
}

static struct value change_case(const struct call *call) {
    return value_text(text_change_case(call->run, own_text(call), (enum text_case)call->variant));
}

static struct value replace(const struct call *call) {
    return value_text(text_replace(call->run, own_text(call), text_argument(call, 0).view,
                                   text_argument(call, 1), count_argument(call, 2)));
}

static bool has_affix(const struct call *call, struct value given) {
    struct view text = own_text(call).view, affix = value_as_text(call->run, given).view;
    run_step_over(call->run, affix.size);
    if (affix.size > text.size) return false;
    size_t start = call->variant == SIDE_START ? 0 : text.size - affix.size;
    return view_equal(view_slice(text, start, start + affix.size), affix);
}

static struct value has_any_affix(const struct call *call) {
    if (call->args[0].kind != VALUE_TUPLE) return value_bool(has_affix(call, call->args[0]));
    for (size_t i = 0; i < call->args[0].list.size; i++)
        if (has_affix(call, call->args[0].list.items[i])) return value_bool(true);
    return value_bool(false);
}

static struct value remove_affix(const struct call *call) {
    if (!has_affix(call, call->args[0])) return call->self;
    size_t n_bytes = call->args[0].text.view.size, size = call->self.text.view.size;
    return value_text(call->variant == SIDE_START ? text_rest(call->self.text, n_bytes)
                                                  : text_slice(call->self.text, 0, size - n_bytes));
}

static struct value find(const struct call *call) {
    size_t found = text_find(call->run, own_text(call), 0, text_argument(call, 0).view);
    if (found == SIZE_MAX) return value_int(-1);
    return value_int((int64_t)text_count_codes(call->run, text_slice(call->self.text, 0, found)));
}

static size_t word_length(struct run *run, struct view text) {
    size_t length = 0;
    for (size_t next = 0; next < text.size && !is_python_space(utf8_next(text, &next));) length = next;
    run_step(run, length / 4);
    return length;
}

static struct list split_words(struct run *run, struct text rest, int64_t n_splits) {
    struct list words = {0};
    for (;; n_splits -= n_splits > 0) {
        rest = text_strip(run, rest, SIDE_START, NULL);
        if (rest.view.size == 0) return words;
        size_t length = n_splits ? word_length(run, rest.view) : rest.view.size;
        list_append(run, &words, value_text(text_slice(rest, 0, length)));
        rest = text_rest(rest, length);
    }
}

static struct value split(const struct call *call) {
    struct text rest = own_text(call);
    int64_t n_splits = count_argument(call, 1);
    if (!value_is_given(call->args[0])) return value_list(VALUE_LIST, split_words(call->run, rest, n_splits));
    struct view separator = text_argument(call, 0).view;
    if (separator.size == 0) RUN_WRONG(call->run, "the separator is empty");
    struct list pieces = {0};
    for (; n_splits != 0; n_splits -= n_splits > 0) {
        size_t found = text_find(call->run, rest, 0, separator);
        if (found == SIZE_MAX) break;
        list_append(call->run, &pieces, value_text(text_slice(rest, 0, found)));
        rest = text_rest(rest, found + separator.size);
    }
    list_append(call->run, &pieces, value_text(rest));
    return value_list(VALUE_LIST, pieces);
}

static struct value join(const struct call *call) {
    struct text separator = own_text(call), joined = text_of("");
    struct list items = value_items(call->run, call->args[0]);
    run_step(call->run, items.size);
    for (size_t i = 0; i < items.size; i++) {
        if (i) text_append(call->run, &joined, separator);
        text_append(call->run, &joined, value_as_text(call->run, items.items[i]));
    }
    return value_text(joined);
}

/* ---- Dicts ---- */

static const struct dict *own_dict(const struct call *call) {
    if (call->self.kind != VALUE_DICT) value_fail(call->run, "take for a mapping", call->self);
    return call->self.dict;
}

static struct value get(const struct call *call) {
    const struct value *found = dict_find(call->run, own_dict(call), call->args[0]);
    if (found) return *found;
    return call->args[1].kind == VALUE_ABSENT ? value_none() : call->args[1];
}

static struct value items(const struct call *call) {
    return value_list(VALUE_VIEW, dict_pairs(call->run, own_dict(call)));
}

static struct value keys(const struct call *call) { return value_list(VALUE_VIEW, own_dict(call)->keys); }

static struct value values(const struct call *call) { return value_list(VALUE_VIEW, own_dict(call)->values); }

const struct builtin JINJA_METHODS[] = {{"capitalize", change_case, .variant = CASE_CAPITALIZED},
                                        {"endswith", has_any_affix, {"suffix"}, .variant = SIDE_END},
                                        {"find", find, .parameters = {"sub"}},
                                        {"get", get, .parameters = {"key", "default"}},
                                        {"items", .function = items},
                                        {"join", join, .parameters = {"iterable"}},
                                        {"keys", .function = keys},
                                        {"lower", change_case, .variant = CASE_LOWER},
                                        {"lstrip", strip, {"chars"}, .variant = SIDE_START},
                                        {"removeprefix", remove_affix, {"prefix"}, .variant = SIDE_START},
                                        {"removesuffix", remove_affix, {"suffix"}, .variant = SIDE_END},
                                        {"replace", replace, .parameters = {"old", "new", "count"}},
                                        {"rstrip", strip, {"chars"}, .variant = SIDE_END},
                                        {"split", split, .parameters = {"sep", "maxsplit"}},
                                        {"startswith", has_any_affix, {"prefix"}, .variant = SIDE_START},
                                        {"strip", strip, {"chars"}, .variant = SIDE_BOTH},
                                        {"upper", change_case, .variant = CASE_UPPER},
                                        {"values", .function = values},
                                        {0}};
