/* Reading the fields of quantized blocks. Each unpack function's comment lists its block's fields in order;
 * they are bytes unless typed, and d and m are f16. */
#ifndef IDEM_FORMATS_QUANT_BLOCKS_H
#define IDEM_FORMATS_QUANT_BLOCKS_H

#include "base/half.h"
#include "formats/quant/types.h"

static inline uint16_t load_u16(const uint8_t *bytes) { return (uint16_t)(bytes[0] | bytes[1] << 8); }
static inline uint32_t load_u32(const uint8_t *bytes) {
    return load_u16(bytes) | (uint32_t)load_u16(bytes + 2) << 16;
}
static inline float load_f16(const uint8_t *bytes) { return f16_to_f32(load_u16(bytes)); }

/* Field number `index` of a little-endian string of fields of 1, 2 or 4 bits. */
static inline int bit_field(const uint8_t *bytes, int index, int n_bits) {
    return bytes[index * n_bits / 8] >> index * n_bits % 8 & ((1 << n_bits) - 1);
}

/* Field `index` where each run of n_run bytes holds n_run fields in its lowest bits, then n_run in the next.
 */
static inline int layered_field(const uint8_t *bytes, int index, int n_bits, int n_run) {
    int n_layers = 8 / n_bits;
    return bit_field(bytes + index / (n_run * n_layers) * n_run + index % n_run, index / n_run % n_layers,
                     n_bits);
}

/* Adds the eighth bit that makes the count of ones even. */
static inline unsigned with_parity(unsigned seven_bits) {
    return seven_bits | (unsigned)__builtin_parity(seven_bits) << 7;
}

/* The FP4 types' q is twice the number that its code stands for, so their scales are halved. */
static inline float mxfp4_scale(uint8_t exponent) {
    return f32_from_bits(exponent < 2 ? 0x00200000U << exponent : (exponent - 1U) << 23);
}

static inline float nvfp4_scale(uint8_t e4m3) {
    uint32_t rest = e4m3 & 0x7F;
    return e4m3 == 0x7F ? 0 : rest < 8 ? (float)rest * 0x1p-10f : f32_from_bits((rest << 20) + (119U << 23));
}

/* A finite scale as idem's own types keep it. F16 and BF16 are exact. */
static inline uint32_t short_scale_bits(float scale) {
    return (f32_to_bits(scale) + SCALE_SPARE_BITS / 2) & ~SCALE_SPARE_BITS;
}

/* IQ1_M keeps its f16 in the top nibbles of four 16-bit words. */
static inline uint16_t iq1_m_factor(const uint8_t *words) {
    return (uint16_t)(words[1] >> 4 | (words[3] & 0xF0) | words[5] >> 4 << 8 | words[7] >> 4 << 12);
}

/* The codebooks. An entry of a grid is 4 or 8 values of a byte each, the first lowest. */
extern const int8_t IQ4_VALUES[16], FP4_VALUES[16];
extern const uint32_t IQ3_S_GRID[512], IQ3_XXS_GRID[256];
extern const uint64_t IQ2_S_GRID[1024], IQ2_XS_GRID[512], IQ2_XXS_GRID[256], IQ1_GRID[2048];

void unpack_q4_0(const uint8_t *block, struct block_parts out);
void unpack_q4_1(const uint8_t *block, struct block_parts out);
void unpack_q5_0(const uint8_t *block, struct block_parts out);
void unpack_q5_1(const uint8_t *block, struct block_parts out);
void unpack_q8_0(const uint8_t *block, struct block_parts out);
void unpack_q2_0(const uint8_t *block, struct block_parts out);
void unpack_q2_k(const uint8_t *block, struct block_parts out);
void unpack_q3_k(const uint8_t *block, struct block_parts out);
void unpack_q4_k(const uint8_t *block, struct block_parts out);
void unpack_q5_k(const uint8_t *block, struct block_parts out);
void unpack_q6_k(const uint8_t *block, struct block_parts out);
void unpack_iq4_nl(const uint8_t *block, struct block_parts out);
void unpack_iq4_xs(const uint8_t *block, struct block_parts out);
void unpack_mxfp4(const uint8_t *block, struct block_parts out);
void unpack_nvfp4(const uint8_t *block, struct block_parts out);
void unpack_iq3_s(const uint8_t *block, struct block_parts out);
void unpack_iq3_xxs(const uint8_t *block, struct block_parts out);
void unpack_iq2_s(const uint8_t *block, struct block_parts out);
void unpack_iq2_xs(const uint8_t *block, struct block_parts out);
void unpack_iq2_xxs(const uint8_t *block, struct block_parts out);
void unpack_iq1_s(const uint8_t *block, struct block_parts out);
void unpack_iq1_m(const uint8_t *block, struct block_parts out);
void unpack_fp8(const uint8_t *block, struct block_parts out);
void unpack_int4(const uint8_t *block, struct block_parts out);
void unpack_int4_32(const uint8_t *block, struct block_parts out);
void unpack_fp4(const uint8_t *block, struct block_parts out);

#endif
