/* What a conversation must be, whatever the template. */
#ifndef IDEM_TEXT_CHAT_CHECK_H
#define IDEM_TEXT_CHAT_CHECK_H

#include "text/chat/variables.h"

idem_status chat_check(const struct chat *chat, idem_error *err);

#endif
