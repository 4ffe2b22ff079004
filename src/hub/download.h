/* Downloading one file: resumed where it was cut, and checked against its hash. */
#ifndef IDEM_HUB_DOWNLOAD_H
#define IDEM_HUB_DOWNLOAD_H

#include "hub/listing.h"
#include "hub/repo.h"

/* Continues the file at `partial`, and renames it to `whole` once it has the right hash and is on the disk.
 * The caller keeps other writers away. */
idem_status download(const struct repo *repo, const struct listing *listing, const struct hub_file *file,
                     const char *partial, const char *whole, idem_error *err);

/* Tells the progress callback, if there is one. */
void download_report(const struct repo *repo, const struct hub_file *file, uint64_t n_done);

#endif
