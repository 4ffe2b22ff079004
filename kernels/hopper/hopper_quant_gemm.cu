/* The product with quantized weights on wgmma, for more rows than gemv.c suits and too few to pay for
 * dequantizing the matrix into memory.
 *
 * The weights are the left operand, which wgmma takes from registers. So each wave keeps its own strip's ring
 * full and dequantizes the next steps while the tensor cores work on the last. One more thread feeds a ring
 * of input panels by TMA. Its stages have a `full` barrier, which the copies complete, and an `empty` one, at
 * which each multiplying wave arrives once its steps have read the stage. */
#include "args/quant_wgmma.h"
#include "hopper/columns.h"
#include "hopper/pipeline.h"
#include "hopper/strip_ring.h"
#include "hopper/wgmma.h"

enum { PANEL_STEPS = HOPPER_DEPTH / TILE, HALF_PANELS = K_TILE / 2 / HOPPER_DEPTH };

DEVICE struct wgmma_shared *fixed_shared(void) { return (struct wgmma_shared *)shared_memory(); }

/* TMA is slow at filling rows with zeros, so the last tile moves back and stores some rows a second time. */
DEVICE int first_row(const struct wgmma_args *a, int tile_rows) {
    return min(block_x() % a->n_row_tiles * tile_rows, a->out.n_rows - a->box_rows);
}

DEVICE void feed_input(const struct wgmma_args *a, struct pipeline p, int tile_rows) {
    int n_panels = wgmma_stage_panels(tile_rows), row = first_row(a, tile_rows);
    prefetch_map(&a->in);
    await_earlier_kernels();
    NO_UNROLL for (int col = 0; col < a->n_cols; col += n_panels * HOPPER_DEPTH) {
        uint32_t stage = p.stages + p.stage * wgmma_stage_bytes(tile_rows), full = p.full + 8 * p.stage;
        barrier_wait(p.empty + 8 * p.stage, p.parity ^ 1);
        barrier_expect(full, n_panels * a->box_rows * HOPPER_LINE_BYTES);
        UNROLL for (int i = 0; i < n_panels; i++) {
            load_box(stage + i * tile_rows * HOPPER_LINE_BYTES, &a->in, col + i * HOPPER_DEPTH, row, full, 0);
        }
        next_stage(&p, a->n_stages);
    }
}

/* The steps of the panel before still read their operands, so the compiler keeps two sets. */
DEVICE void issue_panel(const struct pipeline *p, int within, int tile_rows,
                        const struct frag_a steps[PANEL_STEPS], struct acc *sums) {
    uint64_t in = tile_descriptor(p->stages + p->stage * wgmma_stage_bytes(tile_rows));
    wgmma_begin();
    UNROLL for (int k = 0; k < PANEL_STEPS; k++) {
        wgmma_held_rows_step(sums, tile_rows, steps[k],
                             in + (within * tile_rows * HOPPER_LINE_BYTES / 16 + 2 * k));
    }
    wgmma_commit();
}

/* A narrow matrix leaves a wave alone on its scheduler, where nothing else hides a wait. So half a K tile is
 * loaded a panel before its use, and the next K tile's factors are worked out beside this one's second half.
 */
DEVICE void multiply_typed(int type, const struct wgmma_args *a, struct strip s, struct pipeline p,
                           int tile_rows, struct acc *sums) {
    int n_panels = wgmma_stage_panels(tile_rows), unreleased = -1;
    open_slot(type, a, &s, false);
    struct held_half held = hold_half(type, a, &s, 0);
    NO_UNROLL for (int n_left = a->n_cols / K_TILE; n_left > 0; n_left--) {
        UNROLL for (int panel = 0; panel < 2 * HALF_PANELS; panel++) {
            int within = panel % n_panels;
            if (within == 0) barrier_wait(p.full + 8 * p.stage, p.parity);
            if (panel == HALF_PANELS) {
                leave_slot(a, &s);
                open_slot(type, a, &s, n_left == 1);
            }
            struct frag_a steps[PANEL_STEPS];
            UNROLL for (int k = 0; k < PANEL_STEPS; k++) {
                steps[k] = dequantize_step(type, &held, panel % HALF_PANELS * PANEL_STEPS + k);
            }
            if (panel % HALF_PANELS == HALF_PANELS - 1)
                held = hold_half(type, a, &s, 1 - panel / HALF_PANELS);
            issue_panel(&p, within, tile_rows, steps, sums);
            WGMMA_WAIT(1);
            if (within == 0) {
                if (unreleased >= 0 && lane_index() == 0) barrier_arrive(p.empty + 8 * unreleased, 0);
                unreleased = p.stage;
            }
            if (within == n_panels - 1) next_stage(&p, a->n_stages);
        }
    }
    WGMMA_WAIT(0);
    pin_sums(sums, tile_rows / TILE);
}

DEVICE void multiply(const struct wgmma_args *a, struct strip s, struct pipeline p, int tile_rows,
                     struct acc *sums) {
    for (int slot = 0; slot < a->n_slots; slot++) fill_slot(a, &s, slot);
    pin_sums(sums, tile_rows / TILE);
    switch (s.type) {
#define MULTIPLY(id, ...)                                                                                    \
    case id: multiply_typed(id, a, s, p, tile_rows, sums); break;
        EACH_BLOCK_TYPE(MULTIPLY)
#undef MULTIPLY
    default: multiply_typed(BLOCK_H16, a, s, p, tile_rows, sums);
    }
}

DEVICE void store_f32(const struct product_out *out, const struct acc *sums, int n_tiles, struct columns c) {
    int first_output = c.first_weight_row + wave_index() % WGMMA_GROUP_STRIPS * TILE;
    float *first = (float *)out->values + (size_t)c.first_row * out->stride + first_output;
    UNROLL for (int i = 0; i < n_tiles * ACC_SIZE; i++) {
        int t = i / ACC_SIZE, e = i % ACC_SIZE, row = t * TILE + acc_col(e);
        if (row < c.n_rows && first_output + acc_row(e) < out->n_outputs)
            first[row * out->stride + acc_row(e)] = sums[t].v[e];
    }
}

/* A warpgroup past the last repeats it, and stores nothing. In a SwiGLU, even waves take the gate. */
DEVICE void run_group(const struct wgmma_args *a, struct pipeline p, int wave, int tile_rows) {
    enum { MAX_TILES = 256 / TILE };
    int number = block_x() / a->n_row_tiles * a->n_groups + wave / WGMMA_GROUP_STRIPS;
    int group = min(number, a->n_all_groups - 1), index = a->out.swiglu ? wave % 2 : 0;
    while (!a->out.swiglu && index + 1 < a->n_parts && group >= a->parts[index + 1].first_group) index++;
    const struct wgmma_part *part = &a->parts[index];
    int first_strip = (group - part->first_group) * WGMMA_GROUP_STRIPS;
    int strip = min((first_strip + wave % WGMMA_GROUP_STRIPS) >> a->out.swiglu, (part->n_rows - 1) / TILE);
    struct strip s = {0};
    s.type = part->type;
    s.k_tile_bytes = (int)block_strip_bytes(s.type, K_TILE);
    s.n_left = a->n_cols / K_TILE;
    s.next = part->strips + (size_t)strip * s.n_left * s.k_tile_bytes;
    s.grid = shared_grid(part->grid_offset);
    s.ring = (uint8_t *)shared_memory() + a->ring_offset + wave * a->ring_bytes;
    s.landed = shared_address(fixed_shared()->landed[wave]);
    struct acc sums[MAX_TILES];
    UNROLL for (int t = 0; t < MAX_TILES; t++) { sums[t] = acc_zero(); }
    multiply(a, s, p, tile_rows, sums);
    if (number != group) return;

    struct product_out out = a->out;
    out.values = (uint8_t *)out.values + part->first_output * (out.is_f32 ? sizeof(float) : sizeof(h16));
    out.n_outputs = part->n_rows;
    uint8_t *staging = s.ring - wave % WGMMA_GROUP_STRIPS * a->ring_bytes;
    struct columns c = {(h16 *)staging, first_strip * TILE, a->box_rows, first_row(a, tile_rows), NULL, 1};
    if (out.is_f32) {
        store_f32(&out, sums, tile_rows / TILE, c);
        return;
    }
    group_sync(); /* the staging was the group's rings */
    store_columns_as_rows(&out, c, sums, tile_rows / TILE);
}

/* hopper_quant_gemm_32, _64, _128 and _256: out = weights in, for tiles of that many rows.
 * Grid:   (n_groups warpgroups of 4 strips, tile of rows), the tile changing fastest.
 * Reads:  the weights, while the kernel before may still run. in: h16 [row][n_cols], in whole K tiles.
 * Writes: out: h16, or f32 unless it is a SwiGLU; the flags of saturated rows.
 * Order:  that of gemv.c. */
DEVICE void quant_gemm(const struct wgmma_args *a, int tile_rows) {
    struct wgmma_shared *shared = fixed_shared();
    int n_waves = a->n_groups * WGMMA_GROUP_STRIPS, wave = uniform(wave_index());
    uint32_t end = shared_address(shared) + a->ring_offset + n_waves * a->ring_bytes;
    struct pipeline p = {(end + 1023) / 1024 * 1024, shared_address(shared->full),
                         shared_address(shared->empty), 0, 0};
    if (thread_index() < a->n_stages) {
        barrier_init(p.full + 8 * thread_index(), 1);
        barrier_init(p.empty + 8 * thread_index(), n_waves);
    }
    if (thread_index() < n_waves * WGMMA_MAX_SLOTS)
        barrier_init(shared_address(shared->landed) + 8 * thread_index(), 1);
    NO_UNROLL for (int i = 0; i < a->n_parts; i++) {
        copy_grid(a->parts[i].type, a->parts[i].grid_bytes, a->parts[i].grid_offset,
                  wgmma_threads(a->n_groups));
    }
    publish_barriers(1);
    if (wave < n_waves) {
        if (tile_rows == 256)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        else
            asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        run_group(a, p, wave, tile_rows);
    } else {
        if (tile_rows == 256)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        else
            asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (thread_index() == n_waves * WAVE) feed_input(a, p, tile_rows);
    }
}

EARLY_KERNEL(hopper_quant_gemm_32, (WGMMA_MAX_GROUPS + 1) * GROUP_THREADS, 1, wgmma_args) {
    quant_gemm(a, 32);
}
EARLY_KERNEL(hopper_quant_gemm_64, (WGMMA_MAX_GROUPS + 1) * GROUP_THREADS, 1, wgmma_args) {
    quant_gemm(a, 64);
}
EARLY_KERNEL(hopper_quant_gemm_128, (WGMMA_MAX_GROUPS + 1) * GROUP_THREADS, 1, wgmma_args) {
    quant_gemm(a, 128);
}
EARLY_KERNEL(hopper_quant_gemm_256, (WGMMA_TALL_GROUPS + 1) * GROUP_THREADS, 1, wgmma_args) {
    quant_gemm(a, 256);
}
