/* Operations whose rows are tasks of their own. */
#include <math.h>

#include "backend/cpu/context.h"
#include "base/half.h"

void note_saturation(struct cpu *cpu, int row, const float *values, int width) {
    if (cpu->base.math != IDEM_MATH_F16) return;
    for (int i = 0; i < width; i++)
        if (fabsf(values[i]) >= F16_OVERFLOW) cpu->saturated[row] = 1;
}

void cpu_take_saturation(struct backend *backend, int n_rows, uint8_t *flags) {
    struct cpu *cpu = cpu_of(backend);
    memcpy(flags, cpu->saturated, (size_t)n_rows);
    memset(cpu->saturated, 0, sizeof cpu->saturated);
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

void cpu_embed(struct backend *backend, const struct matrix *table, float *x) {
    const struct batch *batch = cpu_of(backend)->batch;
    pool_run(backend->pool, embed_row, &(struct embed){table->spec.parts, batch->tokens, x}, batch->n_rows);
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

struct summarize {
    const struct cpu *cpu;
    const float *logits;
    const int32_t *targets;
    int n_vocab, n_top;
    struct logit_summary *summaries;
};

/* An insertion sort. Ids ascend and only a greater logit passes another, so ties go to the lower id. */
static void find_top(const float *logits, int n_vocab, int n_top, struct logit_summary *summary) {
    for (int id = 0; id < n_vocab; id++) {
        if (id >= n_top && !(logits[id] > summary->top_logits[n_top - 1])) continue;
        int rank = MIN(id, n_top - 1);
        for (; rank > 0 && logits[id] > summary->top_logits[rank - 1]; rank--) {
            summary->top_ids[rank] = summary->top_ids[rank - 1];
            summary->top_logits[rank] = summary->top_logits[rank - 1];
        }
        summary->top_ids[rank] = id;
        summary->top_logits[rank] = logits[id];
    }
}

void summarize_logits(const struct cpu *cpu, const float *logits, int n_logits, int n_top,
                      struct logit_summary *summary) {
    cpu->kernels->floats->log_sum(logits, n_logits, summary);
    if (n_top > 0) find_top(logits, n_logits, n_top, summary);
}

static void summarize_row(void *context, int row, int thread) {
    (void)thread;
    const struct summarize *job = context;
    const float *logits = job->logits + (size_t)row * row_stride(job->n_vocab);
    struct logit_summary summary = {.target_logit = job->targets[row] < 0 ? 0 : logits[job->targets[row]]};
    summarize_logits(job->cpu, logits, job->n_vocab, job->n_top, &summary);
    job->summaries[row] = summary;
}

void cpu_summarize(struct backend *backend, const float *logits, int n_rows, int n_vocab,
                   const int32_t *targets, int n_top, struct logit_summary *summaries) {
    struct summarize job = {cpu_of(backend), logits, targets, n_vocab, n_top, summaries};
    pool_run(backend->pool, summarize_row, &job, n_rows);
}
