/* AMD's matrix and dot instructions for the generation WAVE_RDNA, with the register layouts that AMD's Matrix
 * Instruction Calculator gives for waves of 32. Hardware sums in its own way; these add the exact products in
 * order. */
#include "emulator/rdna.h"

#include <math.h>
#include <stdlib.h>

#include "base/half.h"

enum { LANES = 32, SIDE = 16, SUMS = 8 };

static float f16_values[1 << 16];
static bool zeros_have_signs;

__attribute__((constructor)) static void start(void) {
    zeros_have_signs = WAVE_RDNA < 4 && getenv("IDEM_EMULATE_ZERO_SIGNS");
    for (int bits = 0; bits < 1 << 16; bits++) f16_values[bits] = f16_to_f32((uint16_t)bits);
}

/* On RDNA3 the sign of a pair's only zero can move the sum by a bit, which rounding to 16 bits nearly always
 * hides. With IDEM_EMULATE_ZERO_SIGNS it moves it so far that a small test notices. */
static float add_signed_pair(float sum, float first, float second) {
    sum = sum + first + second;
    return (first == 0) != (second == 0) && signbit(first == 0 ? first : second) ? sum * (1 + 0x1p-10f) : sum;
}

#if WAVE_RDNA == 2

float emulate_dot_run(const uint32_t a[4], const uint32_t b[4], float sum) {
    for (int i = 0; i < 4; i++) {
        sum += f16_values[a[i] & 0xFFFF] * f16_values[b[i] & 0xFFFF];
        sum += f16_values[a[i] >> 16] * f16_values[b[i] >> 16];
    }
    return sum;
}

int32_t emulate_dot_run_int8(const uint32_t a[4], const uint32_t b[4], int32_t sum) {
    for (int i = 0; i < 16; i++) sum += ((const int8_t *)a)[i] * ((const int8_t *)b)[i];
    return sum;
}

/* row_share:n reads lane n of the reader's own 16. */
static const uint32_t *lent_to(int lane, int n) { return lane_operands[lane / SIDE * SIDE + n].second; }

static void lend(int first) {
    float lent[2][8][SUMS]; /* [half][k][e] */
    for (int half = 0; half < 2; half++)
        for (int e = 0; e < SUMS; e++)
            for (int k = 0; k < 8; k++)
                lent[half][k][e] = f16_values[((const uint16_t *)lent_to(half * SIDE, first + e))[k]];
    for (int lane = 0; lane < LANES; lane++) {
        float c[SUMS];
        memcpy(c, lane_operands[lane].result, sizeof c);
        const uint16_t *halves = lane_operands[lane].first;
        for (int k = 0; zeros_have_signs && k < 8; k += 2)
            for (int e = 0; e < SUMS; e++)
                c[e] = add_signed_pair(c[e], f16_values[halves[k]] * lent[lane / SIDE][k][e],
                                       f16_values[halves[k + 1]] * lent[lane / SIDE][k + 1][e]);
        for (int k = 0; !zeros_have_signs && k < 8; k++) {
            float own = f16_values[halves[k]];
            for (int e = 0; e < SUMS; e++) c[e] += own * lent[lane / SIDE][k][e];
        }
        memcpy(lane_operands[lane].result, c, sizeof c);
    }
}

static void lend_int8(int first) {
    for (int lane = 0; lane < LANES; lane++) {
        int32_t *c = lane_operands[lane].result;
        for (int e = 0; e < SUMS; e++)
            c[e] = emulate_dot_run_int8(lane_operands[lane].first, lent_to(lane, first + e), c[e]);
    }
}

void emulate_lent_dots(float c[8], const uint32_t own[4], const uint32_t lent[4], int first) {
    emulate_instruction(AT_MMA, lend, first, c, own, lent);
}

void emulate_lent_dots_int8(int32_t c[8], const uint32_t own[4], const uint32_t lent[4], int first) {
    emulate_instruction(AT_MMA_INT8, lend_int8, first, c, own, lent);
}

#else

/* A lane holds row lane % 16 of A, and that column of B and of the sums. On RDNA3 the first 16 lanes hold
 * whole operands, and the others must repeat them. */
enum { HOLDERS = WAVE_RDNA == 3 ? SIDE : LANES, ELEMENTS = SIDE * SIDE / HOLDERS };

static int sum_row(int lane, int e) { return WAVE_RDNA == 3 ? 2 * e + lane / SIDE : lane / SIDE * 8 + e; }
static int k_of_half(int lane, int e) { return WAVE_RDNA == 3 ? e : e / 4 * 8 + lane / SIDE * 4 + e % 4; }
static int k_of_byte(int lane, int e) { return lane / SIDE * 8 + e; }

static void require_equal_halves(size_t n_bytes) {
    for (int lane = HOLDERS; lane < LANES; lane++)
        if (memcmp(lane_operands[lane].first, lane_operands[lane - SIDE].first, n_bytes) != 0 ||
            memcmp(lane_operands[lane].second, lane_operands[lane - SIDE].second, n_bytes) != 0)
            emulator_fault("the halves of a wave give WMMA different operands");
}

static void multiply(int f16) {
    float a[SIDE][SIDE], b[SIDE][SIDE], c[SIDE][SIDE]; /* [i][k], [k][j], [i][j] */
    require_equal_halves(ELEMENTS * sizeof(uint16_t));
    for (int lane = 0; lane < HOLDERS; lane++) {
        const uint16_t *left = lane_operands[lane].first, *right = lane_operands[lane].second;
        for (int e = 0; e < ELEMENTS; e++) {
            a[lane % SIDE][k_of_half(lane, e)] = f16 ? f16_values[left[e]] : bf16_to_f32(left[e]);
            b[k_of_half(lane, e)][lane % SIDE] = f16 ? f16_values[right[e]] : bf16_to_f32(right[e]);
        }
    }
    for (int lane = 0; lane < LANES; lane++)
        for (int e = 0; e < SUMS; e++)
            c[sum_row(lane, e)][lane % SIDE] = ((const float *)lane_operands[lane].result)[e];
    for (int i = 0; zeros_have_signs && i < SIDE; i++)
        for (int k = 0; k < SIDE; k += 2)
            for (int j = 0; j < SIDE; j++)
                c[i][j] = add_signed_pair(c[i][j], a[i][k] * b[k][j], a[i][k + 1] * b[k + 1][j]);
    if (!zeros_have_signs) emulate_tile_product((float *)c, (const float *)a, (const float *)b);
    for (int lane = 0; lane < LANES; lane++)
        for (int e = 0; e < SUMS; e++)
            ((float *)lane_operands[lane].result)[e] = c[sum_row(lane, e)][lane % SIDE];
}

static void multiply_int8(int unused) {
    (void)unused;
    int16_t a[SIDE][SIDE], b[SIDE][SIDE]; /* [i][k], [j][k] */
    require_equal_halves(ELEMENTS);
    for (int lane = 0; lane < HOLDERS; lane++) {
        const int8_t *left = lane_operands[lane].first, *right = lane_operands[lane].second;
        for (int e = 0; e < ELEMENTS; e++) {
            a[lane % SIDE][k_of_byte(lane, e)] = (int16_t)left[e];
            b[lane % SIDE][k_of_byte(lane, e)] = (int16_t)right[e];
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        for (int e = 0; e < SUMS; e++) {
            int32_t sum = 0;
            for (int k = 0; k < SIDE; k++) sum += a[sum_row(lane, e)][k] * b[lane % SIDE][k];
            ((int32_t *)lane_operands[lane].result)[e] += sum;
        }
    }
}

void emulate_wmma(float c[8], const uint32_t *a, const uint32_t *b, bool f16) {
    emulate_instruction(AT_MMA, multiply, f16, c, a, b);
}

void emulate_wmma_int8(int32_t c[8], const uint32_t *a, const uint32_t *b) {
    emulate_instruction(AT_MMA_INT8, multiply_int8, 0, c, a, b);
}

#endif
