#include "engine/disk/quota.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "engine/disk/entry.h"

enum { LOCK_SECONDS = 10, LOCK_PAUSE_NANOSECONDS = 1000000 };

/* A stopped process may hold the lock for ever, so it is never simply waited for. */
static int take_lock(int fd) {
    for (double until = clock_seconds() + LOCK_SECONDS; flock(fd, LOCK_EX | LOCK_NB) != 0;) {
        if (errno != EWOULDBLOCK || clock_seconds() > until) return errno;
        nanosleep(&(struct timespec){.tv_nsec = LOCK_PAUSE_NANOSECONDS}, NULL);
    }
    return 0;
}

int quota_lock(struct quota *quota, int directory, uint64_t max_bytes, bool recounts) {
    int usage = openat(directory, "usage", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (usage < 0) return errno;
    int code = take_lock(usage);
    if (code) {
        close(usage);
        return code;
    }
    uint64_t stored[2]; /* the count, and its complement */
    bool is_known =
        !recounts && pread(usage, stored, sizeof stored, 0) == sizeof stored && stored[0] == ~stored[1];
    *quota = (struct quota){directory, usage, max_bytes, is_known ? stored[0] : UINT64_MAX};
    return 0;
}

/* A child that the program has forked meanwhile shares the descriptor, so closing would not be enough. */
void quota_unlock(struct quota *quota) {
    flock(quota->usage, LOCK_UN);
    close(quota->usage);
}

/* ---- Making room ---- */

struct listed {
    struct entry entry; /* with no bytes */
    struct timespec stamp;
    uint64_t charge;
};

/* Files with other names are left alone, and do not count. */
static int list_entries(int directory, struct buffer *list) {
    int fd = openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return errno;
    DIR *stream = fdopendir(fd);
    if (!stream) {
        close(fd);
        return ENOMEM;
    }
    for (const struct dirent *file; (file = readdir(stream));) {
        struct listed listed = {0};
        struct stat info;
        if (!entry_parse_name(file->d_name, &listed.entry)) continue;
        if (fstatat(directory, file->d_name, &info, AT_SYMLINK_NOFOLLOW) != 0) continue;
        listed.stamp = info.st_mtim;
        listed.charge = quota_charge((uint64_t)info.st_size);
        buffer_append(list, &listed, sizeof listed);
    }
    closedir(stream);
    return list->failed ? ENOMEM : 0;
}

static int compare_for_eviction(const void *a, const void *b) {
    const struct listed *x = a, *y = b;
    if (x->stamp.tv_sec != y->stamp.tv_sec) return x->stamp.tv_sec < y->stamp.tv_sec ? -1 : 1;
    if (x->stamp.tv_nsec != y->stamp.tv_nsec) return x->stamp.tv_nsec < y->stamp.tv_nsec ? -1 : 1;
    if (x->entry.end != y->entry.end) return y->entry.end - x->entry.end;
    return (y->entry.kind == STATE_BLOCK) - (x->entry.kind == STATE_BLOCK);
}

static bool has_room(const struct quota *quota, uint64_t charge) {
    return quota->n_bytes <= quota->max_bytes - charge;
}

/* It frees a good share of the limit even if little is needed, so that the folder is seldom listed. */
static void evict(struct quota *quota, struct listed *entries, size_t n_entries, uint64_t charge) {
    uint64_t kept_bytes = MIN(quota_kept_bytes(quota->max_bytes), quota->max_bytes - charge);
    if (n_entries) qsort(entries, n_entries, sizeof *entries, compare_for_eviction);
    for (size_t i = 0; i < n_entries && quota->n_bytes > kept_bytes; i++) {
        char name[ENTRY_NAME_SIZE];
        entry_make_name(&entries[i].entry, name);
        if (unlinkat(quota->directory, name, 0) == 0 || errno == ENOENT) quota->n_bytes -= entries[i].charge;
    }
}

static int recount(struct quota *quota, uint64_t charge) {
    struct buffer list = {0};
    int code = list_entries(quota->directory, &list);
    struct listed *entries = (struct listed *)list.data;
    size_t n_entries = list.size / sizeof *entries;
    quota->n_bytes = 0;
    for (size_t i = 0; i < n_entries; i++) quota->n_bytes += entries[i].charge;
    if (!code && !has_room(quota, charge)) evict(quota, entries, n_entries, charge);
    buffer_free(&list);
    return code || has_room(quota, charge) ? code : EPERM;
}

int quota_reserve(struct quota *quota, uint64_t file_bytes) {
    uint64_t charge = quota_charge(file_bytes);
    int code = has_room(quota, charge) ? 0 : recount(quota, charge);
    if (code) return code;
    quota->n_bytes += charge;
    const uint64_t stored[2] = {quota->n_bytes, ~quota->n_bytes};
    ssize_t n_written = pwrite(quota->usage, stored, sizeof stored, 0);
    if (n_written < 0) return errno;
    return n_written == sizeof stored ? 0 : ENOSPC;
}
