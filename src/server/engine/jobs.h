/* The jobs of one exchange: checked and paid for one by one, then given to the engine together. */
#ifndef IDEM_SERVER_ENGINE_JOBS_H
#define IDEM_SERVER_ENGINE_JOBS_H

#include "server/engine/runner.h"
#include "server/http/exchange.h"

struct jobs {
    struct exchange *exchange;
    struct task_list list;
    double start_seconds;
};

/* Makes room for n_tasks. Close the work after a failure too; a zeroed one can be closed. */
idem_status jobs_open(struct jobs *jobs, struct exchange *exchange, size_t n_tasks, idem_error *err);
/* The prompt is not copied. max_tokens is clamped to the context. */
idem_status jobs_add(struct jobs *jobs, const idem_request *request, idem_error *err);
void jobs_start(struct jobs *jobs, bool wakes_on_token);
/* Ends the unwanted tasks, sleeps until there is news or clock_seconds() reaches `until`, and updates `seen`.
 */
idem_status jobs_wait(struct jobs *jobs, double until, idem_error *err);
/* Ends what still runs, and adds the work to the exchange's tally. */
void jobs_close(struct jobs *jobs);

/* Reads `cache_salt` from the body. */
idem_status jobs_read_salt(struct exchange *exchange, const char **salt, idem_error *err);

#endif
