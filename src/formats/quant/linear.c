/* The types whose integers are stored as they are, but for a bias. */
#include "formats/quant/blocks.h"

/* d, qs[16] */
void unpack_q4_0(const uint8_t *block, struct block_parts out) {
    out.scales[0] = load_f16(block);
    for (int i = 0; i < 32; i++) out.q[i] = (int8_t)(layered_field(block + 2, i, 4, 16) - 8);
}

/* d, m, qs[16] */
void unpack_q4_1(const uint8_t *block, struct block_parts out) {
    out.scales[0] = load_f16(block);
    out.offsets[0] = load_f16(block + 2);
    for (int i = 0; i < 32; i++) out.q[i] = (int8_t)layered_field(block + 4, i, 4, 16);
}

/* d, qh[4], qs[16] */
void unpack_q5_0(const uint8_t *block, struct block_parts out) {
    out.scales[0] = load_f16(block);
    for (int i = 0; i < 32; i++)
        out.q[i] = (int8_t)(layered_field(block + 6, i, 4, 16) + 16 * bit_field(block + 2, i, 1) - 16);
}

/* d, m, qh[4], qs[16] */
void unpack_q5_1(const uint8_t *block, struct block_parts out) {
    out.scales[0] = load_f16(block);
    out.offsets[0] = load_f16(block + 2);
    for (int i = 0; i < 32; i++)
        out.q[i] = (int8_t)(layered_field(block + 8, i, 4, 16) + 16 * bit_field(block + 4, i, 1));
}

/* d, i8 qs[32] */
void unpack_q8_0(const uint8_t *block, struct block_parts out) {
    out.scales[0] = load_f16(block);
    memcpy(out.q, block + 2, 32);
}

/* d, qs[16] */
void unpack_q2_0(const uint8_t *block, struct block_parts out) {
    out.scales[0] = out.scales[1] = load_f16(block);
    for (int i = 0; i < 64; i++) out.q[i] = (int8_t)(bit_field(block + 2, i, 2) - 1);
}

/* sc[16], qs[64], d, m */
void unpack_q2_k(const uint8_t *block, struct block_parts out) {
    float d = load_f16(block + 80), m = load_f16(block + 82);
    for (int j = 0; j < 16; j++) {
        out.scales[j] = d * (float)(block[j] & 15);
        out.offsets[j] = -m * (float)(block[j] >> 4);
    }
    for (int i = 0; i < 256; i++) out.q[i] = (int8_t)layered_field(block + 16, i, 2, 32);
}

/* qh[32], qs[64], sc[12], d */
void unpack_q3_k(const uint8_t *block, struct block_parts out) {
    float d = load_f16(block + 108);
    for (int j = 0; j < 16; j++)
        out.scales[j] =
            d * (float)(layered_field(block + 96, j, 4, 8) + 16 * layered_field(block + 104, j, 2, 4) - 32);
    for (int i = 0; i < 256; i++)
        out.q[i] = (int8_t)(layered_field(block + 32, i, 2, 32) + 4 * layered_field(block, i, 1, 32) - 4);
}

/* d, m, sc[12]: eight scales and eight minimums of 6 bits. The last four of each have their low nibbles in
 * sc[8:12], and their top bits above the first four. */
static void unpack_six_bit_scales(const uint8_t *block, struct block_parts out) {
    float d = load_f16(block), m = load_f16(block + 2);
    const uint8_t *sc = block + 4;
    for (int j = 0; j < 4; j++) {
        out.scales[j] = d * (float)(sc[j] & 63);
        out.offsets[j] = -m * (float)(sc[j + 4] & 63);
        out.scales[j + 4] = d * (float)((sc[j + 8] & 15) + 16 * (sc[j] >> 6));
        out.offsets[j + 4] = -m * (float)((sc[j + 8] >> 4) + 16 * (sc[j + 4] >> 6));
    }
}

/* d, m, sc[12], qs[128] */
void unpack_q4_k(const uint8_t *block, struct block_parts out) {
    unpack_six_bit_scales(block, out);
    for (int i = 0; i < 256; i++) out.q[i] = (int8_t)layered_field(block + 16, i, 4, 32);
}

/* d, m, sc[12], qh[32], qs[128] */
void unpack_q5_k(const uint8_t *block, struct block_parts out) {
    unpack_six_bit_scales(block, out);
    for (int i = 0; i < 256; i++)
        out.q[i] = (int8_t)(layered_field(block + 48, i, 4, 32) + 16 * layered_field(block + 16, i, 1, 32));
}

/* qs[128], qh[64], i8 sc[16], d */
void unpack_q6_k(const uint8_t *block, struct block_parts out) {
    float d = load_f16(block + 208);
    for (int j = 0; j < 16; j++) out.scales[j] = d * (float)(int8_t)block[192 + j];
    for (int i = 0; i < 256; i++)
        out.q[i] = (int8_t)(layered_field(block, i, 4, 64) + 16 * layered_field(block + 128, i, 2, 32) - 32);
}
