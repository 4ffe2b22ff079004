/* An amount, such as memory, that requests reserve and give back. Any thread may call these. */
#ifndef IDEM_SERVER_BUDGET_H
#define IDEM_SERVER_BUDGET_H

#include <stdatomic.h>

#include "base/error.h"

struct budget {
    const char *what;     /* for messages */
    size_t limit;         /* of all requests together */
    size_t request_limit; /* of one; at most `limit` */
    size_t allowance; /* a request gets this much even past the limit, so large ones keep no small one out */
    atomic_size_t n_reserved;
};

/* One request's part of a budget. */
struct account {
    struct budget *budget;
    atomic_size_t n_held;
};

/* Fails at once if there is no room: with ARGUMENT if the request alone is too large, else with MEMORY. */
idem_status account_reserve(struct account *account, size_t amount, idem_error *err);
void account_release(struct account *account, size_t amount);

#endif
