#include "server/http/origins.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* ---- Origins and host names ---- */

struct origin {
    char scheme[32], host[256]; /* an IPv6 address is in brackets */
    int port;                   /* -1 if there is neither one nor a default */
};

static bool copy_whole(char *to, size_t capacity, const char *text) {
    return text && *text && (size_t)snprintf(to, capacity, "%s", text) < capacity;
}

static bool parse_origin(const char *text, struct origin *origin) {
    struct evhttp_uri *uri = evhttp_uri_parse(text);
    if (!uri) return false;
    const char *path = evhttp_uri_get_path(uri);
    bool is_origin = copy_whole(origin->scheme, sizeof origin->scheme, evhttp_uri_get_scheme(uri)) &&
                     copy_whole(origin->host, sizeof origin->host, evhttp_uri_get_host(uri)) &&
                     !strpbrk(text, "@?#*,") && (!path || !*path || strcmp(path, "/") == 0);
    origin->port = evhttp_uri_get_port(uri);
    evhttp_uri_free(uri);
    if (!is_origin) return false;
    if (origin->port < 0 && strcasecmp(origin->scheme, "http") == 0) origin->port = 80;
    if (origin->port < 0 && strcasecmp(origin->scheme, "https") == 0) origin->port = 443;
    return true;
}

bool origins_is_valid(const char *text) {
    struct origin origin;
    return strcmp(text, "*") == 0 || strcmp(text, "null") == 0 || parse_origin(text, &origin);
}

static bool are_same_origin(const char *a_text, const char *b_text) {
    struct origin a, b;
    if (!parse_origin(a_text, &a) || !parse_origin(b_text, &b)) return strcmp(a_text, b_text) == 0;
    return strcasecmp(a.scheme, b.scheme) == 0 && strcasecmp(a.host, b.host) == 0 && a.port == b.port;
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcasecmp(text + strlen(text) - strlen(end), end) == 0;
}

/* Names that no stranger's DNS can give a meaning. */
static bool is_this_machine(const char *host) {
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1)
        return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET || address.s_addr == INADDR_ANY;
    return strcasecmp(host, "localhost") == 0 || strcasecmp(host, "localhost.") == 0 ||
           ends_with(host, ".localhost") || strcmp(host, "[::1]") == 0;
}

static bool is_local_page(const char *text) {
    struct origin origin;
    return parse_origin(text, &origin) && is_this_machine(origin.host);
}

static bool allows_origin(const struct origins *origins, const char *text) {
    for (size_t i = 0; i < origins->n_allowed; i++)
        if (strcmp(origins->allowed[i], "*") == 0 || are_same_origin(origins->allowed[i], text)) return true;
    return false;
}

/* A proxy that serves an allowed page may pass that page's host on. */
static bool allows_host(const struct origins *origins, const char *host) {
    for (size_t i = 0; i < origins->n_allowed; i++) {
        struct origin origin;
        if (strcmp(origins->allowed[i], "*") == 0) return true;
        if (parse_origin(origins->allowed[i], &origin) && strcasecmp(origin.host, host) == 0) return true;
    }
    return is_this_machine(host) || strcasecmp(host, origins->own_host) == 0;
}

/* ---- Requests ---- */

static const char *find_header(struct evhttp_request *request, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

static void add_header(struct evhttp_request *request, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(request), name, value);
}

/* A page that was loaded from the address to which its request goes is this server's own, as a phone sees it.
 * A name would not show that, since a stranger's DNS can point one here after the page has loaded. */
static bool is_own_page(const struct origins *origins, struct evhttp_request *request, const char *text) {
    const char *target = find_header(request, "Host");
    struct origin origin;
    struct in_addr address;
    if (!target || !parse_origin(text, &origin)) return false;
    bool is_address = origin.host[0] == '[' || inet_pton(AF_INET, origin.host, &address) == 1;
    bool is_target =
        strcasecmp(origin.scheme, "http") == 0 && strcasecmp(text + strlen("http://"), target) == 0;
    return is_target && (is_address || strcasecmp(origin.host, origins->own_host) == 0);
}

static idem_status refuse_origin(const char *origin, idem_error *err) {
    return FAIL(
        err, IDEM_ERR_ARGUMENT,
        "pages from '%.200s' may not use this server; to let them, start it with --allow-origin %.200s",
        origin, origin);
}

idem_status origins_admit(const struct origins *origins, struct evhttp_request *request, idem_error *err) {
    const char *origin = find_header(request, "Origin");
    if (origins->n_allowed) add_header(request, "Vary", "Origin");
    if (origin && allows_origin(origins, origin)) {
        add_header(request, "Access-Control-Allow-Origin", origin);
        add_header(request, "Access-Control-Expose-Headers", "Retry-After");
    } else if (origin && origins->checks_origin && !is_local_page(origin) &&
               !is_own_page(origins, request, origin)) {
        return refuse_origin(origin, err);
    }
    const char *host = evhttp_request_get_host(request);
    if (!origins->checks_host || !host || allows_host(origins, host)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "the request is for the host '%.200s', which is no name of this machine; to serve it, start "
                "the server "
                "with --allow-origin http://%.200s, or with --api-key",
                host, host);
}

bool origins_is_preflight(struct evhttp_request *request) {
    return evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS && find_header(request, "Origin") &&
           find_header(request, "Access-Control-Request-Method");
}

idem_status origins_answer_preflight(const struct origins *origins, struct evhttp_request *request,
                                     idem_error *err) {
    const char *origin = find_header(request, "Origin");
    if (!allows_origin(origins, origin)) return refuse_origin(origin, err);
    add_header(request, "Access-Control-Allow-Methods", "GET, POST");
    /* A * would not cover Authorization, and each SDK has headers of its own. */
    const char *wanted = find_header(request, "Access-Control-Request-Headers");
    if (wanted) add_header(request, "Access-Control-Allow-Headers", wanted);
    if (find_header(request, "Access-Control-Request-Private-Network"))
        add_header(request, "Access-Control-Allow-Private-Network", "true");
    add_header(request, "Access-Control-Max-Age", "600");
    return IDEM_OK;
}
