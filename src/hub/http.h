/* GET requests to the hub. libcurl is loaded at run time, so only those who download need it. */
#ifndef IDEM_HUB_HTTP_H
#define IDEM_HUB_HTTP_H

#include "base/buffer.h"
#include "hub/settings.h"

struct http;

idem_status http_open(const struct hub_settings *settings, struct http **out, idem_error *err);
void http_close(struct http *http); /* accepts NULL */

struct http_request {
    const char *url;
    const char *what; /* starts error messages */
    uint64_t offset;  /* the first byte wanted */
    /* Takes the body from `offset` on, piece by piece. A failure ends the request. */
    idem_status (*on_body)(void *user, const char *bytes, size_t n_bytes, idem_error *err);
    void *user;
    struct buffer *next_page; /* unless NULL, gets the address in a `Link: <...>; rel="next"` header */
    struct buffer *commit; /* unless NULL, gets the first `X-Repo-Commit` header's value, even on failure */
    bool not_found;        /* out: the failure is a 404 */
    bool may_retry;        /* out: the failure may pass */
};

/* Follows redirects. The token goes only to the endpoint's own scheme, host and port. */
idem_status http_get(struct http *http, struct http_request *request, idem_error *err);

bool http_is_url(const char *text);                          /* http:// or https:// */
void http_append_path(struct buffer *url, const char *path); /* percent-encodes all but the slashes */

#endif
