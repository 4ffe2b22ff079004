/* The Hugging Face cache:
 *
 *   models--OWNER--REPO/refs/main              the commit last fetched
 *   models--OWNER--REPO/trees/COMMIT.json      its listing; not every client writes one
 *   models--OWNER--REPO/snapshots/COMMIT/PATH  links to the blobs
 *   models--OWNER--REPO/blobs/HASH             whole files; HASH.incomplete while one downloads
 *   .locks/models--OWNER--REPO/HASH.lock       held with flock by whoever writes the blob or a link to it */
#ifndef IDEM_HUB_CACHE_H
#define IDEM_HUB_CACHE_H

#include "hub/listing.h"
#include "hub/repo.h"

/* The path of `file` in the listing's snapshot, or of the snapshot itself if `file` is NULL. */
idem_status cache_path(const struct repo *repo, const struct listing *listing, const struct hub_file *file,
                       char path[PATH_MAX], idem_error *err);

/* These three fill in a listing, and return false if the cache lacks that part or it is damaged. */
bool cache_read_ref(const struct repo *repo, struct listing *listing);      /* sets the commit */
bool cache_read_tree(const struct repo *repo, struct listing *listing);     /* lists the commit's files */
bool cache_scan_snapshot(const struct repo *repo, struct listing *listing); /* lists those that are here */

/* Lists the files down to `depth` folders under `folder`, each by its path less the first n_root_bytes. */
bool cache_scan_folder(const char *folder, size_t n_root_bytes, int depth, struct listing *listing);

/* Sets the commit to that of the first snapshot whose name sorts after it. False if there is none. */
bool cache_next_snapshot(const struct repo *repo, struct listing *listing);

bool cache_is_read_only(const struct repo *repo); /* it is another user's, or mounted so */

idem_status cache_write_ref(const struct repo *repo, const struct listing *listing, idem_error *err);
idem_status cache_write_tree(const struct repo *repo, const struct listing *listing, idem_error *err);

/* Puts a file into its snapshot unless it is there, downloading it if the repository is online. */
idem_status cache_provide(const struct repo *repo, const struct listing *listing, const struct hub_file *file,
                          idem_error *err);

#endif
