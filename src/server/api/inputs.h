/* Each chat protocol's conversation, tools and thinking fields, translated into a conversation. */
#ifndef IDEM_SERVER_API_INPUTS_H
#define IDEM_SERVER_API_INPUTS_H

#include "server/generate/conversation.h"

idem_status chat_input_read(struct conversation *conversation, const struct fields *body);
idem_status messages_input_read(struct conversation *conversation, const struct fields *body);
/* `origins` is an empty object. Each tool gets an entry there, under the name that the model knows it by:
 * {"name", "namespace" if it has one, "custom": whether it takes free text}. */
idem_status responses_input_read(struct conversation *conversation, const struct fields *body,
                                 json_t *origins);

/* The one argument of a tool that takes free text. */
#define CUSTOM_TOOL_KEY "input"

#endif
