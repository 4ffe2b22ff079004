/* The primitives that only amdgcn.h has, on the CPU (see host.h). */
#ifndef IDEM_TESTS_EMULATOR_WAVE_AMDGCN_H
#define IDEM_TESTS_EMULATOR_WAVE_AMDGCN_H

#include "emulator/rdna.h"

#define PIN(value) (void)(value)

DEVICE int to_scalar(int value) { return value; }
DEVICE void keep_order(void) {}
DEVICE uint32_t other_half(uint32_t value) { return emulate_shuffle(value, emulated.thread % WAVE ^ TILE); }

DEVICE struct words4 run_at(const void *place) {
    if ((uintptr_t)place % 16) emulator_fault("a load is not aligned");
    return *(const struct words4 *)place;
}

DEVICE struct words4 load_or_zeros(const void *global, bool valid) {
    return valid ? run_at(global) : (struct words4){{0}};
}

DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    if (selectors & 0xF8F8F8F8) emulator_fault("it selects a byte that does not exist");
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 32; i += 8) result |= (uint32_t)(bytes >> 8 * (selectors >> i & 7) & 0xFF) << i;
    return result;
}

DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    uint32_t low = (uint16_t)a > (uint16_t)b ? (uint16_t)(a - b) : 0;
    return low | (a >> 16 > b >> 16 ? (a >> 16) - (b >> 16) : 0) << 16;
}

DEVICE uint32_t note_not_finite(uint32_t word, uint32_t seen) {
    return seen | (((word & 0x7C007C00) + 0x04000400) & 0x80008000);
}

#if WAVE_RDNA == 2
DEVICE float dot_run(struct words4 a, struct words4 b, float sum) { return emulate_dot_run(a.w, b.w, sum); }
DEVICE int32_t dot_run_int8(struct words4 a, struct words4 b, int32_t sum) {
    return emulate_dot_run_int8(a.w, b.w, sum);
}
DEVICE void amd_lent_dots(float c[8], const uint32_t own[4], const uint32_t lent[4], int first) {
    emulate_lent_dots(c, own, lent, first);
}
DEVICE void amd_lent_dots_int8(int32_t c[8], const uint32_t own[4], const uint32_t lent[4], int first) {
    emulate_lent_dots_int8(c, own, lent, first);
}
#else
DEVICE void amd_wmma(float c[8], const uint32_t *a, const uint32_t *b) { emulate_wmma(c, a, b, WAVE_F16); }
DEVICE void pin_sums(int32_t c[8]) { PIN(c); }
DEVICE void amd_wmma_int8(int32_t c[8], const uint32_t *a, const uint32_t *b) { emulate_wmma_int8(c, a, b); }
#endif

#endif
