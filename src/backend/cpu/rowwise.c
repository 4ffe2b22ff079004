/* Operations whose rows are tasks of their own. */
#include <math.h>

#include "backend/cpu/context.h"
#include "base/half.h"

void note_saturation(struct cpu *cpu, int row, const float *values, int width) {
    if (cpu->base.math != IDEM_MATH_F16 || cpu->ignores_saturation) return;
    for (int i = 0; i < width; i++)
        if (fabsf(values[i]) >= F16_OVERFLOW) cpu->saturated[row] = 1;
}

void cpu_take_saturation(struct backend *backend, int n_rows, uint8_t *flags) {
    struct cpu *cpu = cpu_of(backend);
    memcpy(flags, cpu->saturated, (size_t)n_rows);
    memset(cpu->saturated, 0, sizeof cpu->saturated);
}

void cpu_ignore_saturation(struct backend *backend, bool ignores) {
    cpu_of(backend)->ignores_saturation = ignores;
}

struct embed {
    const struct tensor *table;
    const int32_t *tokens;
    float *x;
};

static void embed_row(void *context, int row, int thread) {
    (void)thread;
    const struct embed *job = context;
    tensor_decode_row(job->table, job->tokens[row], job->x + (size_t)row * job->table->n_cols);
}

void cpu_embed(struct backend *backend, const struct matrix *table, const int32_t *tokens, float *x) {
    const struct batch *batch = cpu_of(backend)->batch;
    struct embed job = {table->spec.parts, tokens ? tokens : batch->tokens, x};
    pool_run(backend->pool, embed_row, &job, batch->n_rows);
}

struct add_norm {
    struct cpu *cpu;
    float *x, *out;
    const float *delta, *weight;
    float epsilon;
    int width;
};

static void add_norm_row(void *context, int row, int thread) {
    (void)thread;
    const struct add_norm *job = context;
    size_t start = (size_t)row * job->width;
    const struct float_kernels *floats = job->cpu->kernels->floats;
    if (job->delta) floats->add(job->x + start, job->delta + start, job->width);
    floats->norm(job->x + start, job->weight, job->epsilon, job->width, job->out + start);
    /* The output head numbers its rows anew, so its inputs are noted here. */
    note_saturation(job->cpu, row, job->out + start, job->width);
}

void cpu_add_norm(struct backend *backend, float *x, const void *delta, const float *weight, float epsilon,
                  int n_rows, int width, void *out) {
    struct add_norm job = {cpu_of(backend), x, out, delta, weight, epsilon, width};
    pool_run(backend->pool, add_norm_row, &job, n_rows);
}

void cpu_gather_rows(struct backend *backend, const void *from, const int32_t *rows, int n_rows, int width,
                     void *to) {
    size_t row_bytes = activation_row_bytes(backend, width);
    for (int i = 0; i < n_rows; i++)
        if (rows[i] >= 0)
            memcpy((uint8_t *)to + (size_t)i * row_bytes, (const uint8_t *)from + (size_t)rows[i] * row_bytes,
                   row_bytes);
}
