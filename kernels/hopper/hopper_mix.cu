/* The gates of the hyper-connections and the mix of the streams, on wgmma.
 *
 * A block keeps the weights of 64 outputs in shared memory, for all four streams, and rows pass by in
 * registers. So nothing is staged, and its two warpgroups never meet: while one takes its sigmoids, the
 * tensor cores work for the other. A product is half the outputs of every stream.
 *
 * The two blocks of a cluster share a block of fp8 math, and send each other their rows' ranges. A mailbox's
 * `received` completes when those have landed. A warpgroup has two mailboxes, and the other block writes one
 * again only after it has received the next ranges, which are sent after that mailbox was read. */
#include "args/hc.h"
#include "hopper/runs.h"
#include "hopper/wgmma.h"
#include "portable/hc/gates.h"
#include "portable/quant/dequantize.h"
#include "portable/rowwise/fp8_rows.h"

enum {
    STEPS = MIX_RANK / TILE,
    HALF_COLS = MIX_COLS / 2,
    LINES = HC_WIDTH * HALF_COLS,
    PANEL_BYTES = LINES * HOPPER_LINE_BYTES
};

DEVICE struct mix_shared *mix_shared(void) { return (struct mix_shared *)shared_pointer(aligned_shared()); }

DEVICE int first_output(const struct mix_args *a) { return block_x() % (a->width / MIX_COLS) * MIX_COLS; }

/* A thread takes one output of one stream. */
DEVICE void dequantize_weights(int type, const struct mix_args *a) {
    int stream = thread_index() / MIX_COLS, output = thread_index() % MIX_COLS;
    int line = stream * HALF_COLS + line_row(output % HALF_COLS);
    size_t strip = (stream * a->width + first_output(a) + output) / TILE;
#pragma unroll 2
    for (int col = 0; col < MIX_RANK; col += BLOCK_GROUP) {
        struct words4 runs[4];
        dequantize_typed(type, a->gates + strip * block_strip_bytes(type, MIX_RANK), global_grid(type),
                         output % TILE, col / BLOCK_GROUP, runs);
        h16 *to = mix_shared()->weights[output / HALF_COLS][col / PANEL][line];
        UNROLL for (int i = 0; i < 4; i++) {
            store_shared(to + ((col % PANEL + i * RUN) ^ panel_swizzle(line)), runs[i]);
        }
    }
}

DEVICE void load_weights(const struct mix_args *a) {
    switch (a->type) {
#define LOAD(id, values, ...)                                                                                \
    case id:                                                                                                 \
        if (MIX_RANK % (values) == 0) dequantize_weights(id, a);                                             \
        break;
        EACH_BLOCK_TYPE(LOAD)
#undef LOAD
    default: dequantize_weights(BLOCK_H16, a);
    }
    publish_shared();
}

/* This wave's first row in a warpgroup's tile. */
DEVICE int wave_row(int tile) { return tile * GROUP_ROWS + wave_index() % 4 * TILE; }

DEVICE void load_operands(const struct mix_args *a, int tile, struct frag_a low[STEPS]) {
    const struct words4 *from = (const struct words4 *)(a->activated + (size_t)wave_row(tile) * MIX_RANK);
    UNROLL for (int k = 0; k < STEPS; k++) {
        struct words4 words = from[k * WAVE + lane_index()];
        UNROLL for (int i = 0; i < 4; i++) { low[k].r[i] = words.w[i]; }
    }
}

/* Rows past the last repeat it. */
DEVICE void load_streams(const struct mix_args *a, int tile, int half,
                         struct words4 streams[ACC_SLOTS][HC_WIDTH]) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        size_t row = min(wave_row(tile) + slot_row(slot), a->n_rows - 1);
        const h16 *from = a->streams + row * HC_WIDTH * a->width + first_output(a) + run_start(half);
        UNROLL for (int s = 0; s < HC_WIDTH; s++) { streams[slot][s] = run_at(from + s * a->width); }
    }
}

DEVICE void multiply_half(const struct frag_a low[STEPS], int half, struct acc gates[LINES / TILE]) {
    uint64_t weights = tile_descriptor(shared_address(mix_shared()->weights[half]));
    UNROLL for (int t = 0; t < LINES / TILE; t++) { gates[t] = acc_zero(); }
    pin_sums(gates, LINES / TILE);
    wgmma_begin();
    UNROLL for (int k = 0; k < STEPS; k++) {
        wgmma_held_rows_step(gates, LINES, low[k], weights + k / 4 * (PANEL_BYTES >> 4) + k % 4 * 2);
    }
    wgmma_commit();
    WGMMA_WAIT(0);
    pin_sums(gates, LINES / TILE);
}

DEVICE struct run mix_run(struct acc *gates, int slot, const struct words4 streams[HC_WIDTH]) {
    struct run mix = {{0}};
    UNROLL for (int s = 0; s < HC_WIDTH; s++) {
        struct run gate = take_run(gates, slot, s), stream = unpack_run(streams[s]);
        UNROLL for (int e = 0; e < RUN; e += 2) {
            uint32_t rounded = pack_pair(gate.v[e], gate.v[e + 1]);
            mix.v[e] = fmaf(sigmoid(unpack_low(rounded)), stream.v[e], mix.v[e]);
            mix.v[e + 1] = fmaf(sigmoid(unpack_high(rounded)), stream.v[e + 1], mix.v[e + 1]);
        }
    }
    UNROLL for (int e = 0; e < RUN; e++) { mix.v[e] *= 1.0f / HC_WIDTH; }
    return mix;
}

/* `turn` counts the warpgroup's tiles. */
DEVICE struct words4 exchange_ranges(struct words4 ranges, int turn) {
    int group = wave_index() / 4, thread = thread_index() % GROUP_THREADS;
    float *mailbox = mix_shared()->ranges[group][turn % 2][thread / 4];
    uint32_t received = shared_address(&mix_shared()->received[group][turn % 2]);
    if (thread == 0) barrier_expect(received, GROUP_THREADS / 4 * sizeof ranges);
    if (thread % 4 == 0) send_words(shared_address(mailbox), ranges, received, ~block_x() & 1);
    barrier_wait(received, turn / 2 % 2);
    return run_at(mailbox);
}

DEVICE void store_twin(const struct mix_args *a, int tile, int turn, struct words4 mixed[ACC_SLOTS][2]) {
    struct words4 ranges = {{0}};
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        float range = widen_range(FP8_LEAST_RANGE, unpack_run(mixed[slot][0]));
        ranges.w[slot] = float_to_bits(row_max(widen_range(range, unpack_run(mixed[slot][1]))));
    }
    struct words4 others = exchange_ranges(ranges, turn);
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        int row = wave_row(tile) + slot_row(slot), col = first_output(a) + run_start(0);
        float range = fmaxf(bits_to_float(ranges.w[slot]), bits_to_float(others.w[slot]));
        if (row >= a->n_rows) continue;
        UNROLL for (int half = 0; half < 2; half++) {
            store_codes(a->twin, row, col + half * HALF_COLS, unpack_run(mixed[slot][half]), FP8_MAX / range);
        }
        if (col % FP8_BLOCK == 0) store_scale(a->twin, row, col, range);
    }
}

/* hopper_activate_low: as activate_low, but leaves the operands of hopper_mix.
 * Grid:   x = 16 rows, up to a multiple of 64; a wave takes a step.
 * Writes: activated: [16 rows][step][lane], the last row repeated to the end. */
KERNEL(hopper_activate_low, MIX_RANK / TILE * WAVE, 2, mix_args) {
    struct words4 operand;
    UNROLL for (int i = 0; i < 4; i++) {
        int row = min(block_x() * TILE + acc_row(2 * i), a->n_rows - 1);
        const float *low = a->low + (size_t)row * a->low_stride + wave_index() * TILE + acc_col(2 * i);
        float first = activate_low_value(low[0]), second = activate_low_value(low[1]);
        operand.w[i] = pack_pair_saturated(first, second);
        note_saturation(a->saturated + row, fmaxf(fabsf(first), fabsf(second)));
    }
    ((struct words4 *)a->activated)[block_x() * STEPS * WAVE + thread_index()] = operand;
}

/* hopper_mix: as `grouped` in the form GROUPED_MIX.
 * Grid:   x = (share of the rows, 64 outputs), the outputs changing fastest, in clusters of two.
 * Reads:  the gates' weights, while the kernel before may still run; then activated, and the streams.
 * Writes: out: h16 [row][width], and any twin; the flags of saturated rows.
 * Order:  that of portable/quant/gemv.c. */
EARLY_KERNEL(hopper_mix, MIX_THREADS, 1, mix_args) {
    enum { GROUPS = MIX_THREADS / GROUP_THREADS };
    int n_col_blocks = a->width / MIX_COLS, n_tiles = (a->n_rows + GROUP_ROWS - 1) / GROUP_ROWS;
    int tile = block_x() / n_col_blocks * GROUPS + uniform(wave_index()) / 4;
    int step = gridDim.x / n_col_blocks * GROUPS;
    if (thread_index() < 2 * GROUPS)
        barrier_init(shared_address(mix_shared()->received) + 8 * thread_index(), 1);
    load_weights(a);
    publish_barriers(2);
    await_earlier_kernels();
    struct frag_a low[STEPS];
    load_operands(a, min(tile, n_tiles - 1), low);
    NO_UNROLL for (int turn = 0; tile < n_tiles; tile += step, turn++) {
        struct words4 mixed[ACC_SLOTS][2] = {{{{0}}}};
        /* Unrolled, both products would be moved ahead of the first's sigmoids, and spill. */
        NO_UNROLL for (int half = 0; half < 2; half++) {
            struct words4 streams[ACC_SLOTS][HC_WIDTH];
            struct acc gates[LINES / TILE];
            load_streams(a, tile, half, streams);
            multiply_half(low, half, gates);
            if (half == 1) load_operands(a, min(tile + step, n_tiles - 1), low);
            UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
                int row = wave_row(tile) + slot_row(slot);
                struct run mix = mix_run(gates, slot, streams[slot]);
                mixed[slot][0] = mixed[slot][1];
                mixed[slot][1] = pack_run(mix);
                if (row < a->n_rows)
                    store_run(a->out + (size_t)row * a->width + first_output(a) + run_start(half), mix,
                              a->saturated + row);
            }
        }
        if (!WAVE_F16 && a->twin.codes) store_twin(a, tile, turn, mixed);
    }
}
