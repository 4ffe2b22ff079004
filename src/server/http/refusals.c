#include "server/http/refusals.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "server/http/errors.h"

enum { LINGER_SECONDS = 5 };

struct refusal {
    struct refusals *all;
    int socket;
    struct event *has_input;
    double end_seconds;
    LIST_ENTRY(refusal) link;
};

static void close_refusal(struct refusal *refusal) {
    if (refusal->has_input) event_free(refusal->has_input);
    if (refusal->socket >= 0) close(refusal->socket);
    LIST_REMOVE(refusal, link);
    refusal->all->n_lingering--;
    free(refusal);
}

static void discard_input(evutil_socket_t socket, short what, void *user) {
    struct refusal *refusal = user;
    char discarded[16 << 10];
    ssize_t n_bytes = what & EV_READ ? recv(socket, discarded, sizeof discarded, 0) : 0;
    bool may_send_more = n_bytes > 0 || (n_bytes < 0 && errno == EAGAIN);
    if (!may_send_more || clock_seconds() > refusal->end_seconds) close_refusal(refusal);
}

static void linger(struct refusals *all, struct event_base *base, int socket) {
    struct refusal *refusal = malloc(sizeof *refusal);
    if (!refusal) return;
    *refusal = (struct refusal){.all = all,
                                .socket = fcntl(socket, F_DUPFD_CLOEXEC, 0),
                                .end_seconds = clock_seconds() + LINGER_SECONDS};
    LIST_INSERT_HEAD(&all->list, refusal, link);
    all->n_lingering++;
    if (refusal->socket >= 0)
        refusal->has_input = event_new(base, refusal->socket, EV_READ | EV_PERSIST, discard_input, refusal);
    if (!refusal->has_input ||
        event_add(refusal->has_input, &(struct timeval){.tv_sec = LINGER_SECONDS}) != 0)
        close_refusal(refusal);
}

bool refusals_send(struct refusals *refusals, struct event_base *base, int socket, int status,
                   const char *message, int max_lingering) {
    struct buffer body = {0}, reply = {0};
    report_error(&body, ERRORS_OF_OPENAI, status, NULL, message);
    buffer_printf(&reply,
                  "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                  "%sConnection: close\r\n\r\n",
                  status, body.size, status == 503 ? "Retry-After: 1\r\n" : "");
    buffer_append(&reply, body.data, body.size);
    bool is_sent = !body.failed && !reply.failed && send(socket, reply.data, reply.size, MSG_NOSIGNAL) > 0;
    buffer_free(&body);
    buffer_free(&reply);
    if (is_sent && refusals->n_lingering < max_lingering) linger(refusals, base, socket);
    return is_sent;
}

void refusals_close(struct refusals *refusals) {
    for (struct refusal *at = LIST_FIRST(&refusals->list), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        close_refusal(at);
    }
}
