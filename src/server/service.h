/* What all requests share: the loaded model, the budgets and the counters. Any thread may use it. */
#ifndef IDEM_SERVER_SERVICE_H
#define IDEM_SERVER_SERVICE_H

#include <stdatomic.h>

#include "base/error.h"
#include "server/http/errors.h"

struct decider;
struct runner;

/* An amount that requests reserve and give back. */
struct budget {
    const char *what; /* for messages */
    size_t limit;
    atomic_size_t n_reserved;
};

enum budget_kind { BUDGET_JOBS, BUDGET_BYTES, N_BUDGETS };

struct service {
    const idem_model *model;
    const idem_model_info *info;
    struct runner *runner;
    struct decider *decider;
    size_t context; /* most tokens in one sequence */
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    int64_t start_time; /* Unix seconds */
    struct budget budgets[N_BUDGETS];
    atomic_uint_least64_t n_requests[STATUS_LIMIT]; /* by the status that they ended with */
    atomic_int n_connections;                       /* when the last request arrived */
};

/* Close the service after a failure too. */
idem_status service_open(struct service *service, const idem_model *model, const idem_engine_options *options,
                         idem_error *err);
void service_close(struct service *service);
/* Logs and counts a request that has ended. */
void service_record(struct service *service, const struct log_entry *entry);

#endif
