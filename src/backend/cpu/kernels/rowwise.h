/* Kernels that take one row at a time. */
#ifndef IDEM_BACKEND_CPU_KERNELS_ROWWISE_H
#define IDEM_BACKEND_CPU_KERNELS_ROWWISE_H

#include <math.h>
#include <string.h>

#include "backend/cpu/kernels/functions.h"

enum { LOG_SUM_TILE = 512 };

KERNEL float dot(const float *a, const float *b, int width) {
    vec sum = vec_splat(0);
    for (int i = 0; i < width; i += LANES) sum = vec_fma(vec_load(a + i), vec_load(b + i), sum);
    return vec_sum(sum);
}

INLINE float sum_squares(const float *x, int width) { return dot(x, x, width); }

KERNEL void norm(const float *x, const float *weight, float epsilon, int width, float *out) {
    float squares = sum_squares(x, width);
    /* An overflow would give a row of zeros, which looks like an answer. */
    vec r = vec_splat(isinf(squares) ? NAN : 1 / sqrtf(squares / (float)width + epsilon));
    for (int i = 0; i < width; i += LANES)
        vec_store(out + i, vec_mul(vec_mul(vec_load(x + i), r), vec_load(weight + i)));
}

KERNEL void centre(const float *x, int width, float *out) {
    vec sum = vec_splat(0);
    for (int i = 0; i < width; i += LANES) sum = vec_add(sum, vec_load(x + i));
    vec mean = vec_splat(vec_sum(sum) / (float)width);
    for (int i = 0; i < width; i += LANES) vec_store(out + i, vec_sub(vec_load(x + i), mean));
}

KERNEL void add(float *x, const float *delta, int width) {
    for (int i = 0; i < width; i += LANES) vec_store(x + i, vec_add(vec_load(x + i), vec_load(delta + i)));
}

KERNEL void add_scaled(float *x, const float *delta, float scale, int width) {
    for (int i = 0; i < width; i += LANES)
        vec_store(x + i, vec_fma(vec_splat(scale), vec_load(delta + i), vec_load(x + i)));
}

KERNEL void add_products(float *x, const float *a, const float *b, int width) {
    for (int i = 0; i < width; i += LANES)
        vec_store(x + i, vec_fma(vec_load(a + i), vec_load(b + i), vec_load(x + i)));
}

KERNEL float sigmoid(float x) { return vec_first(vec_sigmoid(vec_splat(x))); }

KERNEL void scaled_silu(const float *x, float scale, int width, float *out) {
    for (int i = 0; i < width; i += LANES)
        vec_store(out + i, vec_silu(vec_mul(vec_load(x + i), vec_splat(scale))));
}

KERNEL void gelu(float *x, int width, bool is_exact) {
    for (int i = 0; i < width; i += LANES)
        vec_store(x + i, is_exact ? vec_gelu_erf(vec_load(x + i)) : vec_gelu_tanh(vec_load(x + i)));
}

KERNEL void hc_mix(const float *gates, const float *values, int width, int n_streams, float *out) {
    for (int i = 0; i < width; i += LANES) {
        vec sum = vec_splat(0);
        for (int at = i; at < n_streams * width; at += width)
            sum = vec_fma(vec_sigmoid(vec_load(gates + at)), vec_load(values + at), sum);
        vec_store(out + i, vec_mul(sum, vec_splat(1.0f / (float)n_streams)));
    }
}

KERNEL void swiglu(const float *gate, const float *up, int width, float *out) {
    for (int i = 0; i < width; i += LANES)
        vec_store(out + i, vec_mul(vec_silu(vec_load(gate + i)), vec_load(up + i)));
}

KERNEL void apply_gate(float *x, const float *gate, int width) {
    for (int i = 0; i < width; i += LANES)
        vec_store(x + i, vec_mul(vec_load(x + i), vec_sigmoid(vec_load(gate + i))));
}

/* Lanes from x[i] on, with `filler` in place of those from x[n] on. */
INLINE vec load_padded(const float *x, int i, int n, float filler) {
    if (n - i >= LANES) return vec_load(x + i);
    float lanes[LANES];
    for (int j = 0; j < LANES; j++) lanes[j] = i + j < n ? x[i + j] : filler;
    return vec_load(lanes);
}

KERNEL void log_sum(const float *logits, int n_vocab, struct logit_summary *summary) {
    vec greatest = vec_splat(logits[0]), zero_if_finite = vec_splat(0);
    for (int i = 0; i < n_vocab; i += LANES) {
        vec x = load_padded(logits, i, n_vocab, logits[0]);
        greatest = vec_max(x, greatest);
        zero_if_finite = vec_add(zero_if_finite, vec_sub(x, x));
    }
    summary->max = vec_greatest(greatest);
    double total = vec_sum(zero_if_finite);
    for (int first = 0; first < n_vocab; first += LOG_SUM_TILE) {
        vec sum = vec_splat(0), max = vec_splat(summary->max);
        for (int i = first; i < MIN(first + LOG_SUM_TILE, n_vocab); i += LANES)
            sum = vec_add(sum, vec_exp(vec_sub(load_padded(logits, i, n_vocab, -INFINITY), max)));
        total += vec_sum(sum);
    }
    summary->sum = (float)total;
}

#endif
