/* The row-wise steps of hyper-connections. Their gates and the mix are an ending of grouped.c. */
#include "args/hc.h"
#include "portable/values.h"

/* A block for each stream of each row. */
KERNEL(hc_spread, HC_THREADS, 16, hc_args) {
    const float *from = a->x + (size_t)(block_x() / HC_WIDTH) * a->width;
    for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN)
        store_run_f32(a->streams + (size_t)block_x() * a->width + i, load_run_f32(from + i));
}

/* Writes a block's result back and norms the stream for the next, in one pass over it. A block for each
 * stream of each row. Order: thread t adds the squares of runs t, t + 128, ... ascending; then block_sum. */
KERNEL(hc_add_norm, HC_THREADS, 12, hc_args) {
    int row = block_x() / HC_WIDTH, stream = block_x() % HC_WIDTH;
    float *values = a->streams + (size_t)block_x() * a->width, sum = 0;
    float low = a->delta ? a->low[(size_t)row * a->low_stride + a->rank + stream] : 0;
    NO_UNROLL for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN) {
        struct run x = load_run_f32(values + i);
        if (a->delta) {
            struct run delta = load_run(a->delta + (size_t)row * a->width + i);
            float strength = 2 * sigmoid(low * (1.0f / HC_WIDTH));
            UNROLL for (int e = 0; e < RUN; e++) x.v[e] = fmaf(strength, delta.v[e], x.v[e]);
            store_run_f32(values + i, x);
        }
        sum = add_squares(sum, x);
    }
    if (!a->out) return;
    sum = block_sum(sum, (float *)shared_memory(), HC_WAVES);
    NO_UNROLL for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN) {
        struct run x = load_run_f32(values + i);
        store_run(a->out + (size_t)block_x() * a->width + i,
                  normalize(x, sum, a->width, a->epsilon, a->weight + stream * a->width + i),
                  a->saturated + row);
    }
}

/* out = silu(low / HC_WIDTH), the input of the gates. A block for each row. */
KERNEL(activate_low, WAVE, 32, hc_args) {
    for (int i = thread_index() * RUN; i < a->rank; i += WAVE * RUN) {
        struct run low = load_run_f32(a->low + (size_t)block_x() * a->low_stride + i);
        UNROLL for (int e = 0; e < RUN; e++) low.v[e] = silu(low.v[e] * (1.0f / HC_WIDTH));
        store_run(a->out + (size_t)block_x() * a->rank + i, low, a->saturated + block_x());
    }
}
