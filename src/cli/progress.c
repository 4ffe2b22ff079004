#include "cli/progress.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/size.h"
#include "cli/cli.h"

enum { BAR_WIDTH = 16 };

void progress_end(struct progress *progress) {
    if (progress->line_open) fputc('\n', stderr);
    progress->line_open = false;
}

void progress_notice(void *user, const char *message) {
    progress_end(user);
    notice("%s", message);
}

/* Fits 80 columns: a line that wraps cannot be redrawn. */
static void draw_bar(const char *file, uint64_t n_done, uint64_t n_total) {
    char bar[BAR_WIDTH + 1] = "";
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = n_total && n_done * BAR_WIDTH / n_total > (uint64_t)i ? '#' : '-';
    fprintf(stderr, "\r\033[K%-22.22s %s ", file, bar);
}

void progress_update(void *user, const char *file, uint64_t n_done, uint64_t n_total) {
    struct progress *progress = user;
    bool terminal = isatty(STDERR_FILENO);
    double now = clock_seconds();
    if (strncmp(file, progress->file, sizeof progress->file - 1) != 0 || n_done < progress->n_start) {
        progress_end(progress);
        *progress = (struct progress){.start_seconds = now, .n_start = n_done};
        snprintf(progress->file, sizeof progress->file, "%s", file);
    } else if (n_done == progress->n_shown ||
               (n_done != n_total && now - progress->shown_seconds < (terminal ? 0.1 : 10))) {
        return;
    }
    progress->shown_seconds = now;
    progress->n_shown = n_done;

    if (terminal)
        draw_bar(file, n_done, n_total);
    else
        fprintf(stderr, "idem: downloading %s: ", file);
    fputs(size_text(n_done).text, stderr);
    if (n_total) fprintf(stderr, " of %s", size_text(n_total).text);
    double seconds = now - progress->start_seconds;
    if (seconds > 0.5)
        fprintf(stderr, ", %s/s", size_text((uint64_t)((double)(n_done - progress->n_start) / seconds)).text);
    progress->line_open = true;
    if (!terminal || n_done == n_total) progress_end(progress);
}
