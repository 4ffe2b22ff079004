/* The vision tower's attention on wgmma.
 *
 * With heads this small, the exponentials take nearly as long as the products. So four warpgroups take turns
 * as they come: each weighs its scores while the matrix cores work for the others. That leaves no registers
 * for a producer wave, so thread 0 also loads, into a stage that was released a little earlier.
 *
 * Barriers: a stage's `full` completes when its bytes have landed, and its `empty` when every wave has
 * released it. */
#include "hopper/wgmma.h"
#include "portable/tower/tower.h"

enum {
    PART_BYTES = TOWER_PART * 2,
    N_STAGES = HOPPER_TOWER_STAGES,
    N_THREADS = HOPPER_TOWER_GROUPS * GROUP_THREADS,
    N_WAVES = N_THREADS / WAVE,
    SLACK = 3 /* tiles by which thread 0 may lead the other waves before it waits for them */
};

/* Shared memory holds the stages, then the queries, and then the barriers. */
DEVICE uint32_t keys_address(int tile) { return aligned_shared() + tile % N_STAGES * 2 * PART_BYTES; }
DEVICE uint32_t queries_address(int group) { return aligned_shared() + (2 * N_STAGES + group) * PART_BYTES; }
DEVICE uint32_t queries_barrier(void) { return queries_address(HOPPER_TOWER_GROUPS); }
DEVICE uint32_t full_barrier(int tile) { return queries_barrier() + 8 + tile % N_STAGES * 16; }
DEVICE uint32_t empty_barrier(int tile) { return full_barrier(tile) + 8; }

DEVICE void load_tile(const struct tower_attention_args *a, int tile) {
    if (tile >= count_tiles(a)) return;
    barrier_wait(empty_barrier(tile), (tile / N_STAGES & 1) ^ 1);
    barrier_expect(full_barrier(tile), 2 * PART_BYTES);
    load_bytes(keys_address(tile), tile_parts(a, tile) + TOWER_PART, 2 * PART_BYTES, full_barrier(tile));
}

/* A warpgroup past the last tile repeats it. */
DEVICE void start_loads(const struct tower_attention_args *a) {
    barrier_expect(queries_barrier(), HOPPER_TOWER_GROUPS * PART_BYTES);
    for (int group = 0; group < HOPPER_TOWER_GROUPS; group++) {
        int tile = min_int(block_x() * HOPPER_TOWER_GROUPS + group, count_tiles(a) - 1);
        load_bytes(queries_address(group), tile_parts(a, tile), PART_BYTES, queries_barrier());
    }
    for (int tile = 0; tile < N_STAGES - SLACK; tile++) load_tile(a, tile);
}

DEVICE void score(struct acc scores[KEY_TILES], const struct frag_a queries[HEAD_TILES], int tile) {
    uint64_t keys = transposed_descriptor(keys_address(tile), PART_BYTES);
    barrier_wait(full_barrier(tile), tile / N_STAGES & 1);
    wgmma_begin();
    UNROLL for (int d = 0; d < HEAD_TILES; d++) {
        wgmma_held_step_transposed(scores, queries[d], keys + 128 * d, d > 0);
    }
    wgmma_commit();
    WGMMA_WAIT(0);
    pin_sums(scores, KEY_TILES);
}

DEVICE void add_values(struct softmax *s, const struct frag_a weights[KEY_TILES], int tile) {
    uint64_t values = tile_descriptor(keys_address(tile) + PART_BYTES);
    pin_sums(s->values, HEAD_TILES);
    wgmma_begin();
    UNROLL for (int t = 0; t < KEY_TILES; t++) {
        wgmma_held_rows_step(s->values, TOWER_HEAD, weights[t], values + 2 * t);
    }
    wgmma_commit();
    WGMMA_WAIT(0);
    pin_sums(s->values, HEAD_TILES);
    if (lane_index() == 0) barrier_arrive(empty_barrier(tile), 0);
}

DEVICE void attend(const struct tower_attention_args *a, struct softmax *s) {
    struct frag_a queries[HEAD_TILES];
    const h16 *rows = (const h16 *)shared_pointer(queries_address(0)) + wave_index() * TILE * TOWER_HEAD;
    barrier_wait(queries_barrier(), 0);
    UNROLL for (int d = 0; d < HEAD_TILES; d++) { queries[d] = load_a(rows + d * TILE, TOWER_HEAD); }
    NO_UNROLL for (int tile = 0; tile < count_tiles(a); tile++) {
        struct acc scores[KEY_TILES];
        struct frag_a weights[KEY_TILES];
        if (thread_index() == 0) load_tile(a, tile + N_STAGES - SLACK);
        wave_sync();
        score(scores, queries, tile);
        raise_maximum(s, scores, a->scale);
        UNROLL for (int t = 0; t < KEY_TILES; t++) { weights[t] = weigh(s, scores[t], a->scale); }
        add_values(s, weights, tile);
    }
}

/* hopper_tower_attention: as tower_attention of portable/tower/tower_attention.c.
 * Grid:   x = 256 patches; y = head.
 * Reads:  what split_heads left, with the keys as panels. */
EARLY_KERNEL(hopper_tower_attention, N_THREADS, 1, tower_attention_args) {
    if (thread_index() < N_STAGES) {
        barrier_init(full_barrier(thread_index()), 1);
        barrier_init(empty_barrier(thread_index()), N_WAVES);
    }
    if (thread_index() == 0) barrier_init(queries_barrier(), 1);
    publish_barriers(1);
    await_earlier_kernels();
    if (thread_index() == 0) start_loads(a);
    struct softmax s;
    start_softmax(&s);
    attend(a, &s);
    store_outputs(a, &s, (block_x() * N_WAVES + wave_index()) * TILE);
}
