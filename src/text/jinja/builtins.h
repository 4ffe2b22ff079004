/* The filters, tests, methods and functions that a template may call. */
#ifndef IDEM_TEXT_JINJA_BUILTINS_H
#define IDEM_TEXT_JINJA_BUILTINS_H

#include "text/jinja/value.h"

enum { MAX_PARAMETERS = 4 };

struct call {
    struct run *run;
    struct value self; /* what is filtered or tested, or owns the method */
    /* Unless the builtin takes any arguments, it finds one in `args` for each parameter, perhaps absent. */
    const struct value *args;
    size_t n_args;
    const struct dict *keywords; /* may be NULL */
    int variant;
};

struct builtin {
    const char *name; /* NULL ends a table */
    struct value (*function)(const struct call *call);
    const char *parameters[MAX_PARAMETERS];
    int variant;    /* for a function that serves several names */
    bool takes_any; /* arguments */
};

extern const struct builtin JINJA_FILTERS[], JINJA_TESTS[], JINJA_METHODS[], JINJA_FUNCTIONS[];

const struct builtin *builtin_find(const struct builtin *table, struct view name); /* or NULL */
/* As builtin_find, but refuses a name that is not there, as in "the filter 'NAME' is not supported". */
const struct builtin *builtin_need(struct run *run, const struct builtin *table, struct view name);
/* Refuses arguments that match no parameter. It reads only their number and the keywords' names. */
void builtin_check(const struct builtin *builtin, const struct call *call);
struct value builtin_call(const struct builtin *builtin, struct call call);

#endif
