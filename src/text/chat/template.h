/* A model's chat template, and what rendering a few conversations with it has shown. */
#ifndef IDEM_TEXT_CHAT_TEMPLATE_H
#define IDEM_TEXT_CHAT_TEMPLATE_H

#include "text/jinja/jinja.h"
#include "text/tokenizer/tokenizer.h"

enum { N_EFFORTS = 6 };
extern const char *const EFFORTS[N_EFFORTS]; /* the names that protocols have, from the least */

/* Read-only once open. All false is a template that takes whatever it is given. */
struct chat_template {
    idem_error unusable; /* unless its status is IDEM_OK there is no chat, and this says why */
    struct jinja_template *jinja;
    const struct tokenizer *tokenizer;

    idem_call_dialect dialect;
    int32_t turn_token; /* the tag that starts a turn, or -1 */
    bool wants_parts;   /* it writes content only if that is a list of parts */
    bool writes_images; /* from parts */
    bool trims;         /* white space from content */
    bool names_system;  /* in the head of a system turn */
    bool loses_late_system, loses_definitions, loses_calls, loses_results;
    bool thinks_when_asked; /* and only then */
    bool thinks_unprompted; /* the model opens its reasoning itself, unless the prompt has an empty one */
    bool must_think;        /* it refuses to have thinking turned off */
    bool refuses_effort[N_EFFORTS];
};

/* The source may be NULL, and the tokenizer must outlive the result. NULL only if there is no memory. */
struct chat_template *chat_template_open(const char *source, const struct tokenizer *tokenizer);
void chat_template_close(struct chat_template *template);

#endif
