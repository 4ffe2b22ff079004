/* Sums whose weights were the right operand, their lines in the order of line_row. Two tiles then give a lane
 * a run of 8 adjacent outputs for each of its rows. */
#ifndef IDEM_KERNELS_HOPPER_RUNS_H
#define IDEM_KERNELS_HOPPER_RUNS_H

#include "portable/values.h"

/* The first output of this lane's run number `run`. */
DEVICE int run_start(int run) { return (4 * run + lane_index() % 4) * RUN; }

DEVICE float *run_value(struct acc *sums, int slot, int run, int i) {
    return &sums[2 * run + i / 4].v[i / 2 % 2 * 4 + 2 * slot + i % 2];
}

DEVICE struct run take_run(struct acc *sums, int slot, int run) {
    struct run values;
    UNROLL for (int i = 0; i < RUN; i++) { values.v[i] = *run_value(sums, slot, run, i); }
    return values;
}

#endif
