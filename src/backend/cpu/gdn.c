/* Gated DeltaNet: a task for each value head of each span. */
#include <string.h>

#include "backend/cpu/context.h"

_Static_assert(sizeof(struct gdn_state) % ALLOC_ALIGNMENT == 0, "states are multiples of 256 bytes");

size_t cpu_gdn_state_bytes(const struct backend *backend, const struct gdn_shape *shape) {
    (void)backend;
    return (size_t)shape->n_value_heads * sizeof(struct gdn_state);
}

struct gdn {
    const struct cpu *cpu;
    const struct gdn_layer *layer;
    const float *in;
    float *out;
};

static void run_head(void *context, int index, int thread) {
    (void)thread;
    const struct gdn *job = context;
    const struct gdn_layer *layer = job->layer;
    const struct gdn_shape *shape = &job->cpu->gdn;
    const struct span *span = &job->cpu->batch->spans[index / shape->n_value_heads];
    int n_keys = shape->n_key_heads, n_values = shape->n_value_heads, value = index % n_values;
    int key = shape->tiled ? value % n_keys : value / (n_values / n_keys);
    int z_start = gdn_conv_width(shape), b_start = z_start + gdn_output_width(shape);
    size_t in_stride = (size_t)row_stride(gdn_input_width(shape)),
           out_stride = (size_t)gdn_output_width(shape);
    void *slot = (uint8_t *)layer->states + (size_t)span->slot * layer->slot_bytes;
    struct gdn_head head = {
        .in = job->in + span->first_row * in_stride,
        .in_stride = in_stride,
        .qkv_at = {key * GDN_HEAD_SIZE, (n_keys + key) * GDN_HEAD_SIZE, (2 * n_keys + value) * GDN_HEAD_SIZE},
        .z_at = z_start + value * GDN_HEAD_SIZE,
        .b_at = b_start + value,
        .a_at = b_start + n_values + value,
        .conv = layer->conv,
        .conv_stride = (size_t)gdn_conv_width(shape),
        .norm = layer->norm,
        .decay = layer->decay[value],
        .dt_bias = layer->dt_bias[value],
        .epsilon = layer->epsilon,
        .sigmoid_gate = shape->sigmoid_gate,
        .state = (struct gdn_state *)slot + value,
        .out = job->out + span->first_row * out_stride + value * GDN_HEAD_SIZE,
        .out_stride = out_stride,
        .n_rows = span->n_rows,
    };
    if (span->position == 0) memset(head.state, 0, sizeof *head.state);
    job->cpu->kernels->floats->gdn(&head);
}

void cpu_gdn(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out) {
    const struct cpu *cpu = cpu_of(backend);
    pool_run(backend->pool, run_head, &(struct gdn){cpu, layer, in, out},
             cpu->batch->n_spans * cpu->gdn.n_value_heads);
}
