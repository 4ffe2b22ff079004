/* An entry of the cache on disk: one whole KV page, or one recurrent state at the end of a page.
 * docs/internals/cache.md gives the format. */
#ifndef IDEM_ENGINE_DISK_ENTRY_H
#define IDEM_ENGINE_DISK_ENTRY_H

#include "engine/cache/block_pool.h"

enum {
    /* Raise it if the header, the keys or a back end's layout of pages or states changes. */
    ENTRY_VERSION = 1,
    ENTRY_NAME_SIZE = 96
};

/* Stands for a model, a salt and all the tokens up to some position. */
struct entry_key {
    uint8_t bytes[32];
};

struct entry {
    enum block_kind kind;
    struct entry_key key;
    int end; /* the position that the key stands for */
    uint8_t *bytes;
    size_t n_bytes;
};

struct entry_header {
    char magic[8];
    uint32_t version, kind;
    struct entry_key key;
    uint64_t n_bytes;
    uint64_t checksum; /* of the entry's bytes */
};

/* The key for what `key` stands for, followed by these bytes. False if memory ran out. */
bool entry_key_extend(struct entry_key *key, const void *bytes, size_t n_bytes);

/* A file holds this header and the entry's bytes, and nothing else. So a reader, which knows the entry that
 * it wants, makes the header again and compares the two. No field of a file is ever trusted. */
struct entry_header entry_make_header(const struct entry *entry);
static inline uint64_t entry_file_bytes(size_t n_bytes) { return sizeof(struct entry_header) + n_bytes; }

void entry_make_name(const struct entry *entry, char name[ENTRY_NAME_SIZE]);
/* Sets the kind, key and end. False unless entry_make_name gives exactly this name. */
bool entry_parse_name(const char *name, struct entry *entry);

#endif
