/* The listening socket. */
#ifndef IDEM_SERVER_HTTP_LISTENER_H
#define IDEM_SERVER_HTTP_LISTENER_H

#include "base/error.h"

struct listener {
    int socket; /* non-blocking; the caller closes it */
    char url[96];
    bool is_local;
};

idem_status listener_open(const char *host, int port, struct listener *listener, idem_error *err);

#endif
