#include "base/file_map.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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

static idem_status map_descriptor(const char *path, int descriptor, struct file_map *map, idem_error *err) {
    struct stat info;
    if (fstat(descriptor, &info)) return fail_with_errno(path, "examine", err);
    if (!S_ISREG(info.st_mode))
        return FAIL(err, IDEM_ERR_IO, "%s: a %s, where a regular file is needed", path,
                    S_ISDIR(info.st_mode) ? "directory" : "pipe or device");
    if (!info.st_size) return IDEM_OK;
    void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return fail_with_errno(path, "map", err);
    *map = (struct file_map){data, (size_t)info.st_size};
    ASAN_POISON_MEMORY_REGION(map->data + map->size, slack_bytes(map));
    return IDEM_OK;
}

idem_status file_map_open(const char *path, struct file_map *map, idem_error *err) {
    *map = (struct file_map){0};
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail_with_errno(path, "open", err);
    idem_status status = map_descriptor(path, descriptor, map, err);
    close(descriptor);
    return status;
}

void file_map_close(struct file_map *map) {
    if (!map->data) return;
    ASAN_UNPOISON_MEMORY_REGION(map->data + map->size, slack_bytes(map));
    munmap((void *)map->data, map->size);
    *map = (struct file_map){0};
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
