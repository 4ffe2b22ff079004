/* Gated DeltaNet in its chunked (WY) form, on chunks that start at multiples of 64 positions.
 *
 * For one head and chunk, with entry state S (key x value) and G the running sum of log decays:
 *
 *   A[i][j] = beta[i] (k[i] . k[j]) e^(G[i] - G[j])   for j < i      T = inverse(I + A) diag(beta)
 *   P[i][j] = (q[i] . k[j]) e^(G[i] - G[j])           for j <= i
 *   u = T (v - e^G k S)        o = e^G q S + P u        S' = e^G[63] S + k' (e^(G[63] - G) u)
 *
 * gdn_conv makes q, k and v, and gdn_solve T and P, for all chunks at once; gdn_scan walks each sequence's
 * chunks in order; gdn_gate finishes each row.
 *
 * A sequence keeps S at its last boundary and the raw inputs since. A pass that starts inside a chunk
 * computes the whole chunk again, and one that ends inside a chunk takes the rest as zeros. Later rows reach
 * row i only through products with exact zeros, so every cut gives the same bits. */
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

/* A row of the ring is an input row without z: q, k, v, b, a. */
DEVICE h16 *gdn_ring_row(const struct gdn_args *a, int slot, int position) {
    return (h16 *)gdn_state(a, slot, a->n_value_heads) + (unsigned)position % GDN_RING * a->ring_stride;
}

DEVICE const h16 *gdn_input_row(const struct gdn_args *a, struct span_info span, int position) {
    return a->in + (size_t)(span.first_row + position - span.position) * a->in_stride;
}

/* The span's first row that the next pass will need. */
DEVICE int first_kept_position(struct span_info span) {
    int first = (span.position + span.n_rows) / GDN_CHUNK * GDN_CHUNK - (GDN_CONV_TAPS - 1);
    return first < span.position ? span.position : first;
}

/* Copies the run of raw inputs that belongs at this column of the ring. */
DEVICE void keep_run(const struct gdn_args *a, struct span_info span, int position, int col) {
    int z_width = col < gdn_n_heads(a) * GDN_HEAD_SIZE ? 0 : a->n_value_heads * GDN_HEAD_SIZE;
    *(struct words4 *)(gdn_ring_row(a, span.slot, position) + col) =
        *(const struct words4 *)(gdn_input_row(a, span, position) + z_width + col);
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
    s.span = a->batch.spans[a->first_span + block_y()];
    s.head = block_x() / PARTS;
    s.key_head = gdn_key_head(a, s.head);
    s.first_col = block_x() % PARTS * GDN_SCAN_COLS;
    s.first_chunk = s.span.first_chunk - a->first_chunk;
    s.start = s.span.position / GDN_CHUNK * GDN_CHUNK;
    s.end = s.span.position + s.span.n_rows;
    s.state = gdn_state(a, s.span.slot, s.head) + (s.first_col + wave_index() * TILE) * GDN_HEAD_SIZE;
    return s;
}

/* Moves a wave's state between its registers and the slot. */
DEVICE void move_state(struct acc state[DIM_TILES], float *stored, bool save) {
    UNROLL for (int i = 0; i < DIM_TILES * ACC_SIZE; i += 4) {
        struct floats4 *place = (struct floats4 *)stored + i / 4 * WAVE + lane_index(), four;
        if (save) {
            UNROLL for (int e = 0; e < 4; e++) four.v[e] = state[i / ACC_SIZE].v[i % ACC_SIZE + e];
            *place = four;
        } else {
            four = *place;
            UNROLL for (int e = 0; e < 4; e++) state[i / ACC_SIZE].v[i % ACC_SIZE + e] = four.v[e];
        }
    }
}

DEVICE void load_state(struct acc state[DIM_TILES], struct scan s) {
    UNROLL for (int d = 0; d < DIM_TILES; d++) state[d] = acc_zero();
    if (s.start > 0) move_state(state, s.state, false);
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
