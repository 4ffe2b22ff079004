#include "server/images/shelf.h"

#include <openssl/sha.h>
#include <stdlib.h>

#include "server/limits.h"

struct shelved {
    TAILQ_ENTRY(shelved) link;
    struct shelf_key key;
    idem_image *image;
};

struct shelf *shelf_open(void) {
    struct shelf *shelf = malloc(sizeof *shelf);
    if (!shelf) return NULL;
    *shelf = (struct shelf){.lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&shelf->entries);
    return shelf;
}

/* Tiny images count for more, which bounds the list. */
static size_t charge(const idem_image *image) {
    return MAX(image_bytes(idem_image_describe(image)), MAX_SHELVED_BYTES / 4096);
}

static void trim(struct shelf *shelf, size_t max_bytes) {
    while (shelf->n_bytes > max_bytes) {
        struct shelved *oldest = TAILQ_LAST(&shelf->entries, shelved_list);
        TAILQ_REMOVE(&shelf->entries, oldest, link);
        shelf->n_bytes -= charge(oldest->image);
        idem_image_close(oldest->image);
        free(oldest);
    }
}

void shelf_close(struct shelf *shelf) {
    if (shelf) trim(shelf, 0);
    free(shelf);
}

idem_status shelf_make_key(const char *tenant, struct view text, struct shelf_key *key, idem_error *err) {
    struct shelf_key pair[2];
    bool is_made = SHA256((const uint8_t *)tenant, strlen(tenant), pair[0].bytes) &&
                   SHA256((const uint8_t *)text.data, text.size, pair[1].bytes) &&
                   SHA256((const uint8_t *)pair, sizeof pair, key->bytes);
    return is_made ? IDEM_OK : FAIL_NO_MEMORY(err, "an image");
}

idem_image *shelf_find(struct shelf *shelf, const struct shelf_key *key) {
    pthread_mutex_lock(&shelf->lock);
    struct shelved *entry = TAILQ_FIRST(&shelf->entries);
    while (entry && memcmp(&entry->key, key, sizeof *key) != 0) entry = TAILQ_NEXT(entry, link);
    idem_image *image = entry ? idem_image_share(entry->image) : NULL;
    if (entry) {
        TAILQ_REMOVE(&shelf->entries, entry, link);
        TAILQ_INSERT_HEAD(&shelf->entries, entry, link);
    }
    pthread_mutex_unlock(&shelf->lock);
    return image;
}

void shelf_keep(struct shelf *shelf, const struct shelf_key *key, idem_image *image) {
    struct shelved *entry = malloc(sizeof *entry);
    if (!entry) return;
    *entry = (struct shelved){.key = *key, .image = idem_image_share(image)};
    pthread_mutex_lock(&shelf->lock);
    TAILQ_INSERT_HEAD(&shelf->entries, entry, link);
    shelf->n_bytes += charge(image);
    trim(shelf, MAX_SHELVED_BYTES);
    pthread_mutex_unlock(&shelf->lock);
}
