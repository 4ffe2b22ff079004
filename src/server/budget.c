#include "server/budget.h"

idem_status account_reserve(struct account *account, size_t amount, idem_error *err) {
    struct budget *budget = account->budget;
    size_t n_held = account->n_held;
    if (amount > budget->request_limit || n_held + amount > budget->request_limit)
        return FAIL(
            err, IDEM_ERR_ARGUMENT,
            "the request is too large: it needs more than %zu %s; split it, or lower n, max_tokens or "
            "logprobs",
            budget->request_limit, budget->what);
    bool is_small = n_held + amount <= budget->allowance;
    size_t before = budget->n_reserved;
    do {
        if (!is_small && before + amount > budget->limit)
            return FAIL(err, IDEM_ERR_MEMORY, "the server is busy: other requests hold its %zu %s; try again",
                        budget->limit, budget->what);
    } while (!atomic_compare_exchange_weak(&budget->n_reserved, &before, before + amount));
    account->n_held += amount;
    return IDEM_OK;
}

void account_release(struct account *account, size_t amount) {
    account->n_held -= amount;
    account->budget->n_reserved -= amount;
}
