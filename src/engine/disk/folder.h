/* The folder of a user's entries, which any number of engines and processes may use at once.
 *
 * Readers take no lock: an entry gets its name only once it is whole, and never changes. Writers take turns
 * (quota.h). The folder is opened anew for each task, so it may be deleted at any time. All but folder_open
 * is for the worker threads. */
#ifndef IDEM_ENGINE_DISK_FOLDER_H
#define IDEM_ENGINE_DISK_FOLDER_H

#include <limits.h>
#include <time.h>

#include "engine/disk/entry.h"

struct folder {
    char path[PATH_MAX]; /* absolute */
    uint64_t max_bytes;
    bool is_counted; /* the writer's: it has added up the files once */
};

/* Makes the user's own folder inside `parent`, and `parent` too. Fails unless it is private. A full disk is
 * no failure. */
idem_status folder_open(struct folder *folder, const char *parent, uint64_t max_bytes, idem_error *err);

/* A descriptor for the next three functions, which the caller closes, or -1 if there is nothing to read. */
int folder_enter(const struct folder *folder);
/* Is there a file that may be this entry? */
bool folder_has(int directory, const struct entry *entry);
/* The same, and sets the time of its last use. */
bool folder_touch(int directory, const struct entry *entry, struct timespec stamp);
/* Fills entry->bytes, with anything at all if it returns false. A damaged file is deleted. */
bool folder_read(int directory, const struct entry *entry);

/* Writes entries whose last use is at `stamp`, deleting the least recently used as the limit demands. */
idem_status folder_write(struct folder *folder, const struct entry *entries, int n_entries,
                         struct timespec stamp, idem_error *err);

#endif
