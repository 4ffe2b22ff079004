/* Telling the reasoning, the answer and the tool calls of a reply apart, as it comes. */
#ifndef IDEM_TEXT_CHAT_REPLY_H
#define IDEM_TEXT_CHAT_REPLY_H

#include "base/error.h"

/* As idem_reply_open, for options that are not NULL. Calls are read in either dialect: the model's own says
 * only how a call that it must make has been opened. */
idem_status reply_open(idem_call_dialect dialect, const idem_reply_options *options, idem_reply **out,
                       idem_error *err);

#endif
