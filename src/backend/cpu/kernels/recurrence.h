/* Gated DeltaNet for one value head, a token at a time:
 *
 *   c       = silu(one chain of fmaf over the taps, oldest first, from zero)      for each of q, k and v
 *   k       = c * (1 / sqrtf(lane sum of c * c + 1e-6)); q likewise, with 1 / sqrt(128) for the 1
 *   beta    = sigmoid(b);  keep = exp(decay * softplus(a + dt_bias))
 *   u[j]    = beta * fmaf(-keep, sum of k[i] * S[i][j], v[j])
 *   S[i][j] = fmaf(k[i], u[j], keep * S[i][j])
 *   o[j]    = sum of q[i] * S[i][j]
 *   out     = silu(z) * norm(o)
 *
 * Each sum over i is one chain of fmaf, ascending from zero. Chunks and strips only keep data in the cache.
 */
#ifndef IDEM_BACKEND_CPU_KERNELS_RECURRENCE_H
#define IDEM_BACKEND_CPU_KERNELS_RECURRENCE_H

#include "backend/cpu/kernels/rowwise.h"

enum { STRIP_VECS = GDN_STRIP / LANES, GDN_HISTORY = GDN_CONV_TAPS - 1 };

struct gdn_chunk {
    _Alignas(CACHE_LINE) float qkv[3][GDN_STRIP_TOKENS][GDN_HEAD_SIZE]; /* o takes the place of v */
    float beta[GDN_STRIP_TOKENS], keep[GDN_STRIP_TOKENS];
    int n_rows;
};

/* `part` is 0 for q, 1 for k and 2 for v. */
KERNEL void convolve(const struct gdn_head *head, const float *in, int part, struct gdn_chunk *chunk) {
    float(*history)[GDN_HEAD_SIZE] = head->state->history[part];
    for (int i = 0; i < GDN_HEAD_SIZE; i += LANES) {
        int col = head->qkv_at[part] + i, conv_col = head->conv_at[part] + i;
        vec taps[GDN_CONV_TAPS], window[GDN_CONV_TAPS];
        UNROLL
        for (int j = 0; j < GDN_CONV_TAPS; j++)
            taps[j] = vec_load(head->conv + j * head->conv_stride + conv_col);
        UNROLL
        for (int j = 0; j < GDN_HISTORY; j++) window[j] = vec_load(&history[j][i]);
        for (int t = 0; t < chunk->n_rows; t++) {
            window[GDN_HISTORY] = vec_load(in + t * head->in_stride + col);
            vec sum = vec_splat(0);
            UNROLL
            for (int j = 0; j < GDN_CONV_TAPS; j++) sum = vec_fma(taps[j], window[j], sum);
            UNROLL
            for (int j = 0; j < GDN_HISTORY; j++) window[j] = window[j + 1];
            vec_store(&chunk->qkv[part][t][i], sum);
        }
        UNROLL
        for (int j = 0; j < GDN_HISTORY; j++) vec_store(&history[j][i], window[j]);
    }
    for (int t = 0; t < chunk->n_rows; t++) {
        float *c = chunk->qkv[part][t];
        for (int i = 0; i < GDN_HEAD_SIZE; i += LANES) vec_store(c + i, vec_silu(vec_load(c + i)));
    }
}

KERNEL void scale_to_length(float *x, float length) {
    vec r = vec_splat(length / sqrtf(sum_squares(x, GDN_HEAD_SIZE) + 1e-6f));
    for (int i = 0; i < GDN_HEAD_SIZE; i += LANES) vec_store(x + i, vec_mul(vec_load(x + i), r));
}

KERNEL void compute_gates(const struct gdn_head *head, const float *in, struct gdn_chunk *chunk) {
    float a[GDN_STRIP_TOKENS] = {0}, b[GDN_STRIP_TOKENS] = {0};
    for (int t = 0; t < chunk->n_rows; t++) {
        a[t] = in[t * head->in_stride + head->a_at] + head->dt_bias;
        b[t] = in[t * head->in_stride + head->b_at];
    }
    for (int t = 0; t < chunk->n_rows; t += LANES) {
        vec_store(chunk->beta + t, vec_sigmoid(vec_load(b + t)));
        vec_store(chunk->keep + t, vec_exp(vec_mul(vec_splat(head->decay), vec_softplus(vec_load(a + t)))));
    }
}

/* One pass over the strip for each token, which also takes the next token's sum of k[i] * S[i][j]. */
KERNEL void advance_strip(float (*state)[GDN_STRIP], int first_col, struct gdn_chunk *chunk) {
    vec recalled[STRIP_VECS];
    UNROLL
    for (int j = 0; j < STRIP_VECS; j++) recalled[j] = vec_splat(0);
    for (int i = 0; i < GDN_HEAD_SIZE; i++) {
        vec k = vec_splat(chunk->qkv[1][0][i]);
        UNROLL
        for (int j = 0; j < STRIP_VECS; j++)
            recalled[j] = vec_fma(k, vec_load(&state[i][j * LANES]), recalled[j]);
    }
    for (int t = 0; t < chunk->n_rows; t++) {
        const float *q = chunk->qkv[0][t], *k = chunk->qkv[1][t];
        const float *next_k = chunk->qkv[1][MIN(t + 1, chunk->n_rows - 1)];
        float *v = &chunk->qkv[2][t][first_col];
        vec keep = vec_splat(chunk->keep[t]), u[STRIP_VECS], o[STRIP_VECS];
        UNROLL
        for (int j = 0; j < STRIP_VECS; j++) {
            vec error = vec_fma(vec_splat(-chunk->keep[t]), recalled[j], vec_load(v + j * LANES));
            u[j] = vec_mul(vec_splat(chunk->beta[t]), error);
            o[j] = recalled[j] = vec_splat(0);
        }
        for (int i = 0; i < GDN_HEAD_SIZE; i++) {
            vec q_i = vec_splat(q[i]), k_i = vec_splat(k[i]), next_k_i = vec_splat(next_k[i]);
            UNROLL
            for (int j = 0; j < STRIP_VECS; j++) {
                vec s = vec_fma(k_i, u[j], vec_mul(keep, vec_load(&state[i][j * LANES])));
                vec_store(&state[i][j * LANES], s);
                o[j] = vec_fma(q_i, s, o[j]);
                recalled[j] = vec_fma(next_k_i, s, recalled[j]);
            }
        }
        UNROLL
        for (int j = 0; j < STRIP_VECS; j++) vec_store(v + j * LANES, o[j]);
    }
}

KERNEL void gdn(const struct gdn_head *head) {
    struct gdn_chunk chunk;
    for (int first = 0; first < head->n_rows; first += GDN_STRIP_TOKENS) {
        const float *in = head->in + first * head->in_stride;
        chunk.n_rows = MIN(GDN_STRIP_TOKENS, head->n_rows - first);
        for (int part = 0; part < 3; part++) convolve(head, in, part, &chunk);
        for (int t = 0; t < chunk.n_rows; t++) {
            scale_to_length(chunk.qkv[0][t], 1 / sqrtf(GDN_HEAD_SIZE));
            scale_to_length(chunk.qkv[1][t], 1);
        }
        compute_gates(head, in, &chunk);
        for (int col = 0; col < GDN_HEAD_SIZE; col += GDN_STRIP)
            advance_strip(head->state->matrix[col / GDN_STRIP], col, &chunk);
        for (int t = 0; head->out && t < chunk.n_rows; t++) {
            float *o = chunk.qkv[2][t], *out = head->out + (first + t) * head->out_stride;
            const float *z = in + t * head->in_stride + head->z_at;
            norm(o, head->norm, head->epsilon, GDN_HEAD_SIZE, out);
            if (head->sigmoid_gate)
                apply_gate(out, z, GDN_HEAD_SIZE);
            else
                swiglu(z, out, GDN_HEAD_SIZE, out);
        }
    }
}

#endif
