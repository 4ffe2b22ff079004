/* Launching the vision tower's kernels (kernels/portable/tower/). */
#include <math.h>

#include "backend/gpu/internal.h"

_Static_assert((size_t)TOWER_STAGES *TOWER_STAGE_VALUES * sizeof(h16) <= RDNA_SHARED_BYTES,
               "the kernel must fit every card");

size_t gpu_tower_heads_bytes(const struct backend *backend, const struct tower_shape *shape, int n_patches) {
    (void)backend;
    return (size_t)shape->n_heads * (size_t)CEIL_DIV(n_patches, TOWER_TILE) * 3 * TOWER_PART * sizeof(h16);
}

static void launch_rows(struct backend *backend, enum kernel kernel, int n_blocks, const void *args,
                        size_t n_bytes) {
    card_launch(&gpu_of(backend)->card, (struct launch){kernel, n_blocks, .threads = TOWER_THREADS}, args,
                n_bytes);
}

void gpu_unpack_pixels(struct backend *backend, const uint8_t *pixels, int n_rows, void *out) {
    struct pixels_args args = {pixels, out, (int64_t)n_rows * PATCH_VALUES};
    launch_rows(backend, KERNEL_unpack_pixels, (int)CEIL_DIV(args.n_values, 8 * TOWER_THREADS), &args,
                sizeof args);
}

void gpu_add_places(struct backend *backend, const float *table, struct patch_range range, int width,
                    float *x) {
    struct places_args args = {table, x, range, width};
    launch_rows(backend, KERNEL_add_places, range.count, &args, sizeof args);
}

void gpu_add_layer_norm(struct backend *backend, const struct layer_norm *norm, float *x, const void *delta,
                        int n_rows, void *out) {
    struct layer_norm_args args = {x,          delta, norm->delta_bias,           norm->weight,
                                   norm->bias, out,   gpu_of(backend)->saturated, n_rows,
                                   norm->width};
    launch_rows(backend, KERNEL_add_layer_norm, CEIL_DIV(n_rows, TOWER_THREADS / WAVE), &args, sizeof args);
}

void gpu_gelu(struct backend *backend, void *rows, const float *bias, int n_rows, int width, bool is_exact) {
    struct gelu_args args = {rows, bias, gpu_of(backend)->saturated, width, is_exact};
    launch_rows(backend, KERNEL_gelu, n_rows, &args, sizeof args);
}

void gpu_split_heads(struct backend *backend, const struct tower_layer *layer, const void *in,
                     struct patch_range range) {
    struct gpu *gpu = gpu_of(backend);
    struct tower_heads_args args = {
        .in = in,
        .bias = layer->bias,
        .rope = layer->rope,
        .heads = layer->heads,
        .saturated = gpu->saturated,
        .range = range,
        .n_heads = layer->shape.n_heads,
        .head_size = layer->shape.head_size,
        .turns_keys = gpu->set.turns_tower_keys,
    };
    struct launch launch = {KERNEL_split_heads, CEIL_DIV(range.count, TOWER_TILE), args.n_heads,
                            TOWER_THREADS, .shared_bytes = 3 * TOWER_PART * sizeof(h16)};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

void gpu_tower_attention(struct backend *backend, const struct tower_layer *layer, int n_patches, void *out) {
    struct gpu *gpu = gpu_of(backend);
    const struct tower_shape *shape = &layer->shape;
    struct tower_attention_args args = {layer->heads,     out,
                                        n_patches,        shape->n_heads,
                                        shape->head_size, (float)(M_LOG2E / sqrt(shape->head_size))};
    struct launch launch = gpu->set.tower_attention;
    launch.grid_x = CEIL_DIV(n_patches, launch.threads / WAVE * TILE);
    launch.grid_y = shape->n_heads;
    card_launch(&gpu->card, launch, &args, sizeof args);
}
