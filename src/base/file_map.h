/* Whole files mapped read-only, and the paths that lead to them. */
#ifndef IDEM_BASE_FILE_MAP_H
#define IDEM_BASE_FILE_MAP_H

#include "base/error.h"

/* Tells one state of one file from all others. A write moves `changed`, which no program can set. */
struct file_identity {
    uint64_t device, inode, size;
    int64_t modified, changed; /* mtime and ctime, in nanoseconds since 1970 */
};

struct file_watch;

/* The bytes follow the file if it is written to, and read as zeros once a read has gone past its end. So
 * whatever was computed from them counts only after file_map_check has passed. Copies share one mapping. */
struct file_map {
    const uint8_t *data; /* NULL for an empty file */
    size_t size;
    struct file_identity identity; /* when it was opened */
    struct file_watch *watch;
};

/* Takes regular files only, and keeps the file open. On failure *map is zeroed. */
idem_status file_map_open(const char *path, struct file_map *map, idem_error *err);
void file_map_close(struct file_map *map); /* accepts a zeroed map */
/* Fails, naming the file, if it may have been written to since it was opened. Renaming, linking or removing
 * it is harmless. It takes one system call, and any thread may make it. Accepts a zeroed map. */
idem_status file_map_check(const struct file_map *map, idem_error *err);

/* A link that leads nowhere exists, so that opening it reports the damage. */
bool path_exists(const char *path);
bool path_is_directory(const char *path);
/* "directory/name", which the caller frees; NULL if memory ran out. */
char *path_join(const char *directory, const char *name);

#endif
