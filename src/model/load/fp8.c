/* Matrices that a GGUF file stores in FP8 become BF16 copies, which every back end can multiply.
 *
 * The file may give a weight NAME.weight a factor NAME.scale, one for each expert if it has several. The copy
 * holds code * factor in f32, rounded to BF16. That is exact without a factor, or with a power of two. */
#include <stdio.h>

#include "base/host_memory.h"
#include "base/size.h"
#include "model/load/stored.h"

enum { TASK_VALUES = 1 << 16 };

struct widening {
    uint16_t values[256]; /* by code */
    const uint8_t *codes;
    uint16_t *out;
    size_t n_values;
};

static void widen_values(void *context, int task, int thread) {
    (void)thread;
    const struct widening *job = context;
    size_t first = (size_t)task * TASK_VALUES, end = MIN(first + TASK_VALUES, job->n_values);
    for (size_t i = first; i < end; i++) job->out[i] = job->values[job->codes[i]];
}

static idem_status find_scale(const struct weight_reader *reader, struct weight weight,
                              const struct weight_location *at, float *scale, idem_error *err) {
    char stem[STEM_BYTES + sizeof ".scale"], name[NAME_BYTES];
    const char *suffix = strrchr(at->stem, '.');
    snprintf(stem, sizeof stem, "%.*s.scale", suffix ? (int)(suffix - at->stem) : STEM_BYTES, at->stem);
    struct stored_tensor *stored = find_stored(reader, weight.layer, stem, name);
    *scale = 1;
    return stored ? read_scale(stored, at->n_stacked, weight.expert, scale, err) : IDEM_OK;
}

idem_status widen_fp8(const struct weight_reader *reader, struct weight weight,
                      const struct weight_location *at, const uint8_t *codes, struct tensor *out,
                      idem_error *err) {
    float scale;
    TRY(find_scale(reader, weight, at, &scale, err));
    TRY(loader_pool(reader->loader, err));
    struct widening job = {.codes = codes, .n_values = (size_t)weight.n_rows * (size_t)weight.n_cols};
    job.out = model_alloc(reader->loader->model, job.n_values * sizeof *job.out);
    if (!job.out) return FAIL_NO_MEMORY(err, "BF16 copies of the FP8 weights");
    for (int code = 0; code < 256; code++)
        job.values[code] = bf16_from_f32(fp8_to_f32((uint8_t)code) * scale);
    pool_run(reader->loader->pool, widen_values, &job, (int)CEIL_DIV(job.n_values, TASK_VALUES));
    *out = (struct tensor){TYPE_BF16, weight.n_rows, weight.n_cols, .data = (const uint8_t *)job.out};
    return IDEM_OK;
}

idem_status check_room_for_fp8(const struct weight_reader *reader, idem_error *err) {
    const struct tensor_set *set = reader->set;
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < set->n_tensors; i++)
        if (stored_is_fp8(&set->tensors[i]) && strcmp(set->tensors[i].name, GGUF_TABLE_STEM "weight") != 0)
            n_bytes += set->tensors[i].n_raw_bytes * sizeof(uint16_t);
    if (n_bytes == 0 || n_bytes <= host_available_bytes()) return IDEM_OK;
    return FAIL(err, IDEM_ERR_MEMORY,
                "%s: idem runs " FP8_NAME
                " weights from BF16 copies, which need %s of host memory, and %s is "
                "free; use a Q8_0 file",
                reader->source, size_text(n_bytes).text, size_text(host_available_bytes()).text);
}
