/* The prefix cache's tier on disk: what is saved there, and how a job takes it back.
 *
 * Only whole pages are saved, and states at the ends of pages, so an entry has no room for another request's
 * bytes. A job looks on disk once it has started, for more than memory gave it. Meanwhile it has its sequence
 * and its claims but no rows, and passes go on without it. */
#ifndef IDEM_ENGINE_CACHE_DISK_CACHE_H
#define IDEM_ENGINE_CACHE_DISK_CACHE_H

#include "engine/cache/prefix_cache.h"
#include "engine/disk/reader.h"
#include "engine/disk/writer.h"

struct disk_cache {
    struct store store;
    struct reader reader;
    struct writer writer;
    double refresh_seconds; /* a prefix that is in use is marked as such on disk this often at most */
    uint64_t n_fetched;     /* tokens */
};

/* Gives an open cache, which has had no job, its `disk`. cache_close closes that, after a failure too. */
idem_status disk_cache_open(struct cache *cache, struct folder *folder, const char *fingerprint,
                            idem_error *err);
void disk_cache_close(struct disk_cache *disk); /* accepts NULL; drops the saves that wait */

/* The next two accept a cache without a disk. */
/* For a job that has just started. It may set place.fetch. */
void disk_cache_start(struct cache *cache, idem_job *job);
/* For a job that has put all its work in the tree: saves that, if it is due. */
void disk_cache_keep(struct cache *cache, idem_job *job);

/* Between passes, for a job with a fetch: copies what has arrived to its memory. When the fetch ends, the
 * job's position may move on. Call reader_refill after these calls. */
void disk_cache_fetch(struct cache *cache, idem_job *job);

#endif
