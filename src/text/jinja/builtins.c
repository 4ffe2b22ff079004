/* Calling a builtin, and the global functions. */
#include "text/jinja/builtins.h"

#include "text/jinja/print.h"

const struct builtin *builtin_find(const struct builtin *table, struct view name) {
    for (; table->name; table++)
        if (view_equal(name, view_of(table->name))) return table;
    return NULL;
}

const struct builtin *builtin_need(struct run *run, const struct builtin *table, struct view name) {
    const struct builtin *builtin = builtin_find(table, name);
    const char *kind = table == JINJA_FILTERS ? "filter" : table == JINJA_TESTS ? "test" : "method";
    if (!builtin) RUN_REFUSE(run, "the %s '%.*s' is not supported", kind, (int)MIN(name.size, 80), name.data);
    return builtin;
}

static const struct value *find_keyword(const struct call *call, const char *name) {
    return call->keywords ? dict_find(call->run, call->keywords, value_own(name)) : NULL;
}

void builtin_check(const struct builtin *builtin, const struct call *call) {
    size_t n_bound = 0;
    for (size_t i = 0; i < MAX_PARAMETERS && builtin->parameters[i]; i++)
        n_bound += i < call->n_args || find_keyword(call, builtin->parameters[i]);
    if (n_bound < call->n_args + (call->keywords ? call->keywords->keys.size : 0))
        RUN_REFUSE(call->run, "'%s' is not supported with these arguments", builtin->name);
}

struct value builtin_call(const struct builtin *builtin, struct call call) {
    call.variant = builtin->variant;
    if (builtin->takes_any) return builtin->function(&call);
    builtin_check(builtin, &call);
    struct value bound[MAX_PARAMETERS] = {0};
    for (size_t i = 0; i < MAX_PARAMETERS && builtin->parameters[i]; i++) {
        const struct value *given =
            i < call.n_args ? &call.args[i] : find_keyword(&call, builtin->parameters[i]);
        if (given) bound[i] = *given;
    }
    call.args = bound;
    return builtin->function(&call);
}

/* ---- Functions ---- */

static void add_pairs(struct run *run, struct dict *dict, struct list pairs) {
    for (size_t i = 0; i < pairs.size; i++) {
        struct list pair = value_items(run, pairs.items[i]);
        if (pair.size != 2) value_fail(run, "take for a pair", pairs.items[i]);
        dict_set(run, dict, pair.items[0], pair.items[1]);
    }
}

/* The variant is the kind: a dict or a namespace. */
static struct value make_mapping(const struct call *call) {
    struct run *run = call->run;
    struct value made = value_new_dict(run);
    made.kind = (enum value_kind)call->variant;
    for (size_t i = 0; i < call->n_args; i++) {
        struct value given = call->args[i];
        add_pairs(run, made.dict,
                  given.kind == VALUE_DICT ? dict_pairs(run, given.dict) : value_items(run, given));
    }
    if (call->keywords) add_pairs(run, made.dict, dict_pairs(run, call->keywords));
    return made;
}

static struct value make_range(const struct call *call) {
    enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */
    struct run *run = call->run;
    bool has_start = call->args[1].kind != VALUE_ABSENT;
    int64_t next = has_start ? value_as_int(run, call->args[0]) : 0;
    int64_t stop = value_as_int(run, call->args[has_start]);
    int64_t step = call->args[2].kind != VALUE_ABSENT ? value_as_int(run, call->args[2]) : 1;
    if (step == 0) RUN_WRONG(run, "a range's step is zero");
    struct list numbers = {0};
    while (step > 0 ? next < stop : next > stop) {
        if (numbers.size == MAX_RANGE)
            RUN_REFUSE(run, "it was stopped at its limit of %d numbers in a range", MAX_RANGE);
        list_append(run, &numbers, value_int(next));
        if (__builtin_add_overflow(next, step, &next)) break;
    }
    return value_list(VALUE_RANGE, numbers);
}

static struct value raise_exception(const struct call *call) {
    struct text message = value_to_text(call->run, call->args[0]);
    RUN_WRONG(call->run, "%.*s", TEXT_EXCERPT(message, 600));
}

const struct builtin JINJA_FUNCTIONS[] = {
    {"dict", make_mapping, .variant = VALUE_DICT, .takes_any = true},
    {"namespace", make_mapping, .variant = VALUE_NAMESPACE, .takes_any = true},
    {"raise_exception", raise_exception, .parameters = {"message"}},
    {"range", make_range, .parameters = {"start", "stop", "step"}},
    {0}};
