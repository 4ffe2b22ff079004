/* Which web pages may use the server.
 *
 * Any page that the user has open can make the browser post to a port of this machine, and the browser then
 * names the page in Origin. A page that points its own name at this machine (DNS rebinding) can read the
 * replies too, and Host then holds that name. Neither knows an API key. */
#ifndef IDEM_SERVER_HTTP_ORIGINS_H
#define IDEM_SERVER_HTTP_ORIGINS_H

#include <event2/http.h>

#include "base/error.h"

struct origins {
    const char *const *allowed; /* each passes origins_is_valid */
    size_t n_allowed;
    const char *own_host; /* as the server was told to listen on it */
    bool checks_origin;   /* there is no API key */
    bool checks_host;     /* besides, only this machine can reach the server, so it has no other names */
};

/* Is it "*", "null", or SCHEME://HOST with perhaps a port, and with no path but "/"? */
bool origins_is_valid(const char *text);
/* Fails for a request from a foreign page. Gives the reply to an allowed page the headers that let it be
 * read. */
idem_status origins_admit(const struct origins *origins, struct evhttp_request *request, idem_error *err);

/* A preflight is a browser's question whether a page may send a request. It carries no key. */
bool origins_is_preflight(struct evhttp_request *request);
/* After origins_admit: adds the headers that say yes, or fails. */
idem_status origins_answer_preflight(const struct origins *origins, struct evhttp_request *request,
                                     idem_error *err);

#endif
