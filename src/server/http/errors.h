/* What the server says of a request: an error's body to the client, and a line to the log. */
#ifndef IDEM_SERVER_HTTP_ERRORS_H
#define IDEM_SERVER_HTTP_ERRORS_H

#include "base/buffer.h"

enum { STATUS_CLIENT_GONE = 499, STATUS_LIMIT = 600 };

/* The work that the engine did for a request. */
struct tally {
    size_t n_jobs, n_reused, n_read, n_generated, n_drafted,
        n_accepted; /* n_read counts prompt tokens only */
    size_t n_saturated;
    uint64_t n_passes_waited; /* until the first token or result; 0 if none came */
    double prefill_seconds, decode_seconds;
};

struct log_entry {
    const char *client, *method, *path, *error; /* all but the client may be NULL */
    int status;
    double seconds;
    struct tally tally;
};

enum error_form { ERRORS_OF_OPENAI, ERRORS_OF_ANTHROPIC };

/* Appends an error object. `code` names the cause for programs, and may be NULL. */
void report_error(struct buffer *out, enum error_form form, int status, const char *code,
                  const char *message);
/* Writes one line of JSON, so that no text of a client's can pass for anything else. */
void report_request(const struct log_entry *entry);

#endif
