/* The norm, and pairing and gathering rows. */
#include "args/draft.h"
#include "backend/gpu/matmul/fp8.h"

void gpu_add_norm(struct backend *backend, float *x, const void *delta, const float *weight, float epsilon,
                  int n_rows, int width, void *out) {
    struct gpu *gpu = gpu_of(backend);
    struct norm_args args = {
        x, delta, weight, out, gpu->saturated, width, epsilon, fp8_twin_to_write(gpu, out, n_rows, width)};
    struct launch launch = {KERNEL_add_norm, n_rows, .threads = ROW_THREADS,
                            .shared_bytes = ROW_THREADS / WAVE * sizeof(float)};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

void gpu_pair_rows(struct backend *backend, const struct pair_layer *layer, const float *embeddings,
                   const void *hidden, void *out) {
    struct gpu *gpu = gpu_of(backend);
    struct pair_args args = {
        .batch = gpu->pass.batch,
        .embeddings = embeddings,
        .hidden = hidden,
        .token_norm = layer->token_norm,
        .hidden_norm = layer->hidden_norm,
        .out = out,
        .states = layer->states,
        .slot_bytes = layer->slot_bytes,
        .width = layer->width,
        .n_streams = layer->n_streams,
        .epsilon = layer->epsilon,
    };
    struct launch launch = {KERNEL_pair_rows, args.batch.n_rows, .threads = PAIR_THREADS,
                            .shared_bytes = 2 * PAIR_WAVES * sizeof(float)};
    card_launch(&gpu->card, launch, &args, sizeof args);
    /* A snapshot keeps the hidden row that its position's pair has got. There is then one stream. */
    size_t row_bytes = (size_t)layer->width * sizeof(h16);
    for (int i = 0; layer->states && i < gpu->pass.n_snapshot_rows; i++) {
        const struct snapshot_row *at = &gpu->pass.snapshot_rows[i];
        uint8_t *slot = (uint8_t *)layer->states + (size_t)at->snapshot.slot * layer->slot_bytes;
        backend->ops->copy(backend,
                           slot + (size_t)((at->snapshot.position - 1) % DRAFT_KEPT_ROWS) * row_bytes,
                           (const uint8_t *)out + (2 * (size_t)at->row + 1) * row_bytes, row_bytes);
    }
}

void gpu_gather_rows(struct backend *backend, const void *from, const int32_t *rows, int n_rows, int width,
                     void *to) {
    struct gather_rows_args args = {from, rows, to, row_stride(width)};
    card_launch(&gpu_of(backend)->card, (struct launch){KERNEL_gather_rows, n_rows, .threads = ROW_THREADS},
                &args, sizeof args);
}
