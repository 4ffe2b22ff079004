/* One model's entries in a folder: their keys and sizes, and the buffers in which they travel. */
#ifndef IDEM_ENGINE_DISK_STORE_H
#define IDEM_ENGINE_DISK_STORE_H

#include "engine/disk/folder.h"
#include "engine/disk/workers.h"

enum { MAX_PARCEL_PAGES = 64 };

/* It does not change once open, so the workers may read it. */
struct store {
    struct folder *folder;
    struct entry_key key; /* of the model */
    size_t block_bytes[N_BLOCK_KINDS];
    int max_pages;    /* of a prefix that the limit has room for */
    int parcel_pages; /* that a parcel has room for */
    struct backend *backend;
};

/* Fails if the limit has no room for a prefix of min_tokens. `pools` has one of each kind. */
idem_status store_open(struct store *store, struct folder *folder, const char *fingerprint,
                       const struct block_pool *pools, int min_tokens, idem_error *err);

static inline bool store_has_states(const struct store *store) { return store->block_bytes[STATE_BLOCK] > 0; }

/* The whole pages at the start of a sequence. */
struct chain {
    const struct store *store;
    char *salt;
    int n_pages;
    int64_t *tokens;        /* [n_pages][PAGE_TOKENS], which the caller fills in */
    struct entry_key *keys; /* [n_pages], from chain_hash on */
};

/* False if memory ran out. Close it then too. */
bool chain_open(struct chain *chain, const struct store *store, const char *salt, int n_pages);
void chain_close(struct chain *chain);
bool chain_hash(struct chain *chain); /* false if memory ran out */
/* A page, or the state at its end. It has no bytes. */
struct entry chain_entry(const struct chain *chain, enum block_kind kind, int page);

/* Pinned host memory for some pages or one state. */
struct parcel {
    uint8_t *bytes;
    struct entry entries[MAX_PARCEL_PAGES];
    int n_entries;
};

idem_status parcel_open(struct parcel *parcel, const struct store *store, idem_error *err);
void parcel_close(struct parcel *parcel, const struct store *store); /* accepts a zeroed one */
/* Gives the entry the next place in the parcel, and returns its bytes there. */
uint8_t *parcel_add(struct parcel *parcel, struct entry entry);

#endif
