/* The primitives of wave.h as AMD instructions, RDNA2 to RDNA4 in waves of 32. It needs no ROCm header or
 * library: clang's builtins are enough. */
#ifndef IDEM_KERNELS_WAVE_AMDGCN_H
#define IDEM_KERNELS_WAVE_AMDGCN_H

#define DEVICE static inline __attribute__((device, always_inline))
#define DEVICE_TABLE static __attribute__((device)) const
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

/* The argument is read where it lies: a copy that is indexed by a variable would go to scratch memory. */
#define KERNEL(name, threads, blocks, args)                                                                  \
    DEVICE void name(const struct args *a);                                                                  \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(WAVE, threads))) void KERNEL_NAME(name)(   \
        struct args) {                                                                                       \
        name((const struct args *)__builtin_amdgcn_kernarg_segment_ptr());                                   \
    }                                                                                                        \
    DEVICE void name(const struct args *a)

/* Kernels do not overlap on these cards, which have no instruction to prefetch either. */
#define EARLY_KERNEL KERNEL
DEVICE void await_earlier_kernels(void) {}

DEVICE void prefetch_bytes(const void *global, int n_bytes) {
    (void)global;
    (void)n_bytes;
}

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define sqrtf __builtin_sqrtf

#define VECTOR(type, n) __attribute__((vector_size((n) * sizeof(type)))) type
typedef VECTOR(_Float16, 2) f16_pair;
typedef VECTOR(uint16_t, 2) u16_pair;

/* Hides where a value came from, and keeps the instruction that makes it from moving to another branch or out
 * of a loop. It emits nothing. */
#define PIN(value) asm("" : "+v"(value))

/* Unpinned, every address that follows from it would be computed ahead of the loops, and fill the registers.
 */
DEVICE int thread_index(void) {
    unsigned index = __builtin_amdgcn_workitem_id_x();
    PIN(index);
    __builtin_assume(index < 1024);
    return (int)index;
}
DEVICE int block_x(void) { return (int)__builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_y(void) { return (int)__builtin_amdgcn_workgroup_id_y(); }

/* Moves a value that all running lanes agree on to a scalar register. */
DEVICE int to_scalar(int value) { return __builtin_amdgcn_readfirstlane(value); }

DEVICE void *shared_memory(void) {
    extern __attribute__((shared)) struct words4 block_shared[];
    return block_shared;
}

/* The fences name shared memory alone. Others would also wait for the loads that are meant to overlap the
 * barrier, and empty a cache. */
DEVICE void block_sync(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

DEVICE void block_sync_apart(void) { block_sync(); } /* s_barrier only counts waves */

/* No instruction: it only keeps the compiler from moving loads and stores across. */
DEVICE void wave_sync(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/* The scheduler moves nothing across this line. */
DEVICE void keep_order(void) { __builtin_amdgcn_sched_barrier(0); }

DEVICE int afresh(int value) {
    value = to_scalar(value);
    asm("" : "+s"(value));
    return value;
}

DEVICE uint32_t lane_read(uint32_t value, int lane) {
    return (uint32_t)__builtin_amdgcn_ds_bpermute(4 * lane, (int)value);
}
DEVICE uint32_t wave_ballot(bool value) { return __builtin_amdgcn_ballot_w32(value); }
DEVICE bool wave_any(bool value) { return wave_ballot(value) != 0; }
DEVICE int count_bits(uint32_t word) { return __builtin_popcount(word); }
DEVICE int count_up(int32_t *counter) {
    return __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

/* The value of lane ^ 16. */
DEVICE uint32_t other_half(uint32_t value) {
    PIN(value);
    value = __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xFEDCBA98, true, false);
    PIN(value);
    return value;
}

typedef VECTOR(uint32_t, 4) word_vector;

/* One load: the compiler takes a copy of the struct apart, and does not always put it together again. */
DEVICE struct words4 run_at(const void *place) {
    return __builtin_bit_cast(struct words4, *(const word_vector *)place);
}

/* Choosing the address needs no branch, so a row of these loads leaves together. */
DEVICE struct words4 load_or_zeros(const void *global, bool valid) {
    typedef __attribute__((address_space(1))) const word_vector *global_words;
    static __attribute__((device)) const struct words4 ZEROS = {{0}};
    return __builtin_bit_cast(struct words4, *(valid ? (global_words)global : (global_words)&ZEROS));
}

DEVICE uint32_t float_to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
DEVICE float bits_to_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

/* Byte i of the result is the byte of high:low that byte i of `selectors` names, from 0 to 7. */
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    return __builtin_amdgcn_perm(high, low, selectors);
}

DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    return __builtin_amdgcn_udot4(a, b, sum, false);
}

DEVICE float f16_bits_to_float(uint16_t bits) { return (float)__builtin_bit_cast(_Float16, bits); }

DEVICE uint32_t pack_pair(float low, float high) {
    if (!WAVE_F16) {
        u16_pair pair = {__builtin_bit_cast(uint16_t, (__bf16)low),
                         __builtin_bit_cast(uint16_t, (__bf16)high)};
        return __builtin_bit_cast(uint32_t, pair);
    }
    /* Or the compiler would fold a multiplication into the rounding in some kernels and not in others. */
    PIN(low);
    PIN(high);
    f16_pair pair = {(_Float16)low, (_Float16)high};
    return __builtin_bit_cast(uint32_t, pair);
}

/* In each half of a word, a - b, or 0 if that is negative. */
DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    return __builtin_bit_cast(uint32_t, __builtin_elementwise_sub_sat(__builtin_bit_cast(u16_pair, a),
                                                                      __builtin_bit_cast(u16_pair, b)));
}

/* `seen`, which starts as 0, stays 0 while the words hold finite f16 only. */
DEVICE uint32_t note_not_finite(uint32_t word, uint32_t seen) {
    f16_pair zeros = {0, 0};
    return __builtin_bit_cast(uint32_t, __builtin_elementwise_fma(__builtin_bit_cast(f16_pair, word), zeros,
                                                                  __builtin_bit_cast(f16_pair, seen)));
}

DEVICE float unpack_low(uint32_t word) {
    return WAVE_F16 ? f16_bits_to_float((uint16_t)word) : bits_to_float(word << 16);
}
DEVICE float unpack_high(uint32_t word) {
    return WAVE_F16 ? f16_bits_to_float((uint16_t)(word >> 16)) : bits_to_float(word & 0xFFFF0000);
}

DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_rcp(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

#if WAVE_RDNA == 2

/* sum plus the 8 products of two runs of f16, a pair at a time, ascending. */
DEVICE float dot_run(struct words4 a, struct words4 b, float sum) {
    UNROLL for (int i = 0; i < 4; i++) {
        sum = __builtin_amdgcn_fdot2(__builtin_bit_cast(f16_pair, a.w[i]),
                                     __builtin_bit_cast(f16_pair, b.w[i]), sum, false);
    }
    return sum;
}

/* The same for 16 signed bytes. */
DEVICE int32_t dot_run_int8(struct words4 a, struct words4 b, int32_t sum) {
    UNROLL for (int i = 0; i < 4; i++) sum = __builtin_amdgcn_sdot4((int)a.w[i], (int)b.w[i], sum, false);
    return sum;
}

/* c[e] takes dot_run of `own` and the `lent` of lane first + e of this half of the wave. The instruction
 * reads the other lane itself, a form that the compiler does not find. */
#define LENT_DOT(op, e, i)                                                                                   \
    op "_dpp %" #e ", %[lent" #i "], %[own" #i "] row_share:%[first]+" #e " row_mask:15 bank_mask:15\n\t"
/* clang-format off */
#define LENT_WORD(op, i) LENT_DOT(op, 0, i) LENT_DOT(op, 1, i) LENT_DOT(op, 2, i) LENT_DOT(op, 3, i) \
                         LENT_DOT(op, 4, i) LENT_DOT(op, 5, i) LENT_DOT(op, 6, i) LENT_DOT(op, 7, i)
/* clang-format on */
#define LENT_INPUTS(i) [lent##i] "v"(lent[i]), [own##i] "v"(own[i])
#define LENT_DOTS(op)                                                                                        \
    asm(LENT_WORD(op, 0) LENT_WORD(op, 1) LENT_WORD(op, 2) LENT_WORD(op, 3)                                  \
        : "+&v"(c[0]), "+&v"(c[1]), "+&v"(c[2]), "+&v"(c[3]), "+&v"(c[4]), "+&v"(c[5]), "+&v"(c[6]),         \
          "+&v"(c[7])                                                                                        \
        : LENT_INPUTS(0), LENT_INPUTS(1), LENT_INPUTS(2), LENT_INPUTS(3), [first] "i"(first))

DEVICE void amd_lent_dots(float c[8], const uint32_t own[4], const uint32_t lent[4], int first) {
    LENT_DOTS("v_dot2c_f32_f16");
}
DEVICE void amd_lent_dots_int8(int32_t c[8], const uint32_t own[4], const uint32_t lent[4], int first) {
    LENT_DOTS("v_dot4c_i32_i8");
}

#else

#if WAVE_RDNA == 3
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32
enum { WMMA_WORDS = 8 };
#else
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
enum { WMMA_WORDS = 4 };
#endif

/* A and B are the instruction's, in its own layout. The result is pinned because clang 19 would otherwise
 * move the instruction into a branch that only some lanes take. */
DEVICE void amd_wmma(float c[8], const uint32_t *a, const uint32_t *b) {
    VECTOR(float, 8) sums;
#if WAVE_F16
    VECTOR(_Float16, 2 * WMMA_WORDS) left, right;
#else
    VECTOR(short, 2 * WMMA_WORDS) left, right;
#endif
    VECTOR(uint32_t, WMMA_WORDS) a_words, b_words;
    UNROLL for (int i = 0; i < WMMA_WORDS; i++) a_words[i] = a[i], b_words[i] = b[i];
    left = __builtin_bit_cast(decltype(left), a_words);
    right = __builtin_bit_cast(decltype(right), b_words);
    UNROLL for (int e = 0; e < 8; e++) sums[e] = c[e];
#if WAVE_F16
    sums = WMMA(f32_16x16x16_f16)(left, right, sums);
#else
    sums = WMMA(f32_16x16x16_bf16)(left, right, sums);
#endif
    PIN(sums);
    UNROLL for (int e = 0; e < 8; e++) c[e] = sums[e];
}

/* PIN for the 8 adjacent registers of an accumulator. */
DEVICE void pin_sums(int32_t c[8]) {
    VECTOR(int, 8) sums;
    UNROLL for (int e = 0; e < 8; e++) sums[e] = c[e];
    PIN(sums);
    UNROLL for (int e = 0; e < 8; e++) c[e] = sums[e];
}

DEVICE void amd_wmma_int8(int32_t c[8], const uint32_t *a, const uint32_t *b) {
    VECTOR(int, 8) sums;
    VECTOR(int, WMMA_WORDS / 2) left, right;
    UNROLL for (int i = 0; i < WMMA_WORDS / 2; i++) left[i] = (int)a[i], right[i] = (int)b[i];
    UNROLL for (int e = 0; e < 8; e++) sums[e] = c[e];
    sums = WMMA(i32_16x16x16_iu8)(true, left, true, right, sums, false);
    PIN(sums);
    UNROLL for (int e = 0; e < 8; e++) c[e] = sums[e];
}

#endif

#endif
