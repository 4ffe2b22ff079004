/* The one header through which portable kernels reach the hardware. They are written in what C11, CUDA
 * C++ and HIP have in common. A target provides:
 *
 *   KERNEL(name, threads, blocks, args)  a kernel of at most `threads`, `blocks` of which should fit a
 *                                        multiprocessor; its body reads `const struct args *a`
 *   EARLY_KERNEL, await_earlier_kernels  the same, but it may start while earlier kernels run, and must await
 *                                        them before it reads their results or writes anything
 *   DEVICE, UNROLL, DEVICE_TABLE         an inlined function; a fully unrolled loop; a constant array
 *   thread_index, block_x, block_y       where this lane is
 *   shared_memory                        the block's bytes, aligned to 16, contents undefined
 *   block_sync, wave_sync                barriers that also order shared memory
 *   block_sync_apart                     block_sync for waves that reach it in different copies of the code
 *   afresh                               a value that all lanes share, in a loop: what follows from it is
 *                                        computed there, where AMD would run out of registers to keep it
 *   lane_read, wave_any, wave_ballot     exchange between lanes
 *   count_bits, count_up                 the ones in a word; an atomic increment that returns the old count
 *   run_at                               16 bytes in registers; AMD may keep a copied struct in memory
 *   copy_async, copy_commit, copy_wait   16-byte copies from global to shared memory, in groups
 *   copy_async_once                      the same for bytes that will not be read again soon
 *   prefetch_bytes                       a hint: bring this range into L2
 *   fma_pairs, both_low, both_high       if HAS_PACKED_MATH: two bf16 fma; one half of a word in both
 *   pack_pair, pack_pair_saturated, unpack_low, unpack_high   two h16 in a word
 *   fast_exp2, fast_log2, fast_rcp, fast_rsqrt                the card's approximations: fixed for one kind
 *   select_bytes, dot_bytes              any 4 of 8 bytes (no signs on AMD); a sum of 4 products of bytes
 *
 * and the matrix step, acc[i][j] += sum over k of a[i][k] * b[j][k] on 16 x 16 tiles. Its fragments are
 * opaque: kernels ask where an element lies (acc_row, acc_col, acc_slot) and never assume it. All lanes of a
 * wave must reach every exchange, fragment load and step together.
 *
 * An A operand that is kept for long is a lean_a, which on RDNA2 and RDNA3 has half the registers. Where
 * zeros hide values that must not show, the step is acc_step_masked. settle and pace save AMD registers (see
 * rdna.h). */
#ifndef IDEM_KERNELS_WAVE_WAVE_H
#define IDEM_KERNELS_WAVE_WAVE_H

#ifndef __AMDGCN__
#include <math.h>
#endif
#include <stdbool.h>
#include <stddef.h>

#include "args/batch.h"

/* The generation of an AMD card, 2 to 4, or 0 for NVIDIA. */
#ifndef WAVE_RDNA
#define WAVE_RDNA 0
#endif

#define HAS_PACKED_MATH (!WAVE_RDNA && !WAVE_F16)

#if WAVE_F16
#define KERNEL_NAME(name) name##_f16
#else
#define KERNEL_NAME(name) name##_bf16
#endif

#define LOG2_E 1.44269504f
#define LN_2 0.693147181f

/* The units of 16-byte loads and stores. */
struct words4 {
    alignas(16) uint32_t w[4];
};
struct floats4 {
    alignas(16) float v[4];
};

#ifdef __CUDACC__
#include "wave/ptx.h"
#elif defined __AMDGCN__
#include "wave/amdgcn.h"
#else
#include WAVE_PRIMITIVES /* another target's header, as the tests' emulator has one */
#endif

DEVICE int lane_index(void) { return thread_index() & (WAVE - 1); }
#if WAVE_RDNA
DEVICE int wave_index(void) { return (int)((unsigned)to_scalar(thread_index()) / WAVE); }
#else
DEVICE int wave_index(void) { return thread_index() / WAVE; }
#endif
DEVICE int min_int(int a, int b) { return a < b ? a : b; }

#ifndef __CUDACC__ /* which has an instruction for it */
DEVICE uint32_t wave_max(uint32_t value) {
    UNROLL for (int step = WAVE / 2; step > 0; step /= 2) {
        uint32_t other = lane_read(value, lane_index() ^ step);
        value = other > value ? other : value;
    }
    return value;
}
#endif

DEVICE float lane_read_float(float value, int lane) {
    return bits_to_float(lane_read(float_to_bits(value), lane));
}

/* Sums over each aligned group of n_lanes, a power of two, by halving; all its lanes get the same bits. */
DEVICE float lanes_sum(float value, int n_lanes) {
    UNROLL for (int level = 4; level >= 0; level--) {
        int step = 1 << level;
        if (step < n_lanes) value += lane_read_float(value, lane_index() ^ step);
    }
    return value;
}

/* Tells the compiler that a value is the same in all lanes, so that branches on it are cheap. */
#if WAVE_RDNA
DEVICE int uniform(int value) { return to_scalar(value); }
#else
DEVICE int uniform(int value) { return (int)lane_read((uint32_t)value, 0); }
#endif

/* An A operand can also be made in registers, of quads: four k of one row. A lane supplies LANE_QUADS of
 * them, and asks which (quad_row, quad_number). The first ACC_SLOTS are of its accumulator's rows. */
enum { LANE_QUADS = 2 };

#if WAVE_RDNA
#include "wave/rdna.h"
#else
#include "wave/nvidia.h"
#endif

#ifndef __CUDACC__
DEVICE void copy_async_once(void *shared, const void *global, bool valid) {
    copy_async(shared, global, valid);
}
#endif

#endif
