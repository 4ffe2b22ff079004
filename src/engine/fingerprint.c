#include <inttypes.h>
#include <stdio.h>

#include "base/numerics.h"
#include "engine/plan.h"

idem_status idem_fingerprint(const idem_model *model, const idem_engine_options *options,
                             char fingerprint[IDEM_FINGERPRINT_SIZE], idem_error *err) {
    fingerprint[0] = '\0';
    struct backend *backend;
    TRY(plan_open_backend(model, options, &backend, err));
    uint64_t hash;
    idem_status status = model_hash(model, backend->pool, &hash, err);
    if (status == IDEM_OK)
        snprintf(fingerprint, IDEM_FINGERPRINT_SIZE, "%016" PRIx64 "/n%d/%s/%s/kv-%s", hash, NUMERICS_VERSION,
                 backend->kind, math_name(backend->math), kv_name(backend));
    backend_close(backend);
    return status;
}
