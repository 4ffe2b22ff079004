/* The limit on a folder's size, which all its writers keep together.
 *
 * The file `usage` is their lock, and holds the bytes that the entries take. A writer adds to that before it
 * writes, so the count may be too high but never too low. When it reaches the limit, the writer adds up the
 * files, and deletes the least recently used. The pages of a prefix share one time, and later ones go first.
 */
#ifndef IDEM_ENGINE_DISK_QUOTA_H
#define IDEM_ENGINE_DISK_QUOTA_H

#include "base/common.h"

struct quota {
    int directory, usage; /* descriptors */
    uint64_t max_bytes, n_bytes;
};

/* What a file counts for. */
static inline uint64_t quota_charge(uint64_t file_bytes) { return ROUND_UP(file_bytes, 4096); }
/* What is left once room has been made. No larger prefix could be written whole. */
static inline uint64_t quota_kept_bytes(uint64_t max_bytes) { return max_bytes - max_bytes / 8; }

/* These two return 0 or an errno. Waits some seconds at most, and then gives EWOULDBLOCK. With `recounts`,
 * the stored count is not believed. */
int quota_lock(struct quota *quota, int directory, uint64_t max_bytes, bool recounts);
/* Makes room for a file, which must be within quota_kept_bytes. */
int quota_reserve(struct quota *quota, uint64_t file_bytes);
void quota_unlock(struct quota *quota);

#endif
