/* What the operators, dots and brackets of an expression do. */
#ifndef IDEM_TEXT_JINJA_OPERATORS_H
#define IDEM_TEXT_JINJA_OPERATORS_H

#include "text/jinja/value.h"

enum operation {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_CONCATENATE,
    OP_EQUAL,
    OP_UNEQUAL,
    OP_LESS,
    OP_AT_MOST,
    OP_GREATER,
    OP_AT_LEAST,
    OP_IN,
    OP_NOT_IN
};

struct value value_operate(struct run *run, enum operation operation, struct value a, struct value b);
struct value value_attribute(struct run *run, struct value owner, struct value name); /* owner.name */
struct value value_item(struct run *run, struct value owner, struct value key);       /* owner[key] */
/* A bound that is left out is none. */
struct value value_slice(struct run *run, struct value owner, struct value start, struct value stop,
                         struct value step);
_Noreturn void refuse_formatting(struct run *run); /* of a string, with `%` */

#endif
