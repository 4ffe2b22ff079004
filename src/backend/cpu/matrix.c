/* Matrices are multiplied where they lie, in their stored type. Those that have no rows to point at are
 * written out. */
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/context.h"

enum { ROWS_PER_COPY = 32 };

/* Mapped weights take no allocation, but every token reads them all: unless they fit in memory beside the
 * rest, each token waits for the disk. So they count in full. */
size_t cpu_matrix_bytes(const struct backend *backend, const struct matrix_spec *spec) {
    size_t n_bytes = 0;
    for (int i = 0; i < spec->n_parts; i++) {
        struct tensor kept = spec->parts[i];
        if (i < backend_fp8_parts(backend, spec)) kept.type = TYPE_FP8;
        n_bytes += tensor_bytes(&kept);
    }
    return n_bytes;
}

struct row_copy {
    const struct tensor *from;
    enum tensor_type type;
    uint8_t *to;
};

static void quantize_row(const struct tensor *tensor, int row, uint8_t *to) {
    float scale = tensor_row_scale(tensor, row);
    for (int index = 0; index < tensor->n_cols / FP8_BLOCK; index++, to += sizeof scale + FP8_BLOCK) {
        memcpy(to, &scale, sizeof scale);
        tensor_fp8_block(tensor, row, index, scale, to + sizeof scale);
    }
}

static void copy_rows(void *context, int index, int thread) {
    (void)thread;
    const struct row_copy *copy = context;
    const struct tensor *from = copy->from;
    const struct type_info *info = type_info(copy->type);
    size_t row_bytes = type_bytes(copy->type, (size_t)from->n_cols);
    int first = index * ROWS_PER_COPY, end = MIN(first + ROWS_PER_COPY, from->n_rows);
    for (int row = first; !from->split && row < end; row++)
        (copy->type == from->type ? tensor_copy_row : quantize_row)(from, row, copy->to + row * row_bytes);
    for (int block = 0; from->split && block < from->n_cols / info->block_values; block++)
        for (int row = first; row < end; row++)
            split_read_block(from->split, from->first_row + row, block,
                             copy->to + row * row_bytes + (size_t)block * info->block_bytes);
}

/* A random tensor too, so that a benchmark meets the memory traffic of a real one. */
static idem_status write_out(struct backend *backend, struct tensor *tensor, enum tensor_type type,
                             void **made, idem_error *err) {
    struct tensor written = {type, tensor->n_rows, .n_cols = tensor->n_cols};
    TRY(cpu_alloc(backend, tensor_bytes(&written), made, err));
    pool_run(backend->pool, copy_rows, &(struct row_copy){tensor, type, *made},
             CEIL_DIV(tensor->n_rows, ROWS_PER_COPY));
    written.data = *made;
    *tensor = written;
    return IDEM_OK;
}

idem_status cpu_matrix_open(struct backend *backend, const struct matrix_spec *spec, struct matrix **out,
                            idem_error *err) {
    *out = NULL;
    struct matrix *matrix = calloc(1, sizeof *matrix);
    if (!matrix) return FAIL_NO_MEMORY(err, "a matrix");
    matrix->spec = *spec;
    idem_status status = IDEM_OK;
    for (int i = 0; i < spec->n_parts && status == IDEM_OK; i++) {
        struct tensor *part = &matrix->spec.parts[i];
        enum tensor_type type = i < backend_fp8_parts(backend, spec) ? TYPE_FP8 : part->type;
        if (part->n_windows || part->split || type != part->type)
            status = write_out(backend, part, type, &matrix->made[i], err);
    }
    if (status == IDEM_OK)
        *out = matrix;
    else
        cpu_matrix_close(backend, matrix);
    return status;
}

void cpu_matrix_close(struct backend *backend, struct matrix *matrix) {
    (void)backend;
    if (!matrix) return;
    for (int i = 0; i < MATRIX_MAX_PARTS; i++) free(matrix->made[i]);
    free(matrix);
}
