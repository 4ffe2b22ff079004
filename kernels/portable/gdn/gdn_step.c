/* Gated DeltaNet for a few rows inside one chunk, as in decoding (see gdn.h). It has the arithmetic of the
 * chunk kernels, and leaves out only the tiles past the span's end. */
#include "portable/gdn/solve.h"
#include "portable/rowwise/fp8_rows.h"

enum { N_WAVES = GDN_STEP_THREADS / WAVE, HALF_WAVES = GDN_STEP_THREADS / DIM_LANES };
enum { KIND_Q, KIND_K, KIND_V, N_KINDS };

struct step {
    struct gdn_step_shared *shared;
    struct chunk_info chunk;
    int head, key_head;
    int first, end; /* the span's rows within the chunk */
    int n_tiles;    /* that reach to its end */
    float *state;   /* this wave's 16 value columns, in the slot */
};

DEVICE struct step find_step(const struct gdn_args *a) {
    struct step s;
    s.shared = (struct gdn_step_shared *)shared_memory();
    s.chunk.span = a->spans[block_y()];
    s.chunk.position = s.chunk.span.position / GDN_CHUNK * GDN_CHUNK;
    s.head = block_x();
    s.key_head = gdn_key_head(a, s.head);
    s.first = uniform(s.chunk.span.position - s.chunk.position);
    s.end = uniform(s.first + s.chunk.span.n_rows);
    s.n_tiles = (s.end + TILE - 1) / TILE;
    s.state = gdn_state(a, s.chunk.span.slot, s.head) + wave_index() * TILE * GDN_HEAD_SIZE;
    return s;
}

/* Numbered as in gdn_head. */
DEVICE int head_of_kind(const struct gdn_args *a, struct step s, int kind) {
    return kind * a->n_key_heads + (kind == KIND_V ? s.head : s.key_head);
}

DEVICE int own_col(void) { return thread_index() % DIM_LANES * RUN; }

/* Starts copying the k and v of earlier rows. All that the span's own rows will not fill becomes zeros. */
DEVICE void load_kept(const struct gdn_args *a, struct step s) {
    int own_row = thread_index() / DIM_LANES;
    const h16 *k = kept_row(a, s.chunk.span.slot, head_of_kind(a, s, KIND_K), own_row) + own_col();
    const h16 *v = kept_row(a, s.chunk.span.slot, head_of_kind(a, s, KIND_V), own_row) + own_col();
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        int row = t * TILE + own_row;
        if (t >= s.n_tiles || (row >= s.first && row < s.end)) continue;
        copy_async(&s.shared->k[row][own_col()], k + t * TILE * GDN_HEAD_SIZE, row < s.first);
        copy_async(&s.shared->v[row][own_col()], v + t * TILE * GDN_HEAD_SIZE, row < s.first);
    }
    if (((own_row - s.first) & (TILE - 1)) >= s.end - s.first)
        copy_async(&s.shared->q[own_row][own_col()], k, false);
    copy_commit();
}

/* Asks L2 for what the block reads once the kernel before has ended: a lane for each tap of q, k and v. */
DEVICE void prefetch_vectors(const struct gdn_args *a, struct step s) {
    int tap = lane_index() / N_KINDS, slot = s.chunk.span.slot;
    int col = head_of_kind(a, s, lane_index() % N_KINDS) * GDN_HEAD_SIZE;
    if (tap >= GDN_CONV_TAPS) return;
    prefetch_bytes(a->conv + tap * gdn_n_heads(a) * GDN_HEAD_SIZE + col, GDN_HEAD_SIZE * sizeof(float));
    if (tap > 0)
        prefetch_bytes(history_row(a, slot, s.chunk.span.position - tap) + col, GDN_HEAD_SIZE * sizeof(h16));
    if (lane_index() == 0) prefetch_bytes(kept_gates(a, slot, s.head), 2 * GDN_CHUNK * sizeof(h16));
    if (lane_index() == 1) prefetch_bytes(a->norm, GDN_HEAD_SIZE * sizeof(float));
}

/* Asks L2 for the slot of a block that has yet to start, so that memory stays busy while blocks compute. */
DEVICE void prefetch_later_span(const struct gdn_args *a, struct step s) {
    enum { STATE_FLOATS = GDN_HEAD_SIZE * GDN_HEAD_SIZE / WAVE }; /* of a lane */
    if (block_y() + a->spans_ahead >= a->n_steps) return;
    s.chunk.span = a->spans[block_y() + a->spans_ahead];
    int slot = s.chunk.span.slot, n_kept = s.chunk.span.position % GDN_CHUNK, kind = KIND_K + lane_index();
    if (s.chunk.span.position >= GDN_CHUNK)
        prefetch_bytes(gdn_state(a, slot, s.head) + lane_index() * STATE_FLOATS,
                       STATE_FLOATS * sizeof(float));
    if (kind < N_KINDS && n_kept > 0)
        prefetch_bytes(kept_row(a, slot, head_of_kind(a, s, kind), 0),
                       n_kept * GDN_HEAD_SIZE * (int)sizeof(h16));
    prefetch_vectors(a, s);
}

/* Half a wave takes q, k or v of one of the span's rows, and keeps what later rows will need of it. */
DEVICE void convolve(const struct gdn_args *a, struct step s, int task, bool exists) {
    struct span_info span = s.chunk.span;
    int kind = task % N_KINDS, offset = task / N_KINDS, position = span.position + offset;
    int head = head_of_kind(a, s, kind), col = head * GDN_HEAD_SIZE + own_col();
    struct words4 raw[GDN_CONV_TAPS];
    UNROLL for (int j = 0; j < GDN_CONV_TAPS; j++) {
        int from = position + j - (GDN_CONV_TAPS - 1);
        raw[j] = run_at(raw_row(a, span, from < 0 ? position : from) + col);
        UNROLL for (int w = 0; w < 4; w++) { raw[j].w[w] = from < 0 ? 0 : raw[j].w[w]; }
    }
    struct run c = {{0}};
    UNROLL for (int j = 0; j < GDN_CONV_TAPS; j++) {
        c = add_tap(c, load_run_f32(a->conv + j * gdn_n_heads(a) * GDN_HEAD_SIZE + col), raw[j]);
    }
    c = activate_conv(c);
    struct run unit = unit_length(c);
    if (!exists) return;
    if (kind != KIND_V) c = unit;
    int row = s.first + offset;
    h16 *to = kind == KIND_Q ? s.shared->q[row % TILE] : kind == KIND_K ? s.shared->k[row] : s.shared->v[row];
    store_run(to + own_col(), c, a->batch.saturated + span.first_row + offset);
    if (kind != KIND_V && !leads_key_head(a, s.head)) return;
    *(struct words4 *)(history_row(a, span.slot, position) + col) = raw[GDN_CONV_TAPS - 1];
    if (kind != KIND_Q)
        *(struct words4 *)(kept_row(a, span.slot, head, row) + own_col()) = run_at(to + own_col());
}

DEVICE void take_gates(const struct gdn_args *a, struct step s) {
    struct raw_gates raw = load_gates(a, s.chunk, s.head);
    sum_gates(raw, s.end, &s.shared->gates);
    store_decays(&s.shared->mix.decays, s.shared->gates.sum);
    h16 *kept = kept_gates(a, s.chunk.span.slot, s.head);
    UNROLL for (int i = 0; i < OWN; i++) {
        int row = OWN * lane_index() + i;
        if (row < s.first || row >= s.end) continue;
        kept[row] = raw.b[i];
        kept[GDN_CHUNK + row] = raw.a[i];
    }
}

/* S x' for a tile of q or k, as [value][position]. */
DEVICE struct acc recall(const struct frag_a state[DIM_TILES], const h16 *tile) {
    struct acc sum = acc_zero();
    UNROLL for (int d = 0; d < DIM_TILES; d++) {
        acc_step(&sum, state[d], load_b(tile + d * TILE, HEAD_STRIDE));
    }
    return sum;
}

/* The first waves take the diagonal tiles, which they also invert, and the others share those below. */
DEVICE void decay_tiles(struct step s, int wave) {
    enum { OTHERS = N_WAVES - CHUNK_TILES };
    struct gdn_step_shared *shared = s.shared;
    bool is_diagonal = wave < CHUNK_TILES;
    int n_below = s.n_tiles * (s.n_tiles - 1) / 2;
    int end = is_diagonal ? min_int(wave + 1, s.n_tiles) : n_below;
    NO_UNROLL for (int i = is_diagonal ? wave : wave - CHUNK_TILES; i < end; i += OTHERS) {
        int row = is_diagonal ? i : 1 + (i >= 1) + (i >= 3), col = is_diagonal ? i : i - row * (row - 1) / 2;
        struct acc kk = acc_zero(), qk = acc_zero();
        UNROLL for (int d = 0; d < GDN_HEAD_SIZE; d += TILE) {
            struct frag_b keys = load_b(&shared->k[col * TILE][d], HEAD_STRIDE);
            acc_step(&kk, load_a(&shared->k[row * TILE][d], HEAD_STRIDE), keys);
            if (row >= s.first / TILE) acc_step(&qk, load_a(&shared->q[0][d], HEAD_STRIDE), keys);
        }
        decay_tile(&shared->work, row, col, &shared->gates, kk, qk, shared->mix.matrices[MATRIX_P]);
        if (is_diagonal) invert_diagonal(&shared->work, row);
    }
}

/* sum += x m' over row t of the tiles of T or P. */
DEVICE struct acc add_triangle(struct acc sum, const struct frag_a x[CHUNK_TILES], const h16 *m, int t) {
    UNROLL for (int j = 0; j < CHUNK_TILES; j++) {
        if (j <= t) triangle_step(&sum, x[j], load_b_swizzled(m + t * TILE * PANEL, j * TILE), j == t);
    }
    return sum;
}

/* o = e^G q S + P u, for the one or two tiles that hold the span. */
DEVICE void store_outputs(struct step s, struct acc recalled, const struct frag_a updates[CHUNK_TILES]) {
    NO_UNROLL for (int t = s.first / TILE; t < s.n_tiles; t++) {
        struct acc o = scale_columns(recalled, s.shared->mix.decays.from_start + t * TILE);
        o = add_triangle(o, updates, s.shared->mix.matrices[MATRIX_P], t);
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            int row = t * TILE + acc_col(e);
            if (row >= s.first && row < s.end)
                s.shared->outputs[acc_col(e)][wave_index() * TILE + acc_row(e)] = (h16)pack_pair(o.v[e], 0);
        }
    }
}

/* Once in 64 positions. It reads S again, of which the registers held only the rounded form. */
DEVICE void complete_chunk(struct step s, const struct frag_a residuals[CHUNK_TILES]) {
    const struct gdn_mix *mix = &s.shared->mix;
    struct frag_a decayed[CHUNK_TILES];
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        struct acc u = add_triangle(acc_zero(), residuals, mix->matrices[MATRIX_T], t);
        decayed[t] = acc_to_a(scale_columns(u, mix->decays.to_end + t * TILE));
    }
    NO_UNROLL for (int d = 0; d < DIM_TILES; d++) {
        struct acc state = s.chunk.position > 0 ? load_lanes(s.state + d * TILE * TILE) : acc_zero();
        UNROLL for (int e = 0; e < ACC_SIZE; e++) { state.v[e] *= mix->decays.from_start[GDN_CHUNK - 1]; }
        UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
            acc_step(&state, decayed[t], load_b_transposed(&s.shared->k[t * TILE][d * TILE], HEAD_STRIDE));
        }
        store_lanes(s.state + d * TILE * TILE, state);
    }
}

/* Half a wave takes a row. */
DEVICE void gate_outputs(const struct gdn_args *a, struct step s, int offset, struct words4 z) {
    int row = s.chunk.span.first_row + offset;
    struct run o = scale_output(load_run(&s.shared->outputs[(s.first + offset) % TILE][own_col()]));
    o = gate_output(a, o, lanes_sum(add_squares(0, o), DIM_LANES), load_run_f32(a->norm + own_col()),
                    activate_gate(a, unpack_run(z)));
    if (offset != thread_index() / DIM_LANES) return;
    int col = s.head * GDN_HEAD_SIZE + own_col();
    store_run(a->out + (size_t)row * a->n_value_heads * GDN_HEAD_SIZE + col, o, a->batch.saturated + row);
    store_fp8_run(a->twin, row, col, o);
}

/* gdn_step: from the projections to the gated heads, for spans that is_gdn_step.
 * Grid:   x = value head; y = span. A wave owns 16 value columns, and its tiles are [value][position].
 * Reads:  the slot, while the kernel before may still run, since only an earlier pass wrote it; then `in`.
 * Writes: out, and any twin. The slot: the span's k, v, gates and history; S only if the span completes the
 * chunk. Order:  that of gdn_conv, gdn_solve, gdn_scan and gdn_gate. */
EARLY_KERNEL(gdn_step, GDN_STEP_THREADS, 2, gdn_args) {
    struct step s = find_step(a);
    struct gdn_step_shared *shared = s.shared;
    struct span_info span = s.chunk.span;
    int wave = uniform(wave_index()), n_tasks = N_KINDS * span.n_rows;
    load_kept(a, s);
    if (wave == 0) prefetch_vectors(a, s);
    struct frag_a state[DIM_TILES];
    UNROLL for (int d = 0; d < DIM_TILES; d++) { state[d] = acc_to_a(acc_zero()); }
    if (s.chunk.position > 0) {
        UNROLL for (int d = 0; d < DIM_TILES; d++) {
            state[d] = acc_to_a(load_lanes(s.state + d * TILE * TILE));
        }
    }
    if (wave == N_WAVES / 2) prefetch_later_span(a, s);

    await_earlier_kernels();
    int own_offset = min_int(thread_index() / DIM_LANES, span.n_rows - 1);
    struct words4 z = run_at(gdn_input_row(a, span, span.position + own_offset) +
                             (gdn_n_heads(a) + s.head) * GDN_HEAD_SIZE + own_col());
    if (wave == N_WAVES - 1) take_gates(a, s);
    NO_UNROLL for (int first = 2 * wave; first < n_tasks; first += HALF_WAVES) {
        int task = first + lane_index() / DIM_LANES;
        convolve(a, s, min_int(task, n_tasks - 1), task < n_tasks);
    }
    copy_wait(0);
    block_sync();

    struct acc recalled = recall(state, shared->q[0]);
    struct frag_a residuals[CHUNK_TILES], updates[CHUNK_TILES];
    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        residuals[t] = updates[t] = acc_to_a(acc_zero());
        if (t >= s.n_tiles) continue;
        struct acc v = load_acc_transposed(&shared->v[t * TILE][wave * TILE], HEAD_STRIDE);
        residuals[t] = delta_residual(v, recall(state, shared->k[t * TILE]), &shared->mix.decays, t);
    }
    block_sync(); /* the work area held v */

    /* Wave w of every block runs on the same scheduler, so the longer tasks move from block to block. */
    int solver = (wave + block_x() + block_y()) % N_WAVES;
    decay_tiles(s, solver);
    block_sync();
    if (solver < s.n_tiles)
        solve_row(&shared->work, solver, shared->gates.beta, shared->mix.matrices[MATRIX_T]);
    block_sync();

    UNROLL for (int t = 0; t < CHUNK_TILES; t++) {
        if (t < s.n_tiles)
            updates[t] = acc_to_a(add_triangle(acc_zero(), residuals, shared->mix.matrices[MATRIX_T], t));
    }
    store_outputs(s, recalled, updates);
    block_sync();
    if (2 * wave < span.n_rows) gate_outputs(a, s, own_offset, z);
    if (s.end == GDN_CHUNK) complete_chunk(s, residuals);
}
