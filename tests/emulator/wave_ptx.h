/* The primitives that only ptx.h has, on the CPU (see wave.h here). */
#ifndef IDEM_TESTS_EMULATOR_WAVE_PTX_H
#define IDEM_TESTS_EMULATOR_WAVE_PTX_H

DEVICE void copy_async(void *shared, const void *global, bool valid) {
    emulate_copy(shared, valid ? global : NULL);
}
DEVICE void copy_commit(void) { emulate_commit(); }
DEVICE void copy_wait(int n_pending) { emulate_wait(n_pending); }

DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        uint32_t byte = bytes >> 8 * (selector & 7) & 0xFF;
        result |= (selector & 8 ? byte / 128 * 0xFF : byte) << 8 * i;
    }
    return result;
}

DEVICE uint32_t pack_pair_saturated(float low, float high) {
    return WAVE_F16 ? f16_from_f32_saturated(low) | (uint32_t)f16_from_f32_saturated(high) << 16
                    : pack_pair(low, high);
}

DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t low = bf16_fma((h16)a, (h16)b, (h16)c);
    uint32_t high = bf16_fma((h16)(a >> 16), (h16)(b >> 16), (h16)(c >> 16));
    return high << 16 | low;
}
DEVICE uint32_t both_low(uint32_t word) { return (word & 0xFFFF) * 0x10001; }
DEVICE uint32_t both_high(uint32_t word) { return (word >> 16) * 0x10001; }

DEVICE void ptx_ldmatrix(uint32_t r[4], const void *tile, int row_offset, bool transposed) {
    emulate_ldmatrix(r, (const char *)tile + row_offset, transposed);
}
DEVICE void ptx_mma(float c[8], const uint32_t a[4], const uint32_t b[4]) { emulate_mma(c, a, b, WAVE_F16); }
DEVICE void ptx_mma_narrow(float c[4], const uint32_t a[4], const uint32_t b[2]) {
    float wide_c[8] = {c[0], c[1], c[2], c[3]};
    const uint32_t wide_b[4] = {b[0], b[1]};
    emulate_mma(wide_c, a, wide_b, WAVE_F16);
    for (int i = 0; i < 4; i++) c[i] = wide_c[i];
}
DEVICE void ptx_mma_int8(int32_t c[8], const uint32_t a[4], const uint32_t b[4], int half) {
    emulate_mma_int8(c, a, b, half);
}

#endif
