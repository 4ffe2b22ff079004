/* Telling the reasoning, the answer and the tool calls of a reply apart, as it comes. */
#ifndef IDEM_TEXT_CHAT_REPLY_H
#define IDEM_TEXT_CHAT_REPLY_H

#include "text/tokenizer/tokenizer.h"

/* As idem_reply_open, for options that are not NULL. */
idem_status reply_open(enum chat_style style, const idem_reply_options *options, idem_reply **out,
                       idem_error *err);

#endif
