/* Running one named check. A trial owns all that it takes and its first failure ends it, by longjmp as in a
 * unit test, so a check reads as straight code. Nothing here may be called from a task of the pool. */
#ifndef IDEM_CHECK_HARNESS_TRIAL_H
#define IDEM_CHECK_HARNESS_TRIAL_H

#include <stdnoreturn.h>

#include "check/harness/report.h"

/* One call of idem_check. */
struct harness {
    idem_check_options options;
    struct backend *backend; /* NULL once the operations are checked: whole models need the memory */
    bool full;               /* sizes for a real GPU */
    int n_selected, n_failed;
    idem_error first_failure;
    bool device_failed; /* nothing more can run */
    /* While a further math mode is sampled: what its checks' names start with, and which run, as in `only`.
     */
    char prefix[8];
    const char *sample;
    bool measuring; /* the trials are timings, which `only` does not select */
    struct check_report report;
};

struct holding;

struct trial {
    struct harness *harness;
    struct backend *backend;
    bool full;
    uint64_t seed; /* from the name, so a check gets the same data whichever others run */
    /* What a pass reports. */
    size_t n_measured, n_identical; /* values compared with a reference, and bit for bit */
    double worst_error, worst_share;
    /* The rest is trial.c's. */
    struct holding *holdings;
    struct ending *ending;
};

typedef void trial_body(struct trial *trial, const void *parameters);

/* Runs and reports a check, if `only` selects its name. */
void trial_run(struct harness *harness, trial_body *body, const void *parameters, const char *name, ...)
    PRINTF_LIKE(4);

noreturn void trial_fail(struct trial *trial, const char *format, ...) PRINTF_LIKE(2);
noreturn void trial_skip(struct trial *trial, const char *reason);
/* Skips on IDEM_ERR_UNSUPPORTED and fails on any other error. */
void trial_require(struct trial *trial, idem_status status, const idem_error *err);
void trial_sync(struct trial *trial);
/* The result of a timing: `amount` of work, which divided by `seconds` is in `unit`. */
void trial_figure(struct trial *trial, double seconds, double amount, const char *unit);

/* The key of a fresh stream of random numbers. */
static inline uint64_t trial_key(struct trial *trial) { return trial->seed = random_bits(trial->seed, 0); }

/* ---- What a trial takes is released when it ends, or by trial_release ---- */

void *trial_host(struct trial *trial, size_t count, size_t size); /* zeroed */
/* Device memory full of NaN, between two guards of `guard_byte` that must be intact when it is released. */
void *trial_device(struct trial *trial, size_t n_bytes, uint8_t guard_byte);
struct matrix *trial_matrix(struct trial *trial, const struct matrix_spec *spec);
struct experts *trial_experts(struct trial *trial, const struct experts_spec *spec);
/* Takes over `object`, even when it fails. */
void trial_hold(struct trial *trial, void *object, void (*close)(void *object));
/* Releases, newest first, what was taken since trial->holdings was `mark`. */
void trial_release(struct trial *trial, const struct holding *mark);

/* Prepares the back end. Fields left at zero get their least valid values. */
void trial_prepare(struct trial *trial, struct workload workload);

enum {
    NAN_BYTE = 0xFF,  /* a NaN in every float type; as the guard of an input, it spoils what reads it */
    GUARD_BYTE = 0xA5 /* around outputs, where a stray NaN must show too */
};

#endif
