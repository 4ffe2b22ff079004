/* Products on RDNA2, which has no matrix instruction but adds two f16 products, or four of bytes, to a lane's
 * sum at the full rate. A lane keeps a small rectangle of sums and reads their operands from shared memory,
 * where lanes that want the same run share one read. So a product costs only the rows that it has.
 *
 * Order: each sum takes its products in pairs, k ascending, whichever of these functions computes it. */
#ifndef IDEM_KERNELS_PORTABLE_GEMM_DOTS_H
#define IDEM_KERNELS_PORTABLE_GEMM_DOTS_H

#include "portable/values.h"

enum { DOT_MAX_ROWS = 8 };

/* One panel of many rows. A lane keeps the sums of n_down rows and 16 columns, where n_down x 2 accumulators
 * have them: with 8 rows, 24 reads feed 512 dots. */
DEVICE void dot_panel(struct acc sums[][2], int n_down, const h16 *in, const h16 *weights) {
    NO_UNROLL for (int k = 0; k < PANEL; k += RUN) {
        struct words4 rows[DOT_MAX_ROWS];
        UNROLL for (int i = 0; i < n_down; i++) {
            rows[i] = run_at(in + i * TILE * PANEL + swizzled_place(slot_row(0), k));
        }
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            UNROLL for (int j = 0; j < 2; j++) {
                struct words4 column = run_at(weights + j * TILE * PANEL + swizzled_place(acc_col(e), k));
                UNROLL for (int i = 0; i < n_down; i++) {
                    sums[i][j].v[e] = dot_run(rows[i], column, sums[i][j].v[e]);
                }
            }
        }
    }
}

/* In the quantized products a lane has one row of weights, and its accumulator's columns are input rows. The
 * columns are taken in three lots, and a lot without rows is skipped. */
enum { DOT_LOTS = 3 };

DEVICE int lot_start(int lot) { return lot < 2 ? lot : 4 * (lot - 1); }
DEVICE bool lot_is_needed(int lot, int n_rows) { return half_col(0, lot_start(lot)) < n_rows; }

DEVICE struct words4 operand_run(struct frag_a a, int run) {
    struct words4 words = {{a.r[4 * run], a.r[4 * run + 1], a.r[4 * run + 2], a.r[4 * run + 3]}};
    return words;
}

/* Multiplies n_steps of each of n_strips of weights with the first n_rows of a tile of input. If panel_k is
 * negative, the tile starts at `in`. Otherwise it starts at that column of the swizzled panel `in`. */
DEVICE void dot_steps(struct acc *sums, int n_strips, const struct frag_a *weights, int n_steps,
                      const h16 *in, int stride, int panel_k, int n_rows) {
    UNROLL for (int lot = 0; lot < DOT_LOTS; lot++) {
        if (!lot_is_needed(lot, n_rows)) break;
        UNROLL for (int run = 0; run < 2 * n_steps; run++) {
            UNROLL for (int e = lot_start(lot); e < lot_start(lot + 1); e++) {
                struct words4 values =
                    run_at(in + (panel_k < 0 ? acc_col(e) * stride + run * RUN
                                             : swizzled_place(acc_col(e), panel_k + run * RUN)));
                UNROLL for (int i = 0; i < n_strips; i++) {
                    sums[i].v[e] =
                        dot_run(operand_run(weights[i * n_steps + run / 2], run % 2), values, sums[i].v[e]);
                }
            }
        }
        UNROLL for (int i = 0; i < n_strips; i++) { settle(&sums[i]); }
    }
}

#endif
