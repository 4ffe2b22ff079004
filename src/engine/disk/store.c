#include "engine/disk/store.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "engine/disk/quota.h"

/* Of pages, unless a state is larger: a millisecond or two on the bus. */
enum { PARCEL_BYTES = 32 << 20 };

static idem_status apply_limit(struct store *store, int min_tokens, idem_error *err) {
    uint64_t page = quota_charge(entry_file_bytes(store->block_bytes[KV_BLOCK]));
    uint64_t state =
        store_has_states(store) ? quota_charge(entry_file_bytes(store->block_bytes[STATE_BLOCK])) : 0;
    uint64_t room = quota_kept_bytes(store->folder->max_bytes);
    store->max_pages = (int)MIN((room - MIN(room, state)) / page, MAX_CONTEXT / PAGE_TOKENS);
    int min_pages = CEIL_DIV(min_tokens, PAGE_TOKENS);
    if (store->max_pages >= min_pages) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "the cache on disk may take %s, but the shortest prefix that it would keep has %s; raise the "
                "limit to several times that",
                size_text(store->folder->max_bytes).text, size_text(state + (uint64_t)min_pages * page).text);
}

/* The devices' parts of a block lie end to end in the order of the layers, so the split leaves no trace. */
idem_status store_open(struct store *store, struct folder *folder, const char *fingerprint,
                       const struct block_pool *pools, int min_tokens, idem_error *err) {
    size_t page_bytes = pools[KV_BLOCK].block_bytes, state_bytes = pools[STATE_BLOCK].block_bytes;
    size_t n_fitting = MAX(PARCEL_BYTES, state_bytes) / MAX(page_bytes, 1);
    *store = (struct store){.folder = folder,
                            .block_bytes = {[KV_BLOCK] = page_bytes, [STATE_BLOCK] = state_bytes},
                            .parcel_pages = (int)MIN(MAX(n_fitting, 1), MAX_PARCEL_PAGES),
                            .backend = pools[page_bytes ? KV_BLOCK : STATE_BLOCK].parts[0].backend};
    char text[IDEM_FINGERPRINT_SIZE + 64];
    snprintf(text, sizeof text, "%d %s %zu %zu", ENTRY_VERSION, fingerprint, page_bytes, state_bytes);
    if (!entry_key_extend(&store->key, text, strlen(text))) return FAIL_NO_MEMORY(err, "the cache on disk");
    return apply_limit(store, min_tokens, err);
}

/* ---- Chains ---- */

bool chain_open(struct chain *chain, const struct store *store, const char *salt, int n_pages) {
    *chain = (struct chain){store, strdup(salt), n_pages,
                            .tokens = malloc((size_t)n_pages * PAGE_TOKENS * sizeof *chain->tokens),
                            .keys = malloc((size_t)n_pages * sizeof *chain->keys)};
    return chain->salt && chain->tokens && chain->keys;
}

void chain_close(struct chain *chain) {
    free(chain->salt);
    free(chain->tokens);
    free(chain->keys);
    *chain = (struct chain){0};
}

bool chain_hash(struct chain *chain) {
    struct entry_key key = chain->store->key;
    if (!entry_key_extend(&key, chain->salt, strlen(chain->salt))) return false;
    for (int page = 0; page < chain->n_pages; page++) {
        const int64_t *tokens = chain->tokens + (size_t)page * PAGE_TOKENS;
        if (!entry_key_extend(&key, tokens, PAGE_TOKENS * sizeof *tokens)) return false;
        chain->keys[page] = key;
    }
    return true;
}

struct entry chain_entry(const struct chain *chain, enum block_kind kind, int page) {
    return (struct entry){kind, chain->keys[page], (page + 1) * PAGE_TOKENS,
                          .n_bytes = chain->store->block_bytes[kind]};
}

/* ---- Parcels ---- */

idem_status parcel_open(struct parcel *parcel, const struct store *store, idem_error *err) {
    size_t n_bytes =
        MAX((size_t)store->parcel_pages * store->block_bytes[KV_BLOCK], store->block_bytes[STATE_BLOCK]);
    return store->backend->ops->pin(store->backend, n_bytes, (void **)&parcel->bytes, err);
}

void parcel_close(struct parcel *parcel, const struct store *store) {
    if (parcel->bytes) store->backend->ops->unpin(store->backend, parcel->bytes);
}

uint8_t *parcel_add(struct parcel *parcel, struct entry entry) {
    entry.bytes = parcel->bytes + (size_t)parcel->n_entries * entry.n_bytes;
    parcel->entries[parcel->n_entries++] = entry;
    return entry.bytes;
}
