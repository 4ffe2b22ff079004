/* The online softmax of a wave's 16 queries (see attention.h), shared by every attention kernel. */
#ifndef IDEM_KERNELS_PORTABLE_ATTENTION_SOFTMAX_H
#define IDEM_KERNELS_PORTABLE_ATTENTION_SOFTMAX_H

#include "args/attention.h"
#include "portable/attention/attention.h"

enum {
    MAX_HEAD_TILES = 256 / TILE,
    /* Tiles of a row that there are registers to load ahead of their use. */
    TILES_AHEAD = WAVE_RDNA ? 3 : MAX_HEAD_TILES
};

/* The queries and keys of one block. */
struct assignment {
    struct attention_item item;
    struct span_info span;
    int kv_head;
    int begin, end; /* keys */
};

DEVICE struct assignment find_assignment(const struct attention_args *a) {
    struct assignment job;
    job.item = a->items[block_x() / a->n_kv_heads];
    job.span = a->batch.spans[job.item.span];
    job.kv_head = block_x() % a->n_kv_heads;
    job.begin = 0;
    job.end = find_query(a, job.span, 0, job.item.first_query + job.item.n_queries - 1).position + 1;
    if (job.item.segment >= 0) {
        job.begin = job.item.segment * a->segment_keys;
        job.end = min_int(job.end, job.begin + a->segment_keys);
    }
    return job;
}

/* Row `row` of this wave's tile of queries, which may lie past the item's last. */
DEVICE struct query wave_query(const struct attention_args *a, struct assignment job, int row) {
    return find_query(a, job.span, job.kv_head, job.item.first_query + wave_index() * TILE + row);
}

/* A segment's running result for this lane's rows. Scores are in units of log 2. */
struct softmax {
    float max[ACC_SLOTS]; /* within MAX_LAG of the largest score so far */
    float sum[ACC_SLOTS]; /* over this lane's own columns */
    struct acc values[MAX_HEAD_TILES];
};

DEVICE void start_segment(struct softmax *s, int size) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        s->max[slot] = NO_SCORE;
        s->sum[slot] = 0;
    }
    UNROLL for (int d = 0; d < size / TILE; d++) { s->values[d] = acc_zero(); }
}

/* A row keeps its maximum until a score exceeds it by this much, so that it seldom has to shrink its values.
 * Weights then reach 256, which loses nothing. */
#define MAX_LAG 8.0f

/* For the tile of keys that starts at `key`. */
DEVICE void hide_first_key(const struct attention_args *a, struct acc *scores, int key) {
    if (key >= a->first_key) return;
    UNROLL for (int e = 0; e < ACC_SIZE; e++) {
        if (acc_col(e) == 0) scores->v[e] = -INFINITY;
    }
}

struct shrink {
    float factor[ACC_SLOTS];
};

/* Turns the scores of a tile of keys, the first at position `key`, into weights, and adds them to the sums.
 * Pass the result to shrink_values before adding this tile's weighted values. */
DEVICE struct shrink weigh_scores(struct softmax *s, struct acc *scores, int n_tiles, int key,
                                  const int positions[ACC_SLOTS], float scale) {
    if (key + n_tiles * TILE - 1 > positions[0]) {
        UNROLL for (int t = 0; t < n_tiles; t++) {
            UNROLL for (int e = 0; e < ACC_SIZE; e++) {
                if (t * TILE + acc_col(e) > positions[acc_slot(e)] - key) scores[t].v[e] = -INFINITY;
            }
        }
    }
    struct shrink shrink;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        float max = -INFINITY;
        UNROLL for (int i = 0; i < n_tiles * ACC_SIZE; i++) {
            if (acc_slot(i % ACC_SIZE) == slot) max = fmaxf(max, scores[i / ACC_SIZE].v[i % ACC_SIZE]);
        }
        max = row_max(max) * scale;
        if (max <= s->max[slot] + MAX_LAG) max = s->max[slot];
        shrink.factor[slot] = fast_exp2(s->max[slot] - max);
        s->max[slot] = max;
        s->sum[slot] *= shrink.factor[slot];
    }
    UNROLL for (int t = 0; t < n_tiles; t++) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            scores[t].v[e] = fast_exp2(fmaf(scores[t].v[e], scale, -s->max[acc_slot(e)]));
            s->sum[acc_slot(e)] += scores[t].v[e];
        }
    }
    return shrink;
}

DEVICE void shrink_values(struct softmax *s, struct shrink shrink, int size) {
    bool needed = false;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) { needed |= shrink.factor[slot] != 1; }
    if (!wave_any(needed)) return;
    UNROLL for (int d = 0; d < size / TILE; d++) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) { s->values[d].v[e] *= shrink.factor[acc_slot(e)]; }
    }
}

/* Folds the partial result of the earlier segments into this one's. */
DEVICE void fold_earlier(struct softmax *s, int slot, const float *partial, int size) {
    float earlier_max = partial[size], earlier_sum = partial[size + 1];
    struct acc earlier[MAX_HEAD_TILES];
    UNROLL for (int d = 0; d < min_int(size / TILE, TILES_AHEAD); d++) {
        earlier[d] = load_columns(partial + d * TILE);
    }
    struct fold_weights weights = weigh_fold(earlier_max, s->max[slot]);
    s->max[slot] = weights.max;
    s->sum[slot] = fold(weights, earlier_sum, s->sum[slot]);
    UNROLL for (int d = 0; d < size / TILE; d++) {
        if (d + TILES_AHEAD < size / TILE)
            earlier[d + TILES_AHEAD] = load_columns(partial + (d + TILES_AHEAD) * TILE);
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            if (acc_slot(e) == slot) s->values[d].v[e] = fold(weights, earlier[d].v[e], s->values[d].v[e]);
        }
        settle(&s->values[d]);
    }
}

DEVICE void store_partial(const struct softmax *s, int slot, float *partial, int size) {
    UNROLL for (int d = 0; d < size / TILE; d++) { store_columns(partial + d * TILE, s->values[d], slot); }
    partial[size] = s->max[slot];
    partial[size + 1] = s->sum[slot];
}

/* Without a gate, the loads that would fetch it read the query, so that none waits behind a branch. */
DEVICE void store_result(const struct attention_args *a, struct softmax *s, int slot, struct query query,
                         int first_col, int size) {
    h16 *to = query_output(a, query) + first_col;
    const h16 *gate = a->gated ? query_gate(a, query) + first_col : to;
    struct acc gates[MAX_HEAD_TILES];
    UNROLL for (int d = 0; d < min_int(size / TILE, TILES_AHEAD); d++) {
        load_slot(&gates[d], gate + d * TILE, slot);
    }
    UNROLL for (int d = 0; d < size / TILE; d++) {
        if (d + TILES_AHEAD < size / TILE)
            load_slot(&gates[d + TILES_AHEAD], gate + (d + TILES_AHEAD) * TILE, slot);
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            if (acc_slot(e) == slot)
                s->values[d].v[e] = finish_value(s->values[d].v[e], s->sum[slot], a->gated, gates[d].v[e]);
        }
        store_slot(to + d * TILE, s->values[d], slot, true);
    }
    UNROLL for (int col = 0; col + FP8_BLOCK <= size; col += FP8_BLOCK) {
        store_fp8_slot(a->twin, query.row, query.head * a->head_size + first_col + col,
                       s->values + col / TILE, slot);
    }
}

/* Stores one of this lane's queries, if it exists: its output if that is finished, and otherwise its partial
 * result. */
DEVICE void store_query(const struct attention_args *a, struct assignment job, struct softmax *s, int slot,
                        bool finishes, int size) {
    int number = wave_index() * TILE + slot_row(slot);
    if (number >= job.item.n_queries) return;
    if (finishes)
        store_result(a, s, slot, wave_query(a, job, slot_row(slot)), 0, size);
    else
        store_partial(s, slot, partial_result(a, job.item.first_partial + number, job.kv_head), size);
}

/* Ends the segment that starts at key `first`: folds the earlier segments in, and stores the partial result,
 * or after the last segment the outputs. It finds the assignment again, to keep that out of registers
 * meanwhile. */
DEVICE void end_segment(const struct attention_args *a, struct softmax *s, int first, int size) {
    struct assignment job = find_assignment(a);
    bool finishes = job.item.segment < 0 && first + a->segment_keys >= job.end;
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        int number = wave_index() * TILE + slot_row(slot);
        float *partial = partial_result(a, job.item.first_partial + number, job.kv_head);
        s->sum[slot] = row_sum(s->sum[slot]);
        if (first > job.begin && number < job.item.n_queries) fold_earlier(s, slot, partial, size);
        wave_sync(); /* a row's lanes all read its maximum and sum before any of them writes */
        store_query(a, job, s, slot, finishes, size);
    }
}

#endif
