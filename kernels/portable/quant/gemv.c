/* The product for few rows, which is bound by the reading of its weights.
 *
 * A sum is one chain of matrix steps, so a strip is the work of one wave, and a narrow matrix leaves a
 * multiprocessor only a few. Such a wave must then issue little besides its steps. So a block has three kinds
 * of waves, which meet at one barrier for each K tile:
 *
 *   multipliers   one for each strip: dequantize a K tile into the operands of 16 steps, and take them
 *   loaders       one for two strips: keep their rings full, and work out the next K tile's factors
 *   one more      loads the input. Only this wave awaits the kernel before, so the rings fill meanwhile. */
#include "args/gemv.h"
#include "portable/gemm/product.h"
#include "portable/hc/gates.h"
#include "portable/quant/factors.h"

#if WAVE_RDNA
#include "portable/gemm/k_tiles_rdna.h"
#endif

enum { ROW_BYTES = GEMV_IN_STRIDE * sizeof(h16) };

/* What a block works on. */
struct work {
    const struct gemv_job *job;
    int first_strip; /* of outputs */
    int first_row;   /* if routed, its place in the routing's lists */
    int n_rows, n_k_tiles;
    int expert;
};

/* The strips of outputs of a block. Its first waves take those strips of the first matrix of the form, the
 * next ones the same strips of the second, and so on. */
DEVICE int output_strips(const struct gemv_job *job) { return job->n_strips >> job->form / 2; }

/* It has no rows if its tile lies past the routing's last. */
DEVICE struct work find_work(const struct gemv_args *a, int tile_rows) {
    int number = 0;
    NO_UNROLL while (number + 1 < a->n_jobs && block_x() >= a->jobs[number + 1].first_block) { number++; }
    const struct gemv_job *job = &a->jobs[number];
    unsigned block = (unsigned)(block_x() - job->first_block);
    int row_tile = (int)(block % (unsigned)job->n_row_tiles);
    struct work w;
    w.job = job;
    w.first_strip = (int)(block / (unsigned)job->n_row_tiles) * output_strips(job);
    w.first_row = row_tile * tile_rows;
    w.n_rows = min_int(tile_rows, job->out.n_rows - w.first_row);
    w.n_k_tiles = (job->n_cols + K_TILE - 1) / K_TILE;
    w.expert = 0;
    if (job->is_routed) {
        await_earlier_kernels();
        struct group_tile tile = a->routing.tiles[row_tile];
        w.expert = uniform(tile.expert);
        w.first_row = w.expert * a->routing.n_rows + uniform(tile.first);
        w.n_rows = uniform(tile.n_rows);
    }
    return w;
}

DEVICE const struct gemv_weights *weights_of(struct work w, int strip) {
    return &w.job->weights[w.job->form == GEMV_SWIGLU && 2 * strip >= w.job->n_strips];
}

DEVICE uint8_t *shared_at(int offset) { return (uint8_t *)shared_memory() + offset; }

DEVICE struct gemv_outputs *kept_outputs(void) { return (struct gemv_outputs *)shared_memory(); }

DEVICE uint8_t *input_stage(const struct gemv_args *a, int stage) {
    return shared_at((int)sizeof(struct gemv_outputs) + stage * a->in_rows * ROW_BYTES);
}

DEVICE uint8_t *ring_of(const struct gemv_job *job, int strip) {
    return shared_at(job->ring_offset + strip * job->ring_bytes);
}

DEVICE struct words4 *factors_at(struct work w, uint8_t *ring, int k_tile) {
    return (struct words4 *)(ring + w.job->ring_bytes - (1 + (k_tile & 1)) * w.job->factor_bytes);
}

DEVICE int next_in_ring(int stage, int n_stages) { return stage + 1 == n_stages ? 0 : stage + 1; }

/* ---- Loading the weights. Each half of a loader has a strip of its own. ---- */

/* A strip past the last output repeats the last. */
DEVICE const uint8_t *strip_source(const struct gemv_args *a, struct work w, int strip) {
    const struct gemv_job *job = w.job;
    const struct gemv_weights *weights = weights_of(w, strip);
    int n_strips = (job->out.n_outputs + TILE - 1) / TILE, n_own = output_strips(job);
    int index = min_int(w.first_strip + strip % n_own, n_strips - 1);
    if (job->form == GEMV_MIX) index += strip / n_own * n_strips;
    const uint8_t *first = job->is_routed ? a->experts[w.expert] + weights->offset : weights->strips;
    return first + (size_t)index * weights->strip_step;
}

/* What a lane copies: a piece from `from` to `to` in the first slot, and further ones at even steps. */
struct copier {
    const uint8_t *from;
    uint8_t *to;
    int n_left, stride;
};

/* Past the end of the strip come zeros, which every type reads as weights of zero. */
DEVICE void copy_packed(int type, struct copier *c, int slot_offset) {
    int n_bytes = (int)block_strip_bytes(type, K_TILE), own = lane_index() % TILE * PIECE;
    int n_valid = (c->n_left + BLOCK_GROUP - 1) / BLOCK_GROUP * n_bytes / K_TILE_GROUPS - own;
    UNROLL for (int i = 0; i < n_bytes; i += TILE * PIECE) {
        if (i + TILE * PIECE <= n_bytes || i + own < n_bytes)
            copy_async_once(c->to + slot_offset + i, c->from + i,
                            block_type(type).values == K_TILE || i < n_valid);
    }
    c->from += n_bytes;
}

/* Plain rows stay rows, as those of the input do. */
DEVICE void copy_dense(struct copier *c, int slot_offset) {
    int n_valid = c->n_left - lane_index() % TILE * RUN;
    const uint8_t *from = c->from;
    UNROLL for (int row = 0; row < TILE; row++) {
        UNROLL for (int col = 0; col < K_TILE; col += TILE * RUN) {
            copy_async_once(c->to + slot_offset + row * ROW_BYTES + col * sizeof(h16),
                            from + col * sizeof(h16), col < n_valid);
        }
        from += c->stride * sizeof(h16);
    }
    c->from += K_TILE * sizeof(h16);
}

/* Starts the next K tile's copies, if there is one, as one group. */
DEVICE void copy_k_tile(int type, struct copier *c, int slot_offset) {
    if (c->n_left > 0 && type == BLOCK_DENSE) copy_dense(c, slot_offset);
    if (c->n_left > 0 && type != BLOCK_DENSE) copy_packed(type, c, slot_offset);
    c->n_left -= K_TILE;
    copy_commit();
}

/* Between two barriers it starts on the slot that the multiplier has just left, and readies the K tile that
 * follows the multiplier's. Any factors come first: just after a barrier, the copies would hold up the
 * multipliers' first loads. Both strips have the type. A half without a strip repeats the other, in a spare
 * ring. */
DEVICE void load_typed(int type, const struct gemv_args *a, struct work w, int loader) {
    const struct gemv_job *job = w.job;
    int strip = 2 * loader + lane_index() / TILE, own = lane_index() % TILE;
    int slot_bytes = job->slot_bytes, end = job->n_stages * slot_bytes, filled = 0, ready = 0;
    uint8_t *ring = ring_of(job, strip);
    struct words4 *factors = factors_at(w, ring, 0), *other_factors = factors_at(w, ring, 1);
    const uint8_t *source = strip_source(a, w, min_int(strip, job->n_strips - 1));
    struct copier c = {source + own * PIECE, ring + own * PIECE, job->n_cols, job->stride};
    NO_UNROLL for (; filled < end - 2 * slot_bytes; filled += slot_bytes) { copy_k_tile(type, &c, filled); }
    bool is_deep = job->n_stages == GEMV_DEEP_STAGES, has_factors = !WAVE_RDNA && is_quantized(type);
    NO_UNROLL for (int n_left = w.n_k_tiles; n_left > 0; n_left--) {
        if (!has_factors) copy_k_tile(type, &c, filled);
        copy_wait(GEMV_DEEP_STAGES - 2 - has_factors);
        if (!is_deep) copy_wait(GEMV_STAGES - 2 - has_factors);
        wave_sync();
        UNROLL for (int half = 0; has_factors && half < 2; half++) {
            store_half_factors(type, ring + ready, own, half, factors);
        }
        if (has_factors) copy_k_tile(type, &c, filled);
        filled = filled + slot_bytes == end ? 0 : filled + slot_bytes;
        ready = ready + slot_bytes == end ? 0 : ready + slot_bytes;
        struct words4 *written = factors;
        factors = other_factors;
        other_factors = written;
        block_sync_apart();
    }
}

DEVICE void load_weights(const struct gemv_args *a, struct work w, int loader) {
    switch (weights_of(w, 2 * loader)->type) {
#define LOAD(id, ...)                                                                                        \
    case id: load_typed(id, a, w, loader); break;
        EACH_BLOCK_TYPE(LOAD)
#undef LOAD
    case BLOCK_DENSE: load_typed(BLOCK_DENSE, a, w, loader); break;
    default: load_typed(BLOCK_H16, a, w, loader);
    }
}

/* ---- Loading the input ---- */

/* Returns the row of the output that row lane_index() of the tile gives. */
DEVICE int keep_outputs(const struct gemv_args *a, struct work w) {
    int row = w.first_row + min_int(lane_index(), w.n_rows - 1);
    if (w.job->is_routed) row = a->routing.lists[row];
    kept_outputs()->rows[lane_index()] = row;
    if (lane_index() == 0) {
        kept_outputs()->first_strip = w.first_strip;
        kept_outputs()->n_rows = w.n_rows;
    }
    return row;
}

/* It runs ahead of the multipliers as a loader does. */
DEVICE void load_input(const struct gemv_args *a, struct work w, int tile_rows) {
    enum { MAX_ROWS = 2 * TILE };
    const struct gemv_job *job = w.job;
    int lead = a->in_stages - 2, filled = 0;
    await_earlier_kernels();
    int own_row = keep_outputs(a, w);
    if (job->is_routed) own_row /= job->pairs_a_row;
    uint32_t sources[MAX_ROWS]; /* in runs */
    UNROLL for (int row = 0; row < tile_rows; row++) {
        sources[row] = lane_read((uint32_t)own_row * (uint32_t)(job->stride / RUN), row);
    }
    const h16 *from = job->in + lane_index() * RUN;
    int n_left = job->n_cols - lane_index() * RUN;
    NO_UNROLL for (int turn = 0; turn < w.n_k_tiles + lead; turn++) {
        uint8_t *to = input_stage(a, filled) + lane_index() * PIECE;
        int n_rows = turn < w.n_k_tiles ? w.n_rows : 0;
        UNROLL for (int row = 0; row < tile_rows; row++) {
            if (row < n_rows) copy_async(to + row * ROW_BYTES, from + (size_t)sources[row] * RUN, n_left > 0);
        }
        copy_commit();
        from += K_TILE;
        n_left -= K_TILE;
        filled = next_in_ring(filled, a->in_stages);
        copy_wait(GEMV_DEEP_STAGES - 2);
        if (lead < GEMV_DEEP_STAGES - 2) copy_wait(gemv_input_stages(tile_rows, WAVE_RDNA) - 2);
        if (turn >= lead) block_sync_apart();
    }
}

/* The same for an input that has yet to be activated. Each block does that itself, which suits few rows. */
DEVICE void activate_input(const struct gemv_args *a, struct work w) {
    const struct gemv_job *job = w.job;
    int stage = 0;
    keep_outputs(a, w);
    await_earlier_kernels();
    NO_UNROLL for (int col = lane_index() * RUN; col < w.n_k_tiles * K_TILE; col += K_TILE) {
        h16 *to = (h16 *)input_stage(a, stage) + lane_index() * RUN;
        NO_UNROLL for (int row = w.first_row; row < w.first_row + w.n_rows; row++, to += GEMV_IN_STRIDE) {
            struct run low = {{0}};
            if (col < job->n_cols) low = activate_low_run(job->low + (size_t)row * job->low_stride + col);
            store_run(to, low, job->out.saturated + row);
        }
        stage = next_in_ring(stage, a->in_stages);
        block_sync_apart();
    }
}

/* ---- Multiplying ---- */

/* One K tile of a strip, and of the input. */
struct operands {
    const uint8_t *slot;
    struct grid grid;
    const struct words4 *factors;
    const h16 *in;
    int in_stride;
};

#if WAVE_RDNA

DEVICE void multiply_operands(int type, struct operands o, int tile_rows, int n_rows, struct acc *sums) {
    multiply_k_tile(type, o.slot, o.grid, (const struct h16_k_tile *)o.in, n_rows, tile_rows / TILE, sums);
}

#else

/* The weights of two steps. */
DEVICE void dequantize_group(int type, struct operands o, int group,
                             struct factors f[LANE_QUADS][HALF_GROUPS], struct frag_a steps[2]) {
    if (type == BLOCK_DENSE) {
        UNROLL for (int h = 0; h < 2; h++) {
            steps[h] = load_a((const h16 *)o.slot + group * BLOCK_GROUP + h * TILE, GEMV_IN_STRIDE);
        }
        return;
    }
    dequantize_in_turn(type, o.slot, o.grid, o.factors, group, f, steps);
}

DEVICE void multiply_group(struct operands o, int tile_rows, int group, const struct frag_a steps[2],
                           struct acc *sums) {
    const h16 *in = o.in + group * BLOCK_GROUP;
    if (tile_rows < TILE) {
        struct frag_b both = load_b_narrow(in, o.in_stride);
        UNROLL for (int h = 0; h < 2; h++) { acc_step_narrow(sums, steps[h], both, h); }
        return;
    }
    UNROLL for (int i = 0; i < 2 * tile_rows / TILE; i++) {
        int h = i / (tile_rows / TILE), t = i % (tile_rows / TILE);
        acc_step(&sums[t], steps[h], load_b(in + t * TILE * GEMV_IN_STRIDE + h * TILE, GEMV_IN_STRIDE));
    }
}

/* Each group is dequantized ahead of the steps of the one before, whose latency it fills. */
DEVICE void multiply_operands(int type, struct operands o, int tile_rows, int n_rows, struct acc *sums) {
    (void)n_rows;
    struct factors f[LANE_QUADS][HALF_GROUPS];
    struct frag_a steps[K_TILE_GROUPS][2];
    dequantize_group(type, o, 0, f, steps[0]);
    UNROLL for (int i = 0; i < K_TILE_GROUPS; i++) {
        if (i + 1 < K_TILE_GROUPS) dequantize_group(type, o, i + 1, f, steps[i + 1]);
        multiply_group(o, tile_rows, i, steps[i], sums);
    }
}

#endif

/* On NVIDIA `type` is a constant. */
DEVICE void multiply_typed(int type, const struct gemv_args *a, struct work w, int strip, struct operands o,
                           int tile_rows, struct acc *sums) {
    const struct gemv_job *job = w.job;
    uint8_t *ring = ring_of(job, strip);
    int stage = 0, in_stage = 0, parity = 0;
    /* Nothing here may spill: a load from the stack would queue behind the loaders' copies from memory. */
    NO_UNROLL for (int n_left = w.n_k_tiles; n_left > 0; n_left--, parity ^= 1) {
        o.slot = (const uint8_t *)__builtin_assume_aligned(ring + stage * job->slot_bytes, PIECE);
        o.factors = factors_at(w, ring, parity);
        o.in = (const h16 *)input_stage(a, in_stage);
        stage = next_in_ring(stage, job->n_stages);
        in_stage = next_in_ring(in_stage, a->in_stages);
        block_sync_apart();
        multiply_operands(type, o, tile_rows, w.n_rows, sums);
    }
}

/* A strip's sums as [row][output], in place of its ring. */
DEVICE float *sums_of(const struct gemv_job *job, int strip) { return (float *)ring_of(job, strip); }

DEVICE void multiply(const struct gemv_args *a, struct work w, int strip, int tile_rows) {
    enum { MAX_TILES = 2 };
    int type = weights_of(w, strip)->type;
    struct operands o = {0};
    o.grid = shared_grid(weights_of(w, strip)->grid_offset);
    /* A lone row stands in for those that are not stored. */
    o.in_stride = a->in_rows == 1 ? 0 : GEMV_IN_STRIDE;
    struct acc sums[MAX_TILES] = {acc_zero(), acc_zero()};
#if WAVE_RDNA
    multiply_typed(type, a, w, strip, o, tile_rows, sums);
#else
    switch (type) {
#define MULTIPLY(id, ...)                                                                                    \
    case id:                                                                                                 \
        multiply_typed(id, a, w, strip, o, tile_rows, sums);                                                 \
        break;
        EACH_BLOCK_TYPE(MULTIPLY)
        MULTIPLY(BLOCK_DENSE, )
#undef MULTIPLY
    default: multiply_typed(BLOCK_H16, a, w, strip, o, tile_rows, sums);
    }
#endif
    wave_sync();
    UNROLL for (int i = 0; i < tile_rows * ACC_SIZE / TILE; i++) {
        int t = i / ACC_SIZE, e = i % ACC_SIZE;
        sums_of(w.job, strip)[(t * TILE + acc_col(e)) * GEMV_SUM_STRIDE + acc_row(e)] = sums[t].v[e];
    }
}

/* ---- Storing ---- */

/* `gates` is that of the first stream, and the others follow gate_step floats apart.
 * Order: from zero, one fmaf for each stream, ascending; then the division by their number. */
DEVICE float mix_streams(const struct gemv_job *job, const float *gates, int gate_step, int row, int output) {
    float mix = 0;
    UNROLL for (int s = 0; s < HC_WIDTH; s++) {
        float gate = sigmoid(unpack_low(pack_pair(gates[s * gate_step], 0)));
        mix =
            fmaf(gate, widen(job->streams[((size_t)row * HC_WIDTH + s) * job->out.n_outputs + output]), mix);
    }
    return mix * (1.0f / HC_WIDTH);
}

/* Half a wave takes one strip of outputs, in some of the rows. */
DEVICE void store_results(const struct gemv_args *a, const struct gemv_job *job) {
    int n_waves = gemv_waves(job->n_strips);
    unsigned n_strips = (unsigned)output_strips(job), half = (unsigned)thread_index() / TILE;
    int strip = (int)(half % n_strips), first = (int)(half / n_strips), step = (int)(2U * n_waves / n_strips);
    int form_step = (int)n_strips * job->ring_bytes / (int)sizeof(float);
    const float *sums = sums_of(job, strip) + thread_index() % TILE;
    struct product_out out = job->out;
    block_sync_apart();
    int output = (kept_outputs()->first_strip + strip) * TILE + thread_index() % TILE;
    int n_rows = kept_outputs()->n_rows;
    if (first >= step || output >= out.n_outputs) return;
    NO_UNROLL for (int i = first; i < n_rows; i += step) {
        const float *sum = sums + i * GEMV_SUM_STRIDE;
        int row = kept_outputs()->rows[i];
        float value = sum[0];
        if (job->form == GEMV_SWIGLU) value = swiglu(value, sum[form_step]);
        if (job->form == GEMV_MIX) value = mix_streams(job, sum, form_step, row, output);
        store_output(&out, row, WAVE_F16 && job->is_routed ? row / a->routing.n_chosen : row, output, value);
    }
}

/* gemv_8, gemv_16, gemv_32: out = weights in, for tiles of up to that many rows.
 * Grid:   for each job, (strips of outputs, tile of rows), the tile changing fastest.
 * Reads:  the weights, perhaps while the kernel before still runs. in: h16 [row][stride].
 * Writes: out: h16 or f32 [row or pair][stride]; the flags of saturated rows.
 * Order:  one f32 sum for each output, K ascending in matrix steps of 16, over the weights' 16-bit values
 *         (dequant.h). Every other product has the same order, and so the same bits. */
DEVICE void gemv(const struct gemv_args *a, int tile_rows) {
    struct work w = find_work(a, tile_rows);
    if (w.n_rows == 0) return;
    int wave = uniform(wave_index()), n_strips = w.job->n_strips, n_loaders = (n_strips + 1) / 2;
    int helper = gemv_helper(n_strips, wave);
    if (wave < n_strips) {
        UNROLL for (int i = 0; i < 2; i++) {
            const struct gemv_weights *weights = &w.job->weights[i];
            copy_grid(weights->type, weights->grid_bytes, weights->grid_offset, n_strips * WAVE);
        }
        multiply(a, w, wave, tile_rows);
    } else if (helper < 0 || helper > n_loaders) { /* other jobs may have more strips */
        NO_UNROLL for (int k_tile = 0; k_tile < w.n_k_tiles; k_tile++) { block_sync_apart(); }
    } else if (helper < n_loaders) {
        load_weights(a, w, helper);
    } else if (w.job->low) {
        activate_input(a, w);
    } else {
        load_input(a, w, tile_rows);
    }
    store_results(a, w.job);
}

#if !WAVE_RDNA
EARLY_KERNEL(gemv_8, GEMV_MOST_THREADS(GEMV_8_STRIPS), 1, gemv_args) { gemv(a, 8); }
#endif
EARLY_KERNEL(gemv_16, GEMV_MOST_THREADS(GEMV_16_STRIPS), 1, gemv_args) { gemv(a, 16); }
EARLY_KERNEL(gemv_32, GEMV_MOST_THREADS(GEMV_32_STRIPS), 1, gemv_args) { gemv(a, 32); }
