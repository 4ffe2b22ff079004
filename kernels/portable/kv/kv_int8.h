/* Reading an int8 page (layout in args/kv_gather.h). A code's value is code * scale, which is exact in f32,
 * rounded to h16. */
#ifndef IDEM_KERNELS_PORTABLE_KV_KV_INT8_H
#define IDEM_KERNELS_PORTABLE_KV_KV_INT8_H

#include "args/kv_gather.h"
#include "portable/values.h"

struct codes {
    alignas(8) uint32_t w[2];
};

struct coded_run {
    struct codes codes;
    uint32_t scale; /* bf16 */
};

/* Where a run's codes are in a page, and its scale. */
struct coded_place {
    struct codes *codes;
    uint16_t *scale;
};

DEVICE struct coded_place find_codes(uint8_t *page, int n_parts, int size, int part, int token, int col) {
    uint32_t at = (uint32_t)((part * PAGE_TOKENS + token) * size + col);
    struct coded_place place = {(struct codes *)(page + at),
                                (uint16_t *)(page + n_parts * PAGE_TOKENS * size) + at / KV_INT8_GROUP};
    return place;
}

/* Returns zeros, and reads nothing, unless `exists`. */
DEVICE struct coded_run load_codes(struct coded_place place, bool exists) {
    struct coded_run run = {{{0}}, 0};
    if (exists) {
        run.codes = *place.codes;
        run.scale = *place.scale;
    }
    return run;
}

/* Placing code + 128 in the low byte of the float 2^23 gives 2^23 + 128 + code, with no conversion. */
DEVICE float code_value(struct coded_run run, int i) {
    uint32_t shifted = select_bytes(run.codes.w[i / 4] ^ 0x80808080, 0x4B000000, 0x7440 + i % 4);
    return (bits_to_float(shifted) - (0x1p23f + 128)) * bits_to_float(run.scale << 16);
}

DEVICE struct words4 widen_codes(struct coded_run run) {
    struct words4 words;
    UNROLL for (int i = 0; i < RUN / 2; i++) {
        words.w[i] = pack_pair_saturated(code_value(run, 2 * i), code_value(run, 2 * i + 1));
    }
    return words;
}

#endif
