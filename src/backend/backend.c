/* What all back ends share. */
#include "backend/backend.h"

#include <string.h>

void backend_close(struct backend *backend) {
    if (backend) backend->ops->close(backend);
}

static idem_status refuse_size(const struct backend *backend, const char *what, int size, const char *runs,
                               idem_error *err) {
    return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the model's %s is %d, and a GPU runs %s; use --device cpu",
                backend->device, what, size, runs);
}

idem_status backend_check_shapes(const struct backend *backend, const struct attention_shape *attention,
                                 const struct index_shape *index, const struct hc_shape *hc,
                                 idem_error *err) {
    _Static_assert(HC_WIDTH == 4 && QSA_BLOCK == 4 && QSA_HEAD_SIZE == 128 && QSA_MAX_KEPT == 512 &&
                       SPARSE_HEAD_SIZE == 256 && MAX_SPARSE_GROUP == 16,
                   "the messages below");
    if (!backend->is_gpu) return IDEM_OK;
    if (hc->width && hc->n_streams != HC_WIDTH)
        return refuse_size(backend, "number of residual streams", hc->n_streams, "only 4", err);
    if (!attention->n_kept_blocks) return IDEM_OK;
    if (index->block_tokens != QSA_BLOCK)
        return refuse_size(backend, "indexer's compression ratio", index->block_tokens, "only 4", err);
    if (index->head_size != QSA_HEAD_SIZE && index->head_size != 2 * QSA_HEAD_SIZE)
        return refuse_size(backend, "indexer's head size", index->head_size, "128 and 256", err);
    if (attention->n_kept_blocks > QSA_MAX_KEPT)
        return refuse_size(backend, "indexer's budget", attention->n_kept_blocks * QSA_BLOCK, "up to 2048",
                           err);
    if (attention->head_size != SPARSE_HEAD_SIZE)
        return refuse_size(backend, "head size in sparse attention", attention->head_size, "only 256", err);
    int group = attention->n_heads / attention->n_kv_heads;
    if (group > MAX_SPARSE_GROUP)
        return refuse_size(backend, "number of query heads for each KV head", group,
                           "up to 16 in sparse attention", err);
    return IDEM_OK;
}

const char *math_name(idem_math math) {
    static const char *const NAMES[] = {"auto", "f32", "f16", "bf16", "int8", "fp8"};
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
