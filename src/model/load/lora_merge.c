/* w[i][j] becomes round(w[i][j] + scale * sum(b[i][k] * a[k][j])).
 * Order: the sum starts at zero and takes k ascending, in f32, with no fused multiply-add. The result is then
 *        rounded once to the weight's own type, or to F16 if that is quantized: its steps would swallow most
 *        updates. Each weight is computed alone, so threads leave no trace. */
#include "base/half.h"
#include "base/pool.h"
#include "model/load/lora.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { LANES = 32, TASK_ROWS = 64 };

struct lora_merge {
    const struct gdn_shape *gdn;
    enum role role;
    const struct lora_update *update;
    const struct tensor *base;
    int rank, width; /* width: the columns, rounded up to LANES */
    float *a;        /* [rank][width], in the model's order of columns */
    float *scratch;  /* for each thread: a row of weights [width], then one of b [rank] */
    enum tensor_type merged_type;
    uint8_t *merged;
    atomic_bool not_finite;
};

/* GGUF stores the value heads in another order than the checkpoint that the adapter was trained on. Along an
 * axis where heads of `size` start at `first`, this is the checkpoint's index of what is stored at `index`.
 */
static int untile(const struct gdn_shape *gdn, int index, int first, int size) {
    if (!gdn->tiled || index < first) return index;
    int head = (index - first) / size, n_shared = gdn->n_value_heads / gdn->n_key_heads;
    return index + (head % gdn->n_key_heads * n_shared + head / gdn->n_key_heads - head) * size;
}

/* Llama's permuted rows and fused tensors have been undone by now. */
static int adapter_row(const struct lora_merge *merge, int row) {
    switch (merge->role) {
    case ROLE_GDN_QKV:
        return untile(merge->gdn, row, 2 * merge->gdn->n_key_heads * GDN_HEAD_SIZE, GDN_HEAD_SIZE);
    case ROLE_GDN_Z: return untile(merge->gdn, row, 0, GDN_HEAD_SIZE);
    case ROLE_GDN_B:
    case ROLE_GDN_A: return untile(merge->gdn, row, 0, 1);
    default: return row;
    }
}

static int adapter_column(const struct lora_merge *merge, int column) {
    return merge->role == ROLE_GDN_OUT ? untile(merge->gdn, column, 0, GDN_HEAD_SIZE) : column;
}

static void decode_a(struct lora_merge *merge) {
    for (int k = 0; k < merge->rank; k++) {
        tensor_decode_row(&merge->update->a, k, merge->scratch);
        for (int j = 0; j < merge->base->n_cols; j++)
            merge->a[(size_t)k * (size_t)merge->width + (size_t)j] = merge->scratch[adapter_column(merge, j)];
    }
}

static void add_update(const struct lora_merge *merge, const float *b, float *restrict weights) {
    float scale = merge->update->scale;
    for (int first = 0; first < merge->width; first += LANES) {
        float sums[LANES] = {0};
        for (int k = 0; k < merge->rank; k++) {
            const float *a = merge->a + (size_t)k * (size_t)merge->width + first;
#pragma GCC unroll 8
            for (int j = 0; j < LANES; j++) sums[j] += b[k] * a[j];
        }
        for (int j = 0; j < LANES; j++) weights[first + j] += scale * sums[j];
    }
}

/* Returns whether every value is finite once rounded. */
static bool encode_row(enum tensor_type type, const float *values, int n_values, uint8_t *row) {
    bool finite = true;
    if (type == TYPE_F32) memcpy(row, values, (size_t)n_values * sizeof *values);
    for (int j = 0; j < n_values; j++) {
        float value = values[j];
        if (type != TYPE_F32) {
            uint16_t half = type == TYPE_F16 ? f16_from_f32(value) : bf16_from_f32(value);
            memcpy(row + (size_t)j * sizeof half, &half, sizeof half);
            value = type == TYPE_F16 ? f16_to_f32(half) : bf16_to_f32(half);
        }
        finite &= isfinite(value) != 0;
    }
    return finite;
}

static void merge_rows(void *context, int index, int thread) {
    struct lora_merge *merge = context;
    const struct tensor *base = merge->base;
    float *weights = merge->scratch + (size_t)thread * (size_t)(merge->width + merge->rank);
    float *b = weights + merge->width;
    for (int row = index * TASK_ROWS; row < MIN((index + 1) * TASK_ROWS, base->n_rows); row++) {
        tensor_decode_row(base, row, weights);
        tensor_decode_row(&merge->update->b, adapter_row(merge, row), b);
        add_update(merge, b, weights);
        uint8_t *merged = merge->merged + (size_t)row * type_bytes(merge->merged_type, (size_t)base->n_cols);
        if (!encode_row(merge->merged_type, weights, base->n_cols, merged)) merge->not_finite = true;
    }
}

static idem_status run_merge(struct lora_merge *merge, struct pool *pool, idem_error *err) {
    merge->a = calloc((size_t)merge->rank * (size_t)merge->width, sizeof(float));
    merge->scratch = calloc((size_t)pool_size(pool) * (size_t)(merge->width + merge->rank), sizeof(float));
    bool allocated = merge->a && merge->scratch && merge->merged;
    if (allocated) {
        decode_a(merge);
        pool_run(pool, merge_rows, merge, CEIL_DIV(merge->base->n_rows, TASK_ROWS));
    }
    free(merge->a);
    free(merge->scratch);
    return allocated ? IDEM_OK : FAIL_NO_MEMORY(err, "the weights that the adapter changes");
}

idem_status adapter_merge(struct loader *loader, struct weight weight, struct tensor *tensor,
                          idem_error *err) {
    struct lora_update update;
    TRY(adapter_find(loader->adapter, weight, &update, err));
    if (!update.stored) return IDEM_OK;
    struct tensor merged = {.type = type_is_float(tensor->type) ? tensor->type : TYPE_F16,
                            .n_rows = tensor->n_rows,
                            .n_cols = tensor->n_cols};
    struct lora_merge merge = {.gdn = &loader->model->config.gdn,
                               .role = weight.role,
                               .update = &update,
                               .base = tensor,
                               .rank = update.a.n_rows,
                               .width = ROUND_UP(tensor->n_cols, LANES),
                               .merged_type = merged.type,
                               .merged = model_alloc(loader->model, tensor_bytes(&merged))};
    TRY(loader_pool(loader, err));
    TRY(run_merge(&merge, loader->pool, err));
    if (merge.not_finite)
        return FAIL(
            err, IDEM_ERR_NOT_FINITE,
            "%s: merging tensor '%s' gives weights that are not finite in %s; the adapter or the model "
            "is damaged",
            update.stored->path, update.stored->name, type_info(merged.type)->name);
    merged.data = merge.merged;
    *tensor = merged;
    return IDEM_OK;
}
