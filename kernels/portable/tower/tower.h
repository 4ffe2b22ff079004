/* Attention among all the patches of an image, for a wave's 16 queries.
 *
 * Order: a score sums over the head in ascending steps of 16, in f32. Tiles of keys are taken in order, under
 * a running maximum. Weights are rounded to h16, and the values, and with them the sum of the weights, add up
 * over the keys in ascending steps of 16. An image is always taken whole, so nothing else can move a bit. */
#ifndef IDEM_KERNELS_PORTABLE_TOWER_TOWER_H
#define IDEM_KERNELS_PORTABLE_TOWER_TOWER_H

#include "args/tower.h"
#include "portable/values.h"

enum { HEAD_TILES = TOWER_HEAD / TILE, KEY_TILES = TOWER_TILE / TILE };

/* A row keeps its maximum until a score exceeds it by this much, so that it seldom shrinks its values. */
#define MAX_LAG 8.0f

struct softmax {
    float max[ACC_SLOTS]; /* in units of log 2 */
    struct acc values[HEAD_TILES];
};

DEVICE int count_tiles(const struct tower_attention_args *a) {
    return (a->n_patches + TOWER_TILE - 1) / TOWER_TILE;
}

/* The queries of a tile of this block's head; its keys and its values follow. */
DEVICE const h16 *tile_parts(const struct tower_attention_args *a, int tile) {
    return a->heads + ((size_t)block_y() * count_tiles(a) + tile) * 3 * TOWER_PART;
}

DEVICE void start_softmax(struct softmax *s) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) { s->max[slot] = -1e30f; }
    UNROLL for (int d = 0; d < HEAD_TILES; d++) { s->values[d] = acc_zero(); }
}

DEVICE void raise_maximum(struct softmax *s, const struct acc scores[KEY_TILES], float scale) {
    float max[ACC_SLOTS];
    bool is_needed = false;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        max[slot] = -INFINITY;
        UNROLL for (int i = 0; i < KEY_TILES * ACC_SIZE; i++) {
            if (acc_slot(i % ACC_SIZE) == slot)
                max[slot] = fmaxf(max[slot], scores[i / ACC_SIZE].v[i % ACC_SIZE]);
        }
        is_needed |= max[slot] * scale > s->max[slot] + MAX_LAG;
    }
    if (!wave_any(is_needed)) return;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        float raised = fmaxf(row_max(max[slot]) * scale, s->max[slot]);
        float factor = fast_exp2(s->max[slot] - raised);
        s->max[slot] = raised;
        UNROLL for (int i = 0; i < HEAD_TILES * ACC_SIZE; i++) {
            if (acc_slot(i % ACC_SIZE) == slot) s->values[i / ACC_SIZE].v[i % ACC_SIZE] *= factor;
        }
    }
}

DEVICE struct frag_a weigh(const struct softmax *s, struct acc scores, float scale) {
    UNROLL for (int e = 0; e < ACC_SIZE; e++) {
        scores.v[e] = fast_exp2(fmaf(scores.v[e], scale, -s->max[acc_slot(e)]));
    }
    return acc_to_a(scores);
}

DEVICE void store_outputs(const struct tower_attention_args *a, const struct softmax *s, int first_patch) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        float sum = 0;
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            if (acc_slot(e) == slot && acc_col(e) == TOWER_EXTRA % TILE)
                sum = s->values[TOWER_EXTRA / TILE].v[e];
        }
        float inverse = fast_rcp(row_sum(sum));
        int patch = first_patch + slot_row(slot);
        if (patch >= a->n_patches) continue;
        h16 *out = a->out + ((size_t)patch * a->n_heads + block_y()) * a->head_size;
        UNROLL for (int i = 0; i < HEAD_TILES * ACC_SIZE; i++) {
            int d = i / ACC_SIZE, e = i % ACC_SIZE, col = d * TILE + acc_col(e);
            if (acc_slot(e) == slot && col < a->head_size) out[col] = narrow(s->values[d].v[e] * inverse);
        }
    }
}

#endif
