/* A body that is not quite JSON, because of what an agent's history holds: a tool's output that was cut
 * inside a character, or a call in which the model repeated a key. Some clients send those back byte for
 * byte. */
#ifndef IDEM_SERVER_HTTP_HISTORY_BODY_H
#define IDEM_SERVER_HTTP_HISTORY_BODY_H

#include "base/view.h"
#include "server/http/exchange.h"

/* Sets the exchange's body from a text that body_parse has refused: bytes that are not UTF-8 become U+FFFD,
 * and a key keeps its last value. Unless that gives a history with a tool's result, the refusal stands: the
 * status is IDEM_ERR_ARGUMENT, and `err` is left as it was. */
idem_status history_body_read(struct exchange *exchange, struct view text, idem_error *err);

#endif
