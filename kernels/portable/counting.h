/* Sums of integers over lanes and blocks. */
#ifndef IDEM_KERNELS_PORTABLE_COUNTING_H
#define IDEM_KERNELS_PORTABLE_COUNTING_H

#include "wave/wave.h"

/* The sum over this lane and those below it. */
DEVICE int lanes_up_to(int value) {
    UNROLL for (int step = 1; step < WAVE; step *= 2) {
        int below = (int)lane_read((uint32_t)value, (lane_index() - step) & (WAVE - 1));
        if (lane_index() >= step) value += below;
    }
    return value;
}

DEVICE int sum_first(const int32_t *values, int count) {
    int sum = 0;
    NO_UNROLL for (int i = 0; i < count; i++) sum += values[i];
    return sum;
}

/* The sum over the threads below this one. `totals`, in shared memory and not in use, gets each wave's sum.
 */
DEVICE int threads_before(int value, int32_t *totals) {
    int up_to = lanes_up_to(value);
    if (lane_index() == WAVE - 1) totals[wave_index()] = up_to;
    block_sync();
    return sum_first(totals, wave_index()) + up_to - value;
}

#endif
