/* The serial part of Gated DeltaNet on wgmma (see portable/gdn.h). Block (value head and half of its columns,
 * span): one warpgroup, whose state and results are always the operand in registers. All tiles are
 * [value][position]. */
#include "hopper/wgmma.h"
#include "portable/gdn.h"

enum {
    N_STAGES = HOPPER_SCAN_STAGES,
    PANEL_BYTES = PANEL * PANEL * 2,
    OUT_STRIDE = GDN_SCAN_COLS + SHARED_PAD
};

/* One thread starts all of a chunk's copies. */
DEVICE void load_chunk(const struct gdn_args *a, struct scan s, int chunk, struct hopper_scan_stage *stage,
                       uint32_t full) {
    barrier_expect(full, sizeof stage->q + sizeof stage->k + sizeof stage->v + sizeof stage->mix);
    load_bytes(shared_address(stage->k), gdn_head(a, chunk, a->n_key_heads + s.key_head), sizeof stage->k,
               full);
    load_bytes(shared_address(stage->q), gdn_head(a, chunk, s.key_head), sizeof stage->q, full);
    load_bytes(shared_address(stage->v),
               gdn_head(a, chunk, 2 * a->n_key_heads + s.head) + s.first_col * PANEL, sizeof stage->v, full);
    load_bytes(shared_address(&stage->mix), &a->mix[(size_t)chunk * a->n_value_heads + s.head],
               sizeof stage->mix, full);
}

/* Step k of x m', where m has 64 rows in panels. A wgmma waits for the last one into the same sums, so the
 * steps of independent products take turns. */
DEVICE void issue_step(struct acc d[CHUNK_TILES], const struct frag_a *x, const h16 *m, int k, bool adds) {
    wgmma_held_step(d, x[k], tile_descriptor(shared_address(m)) + k / 4 * (PANEL_BYTES >> 4) + k % 4 * 2,
                    adds);
}

/* The row and column in a tile that this lane names to a transposing ldmatrix or stmatrix. */
DEVICE int named_row(void) { return (lane_index() & 7) + (lane_index() & 16) / 2; }
DEVICE int named_col(void) { return wave_index() * TILE + (lane_index() & 8); }

DEVICE void transpose_outputs(const struct acc o[CHUNK_TILES], h16 *rows) {
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        struct frag_a packed = acc_to_a(o[t]);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         shared_address(rows + (t * TILE + named_row()) * OUT_STRIDE + named_col())),
                     FRAGMENT(packed)
                     : "memory");
    }
}

/* After the stages come two chunks of outputs as rows, used in turn, and then the stages' barriers. */
DEVICE struct hopper_scan_stage *stage_at(int slot) {
    return (struct hopper_scan_stage *)shared_pointer(aligned_shared()) + slot;
}
DEVICE h16 *output_rows(int turn) { return (h16 *)stage_at(N_STAGES) + turn * GDN_CHUNK * OUT_STRIDE; }
DEVICE uint32_t full_barrier(int slot) { return shared_address(output_rows(2)) + 8 * slot; }

/* The waves reach it from two places in the code, which block_sync does not allow. */
DEVICE void end_chunk(void) { named_sync(1, HOPPER_SCAN_THREADS); }

/* The fifth wave keeps loads and stores out of the warpgroup's chain. */
DEVICE void serve(const struct gdn_args *a, struct scan s, int n_chunks) {
    enum { LANES = GDN_SCAN_COLS / RUN };
    for (int i = 0; lane_index() == 0 && i < min_int(n_chunks, N_STAGES); i++)
        load_chunk(a, s, s.first_chunk + i, stage_at(i), full_barrier(i));
    wave_sync();
    NO_UNROLL for (int i = 0, slot = 0; i < n_chunks; i++, slot = slot + 1 == N_STAGES ? 0 : slot + 1) {
        end_chunk();
        if (lane_index() == 0 && i + N_STAGES < n_chunks)
            load_chunk(a, s, s.first_chunk + i + N_STAGES, stage_at(slot), full_barrier(slot));
        wave_sync();
        int row = lane_index() / LANES, col = lane_index() % LANES * RUN, width = a->n_value_heads * GDN_DIM;
        int offset = s.start + i * GDN_CHUNK + row - s.span.position;
        const h16 *from = output_rows(i & 1) + row * OUT_STRIDE + col;
        h16 *to =
            a->out + (ptrdiff_t)(s.span.first_row + offset) * width + s.head * GDN_DIM + s.first_col + col;
        UNROLL for (int r = 0; r < GDN_CHUNK; r += WAVE / LANES) {
            struct words4 run = *(const struct words4 *)(from + r * OUT_STRIDE);
            if ((unsigned)(offset + r) < (unsigned)s.span.n_rows) *(struct words4 *)(to + r * width) = run;
        }
    }
}

DEVICE void advance(struct scan s, int n_chunks) {
    struct acc state[DIM_TILES];
    load_state(state, s);

    NO_UNROLL for (int i = 0, slot = 0, parity = 0; i < n_chunks; i++) {
        const struct hopper_scan_stage *stage = stage_at(slot);
        const struct gdn_decays *decays = &stage->mix.decays;
        int position = s.start + i * GDN_CHUNK;
        /* An open chunk spoils the state, so that is saved first. */
        if (i > 0 && position + GDN_CHUNK > s.end) move_state(state, s.state, true);
        struct frag_a held[DIM_TILES], rest[CHUNK_TILES], updates[CHUNK_TILES], decayed[CHUNK_TILES];
        struct acc u[CHUNK_TILES], o[CHUNK_TILES];
        UNROLL for (int d = 0; d < DIM_TILES; d++) held[d] = acc_to_a(state[d]);
        barrier_wait(full_barrier(slot), parity);
        uint32_t v[CHUNK_TILES][4];
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            ptx_ldmatrix(v[t], stage->v + t * TILE * PANEL, 2 * panel_place(named_row(), named_col()), true);
        }
        decay_state(state, decays);
        wgmma_begin();
        UNROLL for (int k = 0; k < DIM_TILES; k++) {
            issue_step(u, held, stage->k, k, k > 0);
            issue_step(o, held, stage->q, k, k > 0);
        }
        wgmma_commit();
        WGMMA_WAIT(0);
        pin_sums(u, CHUNK_TILES);
        pin_sums(o, CHUNK_TILES);
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) rest[t] =
            unexplained(widen_quarters(v[t]), u[t], decays, t);
        wgmma_begin();
        UNROLL for (int k = 0; k < CHUNK_TILES; k++)
            issue_step(u, rest, stage->mix.matrices[MATRIX_T], k, k > 0);
        wgmma_commit();
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) o[t] =
            scale_columns(o[t], decays->from_start + t * TILE);
        WGMMA_WAIT(0);
        pin_sums(u, CHUNK_TILES);
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            updates[t] = acc_to_a(u[t]);
            decayed[t] = acc_to_a(scale_columns(u[t], decays->to_end + t * TILE));
        }
        pin_sums(o, CHUNK_TILES);
        pin_sums(state, DIM_TILES);
        wgmma_begin();
        uint64_t keys = transposed_descriptor(shared_address(stage->k), PANEL_BYTES);
        UNROLL for (int k = 0; k < CHUNK_TILES; k++) {
            issue_step(o, updates, stage->mix.matrices[MATRIX_P], k, true);
            wgmma_step_transposed(state, GDN_DIM, decayed[k], keys + 128 * k);
        }
        wgmma_commit();
        WGMMA_WAIT(0);
        pin_sums(o, CHUNK_TILES);
        pin_sums(state, DIM_TILES);
        transpose_outputs(o, output_rows(i & 1));
        end_chunk();
        if (++slot < N_STAGES) continue;
        slot = 0;
        parity ^= 1;
    }
    if (s.end % GDN_CHUNK == 0) move_state(state, s.state, true);
}

KERNEL(hopper_gdn_scan, HOPPER_SCAN_THREADS, 1, gdn_args) {
    struct scan s = find_scan(a);
    int n_chunks = (s.end - s.start + GDN_CHUNK - 1) / GDN_CHUNK;
    if (thread_index() < N_STAGES) barrier_init(full_barrier(thread_index()), 1);
    publish_barriers(1);
    if (uniform(wave_index()) < GDN_THREADS / WAVE)
        advance(s, n_chunks);
    else
        serve(a, s, n_chunks);
}
