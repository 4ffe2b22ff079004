/* What every tiled product shares, so that tile sizes and instructions cannot show in its results. */
#ifndef IDEM_KERNELS_PORTABLE_GEMM_PRODUCT_H
#define IDEM_KERNELS_PORTABLE_GEMM_PRODUCT_H

#include "args/gemm.h"
#include "portable/values.h"

struct tile_place {
    int row, col;
};

/* Tiles are numbered down bands of `band` tile rows, then across, so that the blocks that run together read
 * few rows of either operand and find them in L2. */
DEVICE struct tile_place place_tile(int index, int n_rows, int n_cols, int band) {
    int first_row = index / (band * n_cols) * band, height = min_int(band, n_rows - first_row);
    index -= first_row * n_cols;
    struct tile_place place = {first_row + index % height, index / height};
    return place;
}

DEVICE float swiglu(float gate, float up) { return silu(gate) * up; }

DEVICE struct acc swiglu_tile(struct acc gate, struct acc up) {
    UNROLL for (int e = 0; e < ACC_SIZE; e++) { gate.v[e] = swiglu(gate.v[e], up.v[e]); }
    return gate;
}

/* `row` is that of the output, and batch_row the one that a saturation is charged to. */
DEVICE void store_output(const struct product_out *out, int row, int batch_row, int col, float value) {
    size_t place = (size_t)row * out->stride + col;
    if (out->is_f32) {
        ((float *)out->values)[place] = value;
    } else {
        ((h16 *)out->values)[place] = narrow(value);
        note_saturation(out->saturated + batch_row, fabsf(value));
    }
}

/* Stores n_tiles (1 or 2) adjacent tiles of outputs. It may write the padding at the end of a row. */
DEVICE void store_outputs(const struct product_out *out, struct acc left, struct acc right, int n_tiles,
                          int first_row, int first_col, h16 *staging) {
    enum { STRIDE = STORE_COLS + SHARED_PAD, LANES_A_ROW = STORE_COLS / RUN };
    if (first_col >= out->n_outputs) return;
    if (out->is_f32) {
        UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
            int row = first_row + slot_row(slot), n_cols = out->stride - first_col;
            if (row >= out->n_rows) continue;
            float *to = (float *)out->values + (size_t)row * out->stride + first_col;
            store_slot_f32(to, left, slot, n_cols);
            if (n_tiles == 2) store_slot_f32(to + TILE, right, slot, n_cols - TILE);
        }
        return;
    }
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        store_slot(staging + slot_row(slot) * STRIDE, left, slot, true);
        if (n_tiles == 2) store_slot(staging + slot_row(slot) * STRIDE + TILE, right, slot, true);
        float largest = 0;
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            if (acc_slot(e) == slot) largest = fmaxf(largest, fmaxf(fabsf(left.v[e]), fabsf(right.v[e])));
        }
        int row = first_row + slot_row(slot);
        if (row < out->n_rows) note_saturation(out->saturated + row, largest);
    }
    wave_sync();
    UNROLL for (int pass = 0; pass < TILE * LANES_A_ROW / WAVE; pass++) {
        int row = (pass * WAVE + lane_index()) / LANES_A_ROW, col = lane_index() % LANES_A_ROW * RUN;
        if (col < n_tiles * TILE && first_row + row < out->n_rows && first_col + col < out->n_outputs)
            *(struct words4 *)((h16 *)out->values + (size_t)(first_row + row) * out->stride + first_col +
                               col) = *(const struct words4 *)(staging + row * STRIDE + col);
    }
    wave_sync();
}

/* Stores a wave's sums for 16 rows and n_tiles of weight rows, of the max_tiles (a constant, and even) that
 * it has. A SwiGLU's come in whole pairs. Sums for weight rows past the end must be zero. `staging` is the
 * wave's own STORE_BYTES of shared memory. */
DEVICE void store_sums(const struct product_out *out, const struct acc *sums, int n_tiles, int max_tiles,
                       int first_row, int first_weight_row, h16 *staging) {
    if (first_row >= out->n_rows) return;
    if (!out->swiglu) {
        UNROLL for (int t = 0; t < max_tiles; t += 2) {
            if (t >= n_tiles) break;
            store_outputs(out, sums[t], sums[t + 1], min_int(n_tiles - t, 2), first_row,
                          first_weight_row + t * TILE, staging);
        }
        return;
    }
    UNROLL for (int t = 0; t < max_tiles; t += 4) {
        if (t >= n_tiles) break;
        store_outputs(out, swiglu_tile(sums[t], sums[t + 1]),
                      t + 2 < max_tiles ? swiglu_tile(sums[t + 2], sums[t + 3]) : acc_zero(),
                      t + 2 < n_tiles ? 2 : 1, first_row, (first_weight_row + t * TILE) / 2, staging);
    }
}

#endif
