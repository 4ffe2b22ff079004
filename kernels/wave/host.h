/* The primitives of ptx.h on the CPU, for the emulator (tests/emulator), which runs each lane as a fiber. */
#ifndef IDEM_KERNELS_WAVE_HOST_H
#define IDEM_KERNELS_WAVE_HOST_H

#include "base/half.h"
#include "emulator/lanes.h"

#define DEVICE static inline
#define DEVICE_TABLE static const
#define UNROLL
#define NO_UNROLL

#define KERNEL(name, threads, blocks, args)                                                                  \
    static void name(const struct args *a);                                                                  \
    static void name##_entry(const void *a) { name(a); }                                                     \
    EMULATOR_EXPORT const struct emulated_kernel KERNEL_NAME(name) = {name##_entry, threads,                 \
                                                                      sizeof(struct args)};                  \
    static void name(const struct args *a)

DEVICE int thread_index(void) { return emulated.thread; }
DEVICE int block_x(void) { return emulated.block_x; }
DEVICE int block_y(void) { return emulated.block_y; }
DEVICE void *shared_memory(void) { return emulated.shared; }

DEVICE void block_sync(void) { emulate_block_sync(); }
DEVICE void wave_sync(void) { emulate_any(false); }
DEVICE uint32_t lane_read(uint32_t value, int lane) { return emulate_shuffle(value, lane); }
DEVICE bool wave_any(bool value) { return emulate_any(value); }
DEVICE uint32_t wave_ballot(bool value) {
    uint32_t bits = (uint32_t)value << emulated.thread % WAVE;
    for (int step = 1; step < WAVE; step *= 2) bits |= lane_read(bits, emulated.thread % WAVE ^ step);
    return bits;
}
DEVICE int count_bits(uint32_t word) { return __builtin_popcount(word); }
DEVICE int count_up(int32_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

DEVICE void copy_async(void *shared, const void *global, bool valid) {
    emulate_copy(shared, valid ? global : NULL);
}
DEVICE void copy_commit(void) { emulate_commit(); }
DEVICE void copy_wait(int n_pending) { emulate_wait(n_pending); }

DEVICE uint32_t float_to_bits(float value) { return f32_to_bits(value); }
DEVICE float bits_to_float(uint32_t bits) { return f32_from_bits(bits); }

DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        uint32_t byte = bytes >> 8 * (selector & 7) & 0xFF;
        result |= (selector & 8 ? byte / 128 * 0xFF : byte) << 8 * i;
    }
    return result;
}

DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xFF) * (b >> i & 0xFF);
    return sum;
}

DEVICE float f16_bits_to_float(uint16_t bits) { return f16_to_f32(bits); }

DEVICE uint32_t pack_pair(float low, float high) {
    return WAVE_F16 ? f16_from_f32(low) | (uint32_t)f16_from_f32(high) << 16
                    : bf16_from_f32(low) | (uint32_t)bf16_from_f32(high) << 16;
}
DEVICE uint32_t pack_pair_saturated(float low, float high) {
    return WAVE_F16 ? f16_from_f32_saturated(low) | (uint32_t)f16_from_f32_saturated(high) << 16
                    : pack_pair(low, high);
}
DEVICE float unpack_low(uint32_t word) { return WAVE_F16 ? f16_to_f32((h16)word) : bf16_to_f32((h16)word); }
DEVICE float unpack_high(uint32_t word) { return unpack_low(word >> 16); }

/* No card rounds these as libm does, so the emulator is a device kind of its own. */
DEVICE float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
DEVICE float fast_log2(float x) { return log2f(x); }
DEVICE float fast_rcp(float x) { return 1 / x; }
DEVICE float fast_rsqrt(float x) { return 1 / sqrtf(x); }

DEVICE void ptx_ldmatrix(uint32_t r[4], const void *tile, int row_offset, bool transposed) {
    emulate_ldmatrix(r, (const char *)tile + row_offset, transposed);
}
DEVICE void ptx_mma(float c[8], const uint32_t a[4], const uint32_t b[4]) { emulate_mma(c, a, b, WAVE_F16); }
DEVICE void ptx_mma_int8(int32_t c[8], const uint32_t a[4], const uint32_t b[4], int half) {
    emulate_mma_int8(c, a, b, half);
}

#endif
