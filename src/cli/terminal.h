/* Reading messages from a terminal, with line editing. Lines that are pasted together are one message. */
#ifndef IDEM_CLI_TERMINAL_H
#define IDEM_CLI_TERMINAL_H

#include "base/buffer.h"

void terminal_prepare(void);
/* Fills an empty buffer, whose `failed` the caller tests. Returns false at the end of input. */
bool terminal_read(struct buffer *message);

#endif
