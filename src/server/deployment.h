/* What all requests share, and what outlives a reload: the engine, the budgets and the counters. Any thread
 * may use it. */
#ifndef IDEM_SERVER_DEPLOYMENT_H
#define IDEM_SERVER_DEPLOYMENT_H

#include "server/gate.h"
#include "server/http/errors.h"

enum budget_kind { BUDGET_JOBS, BUDGET_BYTES, N_BUDGETS };

struct deployment {
    idem_engine_options options;
    struct runner *runner;
    struct gate gate;
    struct reloader *reloader; /* the server's */
    struct budget budgets[N_BUDGETS];
    atomic_uint_least64_t n_requests[STATUS_LIMIT]; /* by the status that they ended with */
    atomic_uint_least64_t n_saturated;              /* tokens, of the requests that have ended */
    atomic_uint_least64_t n_reloads, n_failed_reloads;
    atomic_int n_connections; /* when the last request arrived */
};

/* It takes over the model, even if it fails. Close it after a failure too. */
idem_status deployment_open(struct deployment *deployment, idem_model *model,
                            const idem_engine_options *options, struct failure_hook hook, idem_error *err);
void deployment_close(struct deployment *deployment);
/* Serves this model, which it takes over, in place of the last. Requests go on while the model is hashed, and
 * new ones wait from then until it is loaded. On failure the last model stays. One thread at a time may call
 * it. */
idem_status deployment_replace(struct deployment *deployment, idem_model *model,
                               char fingerprint[IDEM_FINGERPRINT_SIZE], idem_error *err);
/* Logs and counts a request that has ended. */
void deployment_record(struct deployment *deployment, const struct log_entry *entry);

#endif
