#include "server/http/connections.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

#include "server/http/errors.h"
#include "server/limits.h"

enum {
    LINGER_SECONDS = 5,
    SPARE_FILES = 128,                  /* for the model's files and the driver */
    MAX_RAW_BYTES = 2 * MAX_BODY_BYTES, /* of one request, with its headers and the framing of its chunks */
    SMALL_REQUEST_BYTES = 64 << 10      /* let in even when uploads are at their limit */
};

enum state {
    WAITING,   /* for a request, or the rest of one */
    ANSWERING, /* until the last byte of the reply has gone out */
    REFUSING   /* taken away from evhttp, to send an error and close */
};

struct connection {
    struct connections *all;
    struct bufferevent *socket;
    struct evhttp_connection *http; /* NULL until it has been adopted */
    struct event *soon, *deadline;
    enum state state;
    size_t n_received;              /* bytes that are not yet part of a whole request */
    struct evhttp_request *request; /* until the last part of its reply is given */
    bool reply_started;
    struct connection_watcher watcher;
    LIST_ENTRY(connection) link;
};

struct connections {
    struct connections_options options;
    struct evhttp *http;
    struct evhttp_bound_socket *bound; /* NULL once it has stopped accepting */
    LIST_HEAD(, connection) list;
    int max_served, n_served, n_refusing;
    size_t n_received;
};

static void set_received(struct connection *connection, size_t n_bytes) {
    connection->all->n_received += n_bytes - connection->n_received;
    connection->n_received = n_bytes;
}

/* For the whole of a request: a timeout for each read would let a slow sender stay for ever. */
static void set_deadline(struct connection *connection, int seconds) {
    evtimer_add(connection->deadline, &(struct timeval){.tv_sec = seconds});
}

const char *connection_client(const struct connection *connection) {
    char *address;
    ev_uint16_t port;
    evhttp_connection_get_peer(connection->http, &address, &port);
    return address;
}

void connection_drop(struct connection *connection) { evhttp_connection_free(connection->http); }

/* ---- Refusing. Closing a socket with unread input resets it, and the client would lose the error. So what
 * it still sends is read and dropped for a while. ---- */

static void discard_input(struct bufferevent *socket, void *user) {
    (void)user;
    struct evbuffer *input = bufferevent_get_input(socket);
    evbuffer_drain(input, evbuffer_get_length(input));
}

static void end_output(struct bufferevent *socket, void *user) {
    (void)user;
    shutdown(bufferevent_getfd(socket), SHUT_WR);
}

static void end_refusal(struct bufferevent *socket, short what, void *user) {
    (void)socket, (void)what;
    connection_drop(user);
}

static void refuse(struct connection *connection, int status, const char *message) {
    struct connections *all = connection->all;
    all->options.on_refusal(all->options.user, connection_client(connection), status, message);
    connection->state = REFUSING;
    all->n_served--;
    all->n_refusing++;
    /* What evhttp has not taken yet is about to be dropped, and should not crowd others out. */
    set_received(connection,
                 connection->n_received - evbuffer_get_length(bufferevent_get_input(connection->socket)));
    struct buffer body = {0};
    report_error(&body, ERRORS_OF_OPENAI, status, NULL, message);
    struct evbuffer *output = bufferevent_get_output(connection->socket);
    evbuffer_unfreeze(output, 1);
    evbuffer_drain(output, evbuffer_get_length(output));
    evbuffer_freeze(output, 1);
    evbuffer_add_printf(output,
                        "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                        "%sConnection: close\r\n\r\n",
                        status, body.size, status == HTTP_SERVUNAVAIL ? "Retry-After: 1\r\n" : "");
    evbuffer_add(output, body.data, body.size);
    buffer_free(&body);
    bufferevent_setcb(connection->socket, discard_input, end_output, end_refusal, connection);
    bufferevent_enable(connection->socket, EV_READ | EV_WRITE);
    set_deadline(connection, LINGER_SECONDS);
}

static void refuse_with_limit(struct connection *connection, int status, const char *what, int limit) {
    char message[200];
    snprintf(message, sizeof message, "%s (the limit is %d)", what, limit);
    refuse(connection, status, message);
}

static bool holds(struct evbuffer *buffer, const char *text) {
    return evbuffer_search(buffer, text, strlen(text), NULL).pos >= 0;
}

/* What evhttp refuses, it answers with a web page, and it offers no hook. The page has not been sent yet. */
static void replace_error_page(struct connection *connection) {
    struct evbuffer *output = bufferevent_get_output(connection->socket);
    if (connection->state != WAITING || !holds(output, "Content-Type: text/html")) return;
    if (holds(output, " 413 "))
        refuse_with_limit(connection, HTTP_ENTITYTOOLARGE, "the body has too many bytes, or damaged chunks",
                          MAX_BODY_BYTES);
    else if (holds(output, " 501 "))
        refuse(connection, HTTP_BADMETHOD, "the only methods served are GET and POST");
    else
        refuse_with_limit(connection, HTTP_BADREQUEST,
                          "the request is not plain HTTP/1, or its headers have too many bytes",
                          MAX_HEADER_BYTES);
}

static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *user) {
    (void)output;
    struct connection *connection = user;
    if (connection->state == WAITING && change->n_added) event_active(connection->soon, 0, 0);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user) {
    (void)input;
    struct connection *connection = user;
    if (connection->state == REFUSING || !change->n_added) return;
    set_received(connection, connection->n_received + change->n_added);
    bool too_long = connection->n_received > MAX_RAW_BYTES;
    bool crowded =
        connection->all->n_received > MAX_UPLOAD_BYTES && connection->n_received > SMALL_REQUEST_BYTES;
    if (!too_long && !crowded) return;
    if (connection->state == ANSWERING) /* it sends ahead of its replies, and cannot be told in mid-reply */
        event_active(connection->deadline, 0, 0);
    else if (too_long)
        refuse_with_limit(connection, HTTP_ENTITYTOOLARGE, "the body has too many bytes", MAX_BODY_BYTES);
    else
        refuse_with_limit(connection, HTTP_SERVUNAVAIL, "too many bytes are arriving at once; try again",
                          MAX_UPLOAD_BYTES);
}

static void on_deadline(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct connection *connection = user;
    if (connection->state == WAITING && connection->n_received)
        refuse_with_limit(connection, 408, "the request took too many seconds to arrive",
                          connection->all->options.timeout_seconds);
    else
        connection_drop(connection);
}

/* ---- The life of a connection ---- */

static void free_connection(struct connection *connection) {
    if (connection->soon) event_free(connection->soon);
    if (connection->deadline) event_free(connection->deadline);
    free(connection);
}

static void on_close(struct evhttp_connection *http, void *user) {
    (void)http;
    struct connection *connection = user;
    if (connection->request) {
        /* After a network error evhttp leaves an unanswered request to its user; otherwise it frees it. */
        if (!evhttp_request_get_connection(connection->request)) evhttp_request_free(connection->request);
        if (connection->watcher.on_gone) connection->watcher.on_gone(connection->watcher.user);
    }
    evbuffer_remove_cb(bufferevent_get_input(connection->socket), on_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->socket), on_output, connection);
    set_received(connection, 0);
    --*(connection->state == REFUSING ? &connection->all->n_refusing : &connection->all->n_served);
    LIST_REMOVE(connection, link);
    free_connection(connection);
}

/* Runs once evhttp has set the socket up, and before anything is read. The argument of the socket's callbacks
 * is then evhttp's connection, to which libevent 2.1 has no other way until a request is complete. */
static void adopt(struct connection *connection) {
    struct connections *all = connection->all;
    void *http;
    bufferevent_getcb(connection->socket, NULL, NULL, NULL, &http);
    bufferevent_decref(connection->socket);
    if (!http) {
        free_connection(connection);
        return;
    }
    connection->http = http;
    LIST_INSERT_HEAD(&all->list, connection, link);
    all->n_served++;
    evhttp_connection_set_closecb(http, on_close, connection);
    int on = 1;
    setsockopt(bufferevent_getfd(connection->socket), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    bufferevent_set_timeouts(connection->socket, NULL,
                             &(struct timeval){.tv_sec = all->options.timeout_seconds});
    set_deadline(connection, all->options.timeout_seconds);
    bool watched = evbuffer_add_cb(bufferevent_get_input(connection->socket), on_input, connection) &&
                   evbuffer_add_cb(bufferevent_get_output(connection->socket), on_output, connection);
    if (!watched || all->n_served + all->n_refusing > 2 * all->max_served)
        connection_drop(connection);
    else if (all->n_served > all->max_served)
        refuse_with_limit(connection, HTTP_SERVUNAVAIL, "too many connections are open; try again",
                          all->max_served);
}

static void on_soon(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct connection *connection = user;
    if (connection->http)
        replace_error_page(connection);
    else
        adopt(connection);
}

static struct bufferevent *on_accept(struct event_base *base, void *user) {
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection) return NULL;
    connection->all = user;
    connection->soon = event_new(base, -1, 0, on_soon, connection);
    connection->deadline = evtimer_new(base, on_deadline, connection);
    if (connection->soon && connection->deadline)
        connection->socket = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    if (!connection->socket) {
        free_connection(connection);
        return NULL;
    }
    bufferevent_incref(connection->socket); /* evhttp frees it if it cannot set it up */
    event_active(connection->soon, 0, 0);
    return connection->socket;
}

/* ---- Requests and replies ---- */

static void on_reply_sent(struct evhttp_request *request, void *user) {
    (void)request;
    struct connection *connection = user;
    connection->state = WAITING;
    set_deadline(connection, connection->all->options.timeout_seconds);
}

/* evhttp stops reading until the reply starts, and so would miss a client that leaves. Read on, as it does
 * during a reply: with no callback for data, which waits its turn, but with the one for errors. */
static void watch_for_close(struct bufferevent *socket) {
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_error;
    void *http;
    bufferevent_getcb(socket, NULL, &on_write, &on_error, &http);
    bufferevent_setcb(socket, NULL, on_write, on_error, http);
    bufferevent_enable(socket, EV_READ);
}

static void on_request(struct evhttp_request *request, void *user) {
    struct connections *all = user;
    struct connection *connection = LIST_FIRST(&all->list);
    while (connection && connection->http != evhttp_request_get_connection(request))
        connection = LIST_NEXT(connection, link);
    if (!connection) { /* there was no memory for it */
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    connection->state = ANSWERING;
    connection->request = request;
    connection->reply_started = false;
    connection->watcher = (struct connection_watcher){0};
    evtimer_del(connection->deadline);
    set_received(connection, evbuffer_get_length(bufferevent_get_input(connection->socket)));
    evhttp_request_set_on_complete_cb(request, on_reply_sent, connection);
    watch_for_close(connection->socket);
    all->options.on_request(all->options.user, connection, request);
}

void connection_watch(struct connection *connection, struct connection_watcher watcher) {
    connection->watcher = watcher;
}

static void on_chunk_sent(struct evhttp_connection *http, void *user) {
    (void)http;
    struct connection *connection = user;
    connection->watcher.on_sent(connection->watcher.user);
}

static void add_headers(const struct connection *connection, const struct reply_part *part) {
    struct evkeyvalq *asked = evhttp_request_get_input_headers(connection->request);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(connection->request);
    evhttp_add_header(headers, "Content-Type", part->content_type);
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    if (part->status == 401) evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
    if (part->status == HTTP_SERVUNAVAIL) evhttp_add_header(headers, "Retry-After", "1");
    if (!connection->all->bound) evhttp_add_header(headers, "Connection", "close");
    /* HTTP/1.0 has no chunks, and evhttp would promise a kept connection a length of 0. HTTP/1.1 keeps the
     * connection without being asked. */
    const char *wish = evhttp_find_header(asked, "Connection");
    if (!part->is_last && wish && strcasecmp(wish, "close") != 0) evhttp_remove_header(asked, "Connection");
}

void connection_send(struct connection *connection, const struct reply_part *part) {
    struct evhttp_request *request = connection->request;
    struct evbuffer *body = evbuffer_new();
    if (!body || (part->n_bytes && evbuffer_add(body, part->bytes, part->n_bytes) != 0)) {
        if (body) evbuffer_free(body);
        connection_drop(connection);
        return;
    }
    bool is_first = !connection->reply_started;
    connection->reply_started = true;
    if (is_first) add_headers(connection, part);
    if (part->is_last) connection->request = NULL;
    if (is_first && part->is_last) {
        evhttp_send_reply(request, part->status, NULL, body);
    } else {
        if (is_first) evhttp_send_reply_start(request, part->status, NULL);
        evhttp_send_reply_chunk_with_cb(request, body, on_chunk_sent, connection);
        if (part->is_last) evhttp_send_reply_end(request);
    }
    evbuffer_free(body);
}

/* ---- All of them ---- */

/* As many again may be lingering after a refusal. */
static int make_room_for_connections(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return MAX_CONNECTIONS;
    struct rlimit raised = {files.rlim_max, files.rlim_max};
    if (setrlimit(RLIMIT_NOFILE, &raised) == 0) files = raised;
    return (int)MIN((MAX(files.rlim_cur, SPARE_FILES + 2) - SPARE_FILES) / 2, MAX_CONNECTIONS);
}

idem_status connections_open(struct event_base *base, int socket, const struct connections_options *options,
                             struct connections **out, idem_error *err) {
    struct connections *all = calloc(1, sizeof *all);
    *out = NULL;
    if (all) all->http = evhttp_new(base);
    if (all && all->http) all->bound = evhttp_accept_socket_with_handle(all->http, socket);
    if (!all || !all->bound) {
        close(socket);
        connections_close(all);
        return FAIL_NO_MEMORY(err, "the HTTP server");
    }
    all->options = *options;
    all->max_served = make_room_for_connections();
    evhttp_set_allowed_methods(all->http, EVHTTP_REQ_GET | EVHTTP_REQ_POST);
    evhttp_set_max_headers_size(all->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(all->http, MAX_BODY_BYTES);
    evhttp_set_bevcb(all->http, on_accept, all);
    evhttp_set_gencb(all->http, on_request, all);
    *out = all;
    return IDEM_OK;
}

void connections_close(struct connections *connections) {
    if (connections && connections->http) evhttp_free(connections->http);
    free(connections);
}

void connections_stop_accepting(struct connections *connections) {
    evhttp_del_accept_socket(connections->http, connections->bound);
    connections->bound = NULL;
}

void connections_cut_off(struct connections *connections) {
    for (struct connection *at = LIST_FIRST(&connections->list), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        if (at->state == ANSWERING) connection_drop(at);
    }
}

bool connections_answering(const struct connections *connections) {
    const struct connection *at = LIST_FIRST(&connections->list);
    while (at && at->state != ANSWERING) at = LIST_NEXT(at, link);
    return at != NULL;
}

int connections_count(const struct connections *connections) { return connections->n_served; }
