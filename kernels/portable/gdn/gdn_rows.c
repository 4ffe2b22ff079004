/* The row-wise ends of Gated DeltaNet (see gdn.h). */
#include "args/rowwise.h"
#include "portable/gdn/gdn.h"

/* gdn_conv: c = silu(causal convolution); q and k are then scaled to length 1.
 * Grid:   x = head of q, k or v; y = chunk. A thread takes 8 channels of 8 positions.
 * Reads:  in: the span's raw rows. The slot: the raw rows before those, and the open chunk's k and v.
 * Writes: heads: the whole chunk in panels, with zeros past the span's end, and for q before its start.
 * Order:  add_tap, and unit_length. */
KERNEL(gdn_conv, GDN_THREADS, 4, gdn_args) {
    enum { POSITIONS = GDN_CHUNK * DIM_LANES / GDN_THREADS, HISTORY = GDN_CONV_TAPS - 1 };
    struct chunk_info chunk = a->chunks[a->first_chunk + block_y()];
    struct span_info span = chunk.span;
    int head = block_x(), lane_col = thread_index() % DIM_LANES * RUN, col = head * GDN_HEAD_SIZE + lane_col;
    int first = thread_index() / DIM_LANES * POSITIONS, end = span.position + span.n_rows;

    /* Positions outside the sequence load its nearest row, so that no load waits behind a branch. */
    int oldest = span.position < HISTORY ? 0 : span.position - HISTORY;
    struct words4 raw[HISTORY + POSITIONS];
    UNROLL for (int i = 0; i < HISTORY + POSITIONS; i++) {
        int position = min_int(chunk.position + first + i - HISTORY, end - 1);
        raw[i] = run_at(raw_row(a, span, position < oldest ? oldest : position) + col);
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
        UNROLL for (int j = 0; j < GDN_CONV_TAPS; j++) { c = add_tap(c, taps[j], raw[i + j]); }
        c = activate_conv(c);
        if (head < 2 * a->n_key_heads) c = unit_length(c);
        h16 *place = to + panel_place(i, lane_col % PANEL);
        struct words4 zeros = {{0}};
        if (position >= span.position && position < end)
            store_run(place, c, a->batch.saturated + span.first_row + position - span.position);
        else if (position >= end || head < a->n_key_heads)
            *(struct words4 *)place = zeros;
        else
            *(struct words4 *)place = run_at(kept_row(a, span.slot, head, first + i) + lane_col);
    }
}

/* gdn_gate: norms and gates each head of the scan's outputs, in place.
 * Grid:   x = row of the batch. It leaves the rows of steps alone.
 * Reads:  z from `in`.
 * Order:  a lane adds the squares of its 8 values, ascending; then lanes_sum over the head's 16 lanes. */
KERNEL(gdn_gate, ROW_THREADS, 4, gdn_args) {
    int row = block_x(), width = a->n_value_heads * GDN_HEAD_SIZE;
    if (is_gdn_step(a->batch.spans[a->batch.row_spans[row]])) return;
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
}
