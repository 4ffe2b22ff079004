/* The primitives of wave.h as NVIDIA instructions, sm_80 and later. */
#ifndef IDEM_KERNELS_WAVE_PTX_H
#define IDEM_KERNELS_WAVE_PTX_H

#define DEVICE static __device__ __forceinline__
#define DEVICE_TABLE static __device__ const
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#if WAVE_F16
#define PTX_H16 "f16"
#else
#define PTX_H16 "bf16"
#endif

/* From sm_90 a kernel may be launched while the one before it still runs. */
DEVICE void admit_next_kernel(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void await_earlier_kernels(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* RTX cards hold 1536 threads on a multiprocessor, in at most 16 blocks. */
#if __CUDA_ARCH__ >= 900
#define RESIDENT_BLOCKS(threads, blocks) (blocks)
#else
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define RESIDENT_BLOCKS(threads, blocks) LESSER(LESSER((int)(blocks), 16), 1536 / (threads))
#endif

#define DEFINE_KERNEL(name, threads, blocks, args, awaits)                                                   \
    DEVICE void name(const struct args *a);                                                                  \
    extern "C" __global__ __launch_bounds__(threads, RESIDENT_BLOCKS(threads, blocks)) void KERNEL_NAME(     \
        name)(const __grid_constant__ struct args a) {                                                       \
        admit_next_kernel();                                                                                 \
        if (awaits) await_earlier_kernels();                                                                 \
        name(&a);                                                                                            \
    }                                                                                                        \
    DEVICE void name(const struct args *a)
#define KERNEL(name, threads, blocks, args) DEFINE_KERNEL(name, threads, blocks, args, true)
#define EARLY_KERNEL(name, threads, blocks, args) DEFINE_KERNEL(name, threads, blocks, args, false)

/* A file that is short of registers defines WAVE_RECOMPUTES, and addresses that follow from the thread are
 * then computed where they are used instead of being kept. */
DEVICE int thread_index(void) {
#ifdef WAVE_RECOMPUTES
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#else
    unsigned index = threadIdx.x;
#endif
    __builtin_assume(index < 1024);
    return (int)index;
}
DEVICE int block_x(void) { return (int)blockIdx.x; }
DEVICE int block_y(void) { return (int)blockIdx.y; }

DEVICE void *shared_memory(void) {
    extern __shared__ struct words4 block_shared[];
    return block_shared;
}

DEVICE uint32_t shared_address(const void *shared) { return (uint32_t)__cvta_generic_to_shared(shared); }

DEVICE void block_sync(void) { __syncthreads(); }
DEVICE void block_sync_apart(void) { __barrier_sync(0); }
DEVICE void wave_sync(void) { __syncwarp(); }
DEVICE int afresh(int value) { return __shfl_sync(~0U, value, 0); }
DEVICE uint32_t lane_read(uint32_t value, int lane) { return __shfl_sync(~0U, value, lane); }
DEVICE bool wave_any(bool value) { return __any_sync(~0U, value); }
DEVICE uint32_t wave_ballot(bool value) { return __ballot_sync(~0U, value); }
DEVICE uint32_t wave_max(uint32_t value) { return __reduce_max_sync(~0U, value); }
DEVICE int count_bits(uint32_t word) { return __popc(word); }
DEVICE int count_up(int32_t *counter) { return atomicAdd(counter, 1); }

DEVICE uint64_t evict_first(void) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

/* Writes zeros, and reads nothing, unless `valid`. */
DEVICE void copy_async(void *shared, const void *global, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(valid ? 16 : 0));
}

/* L2 gives these bytes up first, so that weights on their way through leave it the kernels' code and vectors.
 */
DEVICE void copy_async_once(void *shared, const void *global, bool valid) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(shared)),
        "l"(global), "r"(valid ? 16 : 0), "l"(evict_first()));
}

DEVICE void copy_commit(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits until at most n_pending of this lane's groups are on their way. The count is part of the instruction.
 */
DEVICE void copy_wait(int n_pending) {
    switch (n_pending) {
    case 0: asm volatile("cp.async.wait_group 0;" ::: "memory"); break;
    case 1: asm volatile("cp.async.wait_group 1;" ::: "memory"); break;
    case 2: asm volatile("cp.async.wait_group 2;" ::: "memory"); break;
    case 3: asm volatile("cp.async.wait_group 3;" ::: "memory"); break;
    case 4: asm volatile("cp.async.wait_group 4;" ::: "memory"); break;
    case 5: asm volatile("cp.async.wait_group 5;" ::: "memory"); break;
    default: asm volatile("cp.async.wait_group 6;" ::: "memory"); break;
    }
}

/* The address and the count are multiples of 16. Before sm_90 no kernel starts early enough to gain by it. */
DEVICE void prefetch_bytes(const void *global, int n_bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(n_bytes));
#endif
}

DEVICE uint32_t float_to_bits(float value) { return __float_as_uint(value); }
DEVICE float bits_to_float(uint32_t bits) { return __uint_as_float(bits); }

/* Byte i of the result is byte (selector >> 4i) % 8 of high:low, or, if bit 3 of that nibble is set, eight
 * copies of that byte's top bit. */
DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

/* sum plus the products of the unsigned bytes of a and b. */
DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) { return __dp4a(a, b, sum); }

DEVICE float f16_bits_to_float(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t word;
    asm("cvt.rn." PTX_H16 "x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

/* f16 stops at its largest finite value, and a NaN stays a NaN. bf16 has the range of f32. */
DEVICE uint32_t pack_pair_saturated(float low, float high) {
    if (!WAVE_F16) return pack_pair(low, high);
    uint32_t word;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/* Spelled so, the choice of a half becomes part of the instruction that takes it. */
DEVICE uint32_t both_low(uint32_t word) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(word));
    return word;
}
DEVICE uint32_t both_high(uint32_t word) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(word));
    return word;
}

DEVICE float unpack_low(uint32_t word) {
    return WAVE_F16 ? f16_bits_to_float((uint16_t)word) : bits_to_float(word << 16);
}
DEVICE float unpack_high(uint32_t word) {
    return WAVE_F16 ? f16_bits_to_float((uint16_t)(word >> 16)) : bits_to_float(word & 0xFFFF0000);
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float fast_rcp(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float fast_rsqrt(float x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Four 8 x 8 matrices of 16-bit values; lane 8m + r gives the byte offset of row r of matrix m. */
DEVICE void ptx_ldmatrix(uint32_t r[4], const void *tile, int row_offset, bool transposed) {
    uint32_t row = shared_address(tile) + (uint32_t)row_offset;
    if (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(row));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(row));
}

/* One m16n8k16 step. */
DEVICE void ptx_mma_narrow(float c[4], const uint32_t a[4], const uint32_t b[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_H16 "." PTX_H16 ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/* Two of them, side by side. */
DEVICE void ptx_mma(float c[8], const uint32_t a[4], const uint32_t b[4]) {
    UNROLL for (int n = 0; n < 2; n++) { ptx_mma_narrow(c + 4 * n, a, b + 2 * n); }
}

/* The same on signed bytes: both halves of k (m16n8k32) if `half` is negative, else that one (m16n8k16). */
DEVICE void ptx_mma_int8(int32_t c[8], const uint32_t a[4], const uint32_t b[4], int half) {
    UNROLL for (int n = 0; n < 2; n++) {
        if (half < 0)
            asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+r"(c[4 * n]), "+r"(c[4 * n + 1]), "+r"(c[4 * n + 2]), "+r"(c[4 * n + 3])
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * n]), "r"(b[2 * n + 1]));
        else
            asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
                "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+r"(c[4 * n]), "+r"(c[4 * n + 1]), "+r"(c[4 * n + 2]), "+r"(c[4 * n + 3])
                : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[2 * n + half]));
    }
}

#endif
