/* AMD's pipeline. Shared memory has room for one stage, and there are no asynchronous copies. So a block
 * *holds* the next stage in registers while it works on this one, and then *lands* it in shared memory
 * between two barriers. */
#ifndef IDEM_KERNELS_PORTABLE_GEMM_HELD_H
#define IDEM_KERNELS_PORTABLE_GEMM_HELD_H

#include "args/quant.h"
#include "portable/values.h"

/* Starts loading `depth` columns of n_rows. What lies past the end of either becomes zeros. */
DEVICE void hold_rows(struct words4 *held, const h16 *from, int n_rows, int n_valid_rows, int n_cols,
                      int stride, int first_col, int depth, int threads) {
    int lanes = depth / RUN, step = threads / lanes, row = thread_index() / lanes,
        col = thread_index() % lanes * RUN;
    /* A load takes a base that the lanes share and a 32-bit offset, with no further arithmetic. */
    uint32_t offset = (uint32_t)(row * stride + col) * sizeof(h16);
    const h16 *base = from + first_col;
    if (n_valid_rows >= n_rows && first_col + depth <= n_cols) {
        UNROLL for (int i = 0; i < n_rows / step; i++, base += step * stride) {
            held[i] = run_at((const uint8_t *)base + offset);
        }
        return;
    }
    int n_left = first_col + col < n_cols ? n_valid_rows - row : 0;
    UNROLL for (int i = 0; i < n_rows / step; i++, base += step * stride) {
        held[i] = load_or_zeros((const uint8_t *)base + offset, i * step < n_left);
    }
}

/* Writes what hold_rows loaded into swizzled panels. */
DEVICE void land_rows(h16 *to, const struct words4 *held, int n_rows, int depth, int threads) {
    int lanes = depth / RUN, step = threads / lanes, row = thread_index() / lanes,
        col = thread_index() % lanes * RUN;
    UNROLL for (int i = 0; i < n_rows / step; i++) {
        int first = i * step & -RUN; /* the swizzle repeats every 8 rows */
        *(struct words4 *)(to + (col & -PANEL) * n_rows + first * PANEL +
                           swizzled_place(row + i * step - first, col % PANEL)) = held[i];
    }
}

/* Starts loading n_bytes of contiguous memory, with zeros after n_valid. Each of n_lanes takes at most n_held
 * pieces of 16 bytes. */
DEVICE void hold_bytes(struct words4 *held, int n_held, const uint8_t *from, int n_bytes, int n_valid,
                       int lane, int n_lanes) {
    UNROLL for (int i = 0; i < n_held; i++) {
        int first = i * n_lanes * PIECE;
        if (first < n_bytes)
            held[i] =
                load_or_zeros(from + first + lane * PIECE, lane * PIECE < min_int(n_bytes, n_valid) - first);
    }
}

DEVICE void land_bytes(uint8_t *to, const struct words4 *held, int n_held, int n_bytes, int lane,
                       int n_lanes) {
    UNROLL for (int i = 0; i < n_held; i++) {
        int place = (i * n_lanes + lane) * PIECE;
        if (place < n_bytes) *(struct words4 *)(to + place) = held[i];
    }
}

#endif
