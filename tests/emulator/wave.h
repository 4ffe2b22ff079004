/* The primitives of wave.h on the CPU, for the emulator (tests/emulator), which runs each lane as a fiber. */
#ifndef IDEM_TESTS_EMULATOR_WAVE_H
#define IDEM_TESTS_EMULATOR_WAVE_H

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

#define EARLY_KERNEL KERNEL
DEVICE void await_earlier_kernels(void) {}

DEVICE void prefetch_bytes(const void *global, int n_bytes) {
    (void)global;
    (void)n_bytes;
}

DEVICE int thread_index(void) { return emulated.thread; }
DEVICE int block_x(void) { return emulated.block_x; }
DEVICE int block_y(void) { return emulated.block_y; }
DEVICE void *shared_memory(void) { return emulated.shared; }

DEVICE void block_sync(void) { emulate_block_sync(); }
DEVICE void block_sync_apart(void) { emulate_block_sync(); }
DEVICE void wave_sync(void) { emulate_any(false); }
DEVICE int afresh(int value) { return value; }
DEVICE uint32_t lane_read(uint32_t value, int lane) { return emulate_shuffle(value, lane); }
DEVICE bool wave_any(bool value) { return emulate_any(value); }
DEVICE uint32_t wave_ballot(bool value) {
    uint32_t bits = (uint32_t)value << emulated.thread % WAVE;
    for (int step = 1; step < WAVE; step *= 2) bits |= lane_read(bits, emulated.thread % WAVE ^ step);
    return bits;
}
DEVICE int count_bits(uint32_t word) { return __builtin_popcount(word); }
DEVICE int count_up(int32_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

DEVICE uint32_t float_to_bits(float value) { return f32_to_bits(value); }
DEVICE float bits_to_float(uint32_t bits) { return f32_from_bits(bits); }

DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xFF) * (b >> i & 0xFF);
    return sum;
}

DEVICE float f16_bits_to_float(uint16_t bits) { return f16_to_f32(bits); }

DEVICE uint32_t pack_pair(float low, float high) {
    return WAVE_F16 ? f16_from_f32(low) | (uint32_t)f16_from_f32(high) << 16
                    : bf16_from_f32(low) | (uint32_t)bf16_from_f32(high) << 16;
}
DEVICE float unpack_low(uint32_t word) { return WAVE_F16 ? f16_to_f32((h16)word) : bf16_to_f32((h16)word); }
DEVICE float unpack_high(uint32_t word) { return unpack_low(word >> 16); }

/* No card rounds these as libm does, so the emulator is a device kind of its own. */
DEVICE float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
DEVICE float fast_log2(float x) { return log2f(x); }
DEVICE float fast_rcp(float x) { return 1 / x; }
DEVICE float fast_rsqrt(float x) { return 1 / sqrtf(x); }

#if WAVE_RDNA
#include "emulator/wave_amdgcn.h"
#else
#include "emulator/wave_ptx.h"
#endif

#endif
