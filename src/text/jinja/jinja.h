/* A bounded interpreter of the Jinja that chat templates use, set up as transformers sets it up. What it does
 * not have it refuses by name, with IDEM_ERR_UNSUPPORTED and the line. */
#ifndef IDEM_TEXT_JINJA_JINJA_H
#define IDEM_TEXT_JINJA_JINJA_H

#include "text/jinja/value.h"

enum { JINJA_MAX_SOURCE_BYTES = 1 << 20 };

struct jinja_template; /* read-only once open, so threads may share one */

idem_status jinja_open(struct view source, struct jinja_template **out, idem_error *err);
void jinja_close(struct jinja_template *template);

/* For the body of a run, in which the variables were made. It sets the run's limits by their size. A template
 * that raises an exception, or fails as it would in Jinja, gives IDEM_ERR_ARGUMENT. */
struct text jinja_render(struct run *run, const struct jinja_template *template,
                         const struct dict *variables);

#endif
