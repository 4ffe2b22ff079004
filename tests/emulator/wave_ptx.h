/* The primitives that only ptx.h has, on the CPU (see host.h). */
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

DEVICE void ptx_ldmatrix(uint32_t r[4], const void *tile, int row_offset, bool transposed) {
    emulate_ldmatrix(r, (const char *)tile + row_offset, transposed);
}
DEVICE void ptx_mma(float c[8], const uint32_t a[4], const uint32_t b[4]) { emulate_mma(c, a, b, WAVE_F16); }
DEVICE void ptx_mma_int8(int32_t c[8], const uint32_t a[4], const uint32_t b[4], int half) {
    emulate_mma_int8(c, a, b, half);
}

#endif
