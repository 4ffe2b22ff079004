/* The jobs of one exchange: checked and paid for one by one, then given to the engine together. */
#ifndef IDEM_SERVER_ENGINE_JOBS_H
#define IDEM_SERVER_ENGINE_JOBS_H

#include "server/engine/runner.h"
#include "server/http/exchange.h"

struct jobs {
    struct exchange *exchange;
    struct task_list list;
    struct buffer salt; /* the tenant and the client's own */
    double start_seconds;
};

/* Makes room for n_tasks. Close the jobs after a failure too; zeroed ones can be closed. */
idem_status jobs_open(struct jobs *jobs, struct exchange *exchange, size_t n_tasks, idem_error *err);
/* The prompt is not copied. max_tokens is clamped to the context. All jobs take the first one's cache_salt,
 * and share cached work only with requests that came with the same API key. */
idem_status jobs_add(struct jobs *jobs, const idem_request *request, idem_error *err);
/* Once for an exchange, before any of its reply is sent. */
void jobs_start(struct jobs *jobs, bool wakes_on_token);
/* Sleeps until there is news or clock_seconds() reaches `until`, and updates `seen`. */
idem_status jobs_wait(struct jobs *jobs, double until, idem_error *err);
/* Writes `saturated_tokens` to the exchange's `out`, if activations have been clamped at any token seen so
 * far. */
void jobs_put_saturation(const struct jobs *jobs);
/* Ends what still runs, and adds the work to the exchange's tally. */
void jobs_close(struct jobs *jobs);

/* Reads `cache_salt` from the body. */
idem_status jobs_read_salt(struct exchange *exchange, const char **salt, idem_error *err);

#endif
