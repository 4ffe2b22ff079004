/* The input of the draft layer: each token's embedding beside the hidden row before it. */
#include <string.h>

#include "backend/cpu/context.h"

struct scratch_size cpu_pair_scratch(const struct workload *workload) {
    return (struct scratch_size){.per_thread = (size_t)workload->paired_width * sizeof(float)};
}

struct pairing {
    const struct cpu *cpu;
    const struct pair_layer *layer;
    const float *embeddings, *hidden;
    float *out;
    int hidden_width;
};

static float *kept_row(const struct pairing *job, const struct span *span, int position) {
    void *slot = (uint8_t *)job->layer->states + (size_t)span->slot * job->layer->slot_bytes;
    return (float *)slot + position % DRAFT_KEPT_ROWS * job->hidden_width;
}

static float *norm_hidden(const struct pairing *job, int row, float *out) {
    job->cpu->kernels->floats->norm(job->hidden + (size_t)row * job->hidden_width, job->layer->hidden_norm,
                                    job->layer->epsilon, job->hidden_width, out);
    return out;
}

static const float *find_hidden(const struct pairing *job, int row, float *scratch) {
    const struct span *span = span_of_row(job->cpu->batch, row);
    if (!job->layer->states) return norm_hidden(job, row, scratch);
    if (row > span->first_row) return norm_hidden(job, row - 1, scratch);
    if (span->position > 0) return kept_row(job, span, span->position - 1);
    return memset(scratch, 0, (size_t)job->hidden_width * sizeof *scratch);
}

static void pair_row(void *context, int row, int thread) {
    const struct pairing *job = context;
    const struct pair_layer *layer = job->layer;
    const float *hidden = find_hidden(job, row, thread_scratch(job->cpu, thread));
    for (int start = 0; start < job->hidden_width; start += layer->width) {
        float *pair = job->out + 2 * ((size_t)row * job->hidden_width + start);
        job->cpu->kernels->floats->norm(job->embeddings + (size_t)row * layer->width, layer->token_norm,
                                        layer->epsilon, layer->width, pair);
        memcpy(pair + layer->width, hidden + start, (size_t)layer->width * sizeof *pair);
    }
}

static void keep_rows(void *context, int index, int thread) {
    (void)thread;
    const struct pairing *job = context;
    const struct span *span = &job->cpu->batch->spans[index];
    for (int i = span->is_tentative ? 0 : span->n_rows - 1; i < span->n_rows; i++)
        norm_hidden(job, span->first_row + i, kept_row(job, span, span->position + i));
}

void cpu_pair_rows(struct backend *backend, const struct pair_layer *layer, const float *embeddings,
                   const void *hidden, void *out) {
    const struct cpu *cpu = cpu_of(backend);
    struct pairing job = {cpu, layer, embeddings, hidden, out, layer->n_streams * layer->width};
    pool_run(backend->pool, pair_row, &job, cpu->batch->n_rows);
    if (layer->states && hidden) pool_run(backend->pool, keep_rows, &job, cpu->batch->n_spans);
}
