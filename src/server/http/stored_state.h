/* The server stores no conversation. A request that counts on one would be answered without its history, so
 * it is refused, on whatever route it comes. */
#ifndef IDEM_SERVER_HTTP_STORED_STATE_H
#define IDEM_SERVER_HTTP_STORED_STATE_H

#include <jansson.h>

#include "base/error.h"

/* `body` may be NULL. A failure may set *code to one on which clients send their whole history again. */
idem_status stored_state_refuse(const json_t *body, const char **code, idem_error *err);

#endif
