/* libevent 2.1 shows nothing of a connection until a request on it is complete, but it lets its user supply
 * the bufferevent. So each connection here is a reference to its bufferevent. That keeps the socket open
 * until this file lets go of it, whatever evhttp has done in the meantime. */
#include "server/http/connections.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "server/http/refusals.h"
#include "server/limits.h"

enum {
    SPARE_FILES = 128,                  /* for the model's files and the driver */
    MAX_RAW_BYTES = 2 * MAX_BODY_BYTES, /* of one request, with its headers and the framing of its chunks */
    SMALL_REQUEST_BYTES = 64 << 10      /* let in even when uploads are at their limit */
};

struct connection {
    struct connections *all;
    struct bufferevent *socket;
    struct evhttp_connection *http; /* NULL until its first request */
    char client[64];
    struct event *check, *deadline;
    bool is_set_up;
    bool is_answering;              /* from a whole request until the last byte of its reply has gone out */
    size_t n_received;              /* bytes that are not yet part of a whole request */
    struct evhttp_request *request; /* until the last part of its reply is given */
    bool reply_started;
    struct connection_watcher watcher;
    LIST_ENTRY(connection) link;
};

struct connections {
    struct connections_options options;
    struct event_base *base;
    struct evhttp *http;
    struct evhttp_bound_socket *bound; /* NULL once it has stopped accepting */
    /* An epoll set that tells of clients that have left. evhttp does not read while a reply is prepared, and
     * libevent's own EV_CLOSED misses a reset. */
    int hangups;
    struct event *has_hangup;
    LIST_HEAD(, connection) list;
    struct refusals refusals;
    int max_open, n_open;
    size_t n_received;
};

static void set_received(struct connection *connection, size_t n_bytes) {
    connection->all->n_received += n_bytes - connection->n_received;
    connection->n_received = n_bytes;
}

/* For the whole of a request: a timeout for each read would let a slow sender stay for ever. */
static void set_deadline(struct connection *connection) {
    evtimer_add(connection->deadline, &(struct timeval){.tv_sec = connection->all->options.timeout_seconds});
}

const char *connection_client(const struct connection *connection) { return connection->client; }

/* ---- Closing ---- */

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user);

static void free_connection(struct connection *connection) {
    if (connection->check) event_free(connection->check);
    if (connection->deadline) event_free(connection->deadline);
    free(connection);
}

/* Once evhttp has done with it. */
static void release(struct connection *connection) {
    struct connections *all = connection->all;
    epoll_ctl(all->hangups, EPOLL_CTL_DEL, bufferevent_getfd(connection->socket), NULL);
    evbuffer_remove_cb(bufferevent_get_input(connection->socket), on_input, connection);
    bufferevent_decref(connection->socket);
    set_received(connection, 0);
    all->n_open -= connection->is_set_up;
    LIST_REMOVE(connection, link);
    free_connection(connection);
}

static void on_close(struct evhttp_connection *http, void *user) {
    (void)http;
    struct connection *connection = user;
    if (connection->request) {
        /* After a network error evhttp leaves an unanswered request to its user; otherwise it frees it. */
        if (!evhttp_request_get_connection(connection->request)) evhttp_request_free(connection->request);
        if (connection->watcher.on_gone) connection->watcher.on_gone(connection->watcher.user);
    }
    release(connection);
}

void connection_drop(struct connection *connection) {
    if (connection->http) {
        evhttp_connection_free(connection->http); /* calls on_close */
        return;
    }
    /* evhttp frees its side on an error of the socket. If it has done so already, nobody is told. */
    bufferevent_trigger_event(connection->socket, BEV_EVENT_ERROR, 0);
    release(connection);
}

static void on_hangup(evutil_socket_t hangups, short what, void *user) {
    (void)what, (void)user;
    struct epoll_event event;
    while (epoll_wait(hangups, &event, 1, 0) == 1) connection_drop(event.data.ptr);
}

/* ---- Limits ---- */

/* A client that sends ahead of its replies cannot be told in mid-reply. */
static void refuse(struct connection *connection, int status, const char *what, int limit) {
    struct connections *all = connection->all;
    char message[200];
    snprintf(message, sizeof message, "%s (the limit is %d)", what, limit);
    if (!connection->is_answering &&
        refusals_send(&all->refusals, all->base, bufferevent_getfd(connection->socket), status, message,
                      all->max_open))
        all->options.on_refusal(all->options.user, connection->client, status, message);
    connection_drop(connection);
}

static bool is_too_long(const struct connection *connection) {
    return connection->n_received > MAX_RAW_BYTES;
}

static bool is_crowding(const struct connection *connection) {
    return connection->all->n_received > MAX_UPLOAD_BYTES && connection->n_received > SMALL_REQUEST_BYTES;
}

/* evhttp is about to read these bytes, so a refusal waits for on_check. */
static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user) {
    (void)input;
    struct connection *connection = user;
    if (!change->n_added) return;
    set_received(connection, connection->n_received + change->n_added);
    if (is_too_long(connection) || is_crowding(connection)) event_active(connection->check, 0, 0);
}

static void on_deadline(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct connection *connection = user;
    if (connection->n_received)
        refuse(connection, 408, "the request took too many seconds to arrive",
               connection->all->options.timeout_seconds);
    else
        connection_drop(connection);
}

/* ---- Opening ---- */

/* Once evhttp has given the bufferevent its socket, and before anything is read. */
static bool set_up(struct connection *connection) {
    struct connections *all = connection->all;
    int fd = bufferevent_getfd(connection->socket), on = 1;
    connection->is_set_up = true;
    all->n_open++;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    bufferevent_set_timeouts(connection->socket, NULL,
                             &(struct timeval){.tv_sec = all->options.timeout_seconds});
    set_deadline(connection);
    struct sockaddr_storage peer;
    socklen_t length = sizeof peer;
    struct epoll_event hangup = {.events = EPOLLRDHUP, .data.ptr = connection};
    return getpeername(fd, (struct sockaddr *)&peer, &length) == 0 &&
           getnameinfo((struct sockaddr *)&peer, length, connection->client, sizeof connection->client, NULL,
                       0, NI_NUMERICHOST) == 0 &&
           epoll_ctl(all->hangups, EPOLL_CTL_ADD, fd, &hangup) == 0 &&
           evbuffer_add_cb(bufferevent_get_input(connection->socket), on_input, connection);
}

static void on_check(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct connection *connection = user;
    const struct connections *all = connection->all;
    if (!connection->is_set_up && !set_up(connection))
        connection_drop(connection);
    else if (all->n_open > all->max_open)
        refuse(connection, HTTP_SERVUNAVAIL, "too many connections are open; try again", all->max_open);
    else if (is_too_long(connection))
        refuse(connection, HTTP_ENTITYTOOLARGE, "the body has too many bytes", MAX_BODY_BYTES);
    else if (is_crowding(connection))
        refuse(connection, HTTP_SERVUNAVAIL, "too many bytes are arriving at once; try again",
               MAX_UPLOAD_BYTES);
}

static struct bufferevent *on_accept(struct event_base *base, void *user) {
    struct connections *all = user;
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection) return NULL;
    connection->all = all;
    connection->check = event_new(base, -1, 0, on_check, connection);
    connection->deadline = evtimer_new(base, on_deadline, connection);
    if (connection->check && connection->deadline)
        connection->socket = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    if (!connection->socket) {
        free_connection(connection);
        return NULL;
    }
    bufferevent_incref(connection->socket);
    LIST_INSERT_HEAD(&all->list, connection, link);
    event_active(connection->check, 0, 0);
    return connection->socket;
}

/* ---- Requests and replies ---- */

static void on_reply_sent(struct evhttp_request *request, void *user) {
    (void)request;
    struct connection *connection = user;
    connection->is_answering = false;
    set_deadline(connection);
}

static void on_request(struct evhttp_request *request, void *user) {
    struct connections *all = user;
    struct evhttp_connection *http = evhttp_request_get_connection(request);
    struct connection *connection = LIST_FIRST(&all->list);
    while (connection && connection->socket != evhttp_connection_get_bufferevent(http))
        connection = LIST_NEXT(connection, link);
    if (!connection) { /* there was no memory for it */
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    connection->http = http;
    evhttp_connection_set_closecb(http, on_close, connection);
    connection->is_answering = true;
    connection->request = request;
    connection->reply_started = false;
    connection->watcher = (struct connection_watcher){0};
    evtimer_del(connection->deadline);
    set_received(connection, evbuffer_get_length(bufferevent_get_input(connection->socket)));
    evhttp_request_set_on_complete_cb(request, on_reply_sent, connection);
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
    if (part->content_type) evhttp_add_header(headers, "Content-Type", part->content_type);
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
    bool has_body = part->n_bytes && evhttp_request_get_command(request) != EVHTTP_REQ_HEAD;
    if (!body || (has_body && evbuffer_add(body, part->bytes, part->n_bytes) != 0)) {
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

static bool start(struct connections *all) {
    all->hangups = epoll_create1(EPOLL_CLOEXEC);
    if (all->hangups >= 0)
        all->has_hangup = event_new(all->base, all->hangups, EV_READ | EV_PERSIST, on_hangup, NULL);
    all->http = evhttp_new(all->base);
    if (!all->http || !all->has_hangup || event_add(all->has_hangup, NULL) != 0) return false;
    /* What evhttp refuses gets a web page and no line in the log. So it passes on every method that a client
     * may try, and the size of a body is checked elsewhere. */
    evhttp_set_allowed_methods(all->http, EVHTTP_REQ_GET | EVHTTP_REQ_POST | EVHTTP_REQ_HEAD |
                                              EVHTTP_REQ_PUT | EVHTTP_REQ_DELETE | EVHTTP_REQ_OPTIONS |
                                              EVHTTP_REQ_PATCH);
    evhttp_set_max_headers_size(all->http, MAX_HEADER_BYTES);
    evhttp_set_bevcb(all->http, on_accept, all);
    evhttp_set_gencb(all->http, on_request, all);
    return true;
}

idem_status connections_open(struct event_base *base, int socket, const struct connections_options *options,
                             struct connections **out, idem_error *err) {
    struct connections *all = malloc(sizeof *all);
    *out = NULL;
    if (all)
        *all =
            (struct connections){.options = *options, .base = base, .max_open = make_room_for_connections()};
    if (all && start(all)) all->bound = evhttp_accept_socket_with_handle(all->http, socket);
    if (!all || !all->bound) {
        close(socket);
        connections_close(all);
        return FAIL_NO_MEMORY(err, "the HTTP server");
    }
    *out = all;
    return IDEM_OK;
}

void connections_close(struct connections *connections) {
    if (!connections) return;
    for (struct connection *at = LIST_FIRST(&connections->list), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        connection_drop(at);
    }
    refusals_close(&connections->refusals);
    if (connections->http) evhttp_free(connections->http);
    if (connections->has_hangup) event_free(connections->has_hangup);
    if (connections->hangups >= 0) close(connections->hangups);
    free(connections);
}

void connections_stop_accepting(struct connections *connections) {
    evhttp_del_accept_socket(connections->http, connections->bound);
    connections->bound = NULL;
}

void connections_cut_off(struct connections *connections) {
    for (struct connection *at = LIST_FIRST(&connections->list), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        if (at->is_answering) connection_drop(at);
    }
}

bool connections_answering(const struct connections *connections) {
    const struct connection *at = LIST_FIRST(&connections->list);
    while (at && !at->is_answering) at = LIST_NEXT(at, link);
    return at != NULL;
}

int connections_count(const struct connections *connections) { return connections->n_open; }
