/* Regular expressions as ECMAScript has them, which is JSON Schema's dialect, with Python's spellings of
 * named groups and anchors. Looking ahead works. Looking behind, \b, back-references and flags are refused.
 */
#ifndef IDEM_GRAMMAR_REGULAR_REGEX_H
#define IDEM_GRAMMAR_REGULAR_REGEX_H

#include "base/error.h"
#include "grammar/regular/term.h"

enum regex_extent { REGEX_WHOLE, REGEX_ANYWHERE /* as a schema's `pattern` */ };

idem_status regex_read(struct terms *terms, struct view pattern, enum regex_extent extent, term *out,
                       idem_error *err);
/* For a pattern that is known to be sound. */
term regex_term(struct terms *terms, struct view pattern, enum regex_extent extent);

#endif
