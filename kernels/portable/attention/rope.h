/* Rotating a head by its position. */
#ifndef IDEM_KERNELS_PORTABLE_ATTENTION_ROPE_H
#define IDEM_KERNELS_PORTABLE_ATTENTION_ROPE_H

#include "portable/values.h"

/* Lane n of a head holds columns 8n to 8n + 7. Lane `partner` holds the other halves of their pairs. */
struct rotation {
    bool turns;
    int partner;
    struct run cosine, sine; /* the sine with the sign that this half needs */
};

DEVICE struct rotation find_rotation(const float *rope, int rope_size, int col, int rope_row) {
    int half = rope_size / 2;
    bool is_first = col < half;
    struct rotation r;
    r.turns = col < rope_size;
    r.partner = lane_index() + (r.turns ? (is_first ? half : -half) / RUN : 0);
    const float *angles = rope + (size_t)rope_row * rope_size + (r.turns ? 2 * (col % half) : 0);
    struct run pairs[2] = {load_run_f32(angles), load_run_f32(angles + RUN)};
    UNROLL for (int e = 0; e < RUN; e++) {
        r.cosine.v[e] = pairs[e / 4].v[e % 4 * 2];
        r.sine.v[e] = pairs[e / 4].v[e % 4 * 2 + 1] * (is_first ? -1.0f : 1.0f);
    }
    return r;
}

DEVICE struct run rotate(struct run x, const struct rotation *r) {
    UNROLL for (int e = 0; e < RUN; e++) {
        float other = lane_read_float(x.v[e], r->partner);
        if (r->turns) x.v[e] = fmaf(x.v[e], r->cosine.v[e], other * r->sine.v[e]);
    }
    return x;
}

#endif
