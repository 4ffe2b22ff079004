/* Conversations as prompts. Templates are recognized and their rules are written out here: no Jinja runs. */
#ifndef IDEM_TEXT_CHAT_CHAT_H
#define IDEM_TEXT_CHAT_CHAT_H

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/unicode.h"

/* Recognizes a template's text, which is empty if there is none. */
enum chat_style chat_style_of(struct view template_text);

/* As idem_chat_render_with_tools, for a known style, and tools and options that are not NULL. Sets the
 * outputs only on success. */
idem_status chat_render(enum chat_style style, const idem_message *messages, size_t n_messages,
                        const idem_tools *tools, const idem_chat_options *options, char **text,
                        bool *in_reasoning, idem_error *err);

#endif
