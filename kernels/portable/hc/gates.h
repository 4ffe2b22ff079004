/* The input of the hyper-connections' gates. */
#ifndef IDEM_KERNELS_PORTABLE_HC_GATES_H
#define IDEM_KERNELS_PORTABLE_HC_GATES_H

#include "portable/values.h"

DEVICE float activate_low_value(float low) { return silu(low * (1.0f / HC_WIDTH)); }

DEVICE struct run activate_low_run(const float *low) {
    struct run run = load_run_f32(low);
    UNROLL for (int e = 0; e < RUN; e++) { run.v[e] = activate_low_value(run.v[e]); }
    return run;
}

#endif
