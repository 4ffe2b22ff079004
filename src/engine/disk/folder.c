#include "engine/disk/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/writing.h"
#include "engine/disk/quota.h"

/* One name serves all writers, since they take turns. So one that is killed leaves nothing to pile up. */
static const char PARTIAL_NAME[] = "partial";

/* ---- The folder ---- */

/* Returns 0 or an errno. */
static int make_folders(const struct folder *folder) {
    char path[PATH_MAX];
    memcpy(path, folder->path, sizeof path);
    if (!make_parent_folders(path)) return errno;
    return mkdir(path, 0700) == 0 || errno == EEXIST ? 0 : errno;
}

static idem_status enter(const struct folder *folder, int *directory, idem_error *err) {
    *directory = open(folder->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (*directory < 0)
        return FAIL(err, IDEM_ERR_IO, "%s: cannot open the cache's folder (%s)", folder->path,
                    strerror(errno));
    struct stat info;
    if (fstat(*directory, &info) == 0 && info.st_uid == geteuid() && !(info.st_mode & (S_IRWXG | S_IRWXO)))
        return IDEM_OK;
    close(*directory);
    *directory = -1;
    return FAIL(err, IDEM_ERR_IO,
                "%s: the cache's folder must belong to this user and have mode 700, as prompts can be "
                "recovered from it; change that, or choose another folder",
                folder->path);
}

idem_status folder_open(struct folder *folder, const char *parent, uint64_t max_bytes, idem_error *err) {
    *folder = (struct folder){.max_bytes = max_bytes};
    if (!*parent) return FAIL(err, IDEM_ERR_ARGUMENT, "the cache's folder has an empty name");
    char base[PATH_MAX] = "";
    if (*parent != '/' && !getcwd(base, sizeof base))
        return FAIL(err, IDEM_ERR_IO, "%s: cannot find the current folder (%s)", parent, strerror(errno));
    if (snprintf(folder->path, sizeof folder->path, "%s%s%s/prefixes-%u", base, *base ? "/" : "", parent,
                 (unsigned)geteuid()) >= (int)sizeof folder->path)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%.200s...: the path is longer than %d bytes", parent,
                    PATH_MAX - 1);
    int code = make_folders(folder), directory;
    if (code == ENOSPC || code == EDQUOT) return IDEM_OK; /* each write tries again */
    if (code)
        return FAIL(err, IDEM_ERR_IO, "%s: cannot make the cache's folder (%s)", folder->path,
                    strerror(code));
    TRY(enter(folder, &directory, err));
    close(directory);
    return IDEM_OK;
}

int folder_enter(const struct folder *folder) {
    int directory;
    enter(folder, &directory, NULL);
    return directory;
}

/* ---- Reading ---- */

static bool may_be_entry(const struct stat *info, const struct entry *entry) {
    return S_ISREG(info->st_mode) && info->st_uid == geteuid() &&
           (uint64_t)info->st_size == entry_file_bytes(entry->n_bytes);
}

bool folder_has(int directory, const struct entry *entry) {
    char name[ENTRY_NAME_SIZE];
    entry_make_name(entry, name);
    struct stat info;
    return fstatat(directory, name, &info, AT_SYMLINK_NOFOLLOW) == 0 && may_be_entry(&info, entry);
}

bool folder_touch(int directory, const struct entry *entry, struct timespec stamp) {
    if (!folder_has(directory, entry)) return false;
    char name[ENTRY_NAME_SIZE];
    entry_make_name(entry, name);
    utimensat(directory, name, (struct timespec[]){stamp, stamp}, AT_SYMLINK_NOFOLLOW);
    return true;
}

/* The workers block every signal, so no call is interrupted. */
static bool read_all(int fd, void *bytes, size_t n_bytes) {
    for (size_t n_done = 0; n_done < n_bytes;) {
        ssize_t n_read = read(fd, (uint8_t *)bytes + n_done, n_bytes - n_done);
        if (n_read <= 0) return false;
        n_done += (size_t)n_read;
    }
    return true;
}

static bool read_file(int fd, const struct entry *entry) {
    struct stat info;
    struct entry_header found;
    if (fstat(fd, &info) != 0 || !may_be_entry(&info, entry)) return false;
    if (!read_all(fd, &found, sizeof found) || !read_all(fd, entry->bytes, entry->n_bytes)) return false;
    const struct entry_header expected = entry_make_header(entry);
    return memcmp(&found, &expected, sizeof found) == 0;
}

bool folder_read(int directory, const struct entry *entry) {
    char name[ENTRY_NAME_SIZE];
    entry_make_name(entry, name);
    int fd = openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 && errno != EACCES) return false;
    bool is_sound = fd >= 0 && read_file(fd, entry);
    if (fd >= 0) close(fd);
    if (!is_sound) unlinkat(directory, name, 0);
    return is_sound;
}

/* ---- Writing ---- */

/* Returns 0 or an errno. Nothing is synced: what a power cut tears fails its checksum. */
static int write_partial(int directory, const struct entry *entry, struct timespec stamp) {
    const struct entry_header header = entry_make_header(entry);
    int fd = openat(directory, PARTIAL_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return errno;
    bool is_written = write_whole(fd, &header, sizeof header) &&
                      write_whole(fd, entry->bytes, entry->n_bytes) &&
                      futimens(fd, (struct timespec[]){stamp, stamp}) == 0;
    int code = is_written ? 0 : errno;
    return close(fd) == 0 || code ? code : errno;
}

static int write_entry(struct quota *quota, const struct entry *entry, struct timespec stamp) {
    char name[ENTRY_NAME_SIZE];
    entry_make_name(entry, name);
    int code = quota_reserve(quota, entry_file_bytes(entry->n_bytes));
    if (!code) code = write_partial(quota->directory, entry, stamp);
    if (!code && renameat(quota->directory, PARTIAL_NAME, quota->directory, name) != 0) code = errno;
    if (code) unlinkat(quota->directory, PARTIAL_NAME, 0);
    return code;
}

static int write_entries(struct folder *folder, int directory, const struct entry *entries, int n_entries,
                         struct timespec stamp) {
    struct quota quota;
    int code = quota_lock(&quota, directory, folder->max_bytes, !folder->is_counted);
    if (code) return code;
    unlinkat(directory, PARTIAL_NAME, 0);
    for (int i = 0; i < n_entries && !code; i++) code = write_entry(&quota, &entries[i], stamp);
    quota_unlock(&quota);
    folder->is_counted = !code; /* a failed write has reserved bytes that it did not take */
    return code;
}

idem_status folder_write(struct folder *folder, const struct entry *entries, int n_entries,
                         struct timespec stamp, idem_error *err) {
    int code = make_folders(folder), directory;
    if (!code) {
        TRY(enter(folder, &directory, err));
        code = write_entries(folder, directory, entries, n_entries, stamp);
        close(directory);
    }
    if (!code) return IDEM_OK;
    const char *cause = code == ENOSPC || code == EDQUOT ? "the disk is full"
                        : code == EWOULDBLOCK            ? "another process keeps its lock"
                                                         : strerror(code);
    return FAIL(err, IDEM_ERR_IO, "%s: cannot write to the cache (%s)", folder->path, cause);
}
