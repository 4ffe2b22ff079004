/* A conversation as a prompt: what the template writes, and then the start of the reply. */
#ifndef IDEM_TEXT_CHAT_PROMPT_H
#define IDEM_TEXT_CHAT_PROMPT_H

#include "text/chat/variables.h"

#define TEMPLATE_CANNOT_RUN "the chat template cannot be run: "

struct prompt {
    struct buffer text;  /* UTF-8 without a NUL */
    struct buffer marks; /* the idem_tags of each byte */
    bool in_reasoning;   /* the reply starts inside its reasoning */
    uint64_t n_steps;    /* that rendering took */
};

/* For a usable template. Free the prompt, which is empty after a failure. */
idem_status prompt_render(const struct chat *chat, struct prompt *prompt, idem_error *err);
void prompt_add(struct prompt *prompt, struct view text, idem_tags tags);
idem_status prompt_encode(const struct prompt *prompt, const struct tokenizer *tokenizer, int32_t **ids,
                          size_t *n_ids, idem_error *err);
/* Is this the last thing that the template wrote, but for white space? */
bool prompt_ends_with(const struct prompt *prompt, const char *tag);
void prompt_free(struct prompt *prompt);

#endif
