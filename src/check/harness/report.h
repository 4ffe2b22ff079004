/* The summary of a self-test: a short block that says what ran where, to paste into a report. */
#ifndef IDEM_CHECK_HARNESS_REPORT_H
#define IDEM_CHECK_HARNESS_REPORT_H

#include "backend/backend.h"
#include "base/buffer.h"

enum { MAX_CHECK_GROUPS = 64, MAX_LISTED_FAILURES = 8 };

/* What passing checks compared. */
struct findings {
    size_t n_measured, n_identical; /* values compared with a reference, and bit for bit */
    double worst_error, worst_share;
};

/* Starts zeroed. */
struct check_report {
    struct buffer head, speeds, failures;
    struct check_group {
        char name[32];
        int counts[IDEM_CHECK_SKIPPED + 1];
        struct findings findings;
        double seconds;
    } groups[MAX_CHECK_GROUPS];
    int n_groups, n_failures;
};

void report_device(struct check_report *report, const struct backend *backend, bool full);
/* The check's group is the first group_length bytes of its name. */
void report_check(struct check_report *report, const char *name, size_t group_length, idem_outcome outcome,
                  const char *detail, struct findings findings, double seconds);
void report_speed(struct check_report *report, const char *name, const char *figure);
/* Appends the block to `text`. */
void report_write(const struct check_report *report, double seconds, struct buffer *text);
void report_free(struct check_report *report);

#endif
