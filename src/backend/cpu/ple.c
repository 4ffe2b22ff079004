/* The n-gram embedding's way into the streams. First each row adds its gated value to the streams and leaves
 * the norm of that in place of its keys; then each row adds the convolution over those. */
#include <math.h>
#include <string.h>

#include "backend/cpu/context.h"

static const float LEAST_AFFINITY = 1e-6f;

struct scratch_size cpu_ple_scratch(const struct workload *workload) {
    return (struct scratch_size){.per_thread = (size_t)workload->hc.width * sizeof(float)};
}

struct ple {
    const struct cpu *cpu;
    const struct ple_layer *layer;
    float *in, *streams;
    int width, all_streams; /* of one stream, and of all end to end */
};

static float *input_row(const struct ple *job, int row) {
    return job->in + (size_t)row * (size_t)(job->all_streams + job->width);
}

static float *history_row(const struct ple *job, const struct span *span, int position) {
    void *slot = (uint8_t *)job->layer->states + (size_t)span->slot * job->layer->slot_bytes;
    return (float *)slot + (size_t)(position % ple_kept_rows(&job->cpu->hc)) * (size_t)job->all_streams;
}

/* The square root with the sign of its argument. It keeps 0 and NaN. */
static float soften(float affinity) {
    if (affinity == 0 || isnan(affinity)) return affinity;
    return copysignf(sqrtf(MAX(fabsf(affinity), LEAST_AFFINITY)), affinity);
}

static void gate_row(void *context, int row, int thread) {
    const struct ple *job = context;
    const struct ple_layer *layer = job->layer;
    const struct float_kernels *floats = job->cpu->kernels->floats;
    int width = job->width;
    float *query = thread_scratch(job->cpu, thread);
    const float *value = input_row(job, row) + job->all_streams;
    for (int start = 0; start < job->all_streams; start += width) {
        float *key = input_row(job, row) + start,
              *stream = job->streams + (size_t)row * job->all_streams + start;
        floats->norm(key, layer->key_norm + start, layer->epsilon, width, key);
        floats->norm(stream, layer->query_norm + start, layer->epsilon, width, query);
        float gate = floats->sigmoid(soften(floats->dot(key, query, width) / sqrtf((float)width)));
        float *gated = memset(key, 0, (size_t)width * sizeof *key);
        floats->add_scaled(gated, value, gate, width);
        floats->add(stream, gated, width);
        floats->norm(gated, layer->conv_norm + start, layer->epsilon, width, gated);
    }
}

static void convolve_row(void *context, int row, int thread) {
    const struct ple *job = context;
    const struct hc_shape *shape = &job->cpu->hc;
    const struct float_kernels *floats = job->cpu->kernels->floats;
    const struct span *span = span_of_row(job->cpu->batch, row);
    int width = job->width, position = span->position + row - span->first_row;
    float *sum = thread_scratch(job->cpu, thread);
    for (int start = 0; start < job->all_streams; start += width) {
        memset(sum, 0, (size_t)width * sizeof *sum);
        for (int tap = 0; tap < shape->ple_taps; tap++) {
            int back = (shape->ple_taps - 1 - tap) * shape->ple_dilation;
            if (back > position) continue;
            const float *earlier = row - back >= span->first_row ? input_row(job, row - back)
                                                                 : history_row(job, span, position - back);
            floats->add_products(sum, job->layer->conv + tap * job->all_streams + start, earlier + start,
                                 width);
        }
        floats->scaled_silu(sum, 1, width, sum);
        floats->add(job->streams + (size_t)row * job->all_streams + start, sum, width);
    }
}

static void keep_history(void *context, int index, int thread) {
    (void)thread;
    const struct ple *job = context;
    const struct span *span = &job->cpu->batch->spans[index];
    for (int i = MAX(span->n_rows - ple_kept_rows(&job->cpu->hc), 0); i < span->n_rows; i++)
        memcpy(history_row(job, span, span->position + i), input_row(job, span->first_row + i),
               (size_t)job->all_streams * sizeof(float));
}

void cpu_ple(struct backend *backend, const struct ple_layer *layer, void *in, float *streams) {
    const struct cpu *cpu = cpu_of(backend);
    struct ple job = {cpu, layer, in, streams, cpu->hc.width, cpu->hc.n_streams * cpu->hc.width};
    pool_run(backend->pool, gate_row, &job, cpu->batch->n_rows);
    pool_run(backend->pool, convolve_row, &job, cpu->batch->n_rows);
    pool_run(backend->pool, keep_history, &job, cpu->batch->n_spans);
}
