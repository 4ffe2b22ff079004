/* The arguments of the vision tower's kernels, and where a patch lies in its image. */
#ifndef IDEM_KERNELS_ARGS_TOWER_H
#define IDEM_KERNELS_ARGS_TOWER_H

#include "args/batch.h"

enum {
    PATCH_SIDE = 16, /* pixels */
    PATCH_VALUES = 3 * PATCH_SIDE * PATCH_SIDE,
    PLACES_SIDE = 48, /* of the learned table of places */
    MAX_TOWER_HEAD = 72,
    TOWER_TILE = 64 /* patches */
};

#define TOWER_EPSILON 1e-6f

/* Some of an image's patches. They are numbered by groups of 2 x 2, and then within a group, both in raster
 * order. */
struct patch_range {
    int32_t grid_height, grid_width; /* both even */
    int32_t first, count;
};

ANYWHERE int patch_y(struct patch_range range, int patch) {
    return patch / (2 * range.grid_width) * 2 + patch / 2 % 2;
}
ANYWHERE int patch_x(struct patch_range range, int patch) {
    return patch % (2 * range.grid_width) / 4 * 2 + patch % 2;
}

/* The two entries of the table of places between which a patch lies, along one side. */
struct between {
    int lower, upper;
    float share; /* of the upper */
};

ANYWHERE struct between place_between(int coordinate, int side) {
    int scaled = (PLACES_SIDE - 1) * coordinate, lower = scaled / (side - 1);
    struct between result = {lower, lower + 1 < PLACES_SIDE ? lower + 1 : lower,
                             (float)(scaled % (side - 1)) / (float)(side - 1)};
    return result;
}

/* On a GPU, the heads of an image are [head][tile][q, k, v][TOWER_PART]. A head is padded with zeros, but for
 * its value number TOWER_EXTRA, through which the matrix steps mask and sum: there a query has 1, a key 0 and
 * a value 1, and the keys that fill the last tile have TOWER_MASKED. */
enum {
    TOWER_HEAD = 80,
    TOWER_EXTRA = MAX_TOWER_HEAD,
    TOWER_MASKED = -32768,
    TOWER_PART = TOWER_TILE * TOWER_HEAD,
    TOWER_THREADS = 256,
    TOWER_STAGES = 2,
    TOWER_KEY_STRIDE = TOWER_HEAD + 8,
    TOWER_STAGE_VALUES = TOWER_TILE * TOWER_KEY_STRIDE + TOWER_PART,
    /* Hopper's kernel: a tile of queries for each warpgroup, the stages of keys and values, barriers. */
    HOPPER_TOWER_GROUPS = 4,
    HOPPER_TOWER_STAGES = 8,
    HOPPER_TOWER_SHARED_BYTES = (HOPPER_TOWER_GROUPS + 2 * HOPPER_TOWER_STAGES) * TOWER_PART * 2 + 256 + 1024
};

struct pixels_args {
    const uint8_t *pixels;
    h16 *out;
    int64_t n_values;
};

struct places_args {
    const float *table;
    float *x;
    struct patch_range range;
    int64_t width;
};

struct layer_norm_args {
    float *x;
    const h16 *delta;
    const float *delta_bias, *weight, *bias;
    h16 *out;
    uint8_t *saturated;
    int32_t n_rows, width;
};

struct gelu_args {
    h16 *rows;
    const float *bias;
    uint8_t *saturated;
    int32_t width, is_exact;
};

struct tower_heads_args {
    const h16 *in;
    const float *bias, *rope;
    h16 *heads;
    uint8_t *saturated;
    struct patch_range range;
    int32_t n_heads, head_size;
    /* A part is [patch][TOWER_HEAD]. But the values, and with this the keys, are a panel [TOWER_HEAD][patch].
     */
    int32_t turns_keys;
    int32_t padding;
};

struct tower_attention_args {
    const h16 *heads;
    h16 *out;
    int32_t n_patches, n_heads, head_size;
    float scale; /* log2(e) / sqrt(head size) */
};

#endif
