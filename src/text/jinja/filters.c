/* What may follow `|`. `tojson` is that of transformers, and the others are Jinja's. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

/* ---- Of any value ---- */

static struct value or_default(const struct call *call) {
    bool is_wanting =
        call->self.kind == VALUE_UNDEFINED || (value_is_true(call->args[1]) && !value_is_true(call->self));
    if (!is_wanting) return call->self;
    return call->args[0].kind == VALUE_ABSENT ? value_own("") : call->args[0];
}

static struct value to_string(const struct call *call) {
    return call->self.kind == VALUE_TEXT ? call->self : value_text(value_to_text(call->run, call->self));
}

/* The variant says whether it escapes. */
static struct value to_markup(const struct call *call) {
    struct value markup = to_string(call);
    if (call->variant && !markup.is_markup) markup.text = text_escape_html(call->run, markup.text);
    markup.is_markup = true;
    return markup;
}

static struct text spaces(struct run *run, struct value width) {
    if (width.kind == VALUE_TEXT) return width.text;
    return value_operate(run, OP_MULTIPLY, value_own(" "), width).text;
}

static struct value to_json(const struct call *call) {
    struct run *run = call->run;
    struct json_style style = {.ascii_only = value_is_true(call->args[0]),
                               .indents = value_is_given(call->args[1]),
                               .sorts_keys = value_is_true(call->args[3]),
                               .colon = text_of(": ")};
    style.comma = text_of(style.indents ? "," : ", ");
    if (style.indents) style.indent = spaces(run, call->args[1]);
    if (value_is_given(call->args[2])) {
        struct list separators = value_items(run, call->args[2]);
        if (separators.size != 2) value_fail(run, "take for a pair", call->args[2]);
        style.comma = value_as_text(run, separators.items[0]);
        style.colon = value_as_text(run, separators.items[1]);
    }
    return value_text(value_to_json(run, call->self, &style));
}

/* ---- Of numbers ---- */

/* None if the text is no decimal number. */
static struct value read_number(struct run *run, struct text text) {
    char digits[64] = "", *end;
    struct view given = text_strip(run, text, SIDE_BOTH, NULL).view;
    if (given.size == 0 || given.size >= sizeof digits) return value_none();
    memcpy(digits, given.data, given.size);
    if (strspn(digits, "+-.0123456789eE") < given.size) return value_none();
    errno = 0;
    int64_t whole = strtoll(digits, &end, 10);
    if (!*end && !errno) return value_int(whole);
    double real = strtod(digits, &end);
    return *end ? value_none() : value_float(real);
}

/* The variant is the kind. */
static struct value to_number(const struct call *call) {
    if (call->self.kind == VALUE_UNDEFINED) value_fail(call->run, "convert", call->self);
    struct value number =
        call->self.kind == VALUE_TEXT ? read_number(call->run, call->self.text) : call->self;
    if (!value_is_number(number) && call->args[0].kind != VALUE_ABSENT) return call->args[0];
    if (!value_is_number(number)) number = value_int(0);
    if (call->variant == VALUE_FLOAT) return value_float(value_real(number));
    if (value_is_whole(number)) return value_int(number.integer);
    if (!(fabs(number.real) < 0x1p63)) RUN_REFUSE(call->run, "arithmetic beyond 64 bits is not supported");
    return value_int((int64_t)number.real);
}

/* ---- Of strings ---- */

static struct value trim(const struct call *call) {
    struct call stripping = {call->run, to_string(call), call->args, .n_args = 1};
    return builtin_call(builtin_need(call->run, JINJA_METHODS, view_of("strip")), stripping);
}

static struct value change_case(const struct call *call) {
    return value_text(text_change_case(call->run, to_string(call).text, (enum text_case)call->variant));
}

static struct value replace(const struct call *call) {
    struct run *run = call->run;
    int64_t count = value_is_given(call->args[2]) ? value_as_int(run, call->args[2]) : -1;
    return value_text(text_replace(run, to_string(call).text, value_to_text(run, call->args[0]).view,
                                   value_to_text(run, call->args[1]), count));
}

/* ---- Of sequences and mappings ---- */

static struct value length(const struct call *call) {
    return value_int((int64_t)value_length(call->run, call->self));
}

static struct value to_list(const struct call *call) {
    return value_list(VALUE_LIST, value_items(call->run, call->self));
}

/* The variant is the index: 0 or -1. */
static struct value end_item(const struct call *call) {
    return value_item(call->run, to_list(call), value_int(call->variant));
}

static struct value reverse(const struct call *call) {
    struct value forward = call->self.kind == VALUE_TEXT ? call->self : to_list(call);
    struct value backward = value_slice(call->run, forward, value_none(), value_none(), value_int(-1));
    if (backward.kind == VALUE_LIST) backward.kind = VALUE_GENERATOR;
    return backward;
}

static struct value items(const struct call *call) {
    if (call->self.kind == VALUE_UNDEFINED) return value_list(VALUE_GENERATOR, (struct list){0});
    if (call->self.kind != VALUE_DICT) value_fail(call->run, "take for a mapping", call->self);
    return value_list(VALUE_GENERATOR, dict_pairs(call->run, call->self.dict));
}

/* Follows a path such as "function.name" or "0". Without a path it is the item itself. */
static struct value follow(struct run *run, struct value item, struct value path) {
    if (!value_is_given(path)) return item;
    if (path.kind != VALUE_TEXT) return value_item(run, item, path);
    for (struct text rest = path.text;;) {
        size_t dot = text_find(run, rest, 0, view_of("."));
        struct text key = text_slice(rest, 0, MIN(dot, rest.view.size));
        struct value index = read_number(run, key);
        item = value_item(run, item, index.kind == VALUE_INT ? index : value_text(key));
        if (dot == SIZE_MAX) return item;
        rest = text_rest(rest, dot + 1);
    }
}

static struct value join(const struct call *call) {
    struct run *run = call->run;
    struct text separator =
        call->args[0].kind == VALUE_ABSENT ? text_of("") : value_to_text(run, call->args[0]);
    struct list list = value_items(run, call->self);
    struct text joined = text_of("");
    run_step(run, list.size);
    for (size_t i = 0; i < list.size; i++) {
        if (i) text_append(run, &joined, separator);
        text_append(run, &joined, value_to_text(run, follow(run, list.items[i], call->args[1])));
    }
    return value_text(joined);
}

static struct list keys_of(struct run *run, struct list list, struct value path,
                           struct value case_sensitive) {
    struct list keys = {0};
    for (size_t i = 0; i < list.size; i++) {
        struct value key = follow(run, list.items[i], path);
        if (key.kind == VALUE_TEXT && !value_is_true(case_sensitive))
            key.text = text_change_case(run, key.text, CASE_LOWER);
        list_append(run, &keys, key);
    }
    return keys;
}

static struct value sort(const struct call *call) {
    struct list list = value_items(call->run, call->self);
    struct list keys = keys_of(call->run, list, call->args[2], call->args[1]);
    return value_list(VALUE_LIST, list_sort(call->run, list, keys, value_is_true(call->args[0])));
}

static struct value sort_dict(const struct call *call) {
    if (call->self.kind != VALUE_DICT) value_fail(call->run, "take for a mapping", call->self);
    struct list pairs = dict_pairs(call->run, call->self.dict);
    bool by_value = value_equal(call->run, call->args[1], value_own("value"));
    struct list keys = keys_of(call->run, pairs, value_int(by_value), call->args[0]);
    return value_list(VALUE_LIST, list_sort(call->run, pairs, keys, value_is_true(call->args[2])));
}

static struct value unique(const struct call *call) {
    struct list list = value_items(call->run, call->self);
    struct list keys = keys_of(call->run, list, call->args[1], call->args[0]);
    struct dict seen = {0};
    for (size_t i = 0; i < list.size; i++)
        if (!dict_find(call->run, &seen, keys.items[i]))
            dict_set(call->run, &seen, keys.items[i], list.items[i]);
    return value_list(VALUE_GENERATOR, seen.values);
}

/* ---- Those that call another builtin ---- */

/* The argument at `place` names the builtin, and those after it are its own. */
static struct value pass_on(const struct call *call, const struct builtin *table, size_t place,
                            struct value item) {
    const struct builtin *builtin =
        builtin_need(call->run, table, value_as_text(call->run, call->args[place]).view);
    struct call inner = {call->run,      item, call->args + place + 1, call->n_args - place - 1,
                         call->keywords, 0};
    run_enter(call->run);
    struct value result = builtin_call(builtin, inner);
    run_leave(call->run);
    return result;
}

static struct list items_if_any(const struct call *call) {
    return value_is_true(call->self) ? value_items(call->run, call->self) : (struct list){0};
}

static struct value map_item(const struct call *call, struct value item) {
    if (call->n_args) return pass_on(call, JINJA_FILTERS, 0, item);
    const struct value *path =
        call->keywords ? dict_find(call->run, call->keywords, value_own("attribute")) : NULL;
    if (!path) RUN_WRONG(call->run, "'map' needs a filter or an attribute");
    const struct value *fallback = dict_find(call->run, call->keywords, value_own("default"));
    item = follow(call->run, item, *path);
    return item.kind == VALUE_UNDEFINED && fallback && value_is_given(*fallback) ? *fallback : item;
}

static struct value map(const struct call *call) {
    struct list list = items_if_any(call), mapped = {0};
    for (size_t i = 0; i < list.size; i++) list_append(call->run, &mapped, map_item(call, list.items[i]));
    return value_list(VALUE_GENERATOR, mapped);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static struct value choose(const struct call *call) {
    size_t test_place = call->variant & BY_ATTRIBUTE ? 1 : 0;
    if (call->n_args < test_place) RUN_WRONG(call->run, "the attribute's name is missing");
    struct list list = items_if_any(call), chosen = {0};
    run_step(call->run, list.size);
    for (size_t i = 0; i < list.size; i++) {
        struct value tested = test_place ? follow(call->run, list.items[i], call->args[0]) : list.items[i];
        if (call->n_args > test_place) tested = pass_on(call, JINJA_TESTS, test_place, tested);
        if (value_is_true(tested) != (call->variant & REJECTS))
            list_append(call->run, &chosen, list.items[i]);
    }
    return value_list(VALUE_GENERATOR, chosen);
}

const struct builtin JINJA_FILTERS[] = {
    {"capitalize", change_case, .variant = CASE_CAPITALIZED},
    {"count", .function = length},
    {"d", or_default, .parameters = {"default_value", "boolean"}},
    {"default", or_default, .parameters = {"default_value", "boolean"}},
    {"dictsort", sort_dict, .parameters = {"case_sensitive", "by", "reverse"}},
    {"e", to_markup, .variant = true},
    {"escape", to_markup, .variant = true},
    {"first", end_item, .variant = 0},
    {"float", to_number, {"default"}, .variant = VALUE_FLOAT},
    {"int", to_number, {"default"}, .variant = VALUE_INT},
    {"items", .function = items},
    {"join", join, .parameters = {"d", "attribute"}},
    {"last", end_item, .variant = -1},
    {"length", .function = length},
    {"list", .function = to_list},
    {"lower", change_case, .variant = CASE_LOWER},
    {"map", map, .takes_any = true},
    {"reject", choose, .variant = REJECTS, .takes_any = true},
    {"rejectattr", choose, .variant = REJECTS | BY_ATTRIBUTE, .takes_any = true},
    {"replace", replace, .parameters = {"old", "new", "count"}},
    {"reverse", .function = reverse},
    {"safe", to_markup, .variant = false},
    {"select", choose, .takes_any = true},
    {"selectattr", choose, .variant = BY_ATTRIBUTE, .takes_any = true},
    {"sort", sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"string", .function = to_string},
    {"tojson", to_json, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", trim, .parameters = {"chars"}},
    {"unique", unique, .parameters = {"case_sensitive", "attribute"}},
    {"upper", change_case, .variant = CASE_UPPER},
    {0}};
