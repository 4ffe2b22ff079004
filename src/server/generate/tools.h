/* The tools of a request, in the form that the chat template takes. */
#ifndef IDEM_SERVER_GENERATE_TOOLS_H
#define IDEM_SERVER_GENERATE_TOOLS_H

#include "server/http/body.h"
#include "server/http/exchange.h"

/* A zeroed one is empty. */
struct toolset {
    struct buffer definitions; /* of char *, each owned */
    size_t n_hidden;           /* the last ones: they may be called, but the system turn leaves them out */
    size_t cost;               /* of a parsed copy of the definitions */
    struct buffer strict;      /* of bool, for each definition; empty if none is */
    struct buffer must_call;   /* as in idem_tools */
    bool forbidden;            /* the reply may call none */
    bool single;               /* the reply ends after its first call */
};

idem_status toolset_read_name(const struct fields *fields, const char *key, const char **name);
/* Adds a definition as it is. */
idem_status toolset_add(struct toolset *toolset, struct exchange *exchange, json_t *definition,
                        idem_error *err);
/* Adds the definition that is made of these. The description and the schema may be NULL. */
idem_status toolset_add_function(struct toolset *toolset, struct exchange *exchange, const char *name,
                                 const char *description, json_t *schema, idem_error *err);
/* Reads `strict` for the tool that was added last. */
idem_status toolset_read_strict(struct toolset *toolset, const struct fields *tool);
const bool *toolset_strictness(const struct toolset *toolset); /* as idem_grammar_options takes it */
size_t toolset_count(const struct toolset *toolset);
const char *toolset_definition(const struct toolset *toolset, size_t index);

/* Makes the reply call this tool, or any if the name is "". */
void toolset_require(struct toolset *toolset, const char *name);
/* `parallel_tool_calls`, and `tool_choice` unless it is an object, as both of OpenAI's protocols have them.
 */
idem_status toolset_read_openai_choice(struct toolset *toolset, const struct fields *body);

/* What the prompt offers, or what the reply may call. It has no calls. */
idem_tools toolset_view(const struct toolset *toolset, bool with_hidden);
void toolset_free(struct toolset *toolset);

#endif
