/* The HTTP server. It reaches the engine through idem.h alone, and logs to standard error.
 *
 * One thread runs libevent and never waits for the others. Each request gets a thread of its own, on which
 * its route is plain blocking code (exchange.h). One more thread runs the engine (runner.h). */
#ifndef IDEM_SERVER_SERVER_H
#define IDEM_SERVER_SERVER_H

#include "base/error.h"

struct server;

struct server_options {
    const char *host;
    int port;                    /* 0 picks a free one */
    const char *const *api_keys; /* none lets everyone in */
    size_t n_api_keys;
    const char *const *origins; /* of the web pages that may use it; each passes server_is_origin */
    size_t n_origins;
    int timeout_seconds;
};

/* Opens the model anew, for a reload. It is called on a thread of its own. */
struct model_source {
    idem_status (*open)(const void *user, idem_model **out, idem_error *err);
    const void *user;
};

bool server_is_origin(const char *text);

/* Takes the port, so that a taken one is reported before a model is loaded. Clients wait until server_run.
 * What the options point to must outlive the server. */
idem_status server_open(const struct server_options *options, struct server **out, idem_error *err);
/* Loads the model on its device. It takes over the model, even if it fails. */
idem_status server_load(struct server *server, idem_model *model, struct model_source source,
                        const idem_engine_options *options, idem_error *err);
const idem_plan *server_plan(const struct server *server); /* between server_load and server_run */
const char *server_url(const struct server *server);
bool server_is_local(const struct server *server); /* can only this machine reach it? */
/* Reloads on SIGHUP. Serves until SIGTERM or SIGINT, then finishes the requests in progress. A second signal
 * cuts them off. If the engine fails, it answers the open requests with the cause, and returns that. */
idem_status server_run(struct server *server, idem_error *err);
void server_close(struct server *server); /* accepts NULL */

#endif
