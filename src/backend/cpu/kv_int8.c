/* KV pages in int8. A head's part of a page is the codes of its keys and values, laid out as their floats
 * would be, and then their bf16 scales, laid out as if a head had one value for each group. */
#include "backend/cpu/kv_int8.h"

#include <math.h>

#include "base/half.h"

enum { GROUP = KV_INT8_GROUP };

static const float ROUNDER = 0x1.8p23f; /* adding it rounds to an integer */

static uint16_t quantize_group(const float *x, int8_t *codes, int step) {
    float largest = 0;
    bool finite = true;
    for (int i = 0; i < GROUP; i++) {
        largest = MAX(largest, fabsf(x[i]));
        finite &= isfinite(x[i]) != 0;
    }
    uint16_t scale = largest > 1e-30f ? (uint16_t)((f32_to_bits(largest / 127) + 0xFFFF) >> 16) : 0;
    float inverse = scale ? 1 / bf16_to_f32(scale) : 0;
    for (int i = 0; i < GROUP; i++)
        codes[i * step] = (int8_t)(finite ? fmaf(x[i], inverse, ROUNDER) - ROUNDER : 0);
    return finite ? scale : bf16_from_f32(NAN);
}

static uint16_t *scales_of(struct int8_page page) {
    return (uint16_t *)(page.codes + 2 * PAGE_TOKENS * page.head_size);
}

void int8_page_put(struct int8_page page, int token, const float *key, const float *value) {
    int n_groups = page.head_size / GROUP, run = page.key_run, first = token - token % run;
    uint16_t *scales = scales_of(page);
    for (int group = 0; group < n_groups; group++) {
        int8_t *codes = page.codes + first * page.head_size + group * GROUP * run + token % run;
        scales[first * n_groups + group * run + token % run] =
            quantize_group(key + group * GROUP, codes, run);
        int place = (PAGE_TOKENS + token) * n_groups + group;
        scales[place] = quantize_group(value + group * GROUP, page.codes + place * GROUP, 1);
    }
}

/* It is inlined for each length of a run, so that the loops become vector code. */
static inline __attribute__((always_inline)) void
widen_keys(const int8_t *restrict codes, const uint16_t *scales, int head_size, int run, float *restrict to) {
    for (int first = 0; first < head_size; first += GROUP, scales += run) {
        float factors[PAGE_TOKENS];
        for (int i = 0; i < run; i++) factors[i] = bf16_to_f32(scales[i]);
        for (int j = 0; j < GROUP; j++, codes += run, to += PAGE_TOKENS)
            for (int i = 0; i < run; i++) to[i] = (float)codes[i] * factors[i];
    }
}

static void widen_values(const int8_t *restrict codes, const uint16_t *scales, int n_groups,
                         float *restrict to) {
    for (int group = 0; group < n_groups; group++, codes += GROUP, to += GROUP) {
        float factor = bf16_to_f32(scales[group]);
        for (int i = 0; i < GROUP; i++) to[i] = (float)codes[i] * factor;
    }
}

void int8_page_widen(struct int8_page page, int token, float *to, int to_token) {
    int size = page.head_size, n_groups = size / GROUP;
    const uint16_t *scales = scales_of(page) + token * n_groups;
    const int8_t *codes = page.codes + token * size;
    if (page.key_run == PAGE_TOKENS)
        widen_keys(codes, scales, size, PAGE_TOKENS, to + to_token);
    else
        widen_keys(codes, scales, size, QSA_BLOCK, to + to_token);
    widen_values(codes + PAGE_TOKENS * size, scales + PAGE_TOKENS * n_groups, page.key_run * n_groups,
                 to + (PAGE_TOKENS + to_token) * size);
}
