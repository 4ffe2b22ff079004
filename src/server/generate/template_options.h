/* The fields of a request that become variables of the chat template. */
#ifndef IDEM_SERVER_GENERATE_TEMPLATE_OPTIONS_H
#define IDEM_SERVER_GENERATE_TEMPLATE_OPTIONS_H

#include "server/generate/conversation.h"

/* An effort turns thinking on, or off if it is "none". */
idem_status conversation_read_effort(struct conversation *conversation, const struct fields *fields,
                                     const char *key);
/* `enable_thinking` and `chat_template_kwargs`, which override a protocol's own fields. */
idem_status conversation_read_kwargs(struct conversation *conversation, const struct fields *body);

#endif
