/* gemm_narrow, gemm_medium, gemm_wide: out[i][j] = sum over k of in[i][k] * weights[j][k].
 * Grid:   x = tile of outputs, numbered by place_tile. args/gemm.h has the three tile sizes.
 * Reads:  n_cols of in: h16 [n_rows][stride], and of weights: h16 [n_weight_rows][stride].
 * Writes: out.values, in h16 or f32, after SwiGLU if asked, and perhaps the rows' padding; out.saturated.
 * Order:  one f32 accumulator for each output takes the matrix steps k = 0..15, 16..31, ... ascending, a last
 *         short step filled with zeros. K is never split, so the three tile sizes give the same bits. */
#include "portable/gemm/product.h"

#if WAVE_RDNA
#include "portable/gemm/held.h"
#endif
#if WAVE_RDNA == 2
#include "portable/gemm/dots.h"
#endif

enum { BAND_ROWS = 2048 }; /* of the input, which stay in L2 while the weights pass (place_tile) */

/* The most tiles of one wave. */
enum { MAX_DOWN = WAVE_RDNA == 2 ? 8 : 4, MAX_ACROSS = WAVE_RDNA == 2 ? 2 : 4 };

#if WAVE_RDNA

enum { HELD_RUNS = 12 };

/* Makes shared memory hold a step's stage, and starts loading the next one's. Step -1 only loads. */
DEVICE void turn_stage(const struct gemm_args *a, struct words4 *held, int step, int first_row, int first_col,
                       int rows, int cols, int depth, int threads) {
    struct words4 *weights = held + rows * depth / (threads * RUN);
    if (step >= 0) {
        block_sync();
        land_rows((h16 *)shared_memory(), held, rows, depth, threads);
        land_rows((h16 *)shared_memory() + rows * depth, weights, cols, depth, threads);
        block_sync();
    }
    int next = (step + 1) * depth;
    if (next >= a->n_cols) return;
    hold_rows(held, a->in + (size_t)first_row * a->stride, rows, a->out.n_rows - first_row, a->n_cols,
              a->stride, next, depth, threads);
    hold_rows(weights, a->weights + (size_t)first_col * a->stride, cols, a->n_weight_rows - first_col,
              a->n_cols, a->stride, next, depth, threads);
}

#else

/* Starts copying n_rows rows of one stage, into swizzled panels. Columns past the end become zeros, as do
 * rows past the end if zero_rows; otherwise those rows keep whatever they held, which reaches only sums that
 * are never stored. */
DEVICE void load_rows(h16 *to, const h16 *from, int n_rows, int n_valid_rows, bool zero_rows, int n_cols,
                      int stride, int first_col, int depth, int threads) {
    int lanes = depth / RUN, row = thread_index() / lanes, col = thread_index() % lanes * RUN;
    const h16 *source = from + first_col + col + (size_t)row * stride;
    size_t source_step = (size_t)(threads / lanes) * stride;
    to += (col / PANEL * n_rows + row) * PANEL + (col % PANEL ^ panel_swizzle(row));
    if (n_valid_rows >= n_rows && first_col + depth <= n_cols) {
        UNROLL for (int r = 0; r < n_rows; r += threads / lanes, source += source_step) {
            copy_async(to + r * PANEL, source, true);
        }
        return;
    }
    NO_UNROLL for (int r = 0; row + r < (zero_rows ? n_rows : min_int(n_rows, n_valid_rows));
                   r += threads / lanes) {
        copy_async(to + r * PANEL, source, row + r < n_valid_rows && first_col + col < n_cols);
        source += source_step;
    }
}

#endif

DEVICE void multiply_stage(struct acc sums[][MAX_ACROSS], int tiles_down, int tiles_across, const h16 *stage,
                           int wave_row, int wave_col, int rows, int cols, int depth) {
#if WAVE_RDNA == 2
    (void)tiles_across, (void)cols;
    dot_panel(sums, tiles_down, stage + wave_row * PANEL, stage + rows * depth + wave_col * PANEL);
#else
    UNROLL for (int k = 0; k < depth; k += TILE) {
        struct frag_b b[MAX_ACROSS];
        UNROLL for (int j = 0; j < tiles_across; j++) {
            b[j] = load_b_swizzled(stage + rows * depth + (k / PANEL * cols + wave_col + j * TILE) * PANEL,
                                   k % PANEL);
        }
        UNROLL for (int i = 0; i < tiles_down; i++) {
            struct frag_a left =
                load_a_swizzled(stage + (k / PANEL * rows + wave_row + i * TILE) * PANEL, k % PANEL);
            UNROLL for (int j = 0; j < tiles_across; j++) { acc_step(&sums[i][j], left, b[j]); }
        }
    }
#endif
}

DEVICE struct tile_place place_block(const struct gemm_args *a, int rows, int cols) {
    return place_tile(block_x(), (a->out.n_rows + rows - 1) / rows, (a->n_weight_rows + cols - 1) / cols,
                      BAND_ROWS / rows);
}

/* A wave computes tiles_down x tiles_across tiles. Waves for which no tile is left only help to load. */
DEVICE void gemm_block(const struct gemm_args *a, int tiles_down, int tiles_across, int rows, int cols,
                       int depth, int n_stages, int threads) {
    int waves_across = cols / (tiles_across * TILE), n_steps = (a->n_cols + depth - 1) / depth;
    struct tile_place place = place_block(a, rows, cols);
    int first_row = place.row * rows, first_col = place.col * cols;
    int wave_row = wave_index() / waves_across * tiles_down * TILE;
    int wave_col = wave_index() % waves_across * tiles_across * TILE;
    bool computes = wave_row < rows && first_row + wave_row < a->out.n_rows;
#if !WAVE_RDNA
    const h16 *in = a->in + (size_t)first_row * a->stride;
    const h16 *weights = a->weights + (size_t)first_col * a->stride;
#endif
    h16 *shared = (h16 *)shared_memory();

    struct acc sums[MAX_DOWN][MAX_ACROSS];
    UNROLL for (int i = 0; i < tiles_down; i++) {
        UNROLL for (int j = 0; j < tiles_across; j++) { sums[i][j] = acc_zero(); }
    }
#if WAVE_RDNA
    struct words4 held[HELD_RUNS] = {{{0}}};
    for (int step = -n_stages; step < n_steps; step++) {
        turn_stage(a, held, step, first_row, first_col, rows, cols, depth, threads);
        if (step >= 0 && computes)
            multiply_stage(sums, tiles_down, tiles_across, shared, wave_row, wave_col, rows, cols, depth);
    }
#else
    /* The first n_stages - 1 turns only load. Each turn loads into the stage that the last one read. */
    int stage_size = (rows + cols) * depth, filled = 0;
    for (int step = 1 - n_stages; step < n_steps; step++) {
        if (step >= 0) {
            copy_wait(n_stages - 2);
            block_sync();
        }
        int ahead = step + n_stages - 1;
        if (ahead < n_steps) {
            h16 *to = shared + filled * stage_size;
            load_rows(to, in, rows, a->out.n_rows - first_row, false, a->n_cols, a->stride, ahead * depth,
                      depth, threads);
            load_rows(to + rows * depth, weights, cols, a->n_weight_rows - first_col, true, a->n_cols,
                      a->stride, ahead * depth, depth, threads);
        }
        copy_commit();
        filled = filled + 1 == n_stages ? 0 : filled + 1;
        if (step < 0 || !computes) continue;
        multiply_stage(sums, tiles_down, tiles_across, shared + filled * stage_size, wave_row, wave_col, rows,
                       cols, depth);
    }
#endif
    block_sync();
    if (!computes) return;
    UNROLL for (int i = 0; i < tiles_down; i++) {
        store_sums(&a->out, sums[i], tiles_across, tiles_across, first_row + wave_row + i * TILE,
                   first_col + wave_col, shared + wave_index() * (STORE_BYTES / 2));
    }
}

#if WAVE_RDNA == 2

/* A lane takes a row of weights, and a wave every fourth row of the input, as far as there are any. */
DEVICE void dot_block(const struct gemm_args *a, int rows, int cols, int depth, int n_stages, int threads) {
    enum { WAVES = 4, OWN = TILE / WAVES };
    struct tile_place place = place_block(a, rows, cols);
    int first_row = place.row * rows, first_col = place.col * cols;
    int n_rows = a->out.n_rows - first_row - wave_index();
    const h16 *in = (const h16 *)shared_memory(), *weights = in + rows * depth;
    struct words4 held[HELD_RUNS] = {{{0}}};
    float sums[OWN] = {0};
    for (int step = -n_stages; step * depth < a->n_cols; step++) {
        turn_stage(a, held, step, first_row, first_col, rows, cols, depth, threads);
        NO_UNROLL for (int k = 0; step >= 0 && n_rows > 0 && k < depth; k += PANEL) {
            struct words4 own[PANEL / RUN];
            UNROLL for (int r = 0; r < PANEL / RUN; r++) {
                own[r] = run_at(weights + k * cols + swizzled_place(lane_index(), r * RUN));
            }
            UNROLL for (int i = 0; i < OWN; i++) {
                if (i * WAVES >= n_rows) continue;
                UNROLL for (int r = 0; r < PANEL / RUN; r++) {
                    sums[i] =
                        dot_run(run_at(in + k * rows + swizzled_place(wave_index() + i * WAVES, r * RUN)),
                                own[r], sums[i]);
                }
            }
        }
    }
    int first_output = a->out.swiglu ? first_col / 2 : first_col;
    int n_outputs = min_int(a->out.n_outputs - first_output, a->out.swiglu ? TILE : WAVE);
    UNROLL for (int i = 0; i < OWN; i++) {
        float up = lane_read_float(sums[i], lane_index() | TILE);
        int row = first_row + wave_index() + i * WAVES;
        if (i * WAVES < n_rows && lane_index() < n_outputs)
            store_output(&a->out, row, row, first_output + lane_index(),
                         a->out.swiglu ? swiglu(sums[i], up) : sums[i]);
    }
}

KERNEL(gemm_narrow, 128, 2, gemm_args) { dot_block(a, RDNA_GEMM_NARROW); }
KERNEL(gemm_medium, 128, 2, gemm_args) { gemm_block(a, 4, 2, RDNA_GEMM_MEDIUM); }
KERNEL(gemm_wide, 256, 1, gemm_args) { gemm_block(a, 8, 2, RDNA_GEMM_WIDE); }
#elif WAVE_RDNA
KERNEL(gemm_narrow, 128, 2, gemm_args) { gemm_block(a, 1, 2, RDNA_GEMM_NARROW); }
KERNEL(gemm_medium, 128, 2, gemm_args) { gemm_block(a, 2, 2, RDNA_GEMM_MEDIUM); }
KERNEL(gemm_wide, 256, 1, gemm_args) { gemm_block(a, 4, 4, RDNA_GEMM_WIDE); }
#else
KERNEL(gemm_narrow, 128, 2, gemm_args) { gemm_block(a, 1, 2, GEMM_NARROW); }
KERNEL(gemm_medium, 128, 2, gemm_args) { gemm_block(a, 2, 2, GEMM_MEDIUM); }
KERNEL(gemm_wide, 256, 1, gemm_args) { gemm_block(a, 4, 4, GEMM_WIDE); }
#endif
