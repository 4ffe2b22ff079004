/* Attention over one segment of keys, and the fold of segments. */
#ifndef IDEM_BACKEND_CPU_KERNELS_SOFTMAX_H
#define IDEM_BACKEND_CPU_KERNELS_SOFTMAX_H

#include <math.h>
#include <string.h>

#include "backend/cpu/kernels/functions.h"

/* c[m][n] = fmaf(a[m][k], b[k][n], c[m][n]) for k ascending. Scores and values are both of this form. */
struct update {
    const float *a, *b; /* b is [depth][width] */
    float *c;
    int a_stride, c_stride;
    int depth, width;
};

/* n_rows and n_vecs are constants at each call, with a product of at most 12. */
INLINE void update_tile(const struct update *u, int n_rows, int n_vecs, int row, int col) {
    const float *a = u->a + row * u->a_stride, *b = u->b + col;
    float *c = u->c + row * u->c_stride + col;
    vec sums[12];
    UNROLL
    for (int i = 0; i < n_rows * n_vecs; i++)
        sums[i] = vec_load(c + i / n_vecs * u->c_stride + i % n_vecs * LANES);
    for (int k = 0; k < u->depth; k++, b += u->width) {
        UNROLL
        for (int i = 0; i < n_rows * n_vecs; i++)
            sums[i] = vec_fma(vec_splat(a[i / n_vecs * u->a_stride + k]), vec_load(b + i % n_vecs * LANES),
                              sums[i]);
    }
    UNROLL
    for (int i = 0; i < n_rows * n_vecs; i++)
        vec_store(c + i / n_vecs * u->c_stride + i % n_vecs * LANES, sums[i]);
}

KERNEL void update_rows(const struct update *u, int first, int end) {
    int n_whole = u->width / (8 * LANES) * (8 * LANES);
    for (int col = n_whole; col < u->width; col += LANES) {
        int row = first;
        for (; end - row >= 8; row += 8) update_tile(u, 8, 1, row, col);
        for (; row < end; row++) update_tile(u, 1, 1, row, col);
    }
    for (int col = 0; col < n_whole; col += 8 * LANES) {
        int row = first;
        for (; end - row >= 6; row += 6)
            for (int i = 0; i < 4; i++) update_tile(u, 6, 2, row, col + i * 2 * LANES);
        for (; end - row >= 4; row += 4)
            for (int i = 0; i < 4; i++) update_tile(u, 4, 2, row, col + i * 2 * LANES);
        for (; row < end; row++) update_tile(u, 1, 8, row, col);
    }
}

/* Turns the first n_keys scores into exp(score - max). Those after them, which may come from stale keys, are
 * overwritten before they are read. */
KERNEL struct partial exponentiate(float *scores, int n_keys) {
    for (int i = n_keys; i % LANES; i++) scores[i] = -INFINITY;
    vec greatest = vec_splat(-INFINITY), sum = vec_splat(0);
    for (int i = 0; i < n_keys; i += LANES) greatest = vec_max(vec_load(scores + i), greatest);
    float max = vec_greatest(greatest);
    for (int i = 0; i < n_keys; i += LANES) {
        vec p = vec_exp(vec_sub(vec_load(scores + i), vec_splat(max)));
        vec_store(scores + i, p);
        sum = vec_add(sum, p);
    }
    return (struct partial){max, vec_sum(sum)};
}

/* A row that sees only part of a page goes alone, so that no value that it cannot see meets a multiply. */
KERNEL void add_page_values(const struct segment *s, int page) {
    int first_key = page * PAGE_TOKENS, row = MAX(0, first_key + 1 - s->n_keys);
    struct update u = {s->scores + first_key,
                       s->pages[page] + s->head_size * PAGE_TOKENS,
                       s->values,
                       SEGMENT_KEYS,
                       s->head_size,
                       .width = s->head_size};
    for (; row < s->n_rows && s->n_keys + row - first_key < PAGE_TOKENS; row++) {
        u.depth = s->n_keys + row - first_key;
        update_rows(&u, row * s->group, (row + 1) * s->group);
    }
    u.depth = PAGE_TOKENS;
    update_rows(&u, row * s->group, s->n_rows * s->group);
}

KERNEL void attend(const struct segment *s) {
    int n_queries = s->n_rows * s->group;
    int n_pages = CEIL_DIV(MIN(s->n_keys + s->n_rows - 1, SEGMENT_KEYS), PAGE_TOKENS);
    memset(s->scores, 0, (size_t)n_queries * SEGMENT_KEYS * sizeof(float));
    memset(s->values, 0, (size_t)n_queries * s->head_size * sizeof(float));
    for (int page = 0; page < n_pages; page++) {
        struct update u = {s->queries,   s->pages[page], s->scores + page * PAGE_TOKENS,
                           s->head_size, SEGMENT_KEYS,   s->head_size,
                           PAGE_TOKENS};
        update_rows(&u, 0, n_queries);
    }
    for (int i = 0; i < n_queries && s->hides_first; i++) s->scores[i * SEGMENT_KEYS] = -INFINITY;
    for (int i = 0; i < n_queries; i++)
        s->partials[i] =
            exponentiate(s->scores + i * SEGMENT_KEYS, MIN(s->n_keys + i / s->group, SEGMENT_KEYS));
    for (int page = 0; page < n_pages; page++) add_page_values(s, page);
}

KERNEL void fold(struct partial *total, float *total_values, const struct partial *next,
                 const float *next_values, int head_size) {
    float max = MAX(total->max, next->max);
    vec a = vec_exp(vec_splat(total->max - max)), b = vec_exp(vec_splat(next->max - max));
    *total = (struct partial){max, fmaf(vec_first(b), next->sum, vec_first(a) * total->sum)};
    for (int i = 0; i < head_size; i += LANES)
        vec_store(total_values + i,
                  vec_fma(b, vec_load(next_values + i), vec_mul(a, vec_load(total_values + i))));
}

#endif
