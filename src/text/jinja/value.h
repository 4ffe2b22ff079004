/* A template's values, which behave as Python's do. Only a namespace ever changes. */
#ifndef IDEM_TEXT_JINJA_VALUE_H
#define IDEM_TEXT_JINJA_VALUE_H

#include "text/jinja/text.h"

enum value_kind {
    VALUE_ABSENT, /* an argument that was not given */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_TEXT,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* a dict's items, keys or values */
    VALUE_GENERATOR, /* what `map` and its like give: it has no length, and is true even if empty */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
    VALUE_METHOD /* one that is looked up but not called */
};

struct list {
    struct value *items;
    size_t size;
    struct list_store *store;
};

struct value {
    enum value_kind kind;
    bool is_markup; /* a text that went through `safe`: it escapes a text that is added to it */
    union {
        struct view name; /* of what is undefined */
        int64_t integer;  /* of a bool too */
        struct {
            double real;
            struct view spelling; /* of a JSON number that no int64_t or double holds; else empty */
        };
        struct text text;
        struct list list;
        struct dict *dict;
        struct {
            const struct value *items;
            size_t size, index;
        } loop;
        const struct node *macro;
        const struct builtin *function;
    };
};

/* In the order of insertion. */
struct dict {
    struct list keys, values;
    uint32_t *slots; /* open addressing, at most half full; 0 is empty, and the others count keys from 1 */
    size_t n_slots;
};

static inline struct value value_undefined(struct view name) {
    return (struct value){VALUE_UNDEFINED, .name = name};
}
static inline struct value value_none(void) { return (struct value){.kind = VALUE_NONE}; }
static inline struct value value_bool(bool truth) { return (struct value){VALUE_BOOL, .integer = truth}; }
static inline struct value value_int(int64_t integer) {
    return (struct value){VALUE_INT, .integer = integer};
}
static inline struct value value_float(double real) { return (struct value){VALUE_FLOAT, .real = real}; }
static inline struct value value_text(struct text text) { return (struct value){VALUE_TEXT, .text = text}; }
static inline struct value value_own(const char *bytes) { return value_text(text_of(bytes)); }
static inline struct value value_list(enum value_kind kind, struct list list) {
    return (struct value){kind, .list = list};
}
struct value value_new_dict(struct run *run);

static inline bool value_is_whole(struct value value) {
    return value.kind == VALUE_BOOL || value.kind == VALUE_INT;
}
static inline bool value_is_number(struct value value) {
    return value_is_whole(value) || value.kind == VALUE_FLOAT;
}
static inline double value_real(struct value number) {
    return number.kind == VALUE_FLOAT ? number.real : (double)number.integer;
}
static inline bool value_has_list(struct value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_GENERATOR;
}
static inline bool value_is_given(struct value value) {
    return value.kind != VALUE_ABSENT && value.kind != VALUE_NONE;
}

/* As text_append: no other list changes. */
void list_append(struct run *run, struct list *list, struct value item);

const struct value *dict_find(struct run *run, const struct dict *dict, struct value key); /* or NULL */
void dict_set(struct run *run, struct dict *dict, struct value key, struct value value);
struct list dict_pairs(struct run *run, const struct dict *dict);

bool value_is_true(struct value value);
bool value_equal(struct run *run, struct value a, struct value b);
int value_compare(struct run *run, struct value a, struct value b); /* negative if a < b */
/* The items, ordered by the keys, which are as many. Equal ones keep their order. */
struct list list_sort(struct run *run, struct list items, struct list keys, bool reverse);

/* What a loop over it sees. */
struct list value_items(struct run *run, struct value value);
size_t value_length(struct run *run, struct value value);
int64_t value_as_int(struct run *run, struct value value);
struct text value_as_text(struct run *run, struct value value);

/* Fails with "cannot ACTION a list", or with the name of what is undefined. */
_Noreturn void value_fail(struct run *run, const char *action, struct value value);

#endif
