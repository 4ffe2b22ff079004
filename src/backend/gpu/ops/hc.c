/* Launching the steps of hyper-connections and of the n-gram embedding. */
#include "args/hc.h"

#include "backend/gpu/matmul/fp8.h"
#include "backend/gpu/matmul/gemv.h"

_Static_assert((int)HC_WIDTH == (int)GROUPED_WAVES, "a wave for each stream");

enum {
    GEMV_MIX_ROWS = 64, /* from more rows on, the grouped product is faster */
    HOPPER_GEMV_MIX_ROWS = 16,
    GEMV_ACTIVATED_ROWS = 2 /* and from more rows than these, a launch that activates them */
};

/* The streams' shares of `low`. Its activation, which follows, is smaller, but Hopper's has whole tiles. */
size_t gpu_plan_hc(const struct workload *workload) {
    return (size_t)MAX(workload->max_rows, MIX_TILE_ROWS) * HC_WIDTH *
           (size_t)row_stride(hc_low_width(&workload->hc)) * sizeof(float);
}

static struct hc_args describe(const struct gpu *gpu, float *streams, const float *low, void *out) {
    return (struct hc_args){.streams = streams,
                            .low = low,
                            .out = out,
                            .saturated = gpu->saturated,
                            .width = gpu->hc.width,
                            .rank = gpu->hc.rank,
                            .low_stride = row_stride(hc_low_width(&gpu->hc))};
}

static void launch_hc(struct gpu *gpu, enum kernel kernel, int n_rows, int grid_y, const void *args,
                      size_t n_bytes) {
    struct launch launch = {kernel, n_rows * HC_WIDTH, grid_y, HC_THREADS,
                            .shared_bytes = PLE_SUMS * HC_WAVES * sizeof(float)};
    card_launch(&gpu->card, launch, args, n_bytes);
}

void gpu_hc_spread(struct backend *backend, const float *x, int n_rows, float *streams) {
    struct hc_args args = describe(gpu_of(backend), streams, NULL, NULL);
    args.x = x;
    launch_hc(gpu_of(backend), KERNEL_hc_spread, n_rows, 1, &args, sizeof args);
}

void gpu_hc_add_norm(struct backend *backend, float *streams, const void *delta, const float *low,
                     const float *weight, float epsilon, int n_rows, void *normed) {
    struct hc_args args = describe(gpu_of(backend), streams, low, normed);
    args.delta = delta;
    args.weight = weight;
    args.epsilon = epsilon;
    launch_hc(gpu_of(backend), KERNEL_hc_add_norm, n_rows, 1, &args, sizeof args);
}

/* The matrix has few outputs and very long sums, and one chain of steps for each would keep a few waves busy
 * for long. So each stream's columns are a chain of their own. */
void gpu_hc_down(struct backend *backend, const struct matrix *down, const void *normed, int n_rows,
                 float *low) {
    struct gpu *gpu = gpu_of(backend);
    if (down->n_parts || n_rows == 0) {
        gpu_matmul(backend, down, normed, n_rows, low, true);
        return;
    }
    struct shares_args args = {(float *)gpu->scratch, low, n_rows, row_stride(down->n_outputs)};
    gpu_multiply_shares(gpu, down, normed, n_rows, HC_WIDTH, (float *)gpu->scratch);
    card_launch(&gpu->card, (struct launch){KERNEL_add_shares, n_rows, .threads = HC_THREADS}, &args,
                sizeof args);
}

/* False if the portable kernels should mix instead. Only this one can write an FP8 twin. */
static bool mix_on_hopper(struct gpu *gpu, const struct matrix *up, const float *low, const h16 *normed,
                          int n_rows, h16 *out) {
    if (!gpu->set.has_mix || gpu->hc.rank != MIX_RANK || gpu->hc.width % (2 * MIX_COLS)) return false;
    struct mix_args args = {.low = low,
                            .activated = (h16 *)gpu->scratch,
                            .gates = up->data,
                            .streams = normed,
                            .out = out,
                            .twin = fp8_twin_to_write(gpu, out, n_rows, gpu->hc.width),
                            .saturated = gpu->saturated,
                            .type = up->parts[0].type,
                            .n_rows = n_rows,
                            .width = gpu->hc.width,
                            .low_stride = row_stride(hc_low_width(&gpu->hc))};
    if (!args.twin.codes && n_rows <= HOPPER_GEMV_MIX_ROWS) return false;
    int n_tiles = CEIL_DIV(n_rows, MIX_TILE_ROWS), n_col_blocks = args.width / MIX_COLS;
    struct launch activate = {KERNEL_hopper_activate_low, n_tiles * MIX_TILE_ROWS / TILE,
                              .threads = MIX_RANK / TILE * WAVE};
    card_launch(&gpu->card, activate, &args, sizeof args);
    int n_shares = MIN(MAX(gpu->card.n_processors / n_col_blocks, 1), CEIL_DIV(n_tiles, 2));
    struct launch mix = {KERNEL_hopper_mix, n_shares * n_col_blocks, .threads = MIX_THREADS,
                         .shared_bytes = sizeof(struct mix_shared) + alignof(struct mix_shared),
                         .cluster_size = 2};
    card_launch(&gpu->card, mix, &args, sizeof args);
    return true;
}

void gpu_hc_mix(struct backend *backend, const struct matrix *up, const float *low, const void *normed,
                int n_rows, void *out) {
    struct gpu *gpu = gpu_of(backend);
    if (n_rows == 0 || mix_on_hopper(gpu, up, low, normed, n_rows, out)) return;
    struct hc_args activate = describe(gpu, NULL, low, gpu->scratch);
    struct gemv_args few = {0};
    struct product_out mixed = {out, gpu->saturated, n_rows, gpu->hc.width, .stride = gpu->hc.width};
    struct gemv_job *job = gemv_add_matrix(&few, up, 1, activate.out, mixed);
    job->form = GEMV_MIX;
    job->out = mixed;
    job->streams = normed;
    job->low_stride = activate.low_stride;
    bool is_few = n_rows <= GEMV_MIX_ROWS && gemv_fits(gpu, &few, n_rows);
    if (is_few && n_rows <= GEMV_ACTIVATED_ROWS)
        job->low = low;
    else
        card_launch(&gpu->card, (struct launch){KERNEL_activate_low, n_rows, .threads = WAVE}, &activate,
                    sizeof activate);
    if (is_few) {
        gemv_launch(gpu, &few, n_rows);
        return;
    }
    struct packed_part part = {.type = up->parts[0].type,
                               .strip_bytes = up->n_bytes / (size_t)(up->n_outputs / TILE)};
    struct grouped_args args = {
        .routing = {.n_rows = n_rows, .tile_rows = gpu_grouped_rows(gpu, &part, &part, n_rows)},
        .gates = up->data,
        .streams = normed,
        .in = activate.out,
        .out = out,
        .form = GROUPED_MIX,
        .n_cols = up->n_cols,
        .n_outputs = gpu->hc.width,
    };
    args.routing.max_tiles = CEIL_DIV(n_rows, args.routing.tile_rows);
    gpu_portable_grouped(gpu, args, &part, &part);
}

void gpu_ple(struct backend *backend, const struct ple_layer *layer, void *in, float *streams) {
    struct gpu *gpu = gpu_of(backend);
    struct ple_args args = {
        .batch = gpu->pass.batch,
        .in = in,
        .streams = streams,
        .key_norm = layer->key_norm,
        .query_norm = layer->query_norm,
        .conv_norm = layer->conv_norm,
        .conv = layer->conv,
        .states = layer->states,
        .slot_bytes = layer->slot_bytes,
        .width = gpu->hc.width,
        .n_taps = gpu->hc.ple_taps,
        .dilation = gpu->hc.ple_dilation,
        .epsilon = layer->epsilon,
    };
    if (args.batch.n_rows == 0) return;
    launch_hc(gpu, KERNEL_ple_gate, args.batch.n_rows, 1, &args, sizeof args);
    launch_hc(gpu, KERNEL_ple_conv, args.batch.n_rows, 1, &args, sizeof args);
    launch_hc(gpu, KERNEL_ple_keep, ple_kept_rows(&gpu->hc), gpu->pass.n_spans, &args, sizeof args);
}
