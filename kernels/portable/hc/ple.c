/* Adding the n-gram embedding (PLE) to the hyper-connections' residuals, which are called `streams` here. */
#include "args/hc.h"
#include "portable/values.h"

/* A row of `in` holds a key for each residual, then the value. ple_gate replaces each key by the
 * convolution's input. */
DEVICE h16 *ple_input(const struct ple_args *a, int row, int stream) {
    return a->in + ((size_t)row * (HC_WIDTH + 1) + stream) * a->width;
}

DEVICE int history(const struct ple_args *a) { return (a->n_taps - 1) * a->dilation; }

/* The slot keeps the convolution's last inputs in a ring, by position. */
DEVICE h16 *kept_input(const struct ple_args *a, int slot, int position, int stream) {
    int row = position % (history(a) + MAX_TENTATIVE_ROWS);
    return (h16 *)(a->states + slot * a->slot_bytes) + (row * HC_WIDTH + stream) * a->width;
}

/* ple_gate: residual += gate * value, where gate = sigmoid(sign(d) sqrt|d|), and d is the dot product of the
 * normed key and the normed residual, divided by sqrt(width).
 * Grid:   x = row * HC_WIDTH + residual.
 * Reads:  the key and the value in `in`, h16 [width] each; the residual, f32 [width].
 * Writes: the residual; the normed gate * value, in the key's place; batch.saturated.
 * Order:  thread t takes runs t, t + 128, ... ascending, one fmaf for each term; then block_sum. */
KERNEL(ple_gate, HC_THREADS, 8, ple_args) {
    enum { KEY, QUERY, PRODUCT, VALUE };
    int row = block_x() / HC_WIDTH, stream = block_x() % HC_WIDTH, first = stream * a->width;
    h16 *key = ple_input(a, row, stream);
    const h16 *value = ple_input(a, row, HC_WIDTH);
    float *values = a->streams + (size_t)block_x() * a->width, sums[PLE_SUMS] = {0};
    NO_UNROLL for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN) {
        struct run k = load_run(key + i), q = load_run_f32(values + i);
        struct run key_norm = load_run_f32(a->key_norm + first + i);
        struct run query_norm = load_run_f32(a->query_norm + first + i);
        sums[KEY] = add_squares(sums[KEY], k);
        sums[QUERY] = add_squares(sums[QUERY], q);
        sums[VALUE] = add_squares(sums[VALUE], load_run(value + i));
        UNROLL for (int e = 0; e < RUN; e++) {
            sums[PRODUCT] = fmaf(k.v[e] * key_norm.v[e], q.v[e] * query_norm.v[e], sums[PRODUCT]);
        }
    }
    UNROLL for (int i = 0; i < PLE_SUMS; i++) {
        sums[i] = block_sum(sums[i], (float *)shared_memory() + i * HC_WAVES, HC_WAVES);
    }
    float d = sums[PRODUCT] * inverse_rms(sums[KEY], a->width, a->epsilon) *
              inverse_rms(sums[QUERY], a->width, a->epsilon) * fast_rsqrt((float)a->width);
    float magnitude = fmaxf(fabsf(d), 1e-6f), root = magnitude * fast_rsqrt(magnitude);
    float gate = sigmoid(d > 0 ? root : d < 0 ? -root : d);
    NO_UNROLL for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN) {
        struct run u = load_run(value + i), x = load_run_f32(values + i);
        UNROLL for (int e = 0; e < RUN; e++) {
            u.v[e] *= gate;
            x.v[e] += u.v[e];
        }
        store_run_f32(values + i, x);
        store_run(key + i,
                  normalize(u, gate * gate * sums[VALUE], a->width, a->epsilon, a->conv_norm + first + i),
                  a->batch.saturated + row);
    }
}

/* ple_conv: residual += silu of the dilated causal convolution of ple_gate's output.
 * Grid:   x = row * HC_WIDTH + residual.
 * Reads:  the inputs of this row and earlier ones: from `in` within the pass, else from the slot's ring.
 * Writes: the residual.
 * Order:  from zero, one fmaf for each tap that meets a token, oldest first. */
KERNEL(ple_conv, HC_THREADS, 8, ple_args) {
    int row = block_x() / HC_WIDTH, stream = block_x() % HC_WIDTH;
    struct span_info span = a->batch.spans[a->batch.row_spans[row]];
    float *values = a->streams + (size_t)block_x() * a->width;
    NO_UNROLL for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN) {
        struct run sum = {{0}}, x = load_run_f32(values + i);
        for (int tap = 0; tap < a->n_taps; tap++) {
            int from = row - history(a) + tap * a->dilation, position = span.position + from - span.first_row;
            if (position < 0) continue;
            struct run z = load_run((from < span.first_row ? kept_input(a, span.slot, position, stream)
                                                           : ple_input(a, from, stream)) +
                                    i);
            struct run weights = load_run_f32(a->conv + (tap * HC_WIDTH + stream) * a->width + i);
            UNROLL for (int e = 0; e < RUN; e++) { sum.v[e] = fmaf(weights.v[e], z.v[e], sum.v[e]); }
        }
        UNROLL for (int e = 0; e < RUN; e++) { x.v[e] += silu(sum.v[e]); }
        store_run_f32(values + i, x);
    }
}

/* ple_keep: saves the inputs that the next pass's convolution may reach. It must follow ple_conv.
 * Grid:   x = distance from the span's last row * HC_WIDTH + residual; y = span.
 * Reads:  the span's last rows of `in`.
 * Writes: their places in the slot's ring. */
KERNEL(ple_keep, HC_THREADS, 8, ple_args) {
    struct span_info span = a->batch.spans[block_y()];
    int offset = span.n_rows - 1 - block_x() / HC_WIDTH, stream = block_x() % HC_WIDTH;
    if (offset < 0) return;
    const h16 *from = ple_input(a, span.first_row + offset, stream);
    h16 *to = kept_input(a, span.slot, span.position + offset, stream);
    for (int i = thread_index() * RUN; i < a->width; i += HC_THREADS * RUN)
        *(struct words4 *)(to + i) = *(const struct words4 *)(from + i);
}
