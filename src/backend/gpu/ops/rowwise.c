/* The norm and the reduction of logits. */
#include "backend/gpu/internal.h"

void gpu_add_norm(struct backend *backend, float *x, const void *delta, const float *weight, float epsilon,
                  int n_rows, int width, void *out) {
    struct gpu *gpu = gpu_of(backend);
    struct norm_args args = {x, delta, weight, out, gpu->saturated, width, epsilon};
    struct launch launch = {"rowwise:add_norm", n_rows, .threads = ROW_THREADS,
                            .shared_bytes = ROW_THREADS / WAVE * sizeof(float)};
    card_launch(&gpu->card, launch, &args);
}

size_t gpu_summary_bytes(int n_rows) {
    return (size_t)n_rows * (sizeof(struct logit_summary) + sizeof(int32_t));
}

void gpu_summarize(struct backend *backend, const float *logits, int n_rows, int n_vocab,
                   const int32_t *targets, int n_top, struct logit_summary *summaries) {
    struct gpu *gpu = gpu_of(backend);
    struct logit_summary *results = (struct logit_summary *)gpu->scratch;
    int32_t *device_targets = (int32_t *)(results + n_rows);
    card_upload(&gpu->card, device_targets, targets, (size_t)n_rows * sizeof *targets);
    struct summarize_args args = {logits, device_targets, results, row_stride(n_vocab), n_vocab, n_top};
    struct launch launch = {"summarize:summarize", n_rows, .threads = SUMMARY_THREADS,
                            .shared_bytes = SUMMARY_THREADS / WAVE * (sizeof(uint64_t) + sizeof(float))};
    card_launch(&gpu->card, launch, &args);
    card_download(&gpu->card, summaries, results, (size_t)n_rows * sizeof *results);
}
