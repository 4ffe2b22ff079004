#include "hub/download.h"

/* The EVP calls that replace SHA256_Init and its kin would link megabytes of libcrypto. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "hub/disk.h"
#include "hub/http.h"

enum { MAX_FRUITLESS_TRIES = 3, RETRY_PAUSE_MICROSECONDS = 500000, READ_BYTES = 64 << 10 };
/* The hub's store refuses a request for all of a huge file, so large files come in bounded ranges. Each is a
 * request against the rate limit, so they are long unless the store refuses that too. */
enum { MAX_RANGE_BYTES = 1 << 30, MIN_RANGE_BYTES = 1 << 20, RANGE_DIVISOR = 4 };

struct transfer {
    const struct repo *repo;
    const struct hub_file *file;
    const char *partial;
    struct buffer url, what;
    int fd;          /* of `partial`, appending */
    uint64_t n_done; /* bytes in the file, and in the hash */
    SHA256_CTX sha256;
    SHA_CTX sha1;
};

/* ---- Large files are named by their SHA-256, the others by git's SHA-1, which starts with a header ---- */

static void hash_start(struct transfer *transfer) {
    char header[32];
    int n_bytes = snprintf(header, sizeof header, "blob %" PRIu64, transfer->file->size);
    SHA256_Init(&transfer->sha256);
    SHA1_Init(&transfer->sha1);
    SHA1_Update(&transfer->sha1, header, (size_t)n_bytes + 1);
    transfer->n_done = 0;
}

static void hash_add(struct transfer *transfer, const char *bytes, size_t n_bytes) {
    if (transfer->file->sha256[0])
        SHA256_Update(&transfer->sha256, bytes, n_bytes);
    else
        SHA1_Update(&transfer->sha1, bytes, n_bytes);
    transfer->n_done += n_bytes;
    /* The caller reports the end, when the file is in place. */
    if (transfer->n_done < transfer->file->size)
        download_report(transfer->repo, transfer->file, transfer->n_done);
}

static bool hash_matches(struct transfer *transfer) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (transfer->file->sha256[0])
        SHA256_Final(digest, &transfer->sha256);
    else
        SHA1_Final(digest, &transfer->sha1);
    const char *expected = hub_file_hash(transfer->file);
    char hex[SHA256_DIGITS + 1] = "";
    for (size_t i = 0; expected[2 * i]; i++) snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return !strcmp(hex, expected);
}

/* ---- The transfer ---- */

void download_report(const struct repo *repo, const struct hub_file *file, uint64_t n_done) {
    if (repo->options.on_download)
        repo->options.on_download(repo->options.user, file->path, n_done, file->size);
}

static idem_status start_over(struct transfer *transfer, idem_error *err) {
    hash_start(transfer);
    return ftruncate(transfer->fd, 0) == 0 ? IDEM_OK : disk_fail(transfer->partial, err);
}

/* Hashes what an earlier run left. */
static idem_status resume(struct transfer *transfer, idem_error *err) {
    char bytes[READ_BYTES];
    hash_start(transfer);
    for (;;) {
        ssize_t n_bytes = read(transfer->fd, bytes, sizeof bytes);
        if (n_bytes == 0) return IDEM_OK;
        if (n_bytes < 0 || (uint64_t)n_bytes > transfer->file->size - transfer->n_done)
            return start_over(transfer, err);
        hash_add(transfer, bytes, (size_t)n_bytes);
    }
}

static idem_status check_space(const struct transfer *transfer, idem_error *err) {
    struct statvfs disk;
    if (fstatvfs(transfer->fd, &disk) != 0 || disk.f_blocks == 0) return IDEM_OK; /* it does not say */
    uint64_t n_needed = transfer->file->size - transfer->n_done;
    uint64_t n_free = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (n_needed <= n_free) return IDEM_OK;
    return FAIL(err, IDEM_ERR_IO,
                "%s: needs %.1f MB, and the disk of %s has %.1f MB free; free some space, or set HF_HOME to "
                "another disk",
                transfer->what.data, (double)n_needed / 1e6, transfer->repo->settings.cache,
                (double)n_free / 1e6);
}

static idem_status on_body(void *user, const char *bytes, size_t n_bytes, idem_error *err) {
    struct transfer *transfer = user;
    if (n_bytes > transfer->file->size - transfer->n_done)
        return FAIL(err, IDEM_ERR_NETWORK,
                    "%s: the server sent more than the %" PRIu64 " bytes that it listed", transfer->what.data,
                    transfer->file->size);
    TRY(disk_write(transfer->fd, transfer->partial, bytes, n_bytes, err));
    hash_add(transfer, bytes, n_bytes);
    return IDEM_OK;
}

static bool may_be_too_long(const struct http_request *request) {
    bool is_refused = request->code == 400 || request->code == 413 || request->code == 416;
    return is_refused && request->end > request->offset + MIN_RANGE_BYTES;
}

/* Asks for the next range again and again, for as long as that brings more. */
static idem_status receive(struct transfer *transfer, idem_error *err) {
    const struct hub_file *file = transfer->file;
    struct http_request request = {
        .url = transfer->url.data, .what = transfer->what.data, .on_body = on_body, .user = transfer};
    uint64_t range_bytes = MAX_RANGE_BYTES;
    int n_fruitless = 0;
    while (transfer->n_done < file->size) {
        usleep((useconds_t)n_fruitless * RETRY_PAUSE_MICROSECONDS);
        request.offset = transfer->n_done;
        if (file->sha256[0] || request.offset) request.end = MIN(request.offset + range_bytes, file->size);
        idem_status status = http_get(transfer->repo->http, &request, err);
        if (may_be_too_long(&request)) {
            range_bytes = MAX((request.end - request.offset) / RANGE_DIVISOR, MIN_RANGE_BYTES);
            continue;
        }
        if (status != IDEM_OK && !request.may_retry) return status;
        n_fruitless = transfer->n_done > request.offset ? 0 : n_fruitless + 1;
        if (n_fruitless < MAX_FRUITLESS_TRIES) continue;
        TRY(status);
        return FAIL(err, IDEM_ERR_NETWORK, "%s: the server stops after %" PRIu64 " of %" PRIu64 " bytes",
                    request.what, transfer->n_done, transfer->file->size);
    }
    return IDEM_OK;
}

static idem_status complete(struct transfer *transfer, idem_error *err) {
    TRY(resume(transfer, err));
    TRY(check_space(transfer, err));
    for (;;) {
        bool resumed = transfer->n_done > 0;
        TRY(receive(transfer, err));
        if (hash_matches(transfer)) return IDEM_OK;
        /* The fault may lie in what the earlier run left. */
        if (!resumed) break;
        TRY(start_over(transfer, err));
    }
    unlink(transfer->partial);
    return FAIL(err, IDEM_ERR_NETWORK,
                "%s: the download does not have the hash %s and was discarded; try again",
                transfer->what.data, hub_file_hash(transfer->file));
}

idem_status download(const struct repo *repo, const struct listing *listing, const struct hub_file *file,
                     const char *partial, const char *whole, idem_error *err) {
    TRY(disk_make_parents(partial, err));
    struct transfer transfer = {.repo = repo, .file = file, .partial = partial};
    transfer.fd = open(partial, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (transfer.fd < 0) return disk_fail(partial, err);
    buffer_printf(&transfer.what, "%s: %s", repo->id, file->path);
    buffer_printf(&transfer.url, "%s/%s/resolve/%s/", repo->settings.endpoint, repo->id, listing->commit);
    http_append_path(&transfer.url, file->path);
    idem_status status = transfer.url.failed || transfer.what.failed ? FAIL_NO_MEMORY(err, "an address")
                                                                     : complete(&transfer, err);
    if (status == IDEM_OK && (fsync(transfer.fd) != 0 || rename(partial, whole) != 0))
        status = disk_fail(whole, err);
    close(transfer.fd);
    buffer_free(&transfer.url);
    buffer_free(&transfer.what);
    return status;
}
