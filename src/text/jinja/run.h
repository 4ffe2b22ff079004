/* One bounded run of the parser or of a template. It owns all the memory that it hands out, so a failure can
 * leave by longjmp, and nothing else in this folder tests for one or frees anything. */
#ifndef IDEM_TEXT_JINJA_RUN_H
#define IDEM_TEXT_JINJA_RUN_H

#include <jansson.h>
#include <setjmp.h>

#include "base/buffer.h"
#include "base/error.h"

/* Of expressions, statements, macro calls and values together. A server's thread has 1 MiB of stack. */
enum { RUN_MAX_DEPTH = 400 };

/* A zeroed one is ready, and has no limits until run_limit. */
struct run {
    jmp_buf escape;
    idem_error error;
    struct run_chunk *chunks;
    struct buffer scratch; /* for a moment's use */
    json_t *held;          /* released with the run */
    size_t n_bytes, max_bytes, max_text_bytes;
    uint64_t n_steps, max_steps;
    int depth;
    int line; /* of the template, for messages; 0 outside it */
};

/* Calls `body`, and returns the status with which it failed, if it did. Calls do not nest. */
idem_status run_protect(struct run *run, void (*body)(struct run *run, void *user), void *user,
                        idem_error *err);
void run_free(struct run *run);
/* Limits what follows: to a fixed allowance, plus a multiple of what has been allocated, which is the input.
 */
void run_limit(struct run *run);

/* These are for a `body`. */
_Noreturn void run_fail(struct run *run, idem_status status, const char *format, ...) PRINTF_LIKE(3);
void *run_alloc(struct run *run, size_t n_bytes); /* not zeroed */
void *run_alloc_zeroed(struct run *run, size_t n_bytes);
void run_step(struct run *run, size_t n_steps);
static inline void run_step_over(struct run *run, size_t n_bytes) { run_step(run, 1 + n_bytes / 16); }
void run_enter(struct run *run); /* a step, and one level deeper */
static inline void run_leave(struct run *run) { run->depth--; }

/* The template did what Jinja would not do either, or it did what only Jinja can do. */
#define RUN_WRONG(run, ...) run_fail(run, IDEM_ERR_ARGUMENT, __VA_ARGS__)
#define RUN_REFUSE(run, ...) run_fail(run, IDEM_ERR_UNSUPPORTED, __VA_ARGS__)

#endif
