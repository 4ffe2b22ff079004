/* The conversation that every chat protocol is translated to. It is tidied as it is built, so that it keeps
 * its prefix from one request to the next. */
#ifndef IDEM_SERVER_GENERATE_CONVERSATION_H
#define IDEM_SERVER_GENERATE_CONVERSATION_H

#include "server/generate/tools.h"

enum role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

/* Zero it but for the exchange. It copies what it is given. Free it after a failure too. */
struct conversation {
    struct exchange *exchange;
    struct toolset tools;
    idem_chat_options options;
    bool continues; /* the last turn, if it is the assistant's text, is the start of the reply */

    struct buffer turns, calls; /* of struct turn and of idem_tool_call */
    json_t *call_ranks;         /* from an id to the place of the last call that had it */
    bool wants_gap;             /* before more text in this turn */
};

/* Reads `role`, of which `developer` is another word for `system`. */
idem_status conversation_read_role(const struct fields *message, bool may_be_tool, enum role *role);
/* Leading system turns become one. */
idem_status conversation_open_turn(struct conversation *conversation, enum role role, idem_error *err);
/* Opens an assistant's turn, unless the last one is such. */
idem_status conversation_enter_reply(struct conversation *conversation, idem_error *err);
/* Opens the turn of a tool's result. The id may be NULL. */
idem_status conversation_open_result(struct conversation *conversation, const char *id, idem_error *err);

/* These add to the last turn. */
void conversation_add_text(struct conversation *conversation, const char *text, size_t n_bytes);
/* A field that must be a string. */
idem_status conversation_read_text(struct conversation *conversation, const struct fields *fields,
                                   const char *key);
idem_status conversation_read_reasoning(struct conversation *conversation, const struct fields *fields,
                                        const char *key);
/* A field that must be a string or a list of text parts. */
idem_status conversation_read_content(struct conversation *conversation, const struct fields *fields,
                                      const char *key);
idem_status conversation_read_part(struct conversation *conversation, const struct fields *part);
/* The arguments are an object, its JSON text, or NULL. The id may be NULL. */
idem_status conversation_add_call(struct conversation *conversation, const char *id, const char *name,
                                  json_t *arguments, idem_error *err);

/* Is the last turn the start of the reply? */
bool conversation_is_continued(const struct conversation *conversation);
/* Gives the tokens of the prompt, and whether the reply starts inside its reasoning. Free *ids. */
idem_status conversation_encode(struct conversation *conversation, int32_t **ids, size_t *n_ids,
                                bool *in_reasoning, idem_error *err);
void conversation_free(struct conversation *conversation);

#endif
