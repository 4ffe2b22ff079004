/* The serial part of Gated DeltaNet (see gdn.h). */
#include "portable/gdn/gdn.h"

#if WAVE_RDNA
typedef struct rdna_scan_shared scan_shared;
enum { N_STAGES = 1 };
#else
typedef struct gdn_scan_shared scan_shared;
enum { N_STAGES = 2 };
#endif

enum { V_STRIDE = GDN_SCAN_COLS + SHARED_PAD, MIX_STRIDE = 2 * GDN_TRIANGLE * TILE + SHARED_PAD };

/* Where tile (row, col), col <= row, of T or P starts in a row of a stage's tiles. */
DEVICE int mix_tile(int matrix, int row, int col) {
    return (matrix * GDN_TRIANGLE + row * (row + 1) / 2 + col) * TILE;
}

/* Starts copying a chunk. Each wave takes a column of tiles of T and P, and its own columns of v. */
DEVICE void load_chunk(const struct gdn_args *a, struct scan s, scan_shared *shared, int chunk) {
    struct gdn_scan_stage *stage = &shared->stages[chunk & (N_STAGES - 1)];
    load_head(stage->q[0], gdn_head(a, chunk, s.key_head));
    load_head(stage->k[0], gdn_head(a, chunk, a->n_key_heads + s.key_head));
    const struct gdn_mix *mix = &a->mix[(size_t)chunk * a->n_value_heads + s.head];
    const h16 *v = gdn_head(a, chunk, 2 * a->n_key_heads + s.head) + s.first_col * PANEL;
    int row = lane_index() / 2, col = wave_index() * TILE + lane_index() % 2 * RUN,
        place = panel_place(row, col);
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        copy_async(&shared->v[t * TILE + row][col], v + place + t * TILE * PANEL, true);
        UNROLL for (int m = 0; m < 2; m++) {
            if (wave_index() <= t)
                copy_async(&stage->tiles[row][mix_tile(m, t, 0) + col],
                           &mix->matrices[m][place + t * TILE * PANEL], true);
        }
    }
    if (thread_index() < (int)(sizeof mix->decays / sizeof(struct words4)))
        copy_async((struct words4 *)&stage->decays + thread_index(),
                   (const struct words4 *)&mix->decays + thread_index(), true);
    copy_commit();
}

DEVICE struct acc load_v(const scan_shared *shared, int t) {
    return load_acc_transposed(&shared->v[t * TILE][wave_index() * TILE], V_STRIDE);
}

/* Where this wave's outputs for a position go, or NULL if the position is not one of the span's rows. */
DEVICE h16 *scan_output(const struct gdn_args *a, struct scan s, int position) {
    size_t row = (size_t)(s.span.first_row + position - s.span.position);
    if (position < s.span.position || position >= s.end) return NULL;
    return a->out + (row * a->n_value_heads + s.head) * GDN_HEAD_SIZE + s.first_col + wave_index() * TILE;
}

/* Turns o from q S into e^G q S + P u, as [position][value]. */
DEVICE void finish_outputs(const struct gdn_scan_stage *stage, const struct acc u[CHUNK_TILES],
                           struct acc o[CHUNK_TILES]) {
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) o[t].v[e] *=
            stage->decays.from_start[t * TILE + acc_row(e)];
    }
    UNROLL for (int j = 0; j < CHUNK_TILES; j++) {
        struct frag_b updates = acc_to_b(u[j]);
        UNROLL for (int t = j; t < CHUNK_TILES; t++) {
            triangle_step(&o[t], load_a(&stage->tiles[0][mix_tile(MATRIX_P, t, j)], MIX_STRIDE), updates,
                          t == j);
        }
    }
}

DEVICE void advance_state(const struct gdn_scan_stage *stage, const struct acc u[CHUNK_TILES],
                          struct acc state[DIM_TILES]) {
    decay_state(state, &stage->decays);
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        struct frag_a updates = acc_to_a(scale_columns(u[t], stage->decays.to_end + t * TILE));
        UNROLL for (int d = 0; d < DIM_TILES; d++) {
            acc_step(&state[d], updates, load_b_transposed(&stage->k[t * TILE][d * TILE], HEAD_STRIDE));
        }
    }
}

/* gdn_scan: walks a span's chunks in order, computing u, o and the next S.
 * Grid:   x = 2 * value head + half of its columns; y = span, which may have no rows.
 * Reads:  q, k and v from gdn_conv; T, P and the decays from gdn_solve; S from the slot, or zero in a
 *         sequence's first chunk.
 * Writes: o, not yet normed, for the span's own rows. The slot: S if the span completes a chunk, and the rest
 *         as keep_rows does.
 * Order:  f32 sums, K ascending in steps of 16. S and u are rounded to h16 as operands. */
KERNEL(gdn_scan, GDN_THREADS, 2, gdn_args) {
    scan_shared *shared = (scan_shared *)shared_memory();
    struct scan s = find_scan(a);
    if (s.span.n_rows == 0) return;
    struct acc state[DIM_TILES];
    load_chunk(a, s, shared, s.first_chunk);
    keep_rows(a, s, thread_index());
    load_state(a, state, s);
    for (int position = s.start, chunk = s.first_chunk; position < s.end; position += GDN_CHUNK, chunk++) {
        const struct gdn_scan_stage *stage = &shared->stages[chunk & (N_STAGES - 1)];
        copy_wait(0);
        block_sync();
        struct acc v[CHUNK_TILES], recalled[CHUNK_TILES], o[CHUNK_TILES], u[CHUNK_TILES];
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            if (N_STAGES > 1) v[t] = load_v(shared, t); /* before the next chunk's replaces it */
            recalled[t] = o[t] = u[t] = acc_zero();
        }
        wave_sync();
        if (N_STAGES > 1 && position + GDN_CHUNK < s.end) load_chunk(a, s, shared, chunk + 1);
        UNROLL for (int d = 0; d < DIM_TILES; d++) {
            struct frag_a as_a = acc_to_a(state[d]);
            struct frag_b as_b = acc_to_b(state[d]);
            UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
                acc_step(&recalled[t], as_a, load_b(&stage->k[t * TILE][d * TILE], HEAD_STRIDE));
                acc_step(&o[t], load_a(&stage->q[t * TILE][d * TILE], HEAD_STRIDE), as_b);
            }
        }
        UNROLL for (int j = 0; j < CHUNK_TILES; j++) {
            if (N_STAGES == 1) v[j] = load_v(shared, j);
            struct frag_a rest = delta_residual(v[j], recalled[j], &stage->decays, j);
            UNROLL for (int t = j; t < CHUNK_TILES; t++) {
                triangle_step(&u[t], rest, load_b(&stage->tiles[0][mix_tile(MATRIX_T, t, j)], MIX_STRIDE),
                              t == j);
            }
        }
        finish_outputs(stage, u, o);
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
                h16 *to = scan_output(a, s, position + t * TILE + slot_row(slot));
                if (to) store_slot(to, o[t], slot, false);
            }
        }
        if (position + GDN_CHUNK <= s.end) advance_state(stage, u, state);
        if (N_STAGES > 1 || position + GDN_CHUNK >= s.end) continue;
        block_sync();
        load_chunk(a, s, shared, chunk + 1);
    }
    if (s.start + GDN_CHUNK <= s.end) move_state(state, s.state, true);
}
