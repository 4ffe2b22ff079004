/* The files of one commit of a repository. Names and hashes are checked here, where they enter, so that
 * the rest can put them into paths. */
#ifndef IDEM_HUB_LISTING_H
#define IDEM_HUB_LISTING_H

#include "base/error.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64, MAX_LISTED_FILES = 100000 };

struct hub_file {
    char *path; /* relative, with no "." or ".." in it */
    uint64_t size;
    /* Lower-case hex, or empty if not known. Only files in large-file storage have the last two. */
    char git_sha1[SHA1_DIGITS + 1], sha256[SHA256_DIGITS + 1], xet_hash[SHA256_DIGITS + 1];
};

/* A zeroed one is empty. */
struct listing {
    char commit[SHA1_DIGITS + 1];
    struct hub_file *files;
    size_t n_files, capacity;
};

/* A file as someone else describes it. Any string may be NULL. */
struct listing_entry {
    const char *path, *git_sha1, *sha256, *xet_hash;
    int64_t size;
};

bool listing_set_commit(struct listing *listing, const char *commit); /* false if it is not a hash */
idem_status listing_add(struct listing *listing, const struct listing_entry *entry, const char *source,
                        idem_error *err);
const struct hub_file *listing_find(const struct listing *listing, const char *path); /* NULL if absent */
void listing_free(struct listing *listing);                                           /* keeps the commit */

/* The hash that names a file's blob, and that its bytes must have. */
static inline const char *hub_file_hash(const struct hub_file *file) {
    return file->sha256[0] ? file->sha256 : file->git_sha1;
}

#endif
