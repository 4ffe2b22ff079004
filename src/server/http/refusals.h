/* Turning a client away before its request is whole, which evhttp cannot do. Closing a socket with unread
 * input resets it, and the client would lose the error. So what it still sends is read and dropped for a
 * while. Only the thread of the event loop may call these. */
#ifndef IDEM_SERVER_HTTP_REFUSALS_H
#define IDEM_SERVER_HTTP_REFUSALS_H

#include <event2/event.h>
#include <stdbool.h>
#include <sys/queue.h>

/* The sockets that linger. A zeroed one has none. */
struct refusals {
    LIST_HEAD(, refusal) list;
    int n_lingering;
};

/* Writes an error reply to a socket on which no other is in progress, and returns whether it went out. The
 * caller then closes the socket: a duplicate lingers, unless max_lingering do so already. */
bool refusals_send(struct refusals *refusals, struct event_base *base, int socket, int status,
                   const char *message, int max_lingering);
void refusals_close(struct refusals *refusals);

#endif
