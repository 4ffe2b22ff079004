#include "server/http/listener.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Returns a socket, or -1 with errno set. */
static int listen_at(const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0) return -1;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static bool describe(struct listener *listener) {
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char host[64], port[8];
    if (getsockname(listener->socket, (struct sockaddr *)&address, &length) != 0 ||
        getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return false;
    snprintf(listener->url, sizeof listener->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
    listener->is_local =
        strncmp(host, "127.", 4) == 0 || strncmp(host, "::ffff:127.", 11) == 0 || strcmp(host, "::1") == 0;
    return true;
}

idem_status listener_open(const char *host, int port, struct listener *listener, idem_error *err) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int code = getaddrinfo(host, service, &hints, &addresses);
    if (code != 0) return FAIL(err, IDEM_ERR_IO, "cannot listen on '%s': %s", host, gai_strerror(code));
    listener->socket = -1;
    int cause = 0;
    for (const struct addrinfo *at = addresses; at && listener->socket < 0 && cause != EADDRINUSE;
         at = at->ai_next) {
        listener->socket = listen_at(at);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (listener->socket < 0)
        return FAIL(err, IDEM_ERR_IO, "cannot listen on %s, port %d: %s; choose another --host or --port",
                    host, port, strerror(cause));
    if (describe(listener)) return IDEM_OK;
    close(listener->socket);
    return FAIL(err, IDEM_ERR_IO, "cannot find the address of the socket on %s", host);
}
