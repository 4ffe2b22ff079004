/* Launching Gated DeltaNet (kernels/portable/gdn/gdn.h). */
#include "backend/gpu/matmul/fp8.h"

_Static_assert(sizeof(struct gdn_scan_shared) <= PORTABLE_SHARED_BYTES &&
                   sizeof(struct rdna_scan_shared) <= RDNA_SHARED_BYTES &&
                   sizeof(struct gdn_step_shared) <= RDNA_SHARED_BYTES,
               "the kernels must fit every card");

/* Each span has up to two partly filled chunks. The scratch has room for this many of them, and a pass of
 * more short spans than that is taken in several rounds. */
enum { SPARE_CHUNKS = 64 };

static struct gdn_slot lay_out_slot(const struct gdn_shape *shape) {
    int n_kept_heads = shape->n_key_heads + shape->n_value_heads;
    struct gdn_slot slot;
    slot.kept = shape->n_value_heads * GDN_HEAD_SIZE * GDN_HEAD_SIZE * (int)sizeof(float);
    slot.gates = slot.kept + n_kept_heads * GDN_CHUNK * GDN_HEAD_SIZE * (int)sizeof(h16);
    slot.history = slot.gates + shape->n_value_heads * 2 * GDN_CHUNK * (int)sizeof(h16);
    slot.end = slot.history + GDN_HISTORY * gdn_conv_width(shape) * (int)sizeof(h16);
    return slot;
}

size_t gpu_gdn_state_bytes(const struct backend *backend, const struct gdn_shape *shape) {
    (void)backend;
    return ROUND_UP((size_t)lay_out_slot(shape).end, 256);
}

void gpu_plan_gdn(const struct workload *workload, struct capacity *c) {
    c->n_chunks = workload->max_rows / GDN_CHUNK + 2 * workload->max_spans;
    c->n_scratch_chunks = MIN(c->n_chunks, workload->max_rows / GDN_CHUNK + SPARE_CHUNKS);
    size_t n_chunks = (size_t)c->n_scratch_chunks;
    c->gdn_head_bytes = n_chunks * GDN_CHUNK * (size_t)gdn_conv_width(&workload->gdn) * sizeof(h16);
    c->gdn_bytes =
        c->gdn_head_bytes + n_chunks * (size_t)workload->gdn.n_value_heads * sizeof(struct gdn_mix);
}

/* It has no rows if the span has fewer legs. */
static struct span_info cut_leg(struct span_info whole, const struct span *span, int index) {
    struct span_info leg = whole;
    if (index > span->n_snapshots) return (struct span_info){0};
    if (index > 0) {
        leg.position = span->snapshots[index - 1].position;
        leg.source_slot = span->snapshots[index - 1].slot;
    }
    bool is_last = index == span->n_snapshots;
    leg.n_rows = (is_last ? whole.position + whole.n_rows : span->snapshots[index].position) - leg.position;
    leg.slot = is_last ? whole.slot : span->snapshots[index].slot;
    leg.first_row += leg.position - whole.position;
    leg.first_chunk += leg.position / GDN_CHUNK - whole.position / GDN_CHUNK;
    return leg;
}

static void *list_legs(struct gdn_lists *lists, const struct pass *pass, const struct batch *batch,
                       struct span_info *legs) {
    lists->legs = legs;
    lists->n_legs = 1;
    for (int i = 0; i < batch->n_spans; i++)
        lists->n_legs = MAX(lists->n_legs, batch->spans[i].n_snapshots + 1);
    for (int leg = 0; leg < lists->n_legs; leg++)
        for (int i = 0, n_long = 0; i < batch->n_spans; i++)
            if (!is_gdn_step(pass->host_spans[i]))
                *legs++ = cut_leg(lists->long_spans[n_long++], &batch->spans[i], leg);
    return legs;
}

void *gpu_list_gdn(struct gpu *gpu, const struct batch *batch, void *lists) {
    struct pass *pass = &gpu->pass;
    struct span_info *spans = lists;
    struct chunk_info *chunks = (struct chunk_info *)(spans + pass->n_spans);
    int n_steps = 0, n_long_spans = 0, n_chunks = 0;
    for (int i = 0; i < pass->n_spans; i++)
        if (is_gdn_step(pass->host_spans[i])) spans[n_steps++] = pass->host_spans[i];
    for (int i = 0; i < pass->n_spans; i++) {
        struct span_info span = pass->host_spans[i];
        if (is_gdn_step(span)) continue;
        span.first_chunk = n_chunks;
        spans[n_steps + n_long_spans++] = span;
        n_chunks += gpu_list_chunks(span, chunks + n_chunks);
    }
    pass->gdn =
        (struct gdn_lists){spans, spans + n_steps, chunks, n_steps, n_long_spans, .n_chunks = n_chunks};
    return list_legs(&pass->gdn, pass, batch, (struct span_info *)(chunks + n_chunks));
}

static int first_chunk(const struct gdn_lists *lists, int span) {
    return span < lists->n_long_spans ? lists->long_spans[span].first_chunk : lists->n_chunks;
}

static void run_spans(struct gpu *gpu, struct gdn_args *args, int first, int end) {
    const struct gdn_lists *lists = &gpu->pass.gdn;
    args->spans = pass_on_card(&gpu->pass, lists->long_spans + first);
    args->first_chunk = first_chunk(lists, first);
    int n_chunks = first_chunk(lists, end) - args->first_chunk, n_heads = args->n_value_heads;
    /* Value heads share their key head's products, unless that would leave the card short of blocks. */
    int n_sharing = n_heads / args->n_key_heads;
    bool shares = n_sharing <= GDN_SOLVE_HEADS && n_chunks * args->n_key_heads >= 2 * gpu->card.n_processors;
    args->heads_a_block = shares ? n_sharing : 1;
    backend_mark(&gpu->base, "gdn conv");
    struct launch conv = {KERNEL_gdn_conv, 2 * args->n_key_heads + n_heads, n_chunks, .threads = GDN_THREADS};
    card_launch(&gpu->card, conv, args, sizeof *args);
    backend_mark(&gpu->base, "gdn solve");
    struct launch solve = {KERNEL_gdn_solve, n_heads / args->heads_a_block, n_chunks, GDN_THREADS,
                           .shared_bytes = sizeof(struct gdn_solve_shared)};
    card_launch(&gpu->card, solve, args, sizeof *args);
    backend_mark(&gpu->base, "gdn scan");
    struct launch scan = gpu->set.gdn_scan;
    scan.grid_x = n_heads * (GDN_HEAD_SIZE / GDN_SCAN_COLS);
    scan.grid_y = end - first;
    for (int leg = 0; leg < lists->n_legs; leg++) {
        args->spans = pass_on_card(&gpu->pass, lists->legs + leg * lists->n_long_spans + first);
        card_launch(&gpu->card, scan, args, sizeof *args);
    }
}

void gpu_gdn(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out) {
    struct gpu *gpu = gpu_of(backend);
    const struct pass *pass = &gpu->pass;
    const struct gdn_lists *lists = &pass->gdn;
    struct gdn_args args = {
        .batch = pass->batch,
        .in = in,
        .out = out,
        .conv = layer->conv,
        .decay = layer->decay,
        .dt_bias = layer->dt_bias,
        .norm = layer->norm,
        .states = layer->states,
        .slot = lay_out_slot(&gpu->gdn),
        .spans = pass_on_card(pass, lists->steps),
        .chunks = pass_on_card(pass, lists->chunks),
        .slot_bytes = layer->slot_bytes,
        .heads = (h16 *)gpu->scratch,
        .mix = (struct gdn_mix *)(gpu->scratch + gpu->capacity.gdn_head_bytes),
        .n_key_heads = gpu->gdn.n_key_heads,
        .n_value_heads = gpu->gdn.n_value_heads,
        .tiled = gpu->gdn.tiled,
        .sigmoid_gate = gpu->gdn.sigmoid_gate,
        .in_stride = row_stride(gdn_input_width(&gpu->gdn)),
        .n_steps = lists->n_steps,
        .spans_ahead = CEIL_DIV(gpu->card.n_processors, gpu->gdn.n_value_heads),
        .epsilon = layer->epsilon,
    };
    if (gpu->set.scan_gates || !lists->n_long_spans)
        args.twin = fp8_twin_to_write(gpu, out, pass->batch.n_rows, gdn_output_width(&gpu->gdn));
    struct launch step = {KERNEL_gdn_step, args.n_value_heads, lists->n_steps, GDN_STEP_THREADS,
                          .shared_bytes = sizeof(struct gdn_step_shared)};
    if (lists->n_steps) card_launch(&gpu->card, step, &args, sizeof args);
    for (int first = 0, end; first < lists->n_long_spans; first = end) {
        int limit = first_chunk(lists, first) + gpu->capacity.n_scratch_chunks;
        for (end = first + 1; end < lists->n_long_spans && first_chunk(lists, end + 1) <= limit;) end++;
        run_spans(gpu, &args, first, end);
    }
    if (gpu->set.scan_gates || !lists->n_long_spans) return;
    backend_mark(backend, "gdn gate");
    card_launch(&gpu->card, (struct launch){KERNEL_gdn_gate, pass->batch.n_rows, .threads = ROW_THREADS},
                &args, sizeof args);
}
