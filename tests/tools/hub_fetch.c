/* Fetches a hub name without opening the model, so that tests can serve any bytes.
 * Prints "FILE DONE TOTAL" for each report of progress and "notice: TEXT" for each notice, then the path. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "hub/hub.h"

static void on_download(void *user, const char *file, uint64_t n_done, uint64_t n_total) {
    fprintf(user, "%s %" PRIu64 " %" PRIu64 "\n", file, n_done, n_total);
    fflush(user);
}

static void on_notice(void *user, const char *message) {
    fprintf(user, "notice: %s\n", message);
    fflush(user);
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    idem_model_options options = {.on_download = on_download, .on_notice = on_notice, .user = stdout};
    idem_error err;
    char *path;
    if (hub_fetch(argv[1], &options, &path, &err) != IDEM_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    puts(path);
    free(path);
    return 0;
}
