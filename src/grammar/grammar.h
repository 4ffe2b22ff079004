/* The rules for the replies to one request. Read-only once open. */
#ifndef IDEM_GRAMMAR_GRAMMAR_H
#define IDEM_GRAMMAR_GRAMMAR_H

#include <jansson.h>

#include "base/view.h"
#include "grammar/compiler.h"
#include "text/chat/tools.h"

struct idem_grammar {
    idem_grammar_compiler *compiler;
    idem_grammar_options options;
    json_t *format; /* the answer's schema, or its choices; NULL for other formats */
    json_t *tools;  /* from each name to {"parameters": SCHEMA, "strict": BOOLEAN}; NULL if there are none */
    struct xgrammar_grammar *compiled; /* of all that follows the reasoning; NULL if that is free */
};

/* Writes the EBNF of all that follows the reasoning. */
idem_status grammar_write_rules(const idem_grammar *grammar, struct buffer *out, idem_error *err);
/* Is the answer a text in a format that must reach the client byte for byte, through a chat's reader? */
bool grammar_rules_bytes(const idem_grammar *grammar);
/* Reads an answer as a client would, and checks it and its strict calls against their formats. */
idem_status grammar_check_reply(const idem_grammar *grammar, struct view text, idem_error *err);

#endif
