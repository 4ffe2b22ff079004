/* What holds a reply to a form: a format for its answer, strict or forced calls, and a budget for its
 * reasoning. */
#ifndef IDEM_SERVER_GENERATE_CONSTRAINTS_H
#define IDEM_SERVER_GENERATE_CONSTRAINTS_H

#include "base/buffer.h"
#include "server/http/body.h"

/* A zeroed one has none. */
struct constraints {
    idem_grammar_options options;
    char format_field[160]; /* that gave the format, for messages */
    struct buffer text;     /* of the format */
    idem_grammar *grammar;
    struct buffer matchers; /* of idem_matcher *, one for each job */
};

/* The fields that every protocol takes: `response_format`, and those of vLLM and llama.cpp. */
idem_status constraints_read(struct constraints *constraints, const struct fields *body);
/* An object with a `type`, as each protocol has one. It may be absent. */
idem_status constraints_read_format(struct constraints *constraints, const struct fields *owner,
                                    const char *key);
idem_status constraints_read_budget(struct constraints *constraints, const struct fields *owner,
                                    const char *key);

/* Once the rest of the options have been set. */
idem_status constraints_compile(struct constraints *constraints, idem_grammar_compiler *compiler,
                                idem_error *err);
/* For each job, once its request is complete. */
idem_status constraints_apply(struct constraints *constraints, idem_request *request, idem_error *err);
void constraints_close(struct constraints *constraints); /* after the jobs */

#endif
