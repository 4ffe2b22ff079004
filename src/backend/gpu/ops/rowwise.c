/* The norm, and gathering rows. */
#include "backend/gpu/internal.h"

void gpu_add_norm(struct backend *backend, float *x, const void *delta, const float *weight, float epsilon,
                  int n_rows, int width, void *out) {
    struct gpu *gpu = gpu_of(backend);
    struct norm_args args = {x, delta, weight, out, gpu->saturated, width, epsilon};
    struct launch launch = {KERNEL_add_norm, n_rows, .threads = ROW_THREADS,
                            .shared_bytes = ROW_THREADS / WAVE * sizeof(float)};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

void gpu_gather_rows(struct backend *backend, const void *from, const int32_t *rows, int n_rows, int width,
                     void *to) {
    struct gather_rows_args args = {from, rows, to, row_stride(width)};
    card_launch(&gpu_of(backend)->card, (struct launch){KERNEL_gather_rows, n_rows, .threads = ROW_THREADS},
                &args, sizeof args);
}
