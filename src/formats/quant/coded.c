/* The types whose integers come from a codebook. */
#include "formats/quant/blocks.h"
#include "formats/quant/codebooks.h"

const int8_t IQ4_VALUES[16] = {CODEBOOK_IQ4};
const int8_t FP4_VALUES[16] = {CODEBOOK_FP4};
const uint32_t IQ3_S_GRID[512] = {CODEBOOK_IQ3_S};
const uint32_t IQ3_XXS_GRID[256] = {CODEBOOK_IQ3_XXS};
const uint64_t IQ2_S_GRID[1024] = {CODEBOOK_IQ2_S};
const uint64_t IQ2_XS_GRID[512] = {CODEBOOK_IQ2_XS};
const uint64_t IQ2_XXS_GRID[256] = {CODEBOOK_IQ2_XXS};
const uint64_t IQ1_GRID[2048] = {CODEBOOK_IQ1};

/* d, qs[16] */
void unpack_iq4_nl(const uint8_t *block, struct block_parts out) {
    out.scales[0] = load_f16(block);
    for (int i = 0; i < 32; i++) out.q[i] = IQ4_VALUES[layered_field(block + 2, i, 4, 16)];
}

/* d, sh[2], sc[4], qs[128] */
void unpack_iq4_xs(const uint8_t *block, struct block_parts out) {
    float d = load_f16(block);
    for (int j = 0; j < 8; j++)
        out.scales[j] = d * (float)(bit_field(block + 4, j, 4) + 16 * bit_field(block + 2, j, 2) - 32);
    for (int i = 0; i < 256; i++) out.q[i] = IQ4_VALUES[layered_field(block + 8, i, 4, 16)];
}

/* exponent, qs[16] */
void unpack_mxfp4(const uint8_t *block, struct block_parts out) {
    out.scales[0] = mxfp4_scale(block[0]);
    for (int i = 0; i < 32; i++) out.q[i] = FP4_VALUES[layered_field(block + 1, i, 4, 16)];
}

/* e4m3 sc[4], qs[32] */
void unpack_nvfp4(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 4; j++) out.scales[j] = nvfp4_scale(block[j]);
    for (int i = 0; i < 64; i++) out.q[i] = FP4_VALUES[layered_field(block + 4, i, 4, 8)];
}

/* Eight magnitudes, each negated if its bit of `signs` is set. */
static void put_signed(uint64_t magnitudes, unsigned signs, int8_t *q) {
    for (int i = 0; i < 8; i++) {
        int magnitude = (int)(magnitudes >> 8 * i & 0xFF);
        q[i] = (int8_t)(signs >> i & 1 ? -magnitude : magnitude);
    }
}

static float odd_scale(float d, unsigned field) { return d * (float)(2 * field + 1); }

/* d, qs[64], qh[8], signs[32], sc[4] */
void unpack_iq3_s(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 8; j++) out.scales[j] = odd_scale(load_f16(block), bit_field(block + 106, j, 4));
    for (int g = 0; g < 32; g++) {
        uint64_t low = IQ3_S_GRID[block[2 + 2 * g] + 256 * bit_field(block + 66, 2 * g, 1)];
        uint64_t high = IQ3_S_GRID[block[3 + 2 * g] + 256 * bit_field(block + 66, 2 * g + 1, 1)];
        put_signed(low | high << 32, block[74 + g], out.q + 8 * g);
    }
}

/* d, qs[64], u32 w[8]; a word is four times 7 signs, then a scale */
void unpack_iq3_xxs(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 8; j++) {
        const uint8_t *qs = block + 2 + 8 * j;
        uint32_t word = load_u32(block + 66 + 4 * j);
        out.scales[j] = odd_scale(load_f16(block) / 4, word >> 28);
        for (int l = 0; l < 4; l++)
            put_signed(IQ3_XXS_GRID[qs[2 * l]] | (uint64_t)IQ3_XXS_GRID[qs[2 * l + 1]] << 32,
                       with_parity(word >> 7 * l & 127), out.q + 32 * j + 8 * l);
    }
}

/* d, qs[32], signs[32], qh[8], sc[8] */
void unpack_iq2_s(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 16; j++) out.scales[j] = odd_scale(load_f16(block) / 8, bit_field(block + 74, j, 4));
    for (int g = 0; g < 32; g++)
        put_signed(IQ2_S_GRID[block[2 + g] + 256 * bit_field(block + 66, g, 2)], block[34 + g],
                   out.q + 8 * g);
}

/* d, u16 w[32], sc[8]; a word is a 9-bit index, then 7 signs */
void unpack_iq2_xs(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 16; j++) out.scales[j] = odd_scale(load_f16(block) / 8, bit_field(block + 66, j, 4));
    for (int g = 0; g < 32; g++) {
        unsigned word = load_u16(block + 2 + 2 * g);
        put_signed(IQ2_XS_GRID[word & 511], with_parity(word >> 9), out.q + 8 * g);
    }
}

/* d, 8 times (qs[4], u32 w); a word is as in IQ3_XXS */
void unpack_iq2_xxs(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 8; j++) {
        const uint8_t *qs = block + 2 + 8 * j;
        uint32_t word = load_u32(qs + 4);
        out.scales[j] = odd_scale(load_f16(block) / 8, word >> 28);
        for (int l = 0; l < 4; l++)
            put_signed(IQ2_XXS_GRID[qs[l]], with_parity(word >> 7 * l & 127), out.q + 32 * j + 8 * l);
    }
}

/* An IQ1 weight is -1, 0 or 1, moved up or down by 1/8. Its q is eight times that. */
static void put_shifted(uint64_t trits, bool down, int8_t *q) {
    for (int i = 0; i < 8; i++) q[i] = (int8_t)(8 * (int8_t)(trits >> 8 * i) + (down ? -1 : 1));
}

/* d, qs[32], u16 w[8]; a word is the top 3 bits of four indices, a 3-bit scale and the direction */
void unpack_iq1_s(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 8; j++) {
        unsigned word = load_u16(block + 34 + 2 * j);
        out.scales[j] = odd_scale(load_f16(block) / 8, word >> 12 & 7);
        for (int l = 0; l < 4; l++)
            put_shifted(IQ1_GRID[block[2 + 4 * j + l] + 256 * (word >> 3 * l & 7)], word >> 15,
                        out.q + 32 * j + 8 * l);
    }
}

/* qs[32], qh[16], u16 w[4]; a nibble of qh is an index's top 3 bits and a direction; a word is four 3-bit
 * scales and a nibble of d */
void unpack_iq1_m(const uint8_t *block, struct block_parts out) {
    float d = f16_to_f32(iq1_m_factor(block + 48));
    for (int j = 0; j < 16; j++)
        out.scales[j] = odd_scale(d / 8, load_u16(block + 48 + j / 4 * 2) >> j % 4 * 3 & 7);
    for (int g = 0; g < 32; g++) {
        int high = bit_field(block + 32, g, 4);
        put_shifted(IQ1_GRID[block[g] + 256 * (high & 7)], high >> 3, out.q + 8 * g);
    }
}
