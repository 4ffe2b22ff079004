/* Reporting a failure through idem_error. */
#ifndef IDEM_BASE_ERROR_H
#define IDEM_BASE_ERROR_H

#include "base/common.h"
#include "idem.h"

/* Fills *err, unless it is NULL. The message is one line of UTF-8 whatever it quotes: control characters and
 * bad bytes become \xNN, and what does not fit is cut at a whole character. */
void error_set(idem_error *err, idem_status status, const char *format, ...) PRINTF_LIKE(3);

/* `return FAIL(err, IDEM_ERR_IO, "%s: ...", path);` A macro, so that static analysis sees its value. */
#define FAIL(err, status, ...) (error_set(err, status, __VA_ARGS__), (status))
#define FAIL_NO_MEMORY(err, what) FAIL(err, IDEM_ERR_MEMORY, "out of host memory for %s", what)

/* Returns the status of an error that was kept. If that is a failure, copies it to *err, unless that is NULL.
 */
static inline idem_status error_pass_on(const idem_error *cause, idem_error *err) {
    if (err && cause->status != IDEM_OK) *err = *cause;
    return cause->status;
}

/* Returns a failed status from the calling function. Only for functions that hold nothing to release. */
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        idem_status try_status = (call);                                                                     \
        if (try_status != IDEM_OK) return try_status;                                                        \
    } while (0)

#endif
