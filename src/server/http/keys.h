/* API keys. Each is a tenant with a prefix cache of its own, so that neither `cached_tokens` nor the time of
 * a reply tells of another tenant's prompts. */
#ifndef IDEM_SERVER_HTTP_KEYS_H
#define IDEM_SERVER_HTTP_KEYS_H

#include <event2/http.h>

#include "base/error.h"

/* The key's SHA-256 in hexadecimal, so that it does not depend on the order of the keys. */
struct tenant {
    char name[65];
};

struct keys {
    struct tenant *tenants;
    size_t n_keys;
};

idem_status keys_open(struct keys *keys, const char *const *texts, size_t n_keys, idem_error *err);
void keys_close(struct keys *keys);
/* The name of the tenant whose key the headers hold; "" if there are no keys, and NULL if they hold none of
 * them. */
const char *keys_find_tenant(const struct keys *keys, const struct evkeyvalq *headers);

#endif
