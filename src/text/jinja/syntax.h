/* The syntax tree of a template. */
#ifndef IDEM_TEXT_JINJA_SYNTAX_H
#define IDEM_TEXT_JINJA_SYNTAX_H

#include "text/jinja/operators.h"

/* With the fields of a node that each kind uses. */
enum node_kind {
    NODE_CONSTANT,    /* constant */
    NODE_NAME,        /* symbol, and its spelling in constant */
    NODE_LIST,        /* [items] */
    NODE_TUPLE,       /* (items) */
    NODE_DICT,        /* {items}, which are keys and values by turns */
    NODE_ATTRIBUTE,   /* left.constant */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[items], which are the start, the stop and the step */
    NODE_OPERATION,   /* left operation right */
    NODE_NEGATIVE,    /* -left */
    NODE_NOT,         /* not left */
    NODE_AND,         /* left and right */
    NODE_OR,          /* left or right */
    NODE_CONDITIONAL, /* left if condition else right, which may be NULL */
    NODE_CALL,        /* left(items) */
    NODE_BUILTIN,     /* left | builtin(items), left is builtin(items), or left.builtin(items) */
    NODE_KEYWORD,     /* among a call's items: constant=left, or **left if the constant is absent */
    NODE_CAPTURE,     /* the text that body writes, in a scope of its own */

    NODE_WRITE, /* {{ left }} */
    NODE_IF,    /* if condition: body, else: otherwise */
    NODE_FOR,   /* for left in right if condition: body, else: otherwise */
    NODE_SET,   /* set left = right */
    NODE_MACRO, /* macro left(items): body. Each item is a name, with its default, if any, in `right`. */
    NODE_BREAK,
    NODE_CONTINUE
};

struct node {
    enum node_kind kind;
    int line;
    struct node *next; /* in a list of items or statements */
    struct node *left, *right, *condition, *items, *body, *otherwise;
    struct value constant;
    size_t symbol;
    enum operation operation;
    const struct builtin *builtin;
    bool looks_ahead; /* of a loop: its body asks about later items, as `loop.last` does */
};

struct jinja_template {
    struct run memory;
    struct node *statements;
    struct dict symbols; /* from each name to its number */
    size_t loop_symbol;
};

#endif
