/* Runs a kernel on the CPU, each lane as a fiber, and emulates the instructions by which lanes cooperate.
 *
 * It is made to expose mistakes: shared memory starts as NaN and has its exact size; an asynchronous copy
 * spoils its target at once and lands only when it is waited for; a wave runs alone until its next barrier,
 * the waves of alternate blocks in opposite orders; and lanes that part ways before an exchange stop the
 * program. */
#ifndef IDEM_TESTS_EMULATOR_LANES_H
#define IDEM_TESTS_EMULATOR_LANES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EMULATOR_EXPORT __attribute__((visibility("default")))

struct emulated_kernel {
    void (*entry)(const void *arguments);
    int max_threads;
    size_t argument_bytes;
};

/* The lane that is running. One kernel runs at a time. */
struct emulated_place {
    int thread, block_x, block_y;
    void *shared;
};
extern struct emulated_place emulated;

EMULATOR_EXPORT void emulate_kernel(const struct emulated_kernel *kernel, const void *arguments, int grid_x,
                                    int grid_y, int n_threads, size_t shared_bytes);
_Noreturn void emulator_fault(const char *what);

enum lane_exchange { AT_EXIT, AT_BARRIER, AT_VOTE, AT_SHUFFLE, AT_LDMATRIX, AT_MMA, AT_MMA_INT8 };

/* Waits for the other lanes of the wave. The last to arrive calls `combine`, before any goes on. */
void emulate_exchange(enum lane_exchange kind, void (*combine)(int detail), int detail);
void emulate_block_sync(void);

void emulate_copy(void *shared, const void *global); /* 16 bytes; zeros from NULL */
void emulate_commit(void);
void emulate_wait(int n_pending);

/* instructions.c */
/* An instruction of the whole wave: each lane leaves pointers to its operands, and `combine` works for all.
 */
extern struct lane_operands {
    void *result;
    const void *first, *second;
} lane_operands[];
void emulate_instruction(enum lane_exchange kind, void (*combine)(int detail), int detail, void *result,
                         const void *first, const void *second);
/* c[i][j] += a[i][k] * b[k][j] on 16 x 16 tiles, k ascending. Hardware sums a step in its own way. */
void emulate_tile_product(float *c, const float *a, const float *b);
bool emulate_any(bool value);
uint32_t emulate_shuffle(uint32_t value, int lane);
void emulate_ldmatrix(uint32_t r[4], const void *row, bool transposed);
void emulate_mma(float c[8], const uint32_t a[4], const uint32_t b[4], bool f16);
void emulate_mma_int8(int32_t c[8], const uint32_t a[4], const uint32_t b[4], int half);

#endif
