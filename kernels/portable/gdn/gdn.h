/* Gated DeltaNet in its chunked (WY) form, on chunks that start at multiples of 64 positions.
 *
 * For one head and chunk, with entry state S (key x value) and G the running sum of log decays:
 *
 *   A[i][j] = beta[i] (k[i] . k[j]) e^(G[i] - G[j])   for j < i      T = inverse(I + A) diag(beta)
 *   P[i][j] = (q[i] . k[j]) e^(G[i] - G[j])           for j <= i
 *   u = T (v - e^G k S)        o = e^G q S + P u        S' = e^G[63] S + k' (e^(G[63] - G) u)
 *
 * gdn_conv makes q, k and v, and gdn_solve T and P, for all chunks at once; gdn_scan walks each sequence's
 * chunks in order; gdn_gate finishes each row. For a span of a few rows, gdn_step does all that in one block.
 *
 * A sequence keeps S at its last boundary, and the k, v and gates of its rows since (struct gdn_slot). A pass
 * that starts inside a chunk solves the whole chunk again, and one that ends inside a chunk takes the rest as
 * zeros. Later rows reach row i only through products with exact zeros, so every cut gives the same bits. */
#ifndef IDEM_KERNELS_PORTABLE_GDN_GDN_H
#define IDEM_KERNELS_PORTABLE_GDN_GDN_H

#include "args/gdn.h"
#include "portable/values.h"

enum { CHUNK_TILES = GDN_CHUNK / TILE, DIM_TILES = GDN_HEAD_SIZE / TILE, DIM_LANES = GDN_HEAD_SIZE / RUN };

DEVICE int gdn_n_heads(const struct gdn_args *a) { return 2 * a->n_key_heads + a->n_value_heads; }

DEVICE int gdn_key_head(const struct gdn_args *a, int value_head) {
    return a->tiled ? value_head % a->n_key_heads : value_head / (a->n_value_heads / a->n_key_heads);
}

/* Heads are numbered through q, k and v, and chunks from the start of the scratch. */
DEVICE h16 *gdn_head(const struct gdn_args *a, int chunk, int head) {
    return a->heads + ((size_t)chunk * gdn_n_heads(a) + head) * (GDN_CHUNK * GDN_HEAD_SIZE);
}

DEVICE float *gdn_state(const struct gdn_args *a, int slot, int value_head) {
    return (float *)(a->states + slot * a->slot_bytes) + value_head * (GDN_HEAD_SIZE * GDN_HEAD_SIZE);
}

/* Does this value head see to what it shares with the others of its key head? */
DEVICE bool leads_key_head(const struct gdn_args *a, int value_head) {
    return a->tiled ? value_head < a->n_key_heads : value_head % (a->n_value_heads / a->n_key_heads) == 0;
}

DEVICE h16 *slot_part(const struct gdn_args *a, int slot, int offset) {
    return (h16 *)(a->states + slot * a->slot_bytes + offset);
}

/* A row of the open chunk of a k or v head, numbered as in gdn_head. */
DEVICE h16 *kept_row(const struct gdn_args *a, int slot, int head, int row) {
    return slot_part(a, slot, a->slot.kept) + ((head - a->n_key_heads) * GDN_CHUNK + row) * GDN_HEAD_SIZE;
}

/* The open chunk's b, followed by its a. */
DEVICE h16 *kept_gates(const struct gdn_args *a, int slot, int value_head) {
    return slot_part(a, slot, a->slot.gates) + value_head * 2 * GDN_CHUNK;
}

DEVICE h16 *history_row(const struct gdn_args *a, int slot, int position) {
    return slot_part(a, slot, a->slot.history) +
           (unsigned)position % GDN_HISTORY * gdn_n_heads(a) * GDN_HEAD_SIZE;
}

DEVICE const h16 *gdn_input_row(const struct gdn_args *a, struct span_info span, int position) {
    return a->in + (size_t)(span.first_row + position - span.position) * a->in_stride;
}

/* A row's b; its a lies n_value_heads further. */
DEVICE const h16 *given_gates(const struct gdn_args *a, struct span_info span, int position, int value_head) {
    return gdn_input_row(a, span, position) + (gdn_n_heads(a) + a->n_value_heads) * GDN_HEAD_SIZE +
           value_head;
}

/* The raw q, k and v at a position up to the span's last, and at most GDN_CONV_TAPS - 1 before its first. */
DEVICE const h16 *raw_row(const struct gdn_args *a, struct span_info span, int position) {
    return position < span.position ? history_row(a, span.slot, position) : gdn_input_row(a, span, position);
}

/* One tap of the causal convolution. They are added from zero, oldest first. */
DEVICE struct run add_tap(struct run sum, struct run tap, struct words4 raw) {
    struct run input = unpack_run(raw);
    UNROLL for (int e = 0; e < RUN; e++) { sum.v[e] = fmaf(tap.v[e], input.v[e], sum.v[e]); }
    return sum;
}

DEVICE struct run activate_conv(struct run sum) {
    UNROLL for (int e = 0; e < RUN; e++) { sum.v[e] = silu(sum.v[e]); }
    return sum;
}

/* Scales a head of q or k, which DIM_LANES lanes hold, to length 1. scale_output has q's further factor. */
DEVICE struct run unit_length(struct run c) {
    float r = fast_rsqrt(lanes_sum(add_squares(0, c), DIM_LANES) + 1e-6f);
    UNROLL for (int e = 0; e < RUN; e++) { c.v[e] *= r; }
    return c;
}

/* A head's result is normalize(o / sqrt(128)) * silu(z), or sigmoid(z). */
DEVICE struct run scale_output(struct run o) {
    UNROLL for (int e = 0; e < RUN; e++) o.v[e] *= 0.0883883476f;
    return o;
}

DEVICE struct run activate_gate(const struct gdn_args *a, struct run z) {
    UNROLL for (int e = 0; e < RUN; e++) z.v[e] = (a->sigmoid_gate ? 1 : z.v[e]) * sigmoid(z.v[e]);
    return z;
}

DEVICE struct run gate_output(const struct gdn_args *a, struct run o, float squares, struct run weights,
                              struct run gate) {
    float r = inverse_rms(squares, GDN_HEAD_SIZE, a->epsilon);
    UNROLL for (int e = 0; e < RUN; e++) o.v[e] = o.v[e] * r * weights.v[e] * gate.v[e];
    return o;
}

enum { HEAD_STRIDE = GDN_HEAD_SIZE + SHARED_PAD, MATRIX_T = 0, MATRIX_P = 1 };

/* The block starts copying one chunk of one head into shared rows of HEAD_STRIDE. */
DEVICE void load_head(h16 *to, const h16 *from) {
    int row = thread_index() / DIM_LANES, col = thread_index() % DIM_LANES * RUN;
    to += row * HEAD_STRIDE + col;
    from += panel_place(row, col);
    UNROLL for (int r = 0; r < GDN_CHUNK; r += GDN_THREADS / DIM_LANES) {
        copy_async(to + r * HEAD_STRIDE, from + r * PANEL, true);
    }
}

/* A block of the scan takes GDN_SCAN_COLS value columns of one head, through the chunks of one span. A wave
 * owns 16 of the columns and keeps them transposed, S' as [value][key], in f32 accumulators. Each product's
 * result is then an operand of the next as it stands, and waves share nothing but their loads. */
struct scan {
    struct span_info span;
    int head, key_head, first_col;
    int first_chunk, start,
        end;      /* the first chunk's place in the scratch, its position, and the span's end */
    float *state; /* this wave's, in the slot */
};

DEVICE struct scan find_scan(const struct gdn_args *a) {
    enum { PARTS = GDN_HEAD_SIZE / GDN_SCAN_COLS };
    struct scan s;
    s.span = a->spans[block_y()];
    s.head = block_x() / PARTS;
    s.key_head = gdn_key_head(a, s.head);
    s.first_col = block_x() % PARTS * GDN_SCAN_COLS;
    s.first_chunk = s.span.first_chunk - a->first_chunk;
    s.start = s.span.position / GDN_CHUNK * GDN_CHUNK;
    s.end = s.span.position + s.span.n_rows;
    s.state = gdn_state(a, s.span.slot, s.head) + (s.first_col + wave_index() * TILE) * GDN_HEAD_SIZE;
    return s;
}

/* Leaves in the slot what the next pass needs of this block's columns, with GDN_THREADS threads. The kernels
 * that read those parts of the slot have ended. */
DEVICE void keep_rows(const struct gdn_args *a, struct scan s, int thread) {
    enum { ROW_LANES = GDN_SCAN_COLS / RUN, ROW_STEP = GDN_THREADS / ROW_LANES };
    int open = s.end / GDN_CHUNK * GDN_CHUNK, open_chunk = s.first_chunk + (open - s.start) / GDN_CHUNK;
    int first_row = open < s.span.position ? s.span.position - open : 0;
    int own_row = thread / ROW_LANES, col = s.first_col + thread % ROW_LANES * RUN;
    NO_UNROLL for (int kind = leads_key_head(a, s.head) ? 0 : 2; kind < 3; kind++) {
        int head = kind * a->n_key_heads + (kind < 2 ? s.key_head : s.head), last = s.end - 1 - own_row;
        if (own_row < GDN_HISTORY && last >= s.span.position)
            *(struct words4 *)(history_row(a, s.span.slot, last) + head * GDN_HEAD_SIZE + col) =
                run_at(gdn_input_row(a, s.span, last) + head * GDN_HEAD_SIZE + col);
        for (int row = first_row + own_row; kind > 0 && open + row < s.end; row += ROW_STEP)
            *(struct words4 *)(kept_row(a, s.span.slot, head, row) + col) =
                run_at(gdn_head(a, open_chunk, head) + panel_place(row, col));
    }
    int row = thread % GDN_CHUNK;
    if (s.first_col == 0 && row >= first_row && open + row < s.end)
        kept_gates(a, s.span.slot, s.head)[thread] =
            given_gates(a, s.span, open + row, s.head)[thread / GDN_CHUNK * a->n_value_heads];
}

/* Moves a wave's state between its registers and the slot. */
DEVICE void move_state(struct acc state[DIM_TILES], float *stored, bool save) {
    UNROLL for (int d = 0; d < DIM_TILES; d++) {
        if (save)
            store_lanes(stored + d * TILE * TILE, state[d]);
        else
            state[d] = load_lanes(stored + d * TILE * TILE);
    }
}

/* A state from another slot goes into the span's own at once, as the span may complete no chunk. */
DEVICE void load_state(const struct gdn_args *a, struct acc state[DIM_TILES], struct scan s) {
    int64_t distance = (int64_t)(s.span.source_slot - s.span.slot) * (int64_t)a->slot_bytes;
    UNROLL for (int d = 0; d < DIM_TILES; d++) state[d] = acc_zero();
    if (s.start > 0) move_state(state, (float *)((uint8_t *)s.state + distance), false);
    if (distance != 0) move_state(state, s.state, true);
}

DEVICE void decay_state(struct acc state[DIM_TILES], const struct gdn_decays *decays) {
    float decay = decays->from_start[GDN_CHUNK - 1];
    UNROLL for (int d = 0; d < DIM_TILES; d++) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) state[d].v[e] *= decay;
    }
}

/* A step with a tile of a triangular matrix. On the diagonal, its zeros hide later rows. */
DEVICE void triangle_step(struct acc *acc, struct frag_a a, struct frag_b b, bool is_diagonal) {
    if (is_diagonal)
        acc_step_masked(acc, a, b);
    else
        acc_step(acc, a, b);
}

/* Tile t of v - e^G k S, as [value][position]. */
DEVICE struct frag_a delta_residual(struct acc v, struct acc recalled, const struct gdn_decays *decays,
                                    int t) {
    UNROLL for (int e = 0; e < ACC_SIZE; e++) {
        v.v[e] = fmaf(-decays->from_start[t * TILE + acc_col(e)], recalled.v[e], v.v[e]);
    }
    return acc_to_a(v);
}

DEVICE struct acc scale_columns(struct acc tile, const float *factors) {
    UNROLL for (int e = 0; e < ACC_SIZE; e++) tile.v[e] *= factors[acc_col(e)];
    return tile;
}

#endif
