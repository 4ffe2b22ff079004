/* An entry is a file of two lines: FORMAT_LINE, and the digest in hexadecimal. Its name is a hash of each
 * shard's place in its file and of that file's identity, so a file that is written to gets a new entry. */
#include "model/digest_cache.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "hub/disk.h"
#include "model/storage.h"

/* Raise the number if the format changes, or the way in which hash.c makes a digest. */
#define FORMAT_LINE "idem table digest 1\n"

enum {
    LEAST_TABLE_BYTES = 256 << 20, /* a smaller table is read every time */
    SAMPLE_BYTES = 4096,
    SETTLE_SECONDS = 2, /* the coarsest step of a file system's times */
    DIGITS = 16
};

static void describe_shard(const struct stored_file *file, const uint8_t *bytes, size_t n_bytes,
                           struct buffer *key) {
    /* Read-only images may give two files one identity, so some of the bytes count too. */
    uint64_t sample = XXH3_64bits(bytes + n_bytes / 2, MIN(n_bytes - n_bytes / 2, SAMPLE_BYTES));
    const uint64_t words[] = {(uint64_t)(bytes - file->map.data), n_bytes, sample};
    buffer_append(key, &file->map.identity, sizeof file->map.identity);
    buffer_append(key, words, sizeof words);
}

/* Returns false if some shard is not in a file. */
static bool describe_table(const idem_model *model, const struct ngram_table *table, struct buffer *key,
                           bool *is_settled) {
    int64_t now = time(NULL);
    *is_settled = true;
    for (const struct ngram_shard *shard = table->shards; shard < table->shards + table->n_shards; shard++) {
        const struct stored_file *file = tensor_set_file_at(&model->storage->stored, shard->rows.data);
        if (!file) return false;
        describe_shard(file, shard->rows.data, ngram_shard_bytes(table, shard), key);
        if (file->map.identity.changed / 1000000000 + SETTLE_SECONDS > now) *is_settled = false;
    }
    return !key->failed;
}

static void name_entry(const struct buffer *key, char path[PATH_MAX]) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool has_cache = cache && cache[0] == '/';
    if (!has_cache && !(home && home[0])) return;
    XXH128_hash_t name = XXH3_128bits(key->data, key->size);
    if (disk_path(path, NULL, "%s%s/idem/digests/%016" PRIx64 "%016" PRIx64, has_cache ? cache : home,
                  has_cache ? "" : "/.cache", name.high64, name.low64) != IDEM_OK)
        path[0] = '\0';
}

static bool read_entry(const char *path, uint64_t *digest) {
    char text[sizeof FORMAT_LINE + 2 * DIGITS];
    size_t n_bytes;
    if (!disk_read_start(path, text, sizeof text, &n_bytes)) return false;
    if (strncmp(text, FORMAT_LINE, strlen(FORMAT_LINE)) != 0) return false;
    const char *digits = text + strlen(FORMAT_LINE);
    *digest = strtoull(digits, NULL, 16);
    return strspn(digits, "0123456789abcdef") == DIGITS && !strcmp(digits + DIGITS, "\n");
}

bool digest_cache_find(const idem_model *model, const struct ngram_table *table, struct digest_entry *entry,
                       uint64_t *digest) {
    entry->path[0] = '\0';
    if ((uint64_t)ngram_table_rows(table) * ngram_row_bytes(table, table->shards) < LEAST_TABLE_BYTES)
        return false;
    struct buffer key = {0};
    if (describe_table(model, table, &key, &entry->is_settled)) name_entry(&key, entry->path);
    buffer_free(&key);
    return entry->path[0] && read_entry(entry->path, digest);
}

void digest_cache_keep(const struct digest_entry *entry, uint64_t digest) {
    if (!entry->path[0] || !entry->is_settled) return;
    char text[sizeof FORMAT_LINE + 2 * DIGITS];
    snprintf(text, sizeof text, FORMAT_LINE "%016" PRIx64 "\n", digest);
    disk_replace(entry->path, text, NULL);
}
