/* The bytes of one row's block, in the tiles of args/quant.h. */
#ifndef IDEM_KERNELS_PORTABLE_QUANT_BLOCK_READER_H
#define IDEM_KERNELS_PORTABLE_QUANT_BLOCK_READER_H

#include "args/quant.h"
#include "portable/values.h"

/* A codebook. Its offset is kept apart, since the step that scales an index can add it for nothing. */
struct grid {
    const uint8_t *memory;
    uint32_t offset;
};

struct block_reader {
    struct block_type type;
    const uint8_t *tile;
    struct grid grid;
    int row, quad;
};

DEVICE uint32_t grid_word(struct block_reader b, uint32_t offset) {
    return *(const uint32_t *)(b.grid.memory + offset);
}

DEVICE const uint8_t *byte_at(struct block_reader b, int offset) {
    return b.tile + block_place(b.type, b.row, offset);
}
DEVICE uint32_t u8_at(struct block_reader b, int offset) { return *byte_at(b, offset); }
DEVICE uint32_t u16_at(struct block_reader b, int offset) { return *(const uint16_t *)byte_at(b, offset); }
DEVICE uint32_t u32_at(struct block_reader b, int offset) { return *(const uint32_t *)byte_at(b, offset); }
DEVICE float f16_at(struct block_reader b, int offset) {
    return f16_bits_to_float((uint16_t)u16_at(b, offset));
}

/* The quad's bytes of the piece at `offset`, which is stored quad by quad. */
DEVICE uint32_t quad_at(struct block_reader b, int offset) {
    return ((const uint32_t *)(b.tile + offset * TILE + b.row * PIECE))[b.quad];
}

/* Bits `first` to first + count - 1. */
DEVICE uint32_t bits_of(uint32_t word, int first, int count) { return word >> first & ((1U << count) - 1); }
/* The same of every byte. */
DEVICE uint32_t bits_of_bytes(uint32_t word, int first, int count) {
    return word >> first & ((1U << count) - 1) * 0x01010101;
}

#endif
