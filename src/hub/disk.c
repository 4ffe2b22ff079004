#include "hub/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/writing.h"

idem_status disk_path(char path[PATH_MAX], idem_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int n_bytes = vsnprintf(path, PATH_MAX, format, args);
    va_end(args);
    if (n_bytes < 0 || n_bytes >= PATH_MAX)
        return FAIL(err, IDEM_ERR_IO, "%.200s...: the path is longer than %d bytes", path, PATH_MAX - 1);
    return IDEM_OK;
}

idem_status disk_fail(const char *path, idem_error *err) {
    if (errno == ENOSPC || errno == EDQUOT)
        return FAIL(err, IDEM_ERR_IO, "%s: the disk is full; free some space, or set HF_HOME to another disk",
                    path);
    return FAIL(err, IDEM_ERR_IO, "%s: cannot write to the cache (%s); HF_HOME chooses another folder", path,
                strerror(errno));
}

bool disk_has(const char *path, uint64_t size) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) && (uint64_t)info.st_size == size;
}

double disk_change_time(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0 ? (double)info.st_mtim.tv_sec + (double)info.st_mtim.tv_nsec / 1e9 : 0;
}

bool disk_read_start(const char *path, char *text, size_t size, size_t *n_bytes) {
    FILE *file = fopen(path, "re");
    if (!file) return false;
    *n_bytes = fread(text, 1, size - 1, file);
    text[*n_bytes] = '\0';
    fclose(file);
    return true;
}

idem_status disk_make_parents(const char *path, idem_error *err) {
    char folder[PATH_MAX];
    TRY(disk_path(folder, err, "%s", path));
    return make_parent_folders(folder) ? IDEM_OK : disk_fail(folder, err);
}

idem_status disk_write(int fd, const char *path, const void *bytes, size_t n_bytes, idem_error *err) {
    return write_whole(fd, bytes, n_bytes) ? IDEM_OK : disk_fail(path, err);
}

idem_status disk_replace(const char *path, const char *text, idem_error *err) {
    /* Not mkstemp, whose mode would shut other users out of a shared cache. */
    uint64_t unique;
    if (getrandom(&unique, sizeof unique, 0) != sizeof unique) return disk_fail(path, err);
    char temporary[PATH_MAX];
    TRY(disk_path(temporary, err, "%s.%" PRIx64 ".tmp", path, unique));
    TRY(disk_make_parents(path, err));
    int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0) return disk_fail(path, err);
    idem_status status = disk_write(fd, path, text, strlen(text), err);
    if (status == IDEM_OK && (fsync(fd) != 0 || rename(temporary, path) != 0)) status = disk_fail(path, err);
    close(fd);
    if (status != IDEM_OK) unlink(temporary);
    return status;
}
