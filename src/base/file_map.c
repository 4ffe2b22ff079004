#include "base/file_map.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/bus_guard.h"

#if defined(__has_feature) && !defined(__SANITIZE_ADDRESS__)
#if __has_feature(address_sanitizer)
#define WITH_ASAN /* Clang's way of saying so */
#endif
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(WITH_ASAN)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#endif

struct file_watch {
    int descriptor;
    struct stat opened;
    struct bus_guard guard;
    char path[];
};

/* The zeros that fill a mapping's last page. The sanitizer is told of them, or it would miss a read there. */
static size_t slack_bytes(const struct file_map *map) {
    return ROUND_UP(map->size, (size_t)sysconf(_SC_PAGESIZE)) - map->size;
}

static idem_status fail_with_errno(const char *path, const char *action, idem_error *err) {
    int code = errno;
    if (code == ENOENT && path_exists(path))
        return FAIL(err, IDEM_ERR_IO, "%s: a link to a file that is missing; download it again", path);
    if (code == ENOENT) return FAIL(err, IDEM_ERR_IO, "%s: no such file", path);
    if (code == ENOMEM)
        return FAIL(err, IDEM_ERR_MEMORY, "%s: too little memory or address space to %s it", path, action);
    char text[128];
    return FAIL(err, IDEM_ERR_IO, "%s: cannot %s it: %s", path, action, strerror_r(code, text, sizeof text));
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

static struct file_identity identify(const struct stat *info) {
    return (struct file_identity){info->st_dev, info->st_ino, (uint64_t)info->st_size,
                                  nanoseconds(info->st_mtim), nanoseconds(info->st_ctim)};
}

static idem_status map_file(struct file_map *map, idem_error *err) {
    struct file_watch *watch = map->watch;
    const char *path = watch->path;
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    watch->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (watch->descriptor < 0) return fail_with_errno(path, "open", err);
    if (fstat(watch->descriptor, &watch->opened)) return fail_with_errno(path, "examine", err);
    if (!S_ISREG(watch->opened.st_mode))
        return FAIL(err, IDEM_ERR_IO, "%s: a %s, where a regular file is needed", path,
                    S_ISDIR(watch->opened.st_mode) ? "directory" : "pipe or device");
    map->identity = identify(&watch->opened);
    map->size = (size_t)watch->opened.st_size;
    if (!map->size) return IDEM_OK;
    void *data = mmap(NULL, map->size, PROT_READ, MAP_PRIVATE, watch->descriptor, 0);
    if (data == MAP_FAILED) return fail_with_errno(path, "map", err);
    map->data = data;
    bus_guard_begin(&watch->guard, data, map->size + slack_bytes(map));
    ASAN_POISON_MEMORY_REGION(map->data + map->size, slack_bytes(map));
    return IDEM_OK;
}

idem_status file_map_open(const char *path, struct file_map *map, idem_error *err) {
    size_t path_bytes = strlen(path) + 1;
    *map = (struct file_map){.watch = calloc(1, sizeof *map->watch + path_bytes)};
    if (!map->watch) return FAIL_NO_MEMORY(err, path);
    memcpy(map->watch->path, path, path_bytes);
    idem_status status = map_file(map, err);
    if (status != IDEM_OK) file_map_close(map);
    return status;
}

void file_map_close(struct file_map *map) {
    if (!map->watch) return;
    if (map->data) {
        ASAN_UNPOISON_MEMORY_REGION(map->data + map->size, slack_bytes(map));
        bus_guard_end(&map->watch->guard);
        munmap((void *)map->data, map->size);
    }
    if (map->watch->descriptor >= 0) close(map->watch->descriptor);
    free(map->watch);
    *map = (struct file_map){0};
}

/* Has the file another name, owner or mode, or another number of links? Each of those moves its ctime. */
static bool is_relabelled(const struct file_watch *watch, const struct stat *now) {
    const struct stat *opened = &watch->opened;
    if (now->st_nlink != opened->st_nlink || now->st_mode != opened->st_mode) return true;
    if (now->st_uid != opened->st_uid || now->st_gid != opened->st_gid) return true;
    struct stat named;
    return stat(watch->path, &named) != 0 || named.st_dev != opened->st_dev || named.st_ino != opened->st_ino;
}

/* The system moves a file's times before it changes a byte, so a read that met a new byte is always followed
 * by a check that fails. A writer can put the mtime back, but then the ctime has moved for no other reason.
 */
static bool is_written(const struct file_map *map, const struct stat *now) {
    struct file_identity identity = identify(now);
    if (identity.size != map->identity.size || identity.modified != map->identity.modified) return true;
    return identity.changed != map->identity.changed && !is_relabelled(map->watch, now);
}

idem_status file_map_check(const struct file_map *map, idem_error *err) {
    const struct file_watch *watch = map->watch;
    if (!watch) return IDEM_OK;
    struct stat now;
    if (fstat(watch->descriptor, &now)) return fail_with_errno(watch->path, "examine", err);
    if (is_written(map, &now))
        return FAIL(err, IDEM_ERR_IO,
                    "%s: the file was changed while in use; start again, and to replace a file that is in "
                    "use, write a new one and rename it",
                    watch->path);
    if (watch->guard.has_faulted)
        return FAIL(err, IDEM_ERR_IO, "%s: the file could not be read while in use; check its disk",
                    watch->path);
    return IDEM_OK;
}

bool path_exists(const char *path) {
    struct stat info;
    return !lstat(path, &info);
}

bool path_is_directory(const char *path) {
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

char *path_join(const char *directory, const char *name) {
    size_t size = strlen(directory);
    const char *separator = size && directory[size - 1] != '/' ? "/" : "";
    char *path;
    return asprintf(&path, "%s%s%s", directory, separator, name) < 0 ? NULL : path;
}
