/* A conversation as the library takes it. A prompt has no ids, so only their order ties results to calls. But
 * clients list results as they finished, and trim some away, or the calls that they answer. */
#ifndef IDEM_SERVER_GENERATE_ARRANGEMENT_H
#define IDEM_SERVER_GENERATE_ARRANGEMENT_H

#include "server/generate/conversation.h"

extern const char *const ROLE_NAMES[ROLE_TOOL + 1];

/* Its texts are the conversation's. */
struct arrangement {
    idem_message *messages;
    const char **names;
    idem_tool_call *calls;
    size_t n_messages, n_calls;
    struct buffer images, image_places; /* of idem_image * and of idem_image_place */
};

/* After a reply, the results of its calls take the places of all results in the order of those calls, and the
 * others follow them. A note stands for a result that is missing before one that is there. Free it after a
 * failure too. */
idem_status arrangement_make(const struct conversation *conversation, struct arrangement *out,
                             idem_error *err);
void arrangement_free(struct arrangement *arrangement);

#endif
