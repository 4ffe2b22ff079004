/* What all back ends share. */
#include "backend/backend.h"

#include <string.h>

void backend_close(struct backend *backend) {
    if (backend) backend->ops->close(backend);
}

const char *math_name(idem_math math) {
    static const char *const NAMES[] = {"auto", "f32", "f16", "bf16", "int8"};
    return NAMES[math];
}

const char *kv_name(const struct backend *backend) {
    enum tensor_type type = backend->activation_type;
    return backend->int8_kv ? "int8" : type == TYPE_F32 ? "f32" : type == TYPE_F16 ? "f16" : "bf16";
}

void timings_add(idem_stage stages[MAX_TIMINGS], int *n_stages, idem_stage more) {
    int i = 0;
    while (i < *n_stages && strcmp(stages[i].name, more.name) != 0) i++;
    if (i == MAX_TIMINGS) return;
    if (i == *n_stages) stages[(*n_stages)++] = (idem_stage){.name = more.name};
    stages[i].seconds += more.seconds;
    stages[i].n_calls += more.n_calls;
}

void backend_charge(struct backend *backend, const char *stage, double seconds) {
    timings_add(backend->stages, &backend->n_stages, (idem_stage){stage, seconds, 1});
}
