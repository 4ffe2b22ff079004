/* A ring of stages in shared memory, each with a barrier that says it is full and one that says it is empty.
 */
#ifndef IDEM_KERNELS_HOPPER_PIPELINE_H
#define IDEM_KERNELS_HOPPER_PIPELINE_H

#include "args/grouped.h"
#include "hopper/hopper.h"

struct pipeline {
    uint32_t stages, full, empty; /* addresses of the ring, and of its two arrays of barriers */
    int stage, parity;
};

DEVICE void next_stage(struct pipeline *p, int n_stages) {
    if (++p->stage < n_stages) return;
    p->stage = 0;
    p->parity ^= 1;
}

/* pair / n_chosen, which floats give exactly for any pair below 2^20, in far fewer instructions. */
DEVICE uint32_t row_of_pair(const struct routing *routing, uint32_t pair) {
    return (uint32_t)(((float)pair + 0.5f) * fast_rcp((float)routing->n_chosen));
}

/* Runs CASE(n) for each width n of a wgmma that is a multiple of 16. */
#define FOUR_WIDTHS(CASE, base) CASE((base) + 16) CASE((base) + 32) CASE((base) + 48) CASE((base) + 64)
#define EACH_WIDTH(CASE)                                                                                     \
    FOUR_WIDTHS(CASE, 0) FOUR_WIDTHS(CASE, 64) FOUR_WIDTHS(CASE, 128) FOUR_WIDTHS(CASE, 192)

#endif
