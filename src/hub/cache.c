#include "hub/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "hub/disk.h"
#include "hub/download.h"

enum { TREE_FORMAT = 1, MAX_SCAN_DEPTH = 8, LOCK_POLL_MICROSECONDS = 100000 };

static idem_status repo_path(const struct repo *repo, const char *area, const char *name, const char *suffix,
                             char path[PATH_MAX], idem_error *err) {
    return disk_path(path, err, "%s/%s/%s/%s%s", repo->settings.cache, repo->folder, area, name, suffix);
}

idem_status cache_path(const struct repo *repo, const struct listing *listing, const struct hub_file *file,
                       char path[PATH_MAX], idem_error *err) {
    return disk_path(path, err, "%s/%s/snapshots/%s%s%s", repo->settings.cache, repo->folder, listing->commit,
                     file ? "/" : "", file ? file->path : "");
}

bool cache_is_read_only(const struct repo *repo) {
    char path[PATH_MAX];
    return repo_path(repo, "snapshots", "", "", path, NULL) == IDEM_OK && access(path, W_OK) != 0 &&
           errno != ENOENT;
}

/* ---- Refs and listings ---- */

bool cache_read_ref(const struct repo *repo, struct listing *listing) {
    char path[PATH_MAX], text[SHA1_DIGITS + 2];
    if (repo_path(repo, "refs", "main", "", path, NULL) != IDEM_OK) return false;
    size_t n_bytes;
    if (!disk_read_start(path, text, sizeof text, &n_bytes)) return false;
    text[strcspn(text, "\r\n")] = '\0';
    return listing_set_commit(listing, text);
}

idem_status cache_write_ref(const struct repo *repo, const struct listing *listing, idem_error *err) {
    struct listing old = {0};
    if (cache_read_ref(repo, &old) && !strcmp(old.commit, listing->commit)) return IDEM_OK;
    char path[PATH_MAX];
    TRY(repo_path(repo, "refs", "main", "", path, err));
    return disk_replace(path, listing->commit, err);
}

static bool add_tree_entries(json_t *files, struct listing *listing) {
    for (void *at = json_object_iter(files); at; at = json_object_iter_next(files, at)) {
        struct listing_entry entry = {.path = json_object_iter_key(at)};
        json_int_t size;
        if (json_unpack(json_object_iter_value(at), "{s:I, s:s, s?s}", "size", &size, "blob_id",
                        &entry.git_sha1, "lfs_sha256", &entry.sha256) != 0)
            return false;
        entry.size = size;
        if (listing_add(listing, &entry, "", NULL) != IDEM_OK) return false;
    }
    return true;
}

bool cache_read_tree(const struct repo *repo, struct listing *listing) {
    char path[PATH_MAX];
    if (repo_path(repo, "trees", listing->commit, ".json", path, NULL) != IDEM_OK) return false;
    json_t *tree = json_load_file(path, 0, NULL), *files = json_object_get(tree, "files");
    bool found = json_integer_value(json_object_get(tree, "format_version")) == TREE_FORMAT &&
                 json_is_object(files) && add_tree_entries(files, listing);
    json_decref(tree);
    if (!found) listing_free(listing);
    return found;
}

static json_t *tree_entry(const struct hub_file *file) {
    json_int_t size = (json_int_t)file->size;
    if (!file->sha256[0]) return json_pack("{s:I, s:s}", "size", size, "blob_id", file->git_sha1);
    return json_pack("{s:I, s:s, s:s, s:I, s:s*}", "size", size, "blob_id", file->git_sha1, "lfs_sha256",
                     file->sha256, "lfs_size", size, "xet_hash", file->xet_hash[0] ? file->xet_hash : NULL);
}

idem_status cache_write_tree(const struct repo *repo, const struct listing *listing, idem_error *err) {
    char path[PATH_MAX];
    /* huggingface_hub takes a repository without this folder for a damaged one. */
    TRY(repo_path(repo, "snapshots", "", "", path, err));
    TRY(disk_make_parents(path, err));
    TRY(repo_path(repo, "trees", listing->commit, ".json", path, err));
    json_t *tree = json_pack("{s:i, s:{}}", "format_version", TREE_FORMAT, "files");
    json_t *files = json_object_get(tree, "files");
    bool whole = tree != NULL;
    for (size_t i = 0; whole && i < listing->n_files; i++)
        whole = json_object_set_new(files, listing->files[i].path, tree_entry(&listing->files[i])) == 0;
    char *text = whole ? json_dumps(tree, JSON_INDENT(1)) : NULL;
    idem_status status = text ? disk_replace(path, text, err) : FAIL_NO_MEMORY(err, "a list of files");
    free(text);
    json_decref(tree);
    return status;
}

bool cache_scan_folder(const char *folder, size_t n_root_bytes, int depth, struct listing *listing) {
    DIR *entries = opendir(folder);
    bool ok = entries != NULL;
    for (const struct dirent *item; ok && (item = readdir(entries));) {
        char path[PATH_MAX];
        struct stat info;
        if (item->d_name[0] == '.' || disk_path(path, NULL, "%s/%s", folder, item->d_name) != IDEM_OK ||
            stat(path, &info) != 0)
            continue;
        struct listing_entry entry = {.path = path + n_root_bytes, .size = info.st_size};
        if (S_ISREG(info.st_mode)) ok = listing_add(listing, &entry, "", NULL) == IDEM_OK;
        if (S_ISDIR(info.st_mode) && depth > 0)
            ok = cache_scan_folder(path, n_root_bytes, depth - 1, listing);
    }
    if (entries) closedir(entries);
    return ok;
}

bool cache_scan_snapshot(const struct repo *repo, struct listing *listing) {
    char path[PATH_MAX];
    return cache_path(repo, listing, NULL, path, NULL) == IDEM_OK &&
           cache_scan_folder(path, strlen(path) + 1, MAX_SCAN_DEPTH, listing);
}

bool cache_next_snapshot(const struct repo *repo, struct listing *listing) {
    char path[PATH_MAX];
    DIR *entries = repo_path(repo, "snapshots", "", "", path, NULL) == IDEM_OK ? opendir(path) : NULL;
    if (!entries) return false;
    struct listing next = {0};
    for (const struct dirent *item; (item = readdir(entries));) {
        bool nearer = !next.commit[0] || strcmp(item->d_name, next.commit) < 0;
        if (nearer && strcmp(item->d_name, listing->commit) > 0) listing_set_commit(&next, item->d_name);
    }
    closedir(entries);
    return listing_set_commit(listing, next.commit);
}

/* ---- Blobs ---- */

/* Sets *fd to the locked file, or to -1 if another process has it. */
static idem_status try_lock(const char *path, int *fd, idem_error *err) {
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*fd < 0) return disk_fail(path, err);
    idem_status status = IDEM_OK;
    struct stat info;
    if (flock(*fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK) status = disk_fail(path, err);
    } else if (fstat(*fd, &info) == 0 && info.st_nlink > 0) { /* some clients delete a lock to release it */
        return IDEM_OK;
    }
    close(*fd);
    *fd = -1;
    return status;
}

/* Waits for a blob's lock, showing the holder's progress meanwhile. Closing *fd releases it. */
static idem_status lock_blob(const struct repo *repo, const struct hub_file *file, const char *partial,
                             int *fd, idem_error *err) {
    char path[PATH_MAX];
    TRY(disk_path(path, err, "%s/.locks/%s/%s.lock", repo->settings.cache, repo->folder,
                  hub_file_hash(file)));
    TRY(disk_make_parents(path, err));
    for (;;) {
        TRY(try_lock(path, fd, err));
        if (*fd >= 0) return IDEM_OK;
        struct stat info;
        download_report(repo, file, stat(partial, &info) == 0 ? (uint64_t)info.st_size : 0);
        usleep(LOCK_POLL_MICROSECONDS);
    }
}

/* The link is relative, so that the cache can be moved or mounted elsewhere. */
static idem_status link_blob(const struct hub_file *file, const char *blob, const char *link,
                             idem_error *err) {
    TRY(disk_make_parents(link, err));
    struct buffer target = {0};
    for (const char *c = file->path; *c; c++)
        if (*c == '/') buffer_append_text(&target, "../");
    buffer_printf(&target, "../../blobs/%s", hub_file_hash(file));
    idem_status status = target.failed ? FAIL_NO_MEMORY(err, "a path") : IDEM_OK;
    unlink(link);
    /* On a file system without links, the snapshot holds the file itself. */
    if (status == IDEM_OK && symlink(target.data, link) != 0 && rename(blob, link) != 0)
        status = disk_fail(link, err);
    buffer_free(&target);
    return status;
}

idem_status cache_provide(const struct repo *repo, const struct listing *listing, const struct hub_file *file,
                          idem_error *err) {
    char link[PATH_MAX], blob[PATH_MAX], partial[PATH_MAX];
    TRY(cache_path(repo, listing, file, link, err));
    if (disk_has(link, file->size)) return IDEM_OK;
    if (!repo->http) return FAIL(err, IDEM_ERR_IO, "%s: missing or cut short", link);
    TRY(repo_path(repo, "blobs", hub_file_hash(file), "", blob, err));
    TRY(repo_path(repo, "blobs", hub_file_hash(file), ".incomplete", partial, err));
    int lock;
    TRY(lock_blob(repo, file, partial, &lock, err));
    idem_status status = IDEM_OK;
    if (!disk_has(link, file->size) && !disk_has(blob, file->size))
        status = download(repo, listing, file, partial, blob, err);
    if (status == IDEM_OK && !disk_has(link, file->size)) status = link_blob(file, blob, link, err);
    close(lock);
    if (status == IDEM_OK) download_report(repo, file, file->size);
    return status;
}
