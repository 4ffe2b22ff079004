/* Hyper-connections: a task for each row, around an ordinary product. */
#include <string.h>

#include "backend/cpu/context.h"

/* The shared scratch of hc_mix. The product's own comes first, where cpu_matmul expects it. */
struct arrays {
    float *activated; /* [n_rows][rank] */
    float *gates;     /* [n_rows][n_streams * width] */
};

static struct arrays carve_arrays(const struct backend *backend, const struct hc_shape *shape, int n_rows,
                                  struct carver *carver) {
    struct arrays arrays;
    carve(carver, converted_bytes(backend, n_rows, shape->rank));
    arrays.activated = carve(carver, (size_t)n_rows * (size_t)shape->rank * sizeof(float));
    arrays.gates = carve(carver, (size_t)n_rows * shape->n_streams * (size_t)shape->width * sizeof(float));
    return arrays;
}

struct scratch_size cpu_hc_scratch(const struct backend *backend, const struct workload *workload) {
    struct carver counter = {0};
    carve_arrays(backend, &workload->hc, workload->max_rows, &counter);
    return (struct scratch_size){.shared = counter.n_bytes};
}

static const float *low_row(const struct cpu *cpu, const float *low, int row) {
    return low + (size_t)row * row_stride(hc_low_width(&cpu->hc));
}

struct spread {
    const float *x;
    float *streams;
    size_t width;
    int n_streams;
};

static void spread_row(void *context, int row, int thread) {
    (void)thread;
    const struct spread *job = context;
    for (int stream = 0; stream < job->n_streams; stream++)
        memcpy(job->streams + ((size_t)row * job->n_streams + stream) * job->width, job->x + row * job->width,
               job->width * sizeof(float));
}

void cpu_hc_spread(struct backend *backend, const float *x, int n_rows, float *streams) {
    const struct hc_shape *shape = &cpu_of(backend)->hc;
    pool_run(backend->pool, spread_row, &(struct spread){x, streams, (size_t)shape->width, shape->n_streams},
             n_rows);
}

struct add_norm {
    struct cpu *cpu;
    float *streams, *normed;
    const float *delta, *low, *weight;
    float epsilon;
};

static void add_norm_row(void *context, int row, int thread) {
    (void)thread;
    const struct add_norm *job = context;
    const struct float_kernels *floats = job->cpu->kernels->floats;
    int width = job->cpu->hc.width, n_streams = job->cpu->hc.n_streams;
    for (int stream = 0; stream < n_streams; stream++) {
        size_t start = ((size_t)row * n_streams + stream) * width;
        if (job->delta) {
            float strength = low_row(job->cpu, job->low, row)[job->cpu->hc.rank + stream];
            floats->add_scaled(job->streams + start, job->delta + (size_t)row * width,
                               2 * floats->sigmoid(strength / (float)n_streams), width);
        }
        if (!job->normed) continue;
        floats->norm(job->streams + start, job->weight + stream * width, job->epsilon, width,
                     job->normed + start);
        note_saturation(job->cpu, row, job->normed + start, width);
    }
}

void cpu_hc_add_norm(struct backend *backend, float *streams, const void *delta, const float *low,
                     const float *weight, float epsilon, int n_rows, void *normed) {
    struct add_norm job = {cpu_of(backend), streams, normed, delta, low, weight, epsilon};
    pool_run(backend->pool, add_norm_row, &job, n_rows);
}

struct mix {
    struct cpu *cpu;
    const float *low, *normed;
    float *out;
    struct arrays arrays;
};

static void activate_row(void *context, int row, int thread) {
    (void)thread;
    const struct mix *job = context;
    int rank = job->cpu->hc.rank, n_streams = job->cpu->hc.n_streams;
    job->cpu->kernels->floats->scaled_silu(low_row(job->cpu, job->low, row), 1.0f / (float)n_streams, rank,
                                           job->arrays.activated + (size_t)row * rank);
}

static void mix_row(void *context, int row, int thread) {
    (void)thread;
    const struct mix *job = context;
    int width = job->cpu->hc.width, n_streams = job->cpu->hc.n_streams;
    size_t start = (size_t)row * n_streams * width;
    float *out = job->out + (size_t)row * width;
    job->cpu->kernels->floats->hc_mix(job->arrays.gates + start, job->normed + start, width, n_streams, out);
    note_saturation(job->cpu, row, out, width);
}

void cpu_hc_down(struct backend *backend, const struct matrix *down, const void *normed, int n_rows,
                 float *low) {
    cpu_matmul(backend, down, normed, n_rows, low, true);
}

void cpu_hc_mix(struct backend *backend, const struct matrix *up, const float *low, const void *normed,
                int n_rows, void *out) {
    struct cpu *cpu = cpu_of(backend);
    struct arrays arrays = carve_arrays(backend, &cpu->hc, n_rows, &(struct carver){.base = cpu->scratch});
    struct mix job = {cpu, low, normed, out, arrays};
    pool_run(backend->pool, activate_row, &job, n_rows);
    cpu_matmul(backend, up, arrays.activated, n_rows, arrays.gates, false);
    pool_run(backend->pool, mix_row, &job, n_rows);
}
