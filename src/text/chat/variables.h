/* A conversation as the variables that transformers gives a chat template. */
#ifndef IDEM_TEXT_CHAT_VARIABLES_H
#define IDEM_TEXT_CHAT_VARIABLES_H

#include "text/chat/template.h"

/* The arguments of idem_chat_encode, none of them NULL. */
struct chat {
    const struct chat_template *template;
    const idem_message *messages;
    size_t n_messages;
    const idem_tools *tools;
    const idem_chat_options *options;
};

static inline bool has_role(const idem_message *message, const char *role) {
    return strcmp(message->role, role) == 0;
}

/* Text from the conversation is marked with the idem_tags that it may hold. These further marks are on text
 * that the template is given, but that is not for the prompt. */
enum {
    MARK_DISGUISE = IDEM_TAGS_NONE + 1, /* before a system message that is passed as a user's */
    MARK_HIDDEN,                        /* after it, and in a tag that the template must not find */
    MARK_CUT                            /* at the end of the text that the reply continues */
};

/* What is asked of one attempt at rendering, besides the options. */
struct attempt {
    bool adds_query; /* an empty one, before the first message that is not the system's */
    bool continues_reasoning;
};

/* For the body of a run, and a conversation that has passed chat_check. */
struct dict *variables_make(struct run *run, const struct chat *chat, struct attempt attempt);

#endif
