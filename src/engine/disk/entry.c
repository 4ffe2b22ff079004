#include "engine/disk/entry.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { KEY_DIGITS = 2 * sizeof(struct entry_key) };

_Static_assert(sizeof(struct entry_header) == 64, "the header has no padding");
_Static_assert(sizeof(struct entry_key) == SHA256_DIGEST_LENGTH, "a key is a digest");

static const char DIGITS[] = "0123456789abcdef";
static const char *const EXTENSIONS[N_BLOCK_KINDS] = {[KV_BLOCK] = "page", [STATE_BLOCK] = "state"};

bool entry_key_extend(struct entry_key *key, const void *bytes, size_t n_bytes) {
    struct entry_key pair[2] = {*key};
    return SHA256(bytes, n_bytes, pair[1].bytes) && SHA256((const uint8_t *)pair, sizeof pair, key->bytes);
}

struct entry_header entry_make_header(const struct entry *entry) {
    return (struct entry_header){.magic = {'i', 'd', 'e', 'm', '-', 'k', 'v', '\n'},
                                 .version = ENTRY_VERSION,
                                 .kind = entry->kind == STATE_BLOCK,
                                 .key = entry->key,
                                 .n_bytes = entry->n_bytes,
                                 .checksum = XXH3_64bits(entry->bytes, entry->n_bytes)};
}

void entry_make_name(const struct entry *entry, char name[ENTRY_NAME_SIZE]) {
    for (size_t i = 0; i < sizeof entry->key; i++) {
        name[2 * i] = DIGITS[entry->key.bytes[i] >> 4];
        name[2 * i + 1] = DIGITS[entry->key.bytes[i] & 15];
    }
    snprintf(name + KEY_DIGITS, ENTRY_NAME_SIZE - KEY_DIGITS, "-%d.%s", entry->end, EXTENSIONS[entry->kind]);
}

static int digit_value(char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; }

bool entry_parse_name(const char *name, struct entry *entry) {
    if (strspn(name, DIGITS) != KEY_DIGITS || name[KEY_DIGITS] != '-') return false;
    for (size_t i = 0; i < sizeof entry->key; i++)
        entry->key.bytes[i] = (uint8_t)(digit_value(name[2 * i]) << 4 | digit_value(name[2 * i + 1]));
    char *rest;
    long end = strtol(name + KEY_DIGITS + 1, &rest, 10);
    if (end < 1 || end > MAX_CONTEXT || *rest != '.') return false;
    entry->end = (int)end;
    entry->kind = strcmp(rest + 1, EXTENSIONS[STATE_BLOCK]) == 0 ? STATE_BLOCK : KV_BLOCK;
    char spelling[ENTRY_NAME_SIZE];
    entry_make_name(entry, spelling);
    return strcmp(name, spelling) == 0;
}
