#include "hub/listing.h"

#include <stdlib.h>
#include <string.h>

/* Copies a hash of exactly n_digits, or leaves `hash` alone. */
static bool copy_hash(char *hash, const char *text, size_t n_digits) {
    if (!text || strspn(text, "0123456789abcdef") != n_digits || text[n_digits]) return false;
    memcpy(hash, text, n_digits + 1);
    return true;
}

static bool stays_inside(const char *path) {
    for (;; path++) {
        size_t n_bytes = strcspn(path, "/");
        if (n_bytes <= 2 && strspn(path, ".") == n_bytes) return false;
        path += n_bytes;
        if (!*path) return true;
    }
}

static bool has_control_character(const char *path) {
    while ((uint8_t)*path >= ' ') path++;
    return *path;
}

bool listing_set_commit(struct listing *listing, const char *commit) {
    return copy_hash(listing->commit, commit, SHA1_DIGITS);
}

static idem_status make_room(struct listing *listing, const char *source, idem_error *err) {
    if (listing->n_files == MAX_LISTED_FILES)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: more than %d files", source, MAX_LISTED_FILES);
    if (listing->n_files < listing->capacity) return IDEM_OK;
    size_t capacity = MAX(2 * listing->capacity, 32);
    struct hub_file *files = realloc(listing->files, capacity * sizeof *files);
    if (!files) return FAIL_NO_MEMORY(err, "a list of files");
    listing->files = files;
    listing->capacity = capacity;
    return IDEM_OK;
}

idem_status listing_add(struct listing *listing, const struct listing_entry *entry, const char *source,
                        idem_error *err) {
    if (!entry->path || !stays_inside(entry->path))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: refusing the file name '%s', which could leave its folder",
                    source, entry->path ? entry->path : "");
    /* No model needs such a file (macOS leaves an "Icon\r"), and its name would reach the terminal. */
    if (has_control_character(entry->path)) return IDEM_OK;
    struct hub_file file = {.size = (uint64_t)entry->size};
    if (entry->size < 0 || (entry->git_sha1 && !copy_hash(file.git_sha1, entry->git_sha1, SHA1_DIGITS)) ||
        (entry->sha256 && !copy_hash(file.sha256, entry->sha256, SHA256_DIGITS)))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: '%s' is listed with a bad size or hash", source, entry->path);
    copy_hash(file.xet_hash, entry->xet_hash, SHA256_DIGITS);
    TRY(make_room(listing, source, err));
    file.path = strdup(entry->path);
    if (!file.path) return FAIL_NO_MEMORY(err, "a list of files");
    listing->files[listing->n_files++] = file;
    return IDEM_OK;
}

const struct hub_file *listing_find(const struct listing *listing, const char *path) {
    for (size_t i = 0; i < listing->n_files; i++)
        if (!strcmp(listing->files[i].path, path)) return &listing->files[i];
    return NULL;
}

void listing_free(struct listing *listing) {
    for (size_t i = 0; i < listing->n_files; i++) free(listing->files[i].path);
    free(listing->files);
    listing->files = NULL;
    listing->n_files = listing->capacity = 0;
}
