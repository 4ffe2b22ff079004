/* The progress of downloads on standard error: a bar on a terminal, and a line now and then in a log. */
#ifndef IDEM_CLI_PROGRESS_H
#define IDEM_CLI_PROGRESS_H

#include "base/common.h"

/* A zeroed one is ready. */
struct progress {
    char file[256];
    double start_seconds, shown_seconds;
    uint64_t n_start; /* bytes that were there before: a download may resume */
    uint64_t n_shown;
    bool line_open;
};

/* An idem_model_options.on_download whose `user` is a struct progress. */
void progress_update(void *user, const char *file, uint64_t n_done, uint64_t n_total);
void progress_notice(void *user, const char *message); /* an on_notice with the same `user` */
void progress_end(struct progress *progress);

#endif
