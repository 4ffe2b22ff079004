/* The row-wise steps of hyper-connections. Their gates and the mix are an ending of the products: gemv.c and
 * grouped.c. */
#include "args/hc.h"
#include "portable/hc/gates.h"
#include "portable/rowwise/norm.h"

/* hc_spread: every stream becomes x.
 * Grid:   x = HC_WIDTH * row + stream. */
KERNEL(hc_spread, HC_THREADS, 16, hc_args) {
    const float *from = a->x + (size_t)(block_x() / HC_WIDTH) * a->width;
    for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN)
        store_run_f32(a->streams + (size_t)block_x() * a->width + i, load_run_f32(from + i));
}

/* hc_add_norm: writes a block's result back to a stream, and norms the stream for the next block.
 * Grid:   x = HC_WIDTH * row + stream.
 * Reads:  streams: f32; delta: h16 [row][width], or NULL; the stream's strength from `low`; weight, while the
 *         kernel before may still run.
 * Writes: streams; out: h16 [row][HC_WIDTH * width], unless NULL.
 * Order:  thread t adds the squares of runs t, t + 128, ... ascending; then block_sum. */
EARLY_KERNEL(hc_add_norm, HC_THREADS, 6, hc_args) {
    int row = block_x() / HC_WIDTH, stream = block_x() % HC_WIDTH;
    size_t first = (size_t)block_x() * a->width;
    struct norm_row r = {a->streams + first,
                         a->delta ? a->delta + (size_t)row * a->width : NULL,
                         a->out ? a->weight + stream * a->width : NULL,
                         a->out ? a->out + first : NULL,
                         a->saturated + row,
                         a->width,
                         a->epsilon,
                         {0}};
    struct held_row held = hold_weights(r, HC_THREADS);
    await_earlier_kernels();
    float low = a->delta ? a->low[(size_t)row * a->low_stride + a->rank + stream] : 0;
    add_and_normalize(r, held, 2 * sigmoid(low * (1.0f / HC_WIDTH)), HC_THREADS);
}

/* add_shares: adds up what each stream gives to `low`.
 * Grid:   x = row.
 * Reads:  shares: f32 [stream][row][stride].
 * Writes: sums: f32 [row][stride], the padding too.
 * Order:  from zero, streams ascending. */
KERNEL(add_shares, HC_THREADS, 8, shares_args) {
    for (int i = thread_index() * RUN; i < a->stride; i += HC_THREADS * RUN) {
        struct run sum = {{0}};
        UNROLL for (int s = 0; s < HC_WIDTH; s++) {
            struct run share = load_run_f32(a->shares + ((size_t)s * a->n_rows + block_x()) * a->stride + i);
            UNROLL for (int e = 0; e < RUN; e++) { sum.v[e] += share.v[e]; }
        }
        store_run_f32(a->sums + (size_t)block_x() * a->stride + i, sum);
    }
}

/* activate_low: out = silu(low / HC_WIDTH), the input of the gates.
 * Grid:   x = row.
 * Writes: out: h16 [row][rank]. */
KERNEL(activate_low, WAVE, 32, hc_args) {
    for (int i = thread_index() * RUN; i < a->rank; i += WAVE * RUN) {
        struct run low = activate_low_run(a->low + (size_t)block_x() * a->low_stride + i);
        store_run(a->out + (size_t)block_x() * a->rank + i, low, a->saturated + block_x());
    }
}
