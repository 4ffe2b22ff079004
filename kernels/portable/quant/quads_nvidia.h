/* Picking a quad's codes out of a block (see dequant.h), where a quad is two pairs that lie 8 apart. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_QUADS_NVIDIA_H
#define IDEM_KERNELS_PORTABLE_QUANT_QUADS_NVIDIA_H

#include "portable/quant/block_reader.h"

/* The quad's bits of half h of a word, each as a byte of all ones or all zeros. */
DEVICE uint32_t quad_bits(struct block_reader b, uint32_t word, int h) {
    return select_bytes(word << (7 - 2 * b.quad), word << (6 - 2 * b.quad), h ? 0xFBEA : 0xD9C8);
}

/* The quad's fields of a word of 16 two-bit fields. */
DEVICE uint32_t quad_fields(struct block_reader b, uint32_t word) {
    return (word >> 4 * b.quad & 0x000F000F) * 0x41 & 0x03030303;
}

/* Looks four nibbles up in a table of 16 signed values, and biases them by 128. One half of the table has no
 * positive value and the other no negative one. Each is looked up as magnitudes, whose top bits are clear, so
 * that select_bytes gives zero for a nibble of the other half. */
DEVICE uint32_t look_up(const int8_t table[16], uint32_t nibbles) {
    uint32_t words[4] = {0};
    UNROLL for (int i = 0; i < 16; i++) words[i / 4] |= (uint32_t)(table[i] < 0 ? -table[i] : table[i])
                                                        << i % 4 * 8;
    uint32_t low = select_bytes(words[0], words[1], nibbles),
             high = select_bytes(words[2], words[3], nibbles ^ 0x8888);
    return table[1] < 0 ? 0x80808080 + high - low : 0x80808080 + low - high;
}

/* Pair h of the quads of both steps, from a piece of nibbles whose low ones are the first step. */
DEVICE uint32_t look_up_piece(const int8_t table[16], struct block_reader b, int offset, int h) {
    return look_up(table, ((const uint16_t *)(b.tile + offset * TILE + b.row * PIECE))[b.quad + 4 * h]);
}

/* The same from a piece that is stored quad by quad. */
DEVICE uint32_t look_up_quad(const int8_t table[16], struct block_reader b, int offset, int h) {
    return look_up(table, quad_at(b, offset) >> 16 * h);
}

/* The quad from 8 bytes whose low nibbles are the first half of a step. */
DEVICE uint32_t look_up_step(const int8_t table[16], struct block_reader b, int offset) {
    return select_bytes(look_up(table, u16_at(b, offset + 2 * b.quad)), 0, 0x3120);
}

/* The types that look_up_piece reads: their codes[h] holds pair h of both steps, in alternate bytes. */
DEVICE bool has_paired_codes(int type) {
    return type == TYPE_IQ4_NL || type == TYPE_IQ4_XS || type == TYPE_MXFP4 || type == TYPE_FP4;
}

/* A group takes four pairs of this lane's from a codebook, two for each step. Each pair's entry is given by a
 * byte of `lows` and, in units of 256, by the top nibble of a byte of `highs`. */
DEVICE uint32_t grid_quad(struct block_reader b, uint32_t entry_bytes, uint32_t lows, uint32_t highs, int h) {
    uint32_t indices = select_bytes(lows, highs, h ? 0x7362 : 0x5140), weights = entry_bytes * 0x1001;
    /* Whole words are read, so that a lane that takes several quads reads each word once. */
    uint32_t first = b.grid.offset + (2 * (uint32_t)b.quad % entry_bytes & 4);
    return select_bytes(grid_word(b, dot_bytes(indices, weights, first)),
                        grid_word(b, dot_bytes(indices, weights << 16, first)), b.quad % 2 ? 0x7632 : 0x5410);
}

/* The same where entries have 4 values, so that a lane needs every other one of the 8 indices at `offset`.
 * Each has a bit of `ninth_bits` for 256 more. */
DEVICE uint32_t narrow_grid_quad(struct block_reader b, int offset, uint32_t ninth_bits, int h) {
    uint32_t lows = select_bytes(u32_at(b, offset), u32_at(b, offset + 4), b.quad / 2 ? 0x7531 : 0x6420);
    return grid_quad(b, 4, lows, (ninth_bits >> b.quad / 2 & 0x55) * 0x410410 & 0x10101010, h);
}

/* Takes 2 from the codes of a step's first 8 values if `first` is 1, and from the others if `second` is. */
DEVICE uint32_t lower_halves(struct block_reader b, uint32_t codes, uint32_t first, uint32_t second) {
    (void)b;
    return codes - first * 0x0202 - second * 0x02020000;
}

#endif
