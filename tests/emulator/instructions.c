/* Votes and shuffles, and NVIDIA's matrix instructions with the register layouts of the PTX manual. */
#include "base/half.h"
#include "emulator/lanes.h"

enum { LANES = 32, SIDE = 16 };

struct lane_operands lane_operands[LANES];

void emulate_instruction(enum lane_exchange kind, void (*combine)(int detail), int detail, void *result,
                         const void *first, const void *second) {
    int lane = emulated.thread % LANES;
    lane_operands[lane].result = result;
    lane_operands[lane].first = first;
    lane_operands[lane].second = second;
    emulate_exchange(kind, combine, detail);
}

static void vote(int unused) {
    (void)unused;
    bool any = false;
    for (int lane = 0; lane < LANES; lane++) any |= *(bool *)lane_operands[lane].result;
    for (int lane = 0; lane < LANES; lane++) *(bool *)lane_operands[lane].result = any;
}

bool emulate_any(bool value) {
    emulate_instruction(AT_VOTE, vote, 0, &value, NULL, NULL);
    return value;
}

static void shuffle(int unused) {
    (void)unused;
    for (int lane = 0; lane < LANES; lane++)
        *(uint32_t *)lane_operands[lane].result =
            *(const uint32_t *)lane_operands[*(const int *)lane_operands[lane].second].first;
}

uint32_t emulate_shuffle(uint32_t value, int lane) {
    if (lane < 0 || lane >= LANES) emulator_fault("it reads a lane that does not exist");
    uint32_t result = 0;
    emulate_instruction(AT_SHUFFLE, shuffle, 0, &result, &value, &lane);
    return result;
}

static void load_matrices(int transposed) {
    for (int lane = 0; lane < LANES; lane++) {
        int g = lane / 4, c = lane % 4 * 2;
        for (int m = 0; m < 4; m++) {
            const uint16_t *low = (const uint16_t *)lane_operands[8 * m + (transposed ? c : g)].first;
            const uint16_t *high = (const uint16_t *)lane_operands[8 * m + (transposed ? c + 1 : g)].first;
            ((uint32_t *)lane_operands[lane].result)[m] =
                low[transposed ? g : c] | (uint32_t)high[transposed ? g : c + 1] << 16;
        }
    }
}

void emulate_ldmatrix(uint32_t r[4], const void *row, bool transposed) {
    if ((uintptr_t)row % 16) emulator_fault("a row of ldmatrix is not aligned");
    emulate_instruction(AT_LDMATRIX, load_matrices, transposed, r, row, NULL);
}

/* Where element e of a lane's accumulator lies. */
static int sum_row(int lane, int e) { return lane / 4 + e / 2 % 2 * 8; }
static int sum_col(int lane, int e) { return e / 4 * 8 + lane % 4 * 2 + e % 2; }

/* Most of an emulated model's time goes here, hence vectors, and no sanitizer on these whole tiles. */
__attribute__((no_sanitize("address", "undefined"))) void emulate_tile_product(float *c, const float *a,
                                                                               const float *b) {
    typedef float quad __attribute__((vector_size(16), aligned(4)));
    for (int i = 0; i < SIDE; i += 2) {
        quad *first = (quad *)(c + i * SIDE), sums[8]; /* two rows */
#pragma GCC unroll 8
        for (int q = 0; q < 8; q++) sums[q] = first[q];
#pragma GCC unroll 1
        for (int k = 0; k < SIDE; k++) {
#pragma GCC unroll 8
            for (int q = 0; q < 8; q++)
                sums[q] += a[(i + q / 4) * SIDE + k] * ((const quad *)b)[4 * k + q % 4];
        }
#pragma GCC unroll 8
        for (int q = 0; q < 8; q++) first[q] = sums[q];
    }
}

static void multiply(int f16) {
    float a[SIDE][SIDE], b[SIDE][SIDE], c[SIDE][SIDE]; /* [i][k], [k][j], [i][j] */
    for (int lane = 0; lane < LANES; lane++) {
        const uint16_t *left = lane_operands[lane].first, *right = lane_operands[lane].second;
        for (int e = 0; e < 8; e++) {
            int k = lane % 4 * 2 + e % 2;
            a[sum_row(lane, e)][k + e / 4 * 8] = f16 ? f16_to_f32(left[e]) : bf16_to_f32(left[e]);
            b[k + e / 2 % 2 * 8][lane / 4 + e / 4 * 8] = f16 ? f16_to_f32(right[e]) : bf16_to_f32(right[e]);
            c[sum_row(lane, e)][sum_col(lane, e)] = ((const float *)lane_operands[lane].result)[e];
        }
    }
    emulate_tile_product((float *)c, (const float *)a, (const float *)b);
    for (int lane = 0; lane < LANES; lane++)
        for (int e = 0; e < 8; e++)
            ((float *)lane_operands[lane].result)[e] = c[sum_row(lane, e)][sum_col(lane, e)];
}

void emulate_mma(float c[8], const uint32_t a[4], const uint32_t b[4], bool f16) {
    emulate_instruction(AT_MMA, multiply, f16, c, a, b);
}

static void multiply_int8(int half) {
    int16_t a[SIDE][2 * SIDE], b[SIDE][2 * SIDE]; /* [i][k], [j][k] */
    for (int lane = 0; lane < LANES; lane++) {
        const int8_t *left = lane_operands[lane].first, *right = lane_operands[lane].second;
        for (int e = 0; e < 16; e++) {
            int k = lane % 4 * 4 + e % 4;
            a[lane / 4 + e / 4 % 2 * 8][k + e / 8 * SIDE] =
                (int16_t)(half < 0 || half == e / 8 ? left[e] : 0);
            b[lane / 4 + e / 8 * 8][k + e / 4 % 2 * SIDE] = (int16_t)right[e];
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        for (int e = 0; e < 8; e++) {
            int32_t sum = 0;
            for (int k = 0; k < 2 * SIDE; k++) sum += a[sum_row(lane, e)][k] * b[sum_col(lane, e)][k];
            ((int32_t *)lane_operands[lane].result)[e] += sum;
        }
    }
}

void emulate_mma_int8(int32_t c[8], const uint32_t a[4], const uint32_t b[4], int half) {
    emulate_instruction(AT_MMA_INT8, multiply_int8, half, c, a, b);
}
