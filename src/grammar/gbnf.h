/* llama.cpp's GBNF, rewritten as XGrammar's EBNF. Lines keep their numbers, for XGrammar's messages. */
#ifndef IDEM_GRAMMAR_GBNF_H
#define IDEM_GRAMMAR_GBNF_H

#include "base/buffer.h"
#include "base/error.h"

idem_status gbnf_rewrite(const char *gbnf, struct buffer *out, idem_error *err);

#endif
