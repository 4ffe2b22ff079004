/* One loaded model, and all that follows from it. It does not change once requests can see it. */
#ifndef IDEM_SERVER_SERVICE_H
#define IDEM_SERVER_SERVICE_H

#include "server/engine/runner.h"
#include "server/limits.h"

struct decider;
struct shelf;

struct service {
    const idem_model *model;
    const idem_model_info *info;
    struct decider *decider;
    idem_grammar_compiler *grammars[MAX_API_KEYS]; /* by tenant; one that is not used takes next to nothing */
    size_t context;                                /* most tokens in one sequence */
    bool has_vision;                               /* the engine has loaded the tower */
    struct shelf *shelf;
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    int64_t start_time; /* Unix seconds */
    atomic_int n_users; /* gate.h */
};

/* It takes over the model, even if it fails. The caller sets the context, has_vision and the fingerprint. */
idem_status service_open(idem_model *model, struct service **out, idem_error *err);
void service_close(struct service *service); /* accepts NULL */

#endif
