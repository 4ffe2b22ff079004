#include "server/http/keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "server/limits.h"

const struct tenant ANONYMOUS_TENANT = {0};

static bool name_tenant(const char *key, struct tenant *tenant) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (!SHA256((const unsigned char *)key, strlen(key), digest)) return false;
    for (size_t i = 0; i < sizeof digest; i++) snprintf(tenant->name + 2 * i, 3, "%02x", digest[i]);
    return true;
}

idem_status keys_open(struct keys *keys, const char *const *texts, size_t n_keys, idem_error *err) {
    if (n_keys > MAX_API_KEYS)
        return FAIL(err, IDEM_ERR_ARGUMENT, "there may be at most %d API keys", MAX_API_KEYS);
    *keys = (struct keys){calloc(MAX(n_keys, 1), sizeof *keys->tenants), n_keys};
    bool is_ready = keys->tenants != NULL;
    for (size_t i = 0; i < n_keys && is_ready; i++) {
        keys->tenants[i].index = i;
        is_ready = name_tenant(texts[i], &keys->tenants[i]);
    }
    return is_ready ? IDEM_OK : FAIL_NO_MEMORY(err, "the API keys");
}

void keys_close(struct keys *keys) { free(keys->tenants); }

/* The time depends on the length of what was given, and on nothing in the keys. */
static const struct tenant *find_key(const struct keys *keys, const char *given) {
    struct tenant wanted;
    const struct tenant *found = NULL;
    if (!given || !name_tenant(given, &wanted)) return NULL;
    for (size_t i = 0; i < keys->n_keys; i++)
        if (CRYPTO_memcmp(wanted.name, keys->tenants[i].name, sizeof wanted.name) == 0)
            found = &keys->tenants[i];
    return found;
}

const struct tenant *keys_find_tenant(const struct keys *keys, const struct evkeyvalq *headers) {
    static const char SCHEME[] = "Bearer ";
    if (keys->n_keys == 0) return &ANONYMOUS_TENANT;
    const char *header = evhttp_find_header(headers, "Authorization");
    bool is_bearer = header && strncasecmp(header, SCHEME, strlen(SCHEME)) == 0;
    const struct tenant *tenant = is_bearer ? find_key(keys, header + strlen(SCHEME)) : NULL;
    return tenant ? tenant : find_key(keys, evhttp_find_header(headers, "X-Api-Key"));
}
