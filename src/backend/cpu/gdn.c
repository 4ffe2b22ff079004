/* Gated DeltaNet: a task for each value head of each span. A tentative span works on a copy of the state, and
 * leaves its inputs in the slot. The next span first advances the state over those that were kept. */
#include <string.h>

#include "backend/cpu/context.h"

enum { PENDING_B = 3 * GDN_HEAD_SIZE, PENDING_A, PENDING_WIDTH };

struct head_slot {
    _Alignas(ALLOC_ALIGNMENT) struct gdn_state state;
    float pending[MAX_TENTATIVE_ROWS][PENDING_WIDTH]; /* q, k, v, b and a */
    int first_pending, n_pending;                     /* a position, which is the state's, and a count */
};

size_t cpu_gdn_state_bytes(const struct backend *backend, const struct gdn_shape *shape) {
    (void)backend;
    return (size_t)shape->n_value_heads * sizeof(struct head_slot);
}

struct gdn {
    const struct cpu *cpu;
    const struct gdn_layer *layer;
    const float *in;
    float *out;
};

static void catch_up(const struct float_kernels *floats, struct gdn_head head, struct head_slot *slot,
                     int position) {
    head.in = slot->pending[0];
    head.in_stride = PENDING_WIDTH;
    for (int part = 0; part < 3; part++) head.qkv_at[part] = part * GDN_HEAD_SIZE;
    head.b_at = PENDING_B;
    head.a_at = PENDING_A;
    head.out = NULL;
    head.n_rows = MIN(position - slot->first_pending, slot->n_pending);
    floats->gdn(&head);
    slot->n_pending = 0;
}

static void run_tentatively(const struct float_kernels *floats, struct gdn_head head, struct head_slot *slot,
                            int position) {
    for (int row = 0; row < head.n_rows; row++) {
        const float *in = head.in + row * head.in_stride;
        float *pending = slot->pending[row];
        for (int part = 0; part < 3; part++)
            memcpy(pending + part * GDN_HEAD_SIZE, in + head.qkv_at[part], GDN_HEAD_SIZE * sizeof *in);
        pending[PENDING_B] = in[head.b_at];
        pending[PENDING_A] = in[head.a_at];
    }
    slot->first_pending = position;
    slot->n_pending = head.n_rows;
    _Alignas(CACHE_LINE) struct gdn_state copy = slot->state;
    head.state = &copy;
    floats->gdn(&head);
}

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
    void *heads = (uint8_t *)layer->states + (size_t)span->slot * layer->slot_bytes;
    struct head_slot *slot = (struct head_slot *)heads + value;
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
        .state = &slot->state,
        .out = job->out + span->first_row * out_stride + value * GDN_HEAD_SIZE,
        .out_stride = out_stride,
        .n_rows = span->n_rows,
    };
    memcpy(head.conv_at, head.qkv_at, sizeof head.conv_at);
    const struct float_kernels *floats = job->cpu->kernels->floats;
    if (span->position == 0) memset(slot, 0, sizeof *slot);
    if (slot->n_pending) catch_up(floats, head, slot, span->position);
    if (span->is_tentative)
        run_tentatively(floats, head, slot, span->position);
    else
        floats->gdn(&head);
}

void cpu_gdn(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out) {
    const struct cpu *cpu = cpu_of(backend);
    pool_run(backend->pool, run_head, &(struct gdn){cpu, layer, in, out},
             cpu->batch->n_spans * cpu->gdn.n_value_heads);
}
