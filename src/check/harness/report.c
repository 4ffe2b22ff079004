#include "check/harness/report.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "base/numerics.h"

void report_device(struct check_report *report, const struct backend *backend, bool full) {
    struct buffer *head = &report->head;
    buffer_printf(head, "idem      %s, numerics %d\n", idem_version(), NUMERICS_VERSION);
    struct utsname host;
    if (uname(&host) == 0)
        buffer_printf(head, "system    %s %s, %s\n", host.sysname, host.release, host.machine);
    buffer_printf(head, "device    %s%s%s\n", backend->device, backend->is_gpu ? ", " : "",
                  backend->architecture);
    if (backend->is_gpu) buffer_printf(head, "driver    %s\n", backend->driver);
    buffer_printf(head, "checked   %s kernels, %s math, %s size\n", backend->kernels,
                  math_name(backend->math), full ? "full" : "small");
    if (backend->notice) buffer_printf(head, "notice    %s\n", backend->notice);
    if (backend->is_emulated)
        buffer_printf(head, "notice    this is an emulator: its speeds say nothing of a card\n");
}

static struct check_group *find_group(struct check_report *report, const char *name, size_t length) {
    struct check_group key = {0}, *group = report->groups;
    snprintf(key.name, sizeof key.name, "%.*s", (int)length, name);
    for (; group < report->groups + report->n_groups; group++)
        if (strcmp(group->name, key.name) == 0) return group;
    assert(report->n_groups < MAX_CHECK_GROUPS);
    report->n_groups++;
    *group = key;
    return group;
}

void report_check(struct check_report *report, const char *name, size_t group_length, idem_outcome outcome,
                  const char *detail, struct findings findings, double seconds) {
    struct check_group *group = find_group(report, name, group_length);
    group->counts[outcome]++;
    group->seconds += seconds;
    if (outcome == IDEM_CHECK_FAILED && report->n_failures++ < MAX_LISTED_FAILURES)
        buffer_printf(&report->failures, "failure   %s: %s\n", name, detail);
    if (outcome != IDEM_CHECK_PASSED) return;
    struct findings *all = &group->findings;
    all->n_measured += findings.n_measured;
    all->n_identical += findings.n_identical;
    all->worst_error = MAX(all->worst_error, findings.worst_error);
    all->worst_share = MAX(all->worst_share, findings.worst_share);
}

void report_speed(struct check_report *report, const char *name, const char *figure) {
    buffer_printf(&report->speeds, "%-46s%s\n", name, figure);
}

static void append(struct buffer *text, const struct buffer *part) {
    text->failed |= part->failed;
    if (part->size) buffer_printf(text, "%s\n", part->data);
}

static void write_group(const struct check_group *group, struct buffer *text) {
    const struct findings *found = &group->findings;
    buffer_printf(text, "%-18s%7d%8d%9d", group->name, group->counts[IDEM_CHECK_PASSED],
                  group->counts[IDEM_CHECK_FAILED], group->counts[IDEM_CHECK_SKIPPED]);
    if (found->n_measured)
        buffer_printf(text, "%15.2g%13.0f%%", found->worst_error, 100 * found->worst_share);
    else
        buffer_printf(text, "%15s%14s", "-", "-");
    if (found->n_identical)
        buffer_printf(text, "%13zu", found->n_identical);
    else
        buffer_printf(text, "%13s", "-");
    buffer_printf(text, "%9.1f\n", group->seconds);
}

void report_write(const struct check_report *report, double seconds, struct buffer *text) {
    append(text, &report->head);
    if (report->n_groups) {
        buffer_printf(text, "%-18s%7s%8s%9s%15s%14s%13s%9s\n", "checks", "passed", "failed", "skipped",
                      "largest error", "of tolerance", "same bits", "seconds");
        for (int i = 0; i < report->n_groups; i++) write_group(&report->groups[i], text);
        buffer_append_text(text, "\n");
    }
    append(text, &report->failures);
    append(text, &report->speeds);
    buffer_printf(text, "took %.0f s\n", seconds);
}

void report_free(struct check_report *report) {
    buffer_free(&report->head);
    buffer_free(&report->speeds);
    buffer_free(&report->failures);
}
