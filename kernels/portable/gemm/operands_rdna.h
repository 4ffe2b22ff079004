/* Quantized weights as operands on AMD cards. The block type is a run-time value, switched on for every few
 * groups. That costs some scalar instructions, but saves a copy of a kernel's loops for each type. */
#ifndef IDEM_KERNELS_PORTABLE_GEMM_OPERANDS_RDNA_H
#define IDEM_KERNELS_PORTABLE_GEMM_OPERANDS_RDNA_H

#include "portable/quant/dequant.h"

/* decode_operands without its saturation, which is seldom needed and would be a third of the work. */
DEVICE void decode_groups(int type, const uint8_t *slot, struct grid grid, int first, int n_groups,
                          struct lean_a *steps) {
    UNROLL for (int i = 0; i < n_groups * LANE_QUADS; i++) {
        int group = i / LANE_QUADS, which = i % LANE_QUADS;
        struct quads q = decode_group(type, slot, grid, quad_row(which), first + group, quad_number(which));
        UNROLL for (int h = 0; h < 2; h++) {
            set_quad(&steps[2 * group + h], which,
                     pack_pair(quad_value(type, q, h, 0), quad_value(type, q, h, 1)),
                     pack_pair(quad_value(type, q, h, 2), quad_value(type, q, h, 3)));
        }
    }
}

DEVICE void saturate_steps(struct lean_a *steps, int n_steps) {
    uint32_t seen = 0;
    UNROLL for (int i = 0; i < 4 * n_steps; i++) { seen = note_not_finite(steps[i / 4].r[i % 4], seen); }
    if (seen == 0) return;
    UNROLL for (int i = 0; i < 4 * n_steps; i++) {
        steps[i / 4].r[i % 4] = saturate_pair(steps[i / 4].r[i % 4]);
    }
}

/* Two steps for each of n_groups, which is a constant. */
DEVICE void decode_steps(int type, const uint8_t *slot, struct grid grid, int first, int n_groups,
                         struct frag_a *weights) {
    enum { MAX_GROUPS = 2 };
    struct lean_a steps[2 * MAX_GROUPS];
    switch (type) {
#define DECODE(id, ...)                                                                                      \
    case id: decode_groups(id, slot, grid, first, n_groups, steps); break;
        EACH_BLOCK_TYPE(DECODE)
#undef DECODE
    default:
        UNROLL for (int i = 0; i < n_groups; i++) {
            decode_operands(BLOCK_H16, slot, grid, first + i, steps + 2 * i);
        }
    }
    if (WAVE_F16 && type != BLOCK_H16) saturate_steps(steps, 2 * n_groups);
    UNROLL for (int h = 0; h < 2 * n_groups; h++) { weights[h] = lean_to_a(steps[h]); }
}

#endif
