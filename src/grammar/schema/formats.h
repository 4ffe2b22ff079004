/* The formats of strings. Each language is a part of its standard's that common parsers take. */
#ifndef IDEM_GRAMMAR_SCHEMA_FORMATS_H
#define IDEM_GRAMMAR_SCHEMA_FORMATS_H

#include "grammar/regular/term.h"

term format_term(struct terms *terms, const char *name); /* TERM_ANYTHING for a name that is not known */

#endif
