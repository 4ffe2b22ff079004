/* Launching Gated DeltaNet (kernels/portable/gdn/gdn.h). */
#include "backend/gpu/internal.h"

_Static_assert(sizeof(struct gdn_scan_shared) <= PORTABLE_SHARED_BYTES &&
                   sizeof(struct rdna_scan_shared) <= RDNA_SHARED_BYTES,
               "the scan must fit every card");

/* Each span has up to two partly filled chunks. The scratch has room for this many of them, and a pass of
 * more short spans than that is taken in several rounds. */
enum { SPARE_CHUNKS = 64 };

static int ring_stride(const struct gdn_shape *shape) {
    return row_stride(gdn_input_width(shape) - gdn_output_width(shape));
}

size_t gpu_gdn_state_bytes(const struct backend *backend, const struct gdn_shape *shape) {
    (void)backend;
    size_t matrix_bytes = (size_t)shape->n_value_heads * GDN_HEAD_SIZE * GDN_HEAD_SIZE * sizeof(float);
    return ROUND_UP(matrix_bytes + (size_t)GDN_RING * (size_t)ring_stride(shape) * sizeof(h16), 256);
}

void gpu_plan_gdn(const struct workload *workload, struct capacity *c) {
    c->n_chunks = workload->max_rows / GDN_CHUNK + 2 * workload->max_spans;
    c->n_scratch_chunks = MIN(c->n_chunks, workload->max_rows / GDN_CHUNK + SPARE_CHUNKS);
    size_t n_chunks = (size_t)c->n_scratch_chunks;
    c->gdn_head_bytes = n_chunks * GDN_CHUNK * (size_t)gdn_conv_width(&workload->gdn) * sizeof(h16);
    c->gdn_bytes =
        c->gdn_head_bytes + n_chunks * (size_t)workload->gdn.n_value_heads * sizeof(struct gdn_mix);
}

static int first_chunk(const struct pass *pass, int span) {
    return span < pass->n_spans ? pass->host_spans[span].first_chunk : pass->n_chunks;
}

static void scan(struct gpu *gpu, const struct gdn_args *args, int first, int end) {
    struct launch launch = {"gdn_scan:gdn_scan", args->n_value_heads * (GDN_HEAD_SIZE / GDN_SCAN_COLS),
                            end - first, GDN_THREADS, .shared_bytes = sizeof(struct gdn_scan_shared)};
    if (gpu->card.rdna) launch.shared_bytes = sizeof(struct rdna_scan_shared);
    if (gpu->hopper) {
        launch.kernel = "hopper_gdn:hopper_gdn_scan";
        launch.shared_bytes = sizeof(struct hopper_scan_shared) + alignof(struct hopper_scan_shared);
        launch.threads = HOPPER_SCAN_THREADS;
        launch.cluster_size = GDN_HEAD_SIZE / GDN_SCAN_COLS;
    }
    card_launch(&gpu->card, launch, args);
}

static void run_spans(struct gpu *gpu, struct gdn_args *args, int first, int end) {
    args->first_span = first;
    args->first_chunk = first_chunk(&gpu->pass, first);
    int n_chunks = first_chunk(&gpu->pass, end) - args->first_chunk, n_heads = args->n_value_heads;
    /* Value heads share their key head's products, unless that would leave the card short of blocks. */
    int n_sharing = n_heads / args->n_key_heads;
    bool shares = n_sharing <= GDN_SOLVE_HEADS && n_chunks * args->n_key_heads >= 2 * gpu->card.n_processors;
    args->heads_a_block = shares ? n_sharing : 1;
    if (first > 0) backend_mark(&gpu->base, "gdn");
    struct launch conv = {"gdn_rows:gdn_conv", 2 * args->n_key_heads + n_heads, n_chunks,
                          .threads = GDN_THREADS};
    card_launch(&gpu->card, conv, args);
    backend_mark(&gpu->base, "gdn solve");
    struct launch solve = {"gdn_solve:gdn_solve", n_heads / args->heads_a_block, n_chunks, GDN_THREADS,
                           .shared_bytes = sizeof(struct gdn_solve_shared)};
    card_launch(&gpu->card, solve, args);
    backend_mark(&gpu->base, "gdn scan");
    scan(gpu, args, first, end);
}

void gpu_gdn(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out) {
    struct gpu *gpu = gpu_of(backend);
    const struct pass *pass = &gpu->pass;
    struct gdn_args args = {
        .batch = pass->batch,
        .in = in,
        .out = out,
        .conv = layer->conv,
        .decay = layer->decay,
        .dt_bias = layer->dt_bias,
        .norm = layer->norm,
        .states = layer->states,
        .slot_bytes = layer->slot_bytes,
        .heads = (h16 *)gpu->scratch,
        .mix = (struct gdn_mix *)(gpu->scratch + gpu->capacity.gdn_head_bytes),
        .n_key_heads = gpu->gdn.n_key_heads,
        .n_value_heads = gpu->gdn.n_value_heads,
        .tiled = gpu->gdn.tiled,
        .sigmoid_gate = gpu->gdn.sigmoid_gate,
        .in_stride = row_stride(gdn_input_width(&gpu->gdn)),
        .ring_stride = ring_stride(&gpu->gdn),
        .epsilon = layer->epsilon,
    };
    for (int first = 0, end; first < pass->n_spans; first = end) {
        int limit = first_chunk(pass, first) + gpu->capacity.n_scratch_chunks;
        for (end = first + 1; end < pass->n_spans && first_chunk(pass, end + 1) <= limit;) end++;
        run_spans(gpu, &args, first, end);
    }
    if (gpu->hopper) return; /* its scan has gated the outputs */
    backend_mark(backend, "gdn gate");
    card_launch(&gpu->card, (struct launch){"gdn_rows:gdn_gate", pass->batch.n_rows, .threads = ROW_THREADS},
                &args);
}
