#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fuzz.h"

static char folder[256];
static const char *seed_folder;
static idem_error last_error;

void fuzz_fail(const char *file, int line, const char *what) {
    /* Standard error is closed while fuzzing, since the command line's parsers write notices there. */
    printf("%s:%d: not true: %s\nThe last message was: %s\n", file, line, what, last_error.message);
    fflush(stdout);
    abort();
}

bool fuzz_succeeded(idem_status status, const idem_error *err) {
    if (status == IDEM_OK) return true;
    last_error = *err;
    struct view message = view_of(err->message);
    REQUIRE(err->status == status && message.size > 0);
    REQUIRE(utf8_valid_prefix(message) == message.size);
    for (size_t i = 0; i < message.size; i++) REQUIRE((uint8_t)message.data[i] >= ' ');
    return false;
}

struct view fuzz_part(struct view *rest) {
    size_t end = view_find(*rest, FUZZ_SEPARATOR);
    struct view part = view_slice(*rest, 0, end);
    *rest = view_slice(*rest, MIN(end + strlen(FUZZ_SEPARATOR), rest->size), rest->size);
    return part;
}

/* ---- Files ---- */

static void remove_folder(void) {
    DIR *entries = opendir(folder);
    if (!entries) return;
    for (const struct dirent *entry; (entry = readdir(entries));) unlinkat(dirfd(entries), entry->d_name, 0);
    closedir(entries);
    rmdir(folder);
}

struct fuzz_path fuzz_path(const char *name) {
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/idem-fuzz-XXXXXX", parent ? parent : "/tmp");
        REQUIRE(mkdtemp(folder));
        atexit(remove_folder);
    }
    struct fuzz_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static void write_file(const char *path, struct view content, size_t n_zeros) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    REQUIRE(descriptor >= 0 && write(descriptor, content.data, content.size) == (ssize_t)content.size);
    REQUIRE(ftruncate(descriptor, (off_t)content.size) == 0);
    REQUIRE(!n_zeros || ftruncate(descriptor, (off_t)(content.size + n_zeros)) == 0);
    close(descriptor);
}

void fuzz_write(const char *name, struct view content, size_t n_zeros) {
    struct fuzz_path path = fuzz_path(name);
    if (content.size)
        write_file(path.text, content, n_zeros);
    else
        unlink(path.text);
}

/* ---- The drivers' calls ---- */

void fuzz_seed(struct view input) {
    static int n_seeds;
    REQUIRE(fuzz_one(input));
    if (!seed_folder) return;
    struct fuzz_path path;
    snprintf(path.text, sizeof path.text, "%s/seed-%d", seed_folder, n_seeds++);
    write_file(path.text, input, 0);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    static const char FLAG[] = "--seeds=";
    for (int i = 1; i < *argc; i++)
        if (!strncmp((*argv)[i], FLAG, strlen(FLAG))) seed_folder = (*argv)[i] + strlen(FLAG);
    fuzz_seeds();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_one((struct view){size ? (const char *)data : "", size});
    return 0;
}
