/* Launching the steps of hyper-connections and of the n-gram embedding. */
#include "args/hc.h"

#include "backend/gpu/weights/experts.h"

_Static_assert((int)HC_WIDTH == (int)GROUPED_WAVES, "a wave for each stream");

size_t gpu_plan_hc(const struct workload *workload) {
    return (size_t)workload->max_rows * (size_t)workload->hc.rank * sizeof(h16);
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

static void launch_hc(struct gpu *gpu, const char *kernel, int n_rows, int grid_y, const void *args) {
    struct launch launch = {kernel, n_rows * HC_WIDTH, grid_y, HC_THREADS,
                            .shared_bytes = PLE_SUMS * HC_WAVES * sizeof(float)};
    card_launch(&gpu->card, launch, args);
}

void gpu_hc_spread(struct backend *backend, const float *x, int n_rows, float *streams) {
    struct hc_args args = describe(gpu_of(backend), streams, NULL, NULL);
    args.x = x;
    launch_hc(gpu_of(backend), "hc:hc_spread", n_rows, 1, &args);
}

void gpu_hc_add_norm(struct backend *backend, float *streams, const void *delta, const float *low,
                     const float *weight, float epsilon, int n_rows, void *normed) {
    struct hc_args args = describe(gpu_of(backend), streams, low, normed);
    args.delta = delta;
    args.weight = weight;
    args.epsilon = epsilon;
    launch_hc(gpu_of(backend), "hc:hc_add_norm", n_rows, 1, &args);
}

void gpu_hc_mix(struct backend *backend, const struct matrix *up, const float *low, const void *normed,
                int n_rows, void *out) {
    struct gpu *gpu = gpu_of(backend);
    if (n_rows == 0) return;
    struct hc_args activate = describe(gpu, NULL, low, gpu->scratch);
    card_launch(&gpu->card, (struct launch){"hc:activate_low", n_rows, .threads = WAVE}, &activate);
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
    gpu_multiply_grouped(gpu, args, &part, &part, CEIL_DIV(n_rows, args.routing.tile_rows));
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
    launch_hc(gpu, "ple:ple_gate", args.batch.n_rows, 1, &args);
    launch_hc(gpu, "ple:ple_conv", args.batch.n_rows, 1, &args);
    launch_hc(gpu, "ple:ple_keep", ple_history(&gpu->hc), gpu->pass.n_spans, &args);
}
