/* The vision tower's attention (see tower.h). */
#include "portable/tower/tower.h"

enum { ROW_RUNS = TOWER_HEAD / RUN, PART_RUNS = TOWER_PART / RUN, N_WAVES = TOWER_THREADS / WAVE };

DEVICE h16 *stage_of(int tile) { return (h16 *)shared_memory() + tile % TOWER_STAGES * TOWER_STAGE_VALUES; }

DEVICE void copy_rows(h16 *to, const h16 *part) {
    for (int i = thread_index(); i < PART_RUNS; i += TOWER_THREADS)
        copy_async(to + i / ROW_RUNS * TOWER_KEY_STRIDE + i % ROW_RUNS * RUN, part + i * RUN, true);
}

DEVICE void load_tile(const struct tower_attention_args *a, int tile) {
    const h16 *keys = tile_parts(a, tile) + TOWER_PART;
    h16 *values = stage_of(tile) + TOWER_TILE * TOWER_KEY_STRIDE;
    copy_rows(stage_of(tile), keys);
    for (int i = thread_index(); i < PART_RUNS; i += TOWER_THREADS)
        copy_async(values + i * RUN, keys + TOWER_PART + i * RUN, true);
    copy_commit();
}

/* By way of the shared memory that the keys will use. A block past the last tile repeats it. */
DEVICE void load_queries(const struct tower_attention_args *a, struct frag_a queries[HEAD_TILES]) {
    enum { BLOCK_TILES = N_WAVES * TILE / TOWER_TILE };
    h16 *rows = (h16 *)shared_memory();
    UNROLL for (int i = 0; i < BLOCK_TILES; i++) {
        copy_rows(rows + i * TOWER_TILE * TOWER_KEY_STRIDE,
                  tile_parts(a, min_int(block_x() * BLOCK_TILES + i, count_tiles(a) - 1)));
    }
    copy_commit();
    copy_wait(0);
    block_sync();
    UNROLL for (int d = 0; d < HEAD_TILES; d++) {
        queries[d] = load_a(rows + wave_index() * TILE * TOWER_KEY_STRIDE + d * TILE, TOWER_KEY_STRIDE);
    }
    block_sync();
}

DEVICE void take_tile(struct softmax *s, const struct frag_a queries[HEAD_TILES], const h16 *keys,
                      float scale) {
    const h16 *values = keys + TOWER_TILE * TOWER_KEY_STRIDE;
    struct acc scores[KEY_TILES];
    UNROLL for (int t = 0; t < KEY_TILES; t++) { scores[t] = acc_zero(); }
    UNROLL for (int i = 0; i < HEAD_TILES * KEY_TILES; i++) {
        int d = i / KEY_TILES, t = i % KEY_TILES;
        pace(i);
        acc_step(&scores[t], queries[d],
                 load_b(keys + t * TILE * TOWER_KEY_STRIDE + d * TILE, TOWER_KEY_STRIDE));
    }
    raise_maximum(s, scores, scale);
    UNROLL for (int t = 0; t < KEY_TILES; t++) {
        struct frag_a weights = weigh(s, scores[t], scale);
        UNROLL for (int d = 0; d < HEAD_TILES; d++) {
            pace(t * HEAD_TILES + d);
            acc_step(&s->values[d], weights, load_b_swizzled(values + d * TILE * PANEL, t * TILE));
        }
    }
}

/* tower_attention: softmax attention of 128 patches over all the patches of their image.
 * Grid:   x = 128 patches; y = head. A wave takes 16.
 * Reads:  what split_heads left, with the keys as rows.
 * Writes: out: h16 [patch][head][head_size].
 * Order:  see tower.h. */
KERNEL(tower_attention, TOWER_THREADS, WAVE_RDNA ? 1 : 2, tower_attention_args) {
    struct frag_a queries[HEAD_TILES];
    struct softmax s;
    load_queries(a, queries);
    start_softmax(&s);
    load_tile(a, 0);
    NO_UNROLL for (int tile = 0; tile < count_tiles(a); tile++) {
        copy_wait(0);
        block_sync();
        if (tile + 1 < count_tiles(a)) load_tile(a, tile + 1);
        take_tile(&s, queries, stage_of(tile), a->scale);
    }
    store_outputs(a, &s, (block_x() * N_WAVES + wave_index()) * TILE);
}
