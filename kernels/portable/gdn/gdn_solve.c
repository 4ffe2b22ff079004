/* The part of Gated DeltaNet's chunks that needs no state (see gdn.h and solve.h). */
#define WAVE_RECOMPUTES
#include "portable/gdn/solve.h"

/* The n-th value head that reads a key head. */
DEVICE int value_head(const struct gdn_args *a, int key_head, int n) {
    return a->tiled ? n * a->n_key_heads + key_head : key_head * (a->n_value_heads / a->n_key_heads) + n;
}

/* From one of those to the next. */
DEVICE int head_step(const struct gdn_args *a) { return a->tiled ? a->n_key_heads : 1; }

DEVICE void solve_heads(const struct gdn_args *a, struct gdn_solve_shared *s, int wave, int first_mix) {
    struct acc qk[CHUNK_TILES], kk[CHUNK_TILES];
    UNROLL for (int j = 0; j < CHUNK_TILES; j++) qk[j] = kk[j] = acc_zero();
    UNROLL for (int d = 0; d < GDN_HEAD_SIZE; d += TILE) {
        struct frag_a q = load_a(&s->qk[0][wave * TILE][d], HEAD_STRIDE),
                      k = load_a(&s->qk[1][wave * TILE][d], HEAD_STRIDE);
        UNROLL for (int j = 0; j < CHUNK_TILES; j++) {
            if (j > wave) break;
            struct frag_b keys = load_b(&s->qk[1][j * TILE][d], HEAD_STRIDE);
            acc_step(&qk[j], q, keys);
            acc_step(&kk[j], k, keys);
        }
    }
    NO_UNROLL for (int n = 0; n < a->heads_a_block; n++) {
        struct gdn_mix *mix = &a->mix[first_mix + n * head_step(a)];
        wave = afresh(wave);
        block_sync(); /* the work area held q and k, or the last head's tiles */
        UNROLL for (int col = 0; col < CHUNK_TILES; col++) {
            decay_tile(&s->work, wave, col, &s->gates[n], kk[col], qk[col], mix->matrices[MATRIX_P]);
        }
        invert_diagonal(&s->work, wave);
        block_sync();
        wave = afresh(wave);
        solve_row(&s->work, wave, s->gates[n].beta, mix->matrices[MATRIX_T]);
    }
}

/* gdn_solve: T, P and the decays of every chunk.
 * Grid:   x = some value heads of one key head; y = chunk. A wave takes one row of tiles.
 * Reads:  q and k from gdn_conv; b and a from `in`, or from the slot before the span's start.
 * Writes: mix.
 * Order:  q k' and k k' in f32, K ascending in steps of 16; then sum_gates, invert_diagonal and solve_row. */
KERNEL(gdn_solve, GDN_THREADS, 4, gdn_args) {
    struct gdn_solve_shared *s = (struct gdn_solve_shared *)shared_memory();
    int key_head = block_x() % a->n_key_heads, first = block_x() / a->n_key_heads * a->heads_a_block;
    /* Wave w of every block runs on the same scheduler, so the longer rows move from block to block. */
    int wave = uniform((wave_index() + block_x() + block_y()) % CHUNK_TILES);
    struct chunk_info chunk = a->chunks[a->first_chunk + block_y()];
    int first_head = value_head(a, key_head, first), first_mix = block_y() * a->n_value_heads + first_head;
    load_head(s->qk[0][0], gdn_head(a, block_y(), key_head));
    load_head(s->qk[1][0], gdn_head(a, block_y(), a->n_key_heads + key_head));
    copy_commit();
    /* Meanwhile wave n sums the gates of head n. Spare waves repeat the last, so that no load is behind a
     * branch. */
    int own = min_int(wave, a->heads_a_block - 1) * head_step(a);
    int n_valid = chunk.span.position + chunk.span.n_rows - chunk.position;
    sum_gates(load_gates(a, chunk, first_head + own), n_valid, &s->gates[wave]);
    if (wave < a->heads_a_block) store_decays(&a->mix[first_mix + own].decays, s->gates[wave].sum);
    copy_wait(0);
    block_sync();
    solve_heads(a, s, wave, first_mix);
}
