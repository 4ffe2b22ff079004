/* The arithmetic of the CPU back end, on one thread. The back end divides the work and calls these.
 *
 * The f32 kernels are written once (floats.h), over eight lanes that each instruction set provides. So all
 * sets give the same bits, and the comments here, with those of functions.h, define them. "Lane sum" means:
 * eight sums start at zero, sum j takes terms j, j + 8, ... ascending with one fmaf each, and the total is
 * ((s0 + s1) + (s2 + s3)) + ((s4 + s5) + (s6 + s7)). Widths are multiples of 8 and pointers need no
 * alignment. */
#ifndef IDEM_BACKEND_CPU_KERNELS_KERNELS_H
#define IDEM_BACKEND_CPU_KERNELS_KERNELS_H

#include "backend/backend.h"

/* Unrolled loops keep a tile in registers. With a sanitizer's checks in them they take minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

enum {
    LANES = 8,
    CACHE_LINE = 64,
    SLAB_COLS = 1024,     /* columns that one call of a product covers; decides bits */
    TILE_OUTPUTS = 4,     /* of the f32 product's register tile */
    TILE_ROWS = 3,        /* the same */
    PANEL_OUTPUTS = 32,   /* outputs in one task of a product, and the stride of its sums */
    SEGMENT_KEYS = 256,   /* keys under one softmax maximum; decides bits */
    GDN_STRIP = 16,       /* value columns of a state that advance together: 8 KiB, which stays in L1 */
    GDN_STRIP_TOKENS = 32 /* tokens that a strip takes at once */
};

/* Asks the cache for some bytes, which need not exist, and returns their end. */
static inline const uint8_t *prefetch(const uint8_t *bytes, size_t n_bytes) {
    for (size_t i = 0; i < n_bytes; i += CACHE_LINE) __builtin_prefetch(bytes + i);
    return bytes + n_bytes;
}

/* sums[row][output] += the lane sum of weights[output][k] * in[row][k] over k < n_cols. */
struct product {
    enum tensor_type type; /* of the weights: F32, F16 or BF16 */
    const uint8_t *weights;
    size_t weight_row_bytes;
    const float *in;
    size_t in_stride;
    int n_outputs, n_rows, n_cols;
    float *sums; /* [n_rows][PANEL_OUTPUTS]; written up to a multiple of TILE_OUTPUTS */
};

/* What one value head carries from token to token. It has its own copy of its key head's rows, so that heads
 * share nothing that is written. */
struct gdn_state {
    float matrix[GDN_HEAD_SIZE / GDN_STRIP][GDN_HEAD_SIZE][GDN_STRIP]; /* [strip][key][value in the strip] */
    float history[3][GDN_CONV_TAPS - 1][GDN_HEAD_SIZE];                /* q, k, v before the convolution */
};

/* Consecutive tokens of one value head. */
struct gdn_head {
    const float *in; /* the first row */
    size_t in_stride;
    int qkv_at[3], z_at, b_at, a_at; /* columns of a row */
    const float *conv;               /* [GDN_CONV_TAPS][conv_stride] */
    int conv_at[3];
    size_t conv_stride;
    const float *norm;
    float decay, dt_bias, epsilon;
    bool sigmoid_gate;
    struct gdn_state *state;
    float *out; /* NULL only advances the state, and reads no z */
    size_t out_stride;
    int n_rows;
};

/* Softmax attention over some keys, not yet divided by its sum. */
struct partial {
    float max, sum; /* of the scores, and of exp(score - max) */
};

/* The `group` query heads of one KV head, at consecutive positions, against one segment of keys. */
struct segment {
    const float *queries; /* [n_rows][group][head_size], scaled */
    int n_rows, group, head_size;
    int n_keys; /* that the first row sees, at least 1; each later row sees one more, up to SEGMENT_KEYS */
    bool hides_first; /* of the keys, which is then not the only one */
    /* This head's part of each page: keys [head_size][PAGE_TOKENS], then values [PAGE_TOKENS][head_size]. */
    const float *pages[SEGMENT_KEYS / PAGE_TOKENS];
    float *scores;            /* scratch [n_rows * group][SEGMENT_KEYS] */
    struct partial *partials; /* result [n_rows * group] */
    float *values;            /* result [n_rows * group][head_size] */
};

/* Of quantized.h. */
struct format;
struct weight_chunk;
struct input_chunk;

struct float_kernels {
    /* out = (x * r) * weight, with r = 1 / sqrtf(lane sum of x * x / width + epsilon). out may be x. */
    void (*norm)(const float *x, const float *weight, float epsilon, int width, float *out);
    /* out = x - (the lane sum of x) / width */
    void (*centre)(const float *x, int width, float *out);
    void (*add)(float *x, const float *delta, int width);
    /* x = fmaf(scale, delta, x) */
    void (*add_scaled)(float *x, const float *delta, float scale, int width);
    /* x = fmaf(a, b, x) */
    void (*add_products)(float *x, const float *a, const float *b, int width);
    /* The lane sum of a * b. */
    float (*dot)(const float *a, const float *b, int width);
    float (*sigmoid)(float x);
    /* out = silu(x * scale). out may be x. */
    void (*scaled_silu)(const float *x, float scale, int width, float *out);
    /* In place, with erf if it is exact, and otherwise with tanh. */
    void (*gelu)(float *x, int width, bool is_exact);
    /* One chain of fmaf(sigmoid(gate), value, sum) over the streams, from zero, times 1 / n_streams. */
    void (*hc_mix)(const float *gates, const float *values, int width, int n_streams, float *out);
    /* out = silu(gate) * up */
    void (*swiglu)(const float *gate, const float *up, int width, float *out);
    /* x *= sigmoid(gate) */
    void (*gate)(float *x, const float *gate, int width);
    /* Sets the max and the sum of a summary, for any n_vocab. Each 512 logits give a lane sum of
     * exp(logit - max); those are added ascending in f64. */
    void (*log_sum)(const float *logits, int n_vocab, struct logit_summary *summary);
    /* Converts a float type, or FP8, to f32. */
    void (*widen)(enum tensor_type type, const uint8_t *stored, int width, float *values);
    /* The f32 values of unpacked weights. */
    void (*expand)(const struct format *format, const struct weight_chunk *chunks, int width, float *values);
    /* To the nearest F16 or BF16, ties to even; F16 saturates. out may be values. */
    void (*round)(enum tensor_type type, const float *values, int width, float *out);
    /* One row of the int8 product's inputs; `out` is its first chunk. */
    void (*quantize)(const float *x, int width, struct input_chunk *out);
    void (*product)(const struct product *product);
    /* The order is given in recurrence.h. */
    void (*gdn)(const struct gdn_head *head);
    /* A score is one chain of fmaf over the head, ascending. p = exp(score - max); the sum is the lane sum of
     * p, and each value is one chain of fmaf(p, v, value) over the keys that the row sees, ascending. */
    void (*attend)(const struct segment *segment);
    /* Appends a later segment. With a and b = exp(either max - the greater), the sum and each value become
     * fmaf(b, next, a * total). */
    void (*fold)(struct partial *total, float *total_values, const struct partial *next,
                 const float *next_values, int head_size);
};

extern const struct float_kernels PORTABLE_FLOATS, AVX2_FLOATS;

#endif
