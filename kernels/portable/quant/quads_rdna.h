/* The functions of quads_nvidia.h, where a quad is 4 adjacent values. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_QUADS_RDNA_H
#define IDEM_KERNELS_PORTABLE_QUANT_QUADS_RDNA_H

#include "portable/quant/block_reader.h"

DEVICE uint32_t quad_bits(struct block_reader b, uint32_t word, int h) {
    return permute_bytes(0xFF00, 0, bits_of(word, 16 * h + 4 * b.quad, 4) * 0x204081 & 0x01010101);
}

DEVICE uint32_t quad_fields(struct block_reader b, uint32_t word) {
    return (bits_of(word, 8 * b.quad, 8) * 0x1001 & 0x000F000F) * 0x41 & 0x03030303;
}

/* Looks the low nibble of each byte up in both halves of the table, and then chooses. */
DEVICE uint32_t look_up(const int8_t table[16], uint32_t nibbles) {
    uint32_t words[4] = {0}, within = nibbles & 0x07070707;
    UNROLL for (int i = 0; i < 16; i++) words[i / 4] |= (uint32_t)(table[i] + 128) << i % 4 * 8;
    return permute_bytes(permute_bytes(words[0], words[1], within), permute_bytes(words[2], words[3], within),
                         (nibbles >> 1 & 0x04040404) | 0x03020100);
}

DEVICE uint32_t look_up_piece(const int8_t table[16], struct block_reader b, int offset, int h) {
    return look_up(table, quad_at(b, offset) >> 4 * h);
}

DEVICE uint32_t look_up_quad(const int8_t table[16], struct block_reader b, int offset, int h) {
    return look_up_piece(table, b, offset, h);
}

DEVICE uint32_t look_up_step(const int8_t table[16], struct block_reader b, int offset) {
    return look_up(table, u32_at(b, offset + b.quad % 2 * 4) >> b.quad / 2 * 4);
}

DEVICE bool has_paired_codes(int type) {
    (void)type;
    return false;
}

DEVICE uint32_t grid_quad(struct block_reader b, uint32_t entry_bytes, uint32_t lows, uint32_t highs, int h) {
    int first = 16 * h + b.quad / 2 * 8;
    uint32_t entry = bits_of(lows, first, 8) + bits_of(highs, first, 8) * 16;
    return grid_word(b, b.grid.offset + entry * entry_bytes + 4 * ((uint32_t)b.quad % 2));
}

DEVICE uint32_t narrow_grid_quad(struct block_reader b, int offset, uint32_t ninth_bits, int h) {
    uint32_t low = bits_of(u32_at(b, offset + 4 * h), 8 * b.quad, 8);
    return grid_word(b, b.grid.offset + 4 * (low | bits_of(ninth_bits, 4 * h + b.quad, 1) << 8));
}

DEVICE uint32_t lower_halves(struct block_reader b, uint32_t codes, uint32_t first, uint32_t second) {
    return codes - ((b.quad / 2 ? second : first) ? 0x02020202 : 0);
}

#endif
