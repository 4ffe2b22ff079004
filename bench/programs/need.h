/* How the benchmark programs fail: with a message under their own name. */
#ifndef IDEM_BENCH_PROGRAMS_NEED_H
#define IDEM_BENCH_PROGRAMS_NEED_H

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static inline void need(bool ok, const char *message) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, message);
    exit(EXIT_FAILURE);
}

#endif
