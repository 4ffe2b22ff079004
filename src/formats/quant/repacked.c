/* idem's own types, into which formats/split.c repacks the weights of quantized safetensors. */
#include "formats/quant/blocks.h"
#include "formats/quant/fp8.h"

/* f32 scale, qs[128] */
void unpack_fp8(const uint8_t *block, struct block_parts out) {
    for (int j = 0; j < 4; j++) out.scales[j] = f32_from_bits(load_u32(block));
    memcpy(out.q, block + 4, FP8_BLOCK);
}

/* An f32 scale with the zero point in its spare bits, then qs[16] for each group. */
static void unpack_zero_pointed(const uint8_t *block, int n_groups, struct block_parts out) {
    uint32_t head = load_u32(block);
    for (int j = 0; j < n_groups; j++) {
        out.scales[j] = f32_from_bits(head & ~SCALE_SPARE_BITS);
        out.offsets[j] = -(float)(head & SCALE_SPARE_BITS) * out.scales[j];
        for (int i = 0; i < 32; i++) out.q[32 * j + i] = (int8_t)layered_field(block + 4 + 16 * j, i, 4, 16);
    }
}

void unpack_int4(const uint8_t *block, struct block_parts out) { unpack_zero_pointed(block, 4, out); }
void unpack_int4_32(const uint8_t *block, struct block_parts out) { unpack_zero_pointed(block, 1, out); }

/* f32 factor, e4m3 sc[8] without signs, qs[64] */
void unpack_fp4(const uint8_t *block, struct block_parts out) {
    float half_factor = 0.5f * f32_from_bits(load_u32(block));
    for (int j = 0; j < 8; j++) out.scales[j] = half_factor * fp8_value(block[4 + j]);
    for (int i = 0; i < 128; i++) out.q[i] = FP4_VALUES[layered_field(block + 12, i, 4, 16)];
}
