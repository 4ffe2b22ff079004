/* libevent's HTTP server, with what it lacks: limits on connections, on buffered input and on time, and word
 * of a client that leaves before its reply. Only the thread of the event loop may call these. */
#ifndef IDEM_SERVER_HTTP_CONNECTIONS_H
#define IDEM_SERVER_HTTP_CONNECTIONS_H

#include <event2/event.h>
#include <event2/http.h>

#include "base/error.h"

struct connections;
struct connection;

struct connections_options {
    int timeout_seconds;
    /* A whole request has arrived, whose body may be past MAX_BODY_BYTES. It is valid until its reply is
     * complete or its client is gone. */
    void (*on_request)(void *user, struct connection *connection, struct evhttp_request *request);
    /* Something was refused before it became a request. */
    void (*on_refusal)(void *user, const char *client, int status, const char *message);
    void *user;
};

/* Takes over the listening socket, even if it fails. */
idem_status connections_open(struct event_base *base, int socket, const struct connections_options *options,
                             struct connections **out, idem_error *err);
void connections_close(struct connections *connections); /* accepts NULL */
/* Closes the listening socket, and each connection after its reply. */
void connections_stop_accepting(struct connections *connections);
/* Closes the connections on which a reply is not yet wholly sent. */
void connections_cut_off(struct connections *connections);
bool connections_answering(const struct connections *connections); /* are there any such? */
int connections_count(const struct connections *connections);

/* Neither is called after the last part of the reply has been given. */
struct connection_watcher {
    void (*on_sent)(void *user); /* all that was given has gone out */
    void (*on_gone)(void *user); /* the connection no longer exists */
    void *user;
};

struct reply_part {
    int status;               /* with the type, taken from the first part */
    const char *content_type; /* NULL if there is no body */
    const char *bytes;
    size_t n_bytes;
    bool is_last;
};

const char *connection_client(const struct connection *connection);
void connection_watch(struct connection *connection, struct connection_watcher watcher);
/* A reply of one part gets a Content-Length; a longer one is sent in chunks. */
void connection_send(struct connection *connection, const struct reply_part *part);
void connection_drop(struct connection *connection);

#endif
