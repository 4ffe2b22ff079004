/* The progress of a command over its lines: a bar on a terminal, and a line now and then in a log. */
#ifndef IDEM_CLI_METER_H
#define IDEM_CLI_METER_H

#include "base/common.h"

struct meter {
    size_t n_done, n_skipped; /* lines; those that were skipped count as done, but not for the speed */
    size_t n_total;           /* 0 if unknown */
    double start_seconds, shown_seconds;
};

struct meter meter_start(size_t n_total);
void meter_skip(struct meter *meter); /* before any line is done */
void meter_show(struct meter *meter, uint64_t n_tokens);
/* Reports the tokens, to which `verb` was done, and the time. */
void meter_end(const struct meter *meter, const char *verb, uint64_t n_tokens);

#endif
