/* What all requests share: the loaded model, the budgets and the counters. Any thread may use it. */
#ifndef IDEM_SERVER_SERVICE_H
#define IDEM_SERVER_SERVICE_H

#include "server/engine/runner.h"
#include "server/http/errors.h"
#include "server/limits.h"

struct decider;

enum budget_kind { BUDGET_JOBS, BUDGET_BYTES, N_BUDGETS };

struct service {
    const idem_model *model;
    const idem_model_info *info;
    struct runner *runner;
    struct decider *decider;
    idem_grammar_compiler *grammars[MAX_API_KEYS]; /* by tenant; one that is not used takes next to nothing */
    size_t context;                                /* most tokens in one sequence */
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    int64_t start_time; /* Unix seconds */
    struct budget budgets[N_BUDGETS];
    atomic_uint_least64_t n_requests[STATUS_LIMIT]; /* by the status that they ended with */
    atomic_uint_least64_t n_saturated;              /* tokens, of the requests that have ended */
    atomic_int n_connections;                       /* when the last request arrived */
};

/* Close the service after a failure too. */
idem_status service_open(struct service *service, const idem_model *model, const idem_engine_options *options,
                         struct failure_hook hook, idem_error *err);
void service_close(struct service *service);
/* Logs and counts a request that has ended. */
void service_record(struct service *service, const struct log_entry *entry);

#endif
