/* API keys. Each is a tenant with its own prefix cache and compiled grammars, so that neither `cached_tokens`
 * nor the time of a reply tells of another tenant's requests. */
#ifndef IDEM_SERVER_HTTP_KEYS_H
#define IDEM_SERVER_HTTP_KEYS_H

#include <event2/http.h>

#include "base/error.h"

struct tenant {
    char name[65]; /* the key's SHA-256 in hexadecimal, so that it does not depend on the order of the keys */
    size_t index;  /* below MAX_API_KEYS */
};

/* Of requests that need no key. Its name is empty. */
extern const struct tenant ANONYMOUS_TENANT;

struct keys {
    struct tenant *tenants;
    size_t n_keys;
};

idem_status keys_open(struct keys *keys, const char *const *texts, size_t n_keys, idem_error *err);
void keys_close(struct keys *keys);
/* The tenant whose key the headers hold: the anonymous one if there are no keys, and NULL if they hold none
 * of them. */
const struct tenant *keys_find_tenant(const struct keys *keys, const struct evkeyvalq *headers);

#endif
