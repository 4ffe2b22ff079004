/* The scan of Gated DeltaNet on wgmma, with its gate. portable/gdn/gdn.h has the formulas.
 *
 * The scan warpgroup walks the chunks. Its state and results are always wgmma's operand in registers, and all
 * its tiles are [value][position]. Two epilogue warpgroups keep everything else off that serial chain: they
 * load the chunks, and norm, gate and store the outputs. That takes longer than a step of the scan, so they
 * take chunks in turn. A head has two blocks, each with half its columns, but an epilogue finishes whole
 * rows: the first block's those of a chunk's first half, and the second's the rest.
 *
 * Barriers: a stage's `full` completes when its chunk has landed. Its `done` completes when the scan has left
 * the chunk's outputs; an epilogue then takes them, and loads the stage again. A mailbox's `received`
 * completes when the other block's columns of those rows have landed. */
#include "hopper/wgmma.h"
#include "portable/gdn/gdn.h"
#include "portable/rowwise/fp8_rows.h"

enum {
    N_STAGES = HOPPER_SCAN_STAGES,
    N_EPILOGUES = HOPPER_SCAN_EPILOGUES,
    N_MAILBOXES = 2 * N_EPILOGUES,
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

/* Step k of x times the transpose of m, which has 64 rows in panels. */
DEVICE void issue_step(struct acc d[CHUNK_TILES], const struct frag_a *x, const h16 *m, int k, bool adds) {
    wgmma_held_step(d, x[k], tile_descriptor(shared_address(m)) + k / 4 * (PANEL_BYTES >> 4) + k % 4 * 2,
                    adds);
}

DEVICE int wave_col(void) { return wave_index() * TILE + named_col(); }

DEVICE void transpose_outputs(const struct acc o[CHUNK_TILES], h16 *rows) {
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        store_transposed(rows + (t * TILE + named_row()) * OUT_STRIDE + wave_col(), acc_to_a(o[t]));
    }
}

DEVICE struct hopper_scan_shared *scan_shared(void) {
    return (struct hopper_scan_shared *)shared_pointer(aligned_shared());
}
DEVICE struct hopper_scan_stage *stage_at(int slot) { return &scan_shared()->stages[slot]; }
DEVICE uint32_t full_barrier(int slot) { return shared_address(&scan_shared()->full[slot]); }
DEVICE uint32_t done_barrier(int slot) { return shared_address(&scan_shared()->done[slot]); }

/* An epilogue thread takes the same run of the head's columns in four rows of each chunk. */
enum { HALF_ROWS = GDN_CHUNK / 2, ROW_STEP = GDN_THREADS / DIM_LANES, OWN_ROWS = HALF_ROWS / ROW_STEP };

DEVICE int group_thread(void) { return thread_index() % GDN_THREADS; }
DEVICE int own_col(void) { return group_thread() % DIM_LANES * RUN; }
DEVICE int own_row(int r) { return r * ROW_STEP + group_thread() / DIM_LANES; } /* of a half */
DEVICE int cluster_rank(void) { return block_x() & 1; }

/* How far this thread's row r of a chunk lies from the span's first row. */
DEVICE int own_offset(struct scan s, int chunk, int r) {
    return s.start + chunk * GDN_CHUNK + cluster_rank() * HALF_ROWS + own_row(r) - s.span.position;
}

/* A row outside the span loads the gates of the nearest row inside it. */
DEVICE void load_gates(const struct gdn_args *a, struct scan s, int chunk, struct words4 z[OWN_ROWS]) {
    const h16 *first = gdn_input_row(a, s.span, s.span.position) + (gdn_n_heads(a) + s.head) * GDN_HEAD_SIZE;
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        size_t offset = max(min(own_offset(s, chunk, r), s.span.n_rows - 1), 0);
        z[r] = *(const struct words4 *)(first + offset * a->in_stride + own_col());
    }
}

/* An epilogue has two mailboxes. It writes one again only after the other block has sent the next chunk's
 * rows, and so has read this one. */
DEVICE const h16 *mail(int chunk, int r) {
    return &scan_shared()->mailboxes[chunk & (N_MAILBOXES - 1)][own_row(r)][own_col() % GDN_SCAN_COLS];
}
DEVICE uint32_t received_barrier(int chunk) {
    return shared_address(&scan_shared()->received[chunk & (N_MAILBOXES - 1)]);
}

/* The block that has this thread's columns. */
DEVICE int column_rank(void) { return own_col() / GDN_SCAN_COLS; }

/* Takes the chunk's outputs, which frees its stage. A thread whose columns the other block has sends that
 * block what it lacks in turn. */
DEVICE void take_outputs(const struct gdn_args *a, struct scan s, int chunk, int n_chunks,
                         struct words4 outputs[OWN_ROWS]) {
    int slot = chunk % N_STAGES;
    barrier_wait(done_barrier(slot), chunk / N_STAGES & 1);
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        outputs[r] = run_at(
            &scan_shared()->outputs[slot][column_rank() * HALF_ROWS + own_row(r)][own_col() % GDN_SCAN_COLS]);
    }
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        if (column_rank() != cluster_rank())
            send_words(shared_address(mail(chunk, r)), outputs[r], received_barrier(chunk), column_rank());
    }
    named_sync(1 + (unsigned)chunk % N_EPILOGUES, GDN_THREADS);
    if (group_thread() == 0) barrier_expect(received_barrier(chunk), sizeof scan_shared()->mailboxes[0]);
    if (group_thread() == WAVE && chunk + N_STAGES < n_chunks)
        load_chunk(a, s, s.first_chunk + chunk + N_STAGES, stage_at(slot), full_barrier(slot));
    wave_sync();
}

DEVICE void store_twin(const struct gdn_args *a, struct scan s, int chunk, struct run outputs[OWN_ROWS]) {
    float ranges[OWN_ROWS];
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        outputs[r] = round_run(outputs[r]);
        ranges[r] = block_range(outputs[r], ~0U);
    }
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        int offset = own_offset(s, chunk, r), col = s.head * GDN_HEAD_SIZE + own_col();
        if ((unsigned)offset < (unsigned)s.span.n_rows)
            store_in_range(a->twin, s.span.first_row + offset, col, outputs[r], ranges[r]);
    }
}

/* `z` holds this chunk's gates, and gets those of this warpgroup's next chunk. */
DEVICE void finish_chunk(const struct gdn_args *a, struct scan s, int chunk, int n_chunks, struct run weights,
                         struct words4 z[OWN_ROWS]) {
    struct words4 raw[OWN_ROWS];
    struct run outputs[OWN_ROWS], gates[OWN_ROWS];
    take_outputs(a, s, chunk, n_chunks, raw);
    UNROLL for (int r = 0; r < OWN_ROWS; r++) { gates[r] = activate_gate(a, unpack_run(z[r])); }
    load_gates(a, s, chunk + N_EPILOGUES, z);
    barrier_wait(received_barrier(chunk), (unsigned)chunk / N_MAILBOXES & 1);
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        if (column_rank() != cluster_rank()) raw[r] = run_at(mail(chunk, r));
    }
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        struct run o = scale_output(unpack_run(raw[r]));
        outputs[r] = gate_output(a, o, lanes_sum(add_squares(0, o), DIM_LANES), weights, gates[r]);
    }
    int col = s.head * GDN_HEAD_SIZE + own_col();
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
        int offset = own_offset(s, chunk, r), row = s.span.first_row + offset;
        if ((unsigned)offset < (unsigned)s.span.n_rows)
            store_run(a->out + (size_t)row * a->n_value_heads * GDN_HEAD_SIZE + col, outputs[r],
                      a->batch.saturated + row);
    }
    if (!WAVE_F16 && a->twin.codes) store_twin(a, s, chunk, outputs);
}

DEVICE void run_epilogue(const struct gdn_args *a, struct scan s, int epilogue, int n_chunks) {
    for (int i = 0; epilogue == 0 && group_thread() == 0 && i < min_int(n_chunks, N_STAGES); i++)
        load_chunk(a, s, s.first_chunk + i, stage_at(i), full_barrier(i));
    struct run weights = load_run_f32(a->norm + own_col());
    struct words4 z[OWN_ROWS];
    load_gates(a, s, epilogue, z);
    if (epilogue == N_EPILOGUES - 1) keep_rows(a, s, group_thread());
    wave_sync();
    NO_UNROLL for (int i = epilogue; i < n_chunks; i += N_EPILOGUES) {
        finish_chunk(a, s, i, n_chunks, weights, z);
    }
}

DEVICE void run_scan(const struct gdn_args *a, struct scan s, int n_chunks) {
    struct acc state[DIM_TILES];
    load_state(a, state, s);

    NO_UNROLL for (int i = 0, slot = 0, parity = 0; i < n_chunks; i++) {
        const struct hopper_scan_stage *stage = stage_at(slot);
        const struct gdn_decays *decays = &stage->mix.decays;
        int position = s.start + i * GDN_CHUNK;
        /* An open chunk spoils the state, so that is saved first. */
        if (i > 0 && position + GDN_CHUNK > s.end) move_state(state, s.state, true);
        struct frag_a held[DIM_TILES], rest[CHUNK_TILES], updates[CHUNK_TILES], decayed[CHUNK_TILES];
        struct acc u[CHUNK_TILES], o[CHUNK_TILES];
        UNROLL for (int d = 0; d < DIM_TILES; d++) { held[d] = acc_to_a(state[d]); }
        barrier_wait(full_barrier(slot), parity);
        uint32_t v[CHUNK_TILES][4];
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            ptx_ldmatrix(v[t], stage->v + t * TILE * PANEL, 2 * panel_place(named_row(), wave_col()), true);
        }
        decay_state(state, decays);
        /* The chain needs k S first, and works on it while q S runs. */
        wgmma_begin();
        UNROLL for (int k = 0; k < DIM_TILES; k++) { issue_step(u, held, stage->k, k, k > 0); }
        wgmma_commit();
        UNROLL for (int k = 0; k < DIM_TILES; k++) { issue_step(o, held, stage->q, k, k > 0); }
        wgmma_commit();
        WGMMA_WAIT(1);
        pin_sums(u, CHUNK_TILES);
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            rest[t] = delta_residual(widen_quarters(v[t]), u[t], decays, t);
        }
        wgmma_begin();
        UNROLL for (int k = 0; k < CHUNK_TILES; k++) {
            issue_step(u, rest, stage->mix.matrices[MATRIX_T], k, k > 0);
        }
        wgmma_commit();
        WGMMA_WAIT(1);
        pin_sums(o, CHUNK_TILES);
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            o[t] = scale_columns(o[t], decays->from_start + t * TILE);
        }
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
            wgmma_step_transposed(state, GDN_HEAD_SIZE, decayed[k], keys + 128 * k);
        }
        wgmma_commit();
        WGMMA_WAIT(0);
        pin_sums(o, CHUNK_TILES);
        pin_sums(state, DIM_TILES);
        transpose_outputs(o, scan_shared()->outputs[slot][0]);
        barrier_arrive(done_barrier(slot), cluster_rank());
        if (++slot < N_STAGES) continue;
        slot = 0;
        parity ^= 1;
    }
    if (s.end % GDN_CHUNK == 0) move_state(state, s.state, true);
}

/* hopper_gdn_scan: gdn_scan and gdn_gate in one kernel.
 * Grid:   x = 2 * value head + half of its 128 columns; y = span. A head's two blocks are a cluster.
 * Reads:  each chunk's q, k and v from gdn_conv, and its T, P and decays from gdn_solve; the gates z in the
 *         input; S from the slot, or zero in a sequence's first chunk.
 * Writes: the normed and gated outputs of the span's own rows, and any twin; batch.saturated; the slot's open
 *         chunk; S, only if the span completes a chunk. The old S is then gone.
 * Order:  f32 sums, K ascending in steps of 16. S and u are rounded to h16 as operands. The norm is
 *         gdn_gate's. */
EARLY_KERNEL(hopper_gdn_scan, HOPPER_SCAN_THREADS, 1, gdn_args) {
    if (thread_index() < N_STAGES) {
        barrier_init(full_barrier(thread_index()), 1);
        barrier_init(done_barrier(thread_index()), GDN_THREADS);
    }
    if (thread_index() < N_MAILBOXES)
        barrier_init(shared_address(&scan_shared()->received[thread_index()]), 1);
    publish_barriers(2);
    await_earlier_kernels();
    struct scan s = find_scan(a);
    if (uniform(s.span.n_rows) == 0) return;
    int n_chunks = (s.end - s.start + GDN_CHUNK - 1) / GDN_CHUNK;
    int group = uniform(thread_index() / GDN_THREADS);
    if (group == 0) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        run_scan(a, s, n_chunks);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 136;");
        run_epilogue(a, s, group - 1, n_chunks);
    }
}
