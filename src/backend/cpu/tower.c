/* The vision tower's operations. Its heads are [head][tile of 64 patches], and a tile is its keys and values
 * as struct segment has them, and then its queries, which are scaled. Attention folds segments as in
 * attention.c, but every query sees all keys. */
#include <math.h>
#include <string.h>

#include "backend/cpu/context.h"

enum { BLOCK_QUERIES = 32 };
enum { KEYS, VALUES, QUERIES, N_KINDS };

_Static_assert((int)TOWER_TILE == (int)PAGE_TOKENS && TOWER_TILE % BLOCK_QUERIES == 0,
               "a tile serves as a page");

/* What the tasks of any of these operations need. */
struct job {
    struct cpu *cpu;
    const struct tower_layer *layer;
    const struct layer_norm *norm;
    struct patch_range range;
    const float *in, *vector;
    float *x, *out;
    int width;
    bool is_exact;
};

struct workspace {
    float scores[BLOCK_QUERIES * SEGMENT_KEYS];
    float values[2][BLOCK_QUERIES * MAX_TOWER_HEAD]; /* the total, and the next segment's */
    struct partial partials[2][BLOCK_QUERIES];
};

struct scratch_size cpu_tower_scratch(const struct workload *workload) {
    return (struct scratch_size){.per_thread = workload->max_tower_rows ? sizeof(struct workspace) : 0};
}

size_t cpu_tower_heads_bytes(const struct backend *backend, const struct tower_shape *shape, int n_patches) {
    (void)backend;
    return (size_t)ROUND_UP(n_patches, TOWER_TILE) * N_KINDS * (size_t)tower_width(shape) * sizeof(float);
}

void cpu_unpack_pixels(struct backend *backend, const uint8_t *pixels, int n_rows, void *out) {
    (void)backend;
    for (size_t i = 0; i < (size_t)n_rows * PATCH_VALUES; i++)
        ((float *)out)[i] = (float)(2 * pixels[i] - 255) / 256;
}

static void place_row(void *context, int row, int thread) {
    (void)thread;
    const struct job *job = context;
    struct between y = place_between(patch_y(job->range, job->range.first + row), job->range.grid_height);
    struct between x = place_between(patch_x(job->range, job->range.first + row), job->range.grid_width);
    for (int corner = 0; corner < 4; corner++) {
        int place = (corner / 2 ? y.upper : y.lower) * PLACES_SIDE + (corner % 2 ? x.upper : x.lower);
        float share = (corner / 2 ? y.share : 1 - y.share) * (corner % 2 ? x.share : 1 - x.share);
        job->cpu->kernels->floats->add_scaled(job->x + (size_t)row * job->width,
                                              job->vector + (size_t)place * job->width, share, job->width);
    }
}

void cpu_add_places(struct backend *backend, const float *table, struct patch_range range, int width,
                    float *x) {
    struct job job = {cpu_of(backend), .range = range, .vector = table, .x = x, .width = width};
    pool_run(backend->pool, place_row, &job, range.count);
}

static void norm_row(void *context, int row, int thread) {
    (void)thread;
    const struct job *job = context;
    const struct layer_norm *norm = job->norm;
    const struct float_kernels *floats = job->cpu->kernels->floats;
    size_t start = (size_t)row * norm->width;
    if (job->in) floats->add(job->x + start, job->in + start, norm->width);
    if (norm->delta_bias) floats->add(job->x + start, norm->delta_bias, norm->width);
    if (!job->out) return;
    float *out = job->out + start;
    floats->centre(job->x + start, norm->width, out);
    floats->norm(out, norm->weight, TOWER_EPSILON, norm->width, out);
    floats->add(out, norm->bias, norm->width);
}

void cpu_add_layer_norm(struct backend *backend, const struct layer_norm *norm, float *x, const void *delta,
                        int n_rows, void *out) {
    struct job job = {cpu_of(backend), .norm = norm, .in = delta, .x = x, .out = out};
    pool_run(backend->pool, norm_row, &job, n_rows);
}

static void gelu_row(void *context, int row, int thread) {
    (void)thread;
    const struct job *job = context;
    float *x = job->x + (size_t)row * job->width;
    job->cpu->kernels->floats->add(x, job->vector, job->width);
    job->cpu->kernels->floats->gelu(x, job->width, job->is_exact);
}

void cpu_gelu(struct backend *backend, void *rows, const float *bias, int n_rows, int width, bool is_exact) {
    struct job job = {cpu_of(backend), .vector = bias, .x = rows, .width = width, .is_exact = is_exact};
    pool_run(backend->pool, gelu_row, &job, n_rows);
}

static float *part_of(const struct tower_layer *layer, int n_patches, int head, int patch, int kind) {
    size_t tile = (size_t)head * (size_t)CEIL_DIV(n_patches, TOWER_TILE) + (size_t)(patch / TOWER_TILE);
    return (float *)layer->heads +
           (tile * N_KINDS + (size_t)kind) * TOWER_TILE * (size_t)layer->shape.head_size;
}

static void split_patch(const struct job *job, int head, int row) {
    const struct tower_layer *layer = job->layer;
    int size = layer->shape.head_size, width = tower_width(&layer->shape), patch = job->range.first + row;
    float rope[MAX_TOWER_HEAD], qkv[3][MAX_TOWER_HEAD];
    size_t half_bytes = (size_t)size / 2 * sizeof *rope;
    memcpy(rope, layer->rope + patch_y(job->range, patch) * size / 2, half_bytes);
    memcpy(rope + size / 2, layer->rope + patch_x(job->range, patch) * size / 2, half_bytes);
    for (int kind = 0; kind < 3; kind++) {
        int col = kind * width + head * size;
        for (int i = 0; i < size; i++)
            qkv[kind][i] = job->in[(size_t)row * 3 * width + col + i] + layer->bias[col + i];
        if (kind < 2) turn_head(rope, size, 0, qkv[kind]);
    }
    float *keys = part_of(layer, job->range.grid_height * job->range.grid_width, head, patch, KEYS);
    float *values = keys + TOWER_TILE * size, *queries = values + TOWER_TILE * size;
    float scale = 1 / sqrtf((float)size);
    for (int i = 0, token = patch % TOWER_TILE; i < size; i++) {
        queries[token * size + i] = qkv[0][i] * scale;
        keys[i * TOWER_TILE + token] = qkv[1][i];
        values[token * size + i] = qkv[2][i];
    }
}

static void split_tile(void *context, int index, int thread) {
    (void)thread;
    const struct job *job = context;
    int n_heads = job->layer->shape.n_heads, first = index / n_heads * TOWER_TILE;
    for (int row = first; row < MIN(first + TOWER_TILE, job->range.count); row++)
        split_patch(job, index % n_heads, row);
}

void cpu_split_heads(struct backend *backend, const struct tower_layer *layer, const void *in,
                     struct patch_range range) {
    struct job job = {cpu_of(backend), layer, .range = range, .in = in};
    pool_run(backend->pool, split_tile, &job, CEIL_DIV(range.count, TOWER_TILE) * layer->shape.n_heads);
}

static void attend_block(void *context, int index, int thread) {
    const struct job *job = context;
    const struct tower_layer *layer = job->layer;
    const struct float_kernels *floats = job->cpu->kernels->floats;
    struct workspace *space = thread_scratch(job->cpu, thread);
    int n_patches = job->range.count, n_blocks = CEIL_DIV(n_patches, BLOCK_QUERIES);
    int head = index / n_blocks, first = index % n_blocks * BLOCK_QUERIES, size = layer->shape.head_size;
    struct segment segment = {
        .queries = part_of(layer, n_patches, head, first, QUERIES) + first % TOWER_TILE * size,
        .n_rows = 1,
        .group = MIN(n_patches - first, BLOCK_QUERIES),
        .head_size = size,
        .scores = space->scores,
    };
    for (int key = 0; key < n_patches; key += SEGMENT_KEYS) {
        segment.n_keys = MIN(n_patches - key, SEGMENT_KEYS);
        segment.partials = space->partials[key > 0];
        segment.values = space->values[key > 0];
        for (int page = 0; page * TOWER_TILE < segment.n_keys; page++)
            segment.pages[page] = part_of(layer, n_patches, head, key + page * TOWER_TILE, KEYS);
        floats->attend(&segment);
        for (int i = 0; key > 0 && i < segment.group; i++)
            floats->fold(&space->partials[0][i], space->values[0] + i * size, &space->partials[1][i],
                         space->values[1] + i * size, size);
    }
    for (int i = 0; i < segment.group; i++) {
        float *out = job->out + (size_t)(first + i) * tower_width(&layer->shape) + head * size;
        for (int j = 0; j < size; j++) out[j] = space->values[0][i * size + j] / space->partials[0][i].sum;
    }
}

void cpu_tower_attention(struct backend *backend, const struct tower_layer *layer, int n_patches, void *out) {
    struct job job = {cpu_of(backend), layer, .range.count = n_patches, .out = out};
    pool_run(backend->pool, attend_block, &job, CEIL_DIV(n_patches, BLOCK_QUERIES) * layer->shape.n_heads);
}
