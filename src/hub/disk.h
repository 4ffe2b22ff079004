/* The file operations that the cache is made of. */
#ifndef IDEM_HUB_DISK_H
#define IDEM_HUB_DISK_H

#include <limits.h>

#include "base/error.h"

/* Formats a path, and fails if it is too long. */
idem_status disk_path(char path[PATH_MAX], idem_error *err, const char *format, ...) PRINTF_LIKE(3);
/* Reports errno, left by a failed attempt to write `path`. */
idem_status disk_fail(const char *path, idem_error *err);

bool disk_has(const char *path, uint64_t size); /* a regular file of this size, or a link to one */
double disk_change_time(const char *path);      /* in seconds, of a link itself; 0 if it is not known */
/* Reads up to size - 1 bytes and ends them with a NUL. False if the file cannot be opened. */
bool disk_read_start(const char *path, char *text, size_t size, size_t *n_bytes);

idem_status disk_make_parents(const char *path, idem_error *err);
idem_status disk_write(int fd, const char *path, const void *bytes, size_t n_bytes, idem_error *err);
/* Creates or replaces a file and its folders. A reader sees the old text or the new, never a part. */
idem_status disk_replace(const char *path, const char *text, idem_error *err);

#endif
