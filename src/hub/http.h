/* GET requests to the hub. libcurl is loaded at run time, so only those who download need it. */
#ifndef IDEM_HUB_HTTP_H
#define IDEM_HUB_HTTP_H

#include "base/buffer.h"
#include "hub/settings.h"

struct http;

/* Both arguments must outlive it. */
idem_status http_open(const struct hub_settings *settings, const idem_model_options *options,
                      struct http **out, idem_error *err);
void http_close(struct http *http); /* accepts NULL */

struct http_request {
    const char *url;
    const char *what; /* starts error messages */
    uint64_t offset;  /* the first byte wanted */
    uint64_t end;     /* one past the last; 0 for the whole body. A server may send more. */
    bool is_hurried;  /* fail in place of waiting for a rate limit */
    /* Takes the body from `offset` on, piece by piece. A failure ends the request. */
    idem_status (*on_body)(void *user, const char *bytes, size_t n_bytes, idem_error *err);
    void *user;
    struct buffer *next_page; /* unless NULL, gets the address in a `Link: <...>; rel="next"` header */
    struct buffer *commit; /* unless NULL, gets the first `X-Repo-Commit` header's value, even on failure */
    long code;             /* out: the HTTP status of a refusal, or 0 */
    bool may_retry;        /* out: the failure may pass */
};

/* Follows redirects, and waits as long as a busy server asks, within a limit. The token goes only to the
 * endpoint's own scheme, host and port. */
idem_status http_get(struct http *http, struct http_request *request, idem_error *err);

bool http_is_url(const char *text);                          /* http:// or https:// */
void http_append_path(struct buffer *url, const char *path); /* percent-encodes all but the slashes */

#endif
