/* The row-wise ends of Gated DeltaNet (see gdn.h). */
#include "args/rowwise.h"
#include "portable/gdn/gdn.h"

/* c = silu(causal convolution), the taps added oldest first; q and k are then scaled to length 1 (q's further
 * 1 / sqrt(128) is left to gdn_gate). Block (head, chunk); a thread takes 8 channels of 8 positions. */
KERNEL(gdn_conv, GDN_THREADS, 4, gdn_args) {
    enum { POSITIONS = GDN_CHUNK * DIM_LANES / GDN_THREADS, HISTORY = GDN_CONV_TAPS - 1 };
    struct chunk_info chunk = a->batch.chunks[a->first_chunk + block_y()];
    struct span_info span = chunk.span;
    int head = block_x(), lane_col = thread_index() % DIM_LANES * RUN, col = head * GDN_HEAD_SIZE + lane_col;
    int first = thread_index() / DIM_LANES * POSITIONS, end = span.position + span.n_rows;

    /* Positions outside the sequence load its nearest row, so that no load waits behind a branch. */
    struct words4 raw[HISTORY + POSITIONS];
    UNROLL for (int i = 0; i < HISTORY + POSITIONS; i++) {
        int position = min_int(chunk.position + first + i - HISTORY, end - 1);
        position = position < 0 ? 0 : position;
        const h16 *kept = gdn_ring_row(a, span.slot, position), *given = gdn_input_row(a, span, position);
        raw[i] = *(const struct words4 *)((position < span.position ? kept : given) + col);
    }
    UNROLL for (int i = 0; i < HISTORY; i++) {
        UNROLL for (int w = 0; w < 4; w++) raw[i].w[w] = chunk.position + first == 0 ? 0 : raw[i].w[w];
    }
    struct run taps[GDN_CONV_TAPS];
    UNROLL for (int j = 0; j < GDN_CONV_TAPS; j++) taps[j] =
        load_run_f32(a->conv + j * gdn_n_heads(a) * GDN_HEAD_SIZE + col);

    h16 *to = gdn_head(a, block_y(), head) + panel_place(first, lane_col & -PANEL);
    UNROLL for (int i = 0; i < POSITIONS; i++) {
        int position = chunk.position + first + i;
        struct run c = {{0}};
        UNROLL for (int j = 0; j < GDN_CONV_TAPS; j++) {
            struct run m = unpack_run(raw[i + j]);
            UNROLL for (int e = 0; e < RUN; e++) c.v[e] = fmaf(taps[j].v[e], m.v[e], c.v[e]);
        }
        UNROLL for (int e = 0; e < RUN; e++) c.v[e] = silu(c.v[e]);
        if (head < 2 * a->n_key_heads) {
            float r = fast_rsqrt(lanes_sum(add_squares(0, c), DIM_LANES) + 1e-6f);
            UNROLL for (int e = 0; e < RUN; e++) c.v[e] *= r;
        }
        struct words4 zeros = {{0}};
        uint8_t reported_earlier;
        if (position >= end)
            *(struct words4 *)(to + panel_place(i, lane_col % PANEL)) = zeros;
        else if (position < span.position)
            store_run(to + panel_place(i, lane_col % PANEL), c, &reported_earlier);
        else
            store_run(to + panel_place(i, lane_col % PANEL), c,
                      a->batch.saturated + span.first_row + position - span.position);
    }
}

/* Finishes each head in place; a block for each row. It runs last, when nothing reads the ring any more. */
KERNEL(gdn_gate, ROW_THREADS, 4, gdn_args) {
    int row = block_x(), width = a->n_value_heads * GDN_HEAD_SIZE;
    const h16 *z = a->in + (size_t)row * a->in_stride + gdn_n_heads(a) * GDN_HEAD_SIZE;
    h16 *out = a->out + (size_t)row * width;
    for (int first = wave_index() * WAVE * RUN; first < width; first += ROW_THREADS * RUN) {
        int i = first + lane_index() * RUN;
        struct run o = {{0}}, gate = {{0}};
        if (i < width) {
            o = load_run(out + i);
            gate = load_run(z + i);
        }
        o = scale_output(o);
        o = gate_output(a, o, lanes_sum(add_squares(0, o), DIM_LANES),
                        load_run_f32(a->norm + i % GDN_HEAD_SIZE), activate_gate(a, gate));
        if (i < width) store_run(out + i, o, a->batch.saturated + row);
    }
    struct span_info span = a->batch.spans[a->batch.row_spans[row]];
    int position = span.position + row - span.first_row;
    if (position < first_kept_position(span)) return;
    for (int i = thread_index() * RUN; i < a->ring_stride; i += ROW_THREADS * RUN)
        keep_run(a, span, position, i);
}
