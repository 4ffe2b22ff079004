/* The prompt of a record that holds a conversation, in the form of OpenAI's chat completions. */
#ifndef IDEM_CLI_MESSAGES_H
#define IDEM_CLI_MESSAGES_H

#include "cli/images.h"

extern const char *const MESSAGES_FIELDS[]; /* those that are read, then NULL */

struct chat_defaults {
    const char *system; /* for a conversation that starts with no system message; may be NULL */
    idem_switch thinking;
    bool no_reply; /* end after the last message */
};

/* Appends to a buffer of int32_t, and fills an empty list of images. `in_reasoning` is as in
 * idem_chat_encode. */
idem_status messages_encode(const struct record *record, const idem_model *model,
                            const struct chat_defaults *defaults, struct buffer *ids,
                            struct image_list *images, bool *in_reasoning, idem_error *err);

#endif
