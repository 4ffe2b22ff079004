#include "cli/meter.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/cli.h"

enum { BAR_WIDTH = 16 };

struct meter meter_start(size_t n_total) {
    double now = clock_seconds();
    return (struct meter){.n_total = n_total, .start_seconds = now, .shown_seconds = now};
}

void meter_skip(struct meter *meter) {
    meter->n_done++;
    meter->n_skipped++;
    meter->start_seconds = clock_seconds();
}

static void describe(const struct meter *meter, uint64_t n_tokens, struct buffer *text) {
    double seconds = meter->shown_seconds - meter->start_seconds;
    buffer_printf(text, "%zu", meter->n_done);
    if (meter->n_total) buffer_printf(text, " of %zu", meter->n_total);
    buffer_printf(text, " lines, %.0f tokens/s", (double)n_tokens / seconds);
    if (meter->n_done == meter->n_skipped || meter->n_done >= meter->n_total) return;
    long left = (long)(seconds * (double)(meter->n_total - meter->n_done) /
                       (double)(meter->n_done - meter->n_skipped));
    buffer_printf(text, ", %ld:%02ld:%02ld left", left / 3600, left / 60 % 60, left % 60);
}

void meter_show(struct meter *meter, uint64_t n_tokens) {
    double now = clock_seconds();
    if (now - meter->shown_seconds < 0.1) return;
    bool terminal = isatty(STDERR_FILENO);
    if (!terminal && now - meter->shown_seconds < 10) return;
    meter->shown_seconds = now;
    struct buffer text = {0};
    if (terminal && meter->n_total) {
        for (size_t i = 0; i < BAR_WIDTH; i++)
            buffer_append_text(&text, meter->n_done * BAR_WIDTH / meter->n_total > i ? "#" : "-");
        buffer_append_text(&text, " ");
    }
    describe(meter, n_tokens, &text);
    if (!text.failed && terminal) show_status(text.data);
    if (!text.failed && !terminal) notice("%s", text.data);
    buffer_free(&text);
}

void meter_end(const struct meter *meter, const char *verb, uint64_t n_tokens) {
    double seconds = clock_seconds() - meter->start_seconds;
    notice("%s %" PRIu64 " tokens of %zu lines in %.3f s, at %.1f tokens/s", verb, n_tokens,
           meter->n_done - meter->n_skipped, seconds, (double)n_tokens / seconds);
}
