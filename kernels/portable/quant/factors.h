/* Working out a K tile's scales and offsets once, in shared memory, instead of in each of the four lanes that
 * share a row of an operand. They lie as struct words4 [word][half of the K tile][row], each of which has
 * that word of the half's four groups. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_FACTORS_H
#define IDEM_KERNELS_PORTABLE_QUANT_FACTORS_H

#include "portable/quant/dequant.h"

enum { K_TILE_GROUPS = K_TILE / BLOCK_GROUP, HALF_GROUPS = K_TILE_GROUPS / 2 };

DEVICE int factors_place(int word, int half, int row) { return (2 * word + half) * TILE + row; }

/* Of one row of the K tile in `slot`. */
DEVICE void store_half_factors(int type, const uint8_t *slot, int row, int half, struct words4 *to) {
    struct words4 words[4];
    UNROLL for (int i = 0; i < HALF_GROUPS; i++) {
        struct factors f =
            factors_of(type, decode_group(type, slot, global_grid(type), row, half * HALF_GROUPS + i, 0));
        UNROLL for (int word = 0; word < 4; word++) { words[word].w[i] = f.w[word]; }
    }
    UNROLL for (int word = 0; word < factor_words(type); word++) {
        to[factors_place(word, half, row)] = words[word];
    }
}

/* Those of an even group and the next, in a type whose factors have four words. */
DEVICE void load_two_factors(const struct words4 *from, int row, int group, struct factors f[2]) {
    UNROLL for (int word = 0; word < 4; word++) {
        uint64_t both =
            ((const uint64_t *)&from[factors_place(word, group / HALF_GROUPS, row)])[group % HALF_GROUPS / 2];
        f[0].w[word] = (uint32_t)both;
        f[1].w[word] = (uint32_t)(both >> 32);
    }
}

/* Those of a row's half, with one load for each word. */
DEVICE void load_half_factors(int type, const struct words4 *from, int row, int half,
                              struct factors f[HALF_GROUPS]) {
    UNROLL for (int word = 0; word < 4; word++) {
        struct words4 words = {{0}};
        if (word < factor_words(type)) words = from[factors_place(word, half, row)];
        UNROLL for (int i = 0; i < HALF_GROUPS; i++) { f[i].w[word] = words.w[i]; }
    }
}

/* As decode_pairs, with the group's factors at hand. */
DEVICE void dequantize_pairs(int type, const uint8_t *slot, struct grid grid, int row, int group, int quad,
                             struct factors f, uint32_t pairs[2][2]) {
    if (type == BLOCK_H16) {
        decode_pairs(type, slot, grid, row, group, quad, pairs);
        return;
    }
    struct quads q = decode_group(type, slot, grid, row, group, quad);
    UNROLL for (int i = 0; i < 4; i++) { pairs[i / 2][i % 2] = dequantize_pair(type, q, f, i / 2, i % 2); }
}

/* As decode_operands, for the groups of a half in turn. The first leaves the others' factors in `held`,
 * or only the next one's if they have four words, since more would spill. */
DEVICE void dequantize_in_turn(int type, const uint8_t *slot, struct grid grid, const struct words4 *factors,
                               int group, struct factors held[LANE_QUADS][HALF_GROUPS],
                               struct lean_a steps[2]) {
    UNROLL for (int which = 0; which < LANE_QUADS; which++) {
        int row = quad_row(which);
        uint32_t pairs[2][2];
        if (factor_words(type) == 4 && group % 2 == 0)
            load_two_factors(factors, row, group, held[which] + group % HALF_GROUPS);
        if (factor_words(type) < 4 && group % HALF_GROUPS == 0)
            load_half_factors(type, factors, row, group / HALF_GROUPS, held[which]);
        dequantize_pairs(type, slot, grid, row, group, quad_number(which), held[which][group % HALF_GROUPS],
                         pairs);
        UNROLL for (int h = 0; h < 2; h++) { set_quad(&steps[h], which, pairs[h][0], pairs[h][1]); }
    }
}

#endif
