/* What may follow `is`. */
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

#define KIND(name) (1 << VALUE_##name)

/* Jinja's undefined can be looped over, and has a length. */
enum {
    SEQUENCES = KIND(UNDEFINED) | KIND(TEXT) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP)
};

static bool is_long_integer(struct value value) {
    if (value.kind != VALUE_FLOAT || value.spelling.size == 0) return false;
    for (size_t i = 1; i < value.spelling.size; i++)
        if (value.spelling.data[i] < '0' || value.spelling.data[i] > '9') return false;
    return true;
}

/* The variant is a set of kinds. */
static struct value is_of_kind(const struct call *call) {
    enum value_kind kind = is_long_integer(call->self) ? VALUE_INT : call->self.kind;
    return value_bool(call->variant >> kind & 1);
}

static struct value is_boolean_value(const struct call *call) {
    return value_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static struct value is_same(const struct call *call) {
    struct value other = call->args[0];
    if (other.kind != VALUE_BOOL && other.kind != VALUE_NONE)
        RUN_REFUSE(call->run, "the test 'sameas' is supported only with true, false and none");
    return value_bool(call->self.kind == other.kind && value_equal(call->run, call->self, other));
}

/* The variant is the remainder. */
static struct value has_remainder(const struct call *call) {
    struct value divisor = call->args[0].kind == VALUE_ABSENT ? value_int(2) : call->args[0];
    struct value remainder = value_operate(call->run, OP_MODULO, call->self, divisor);
    return value_bool(remainder.integer == call->variant);
}

static struct value is_related(const struct call *call) {
    return value_operate(call->run, (enum operation)call->variant, call->self, call->args[0]);
}

#define RELATION(name, operation)                                                                            \
    { name, is_related, {"other"}, .variant = (operation) }

const struct builtin JINJA_TESTS[] = {
    {"boolean", is_of_kind, .variant = KIND(BOOL)},
    {"callable", is_of_kind, .variant = KIND(UNDEFINED) | KIND(MACRO) | KIND(FUNCTION) | KIND(METHOD)},
    {"defined", is_of_kind, .variant = ~KIND(UNDEFINED)},
    {"float", is_of_kind, .variant = KIND(FLOAT)},
    {"integer", is_of_kind, .variant = KIND(INT)},
    {"iterable", is_of_kind, .variant = ITERABLES},
    {"mapping", is_of_kind, .variant = KIND(DICT)},
    {"none", is_of_kind, .variant = KIND(NONE)},
    {"number", is_of_kind, .variant = KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"sequence", is_of_kind, .variant = SEQUENCES},
    {"string", is_of_kind, .variant = KIND(TEXT)},
    {"undefined", is_of_kind, .variant = KIND(UNDEFINED)},
    {"false", is_boolean_value, .variant = false},
    {"true", is_boolean_value, .variant = true},
    {"sameas", is_same, .parameters = {"other"}},
    {"divisibleby", has_remainder, {"num"}, .variant = 0},
    {"even", has_remainder, .variant = 0},
    {"odd", has_remainder, .variant = 1},
    RELATION("==", OP_EQUAL),
    RELATION("eq", OP_EQUAL),
    RELATION("equalto", OP_EQUAL),
    RELATION("!=", OP_UNEQUAL),
    RELATION("ne", OP_UNEQUAL),
    RELATION("lt", OP_LESS),
    RELATION("le", OP_AT_MOST),
    RELATION("gt", OP_GREATER),
    RELATION("ge", OP_AT_LEAST),
    RELATION("in", OP_IN),
    {0}};
