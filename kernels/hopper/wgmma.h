/* Hopper's asynchronous matrix step, which a warpgroup of four waves issues together. */
#ifndef IDEM_KERNELS_HOPPER_WGMMA_H
#define IDEM_KERNELS_HOPPER_WGMMA_H

#include "hopper/hopper.h"

/* Describes rows of 128 bytes with the 128-byte swizzle, in groups of 8 rows that are aligned to 1024 bytes.
 * Adding 2 moves on by 16 values. */
DEVICE uint64_t tile_descriptor(uint32_t address) {
    return (address & 0x3FFFF) >> 4 | (uint64_t)1 << 16 | (uint64_t)(1024 >> 4) << 32 | (uint64_t)1 << 62;
}

/* The same rows read across: k counts the rows, and n runs along them and on into the next panel, panel_bytes
 * further. Adding 128 moves on by 16 rows. */
DEVICE uint64_t transposed_descriptor(uint32_t address, int panel_bytes) {
    return (tile_descriptor(address) & ~((uint64_t)1 << 16)) | (uint64_t)(panel_bytes >> 4) << 16;
}

/* Describes values without a swizzle: 16 bytes of every row, and then the next 16, piece_bytes further. */
DEVICE uint64_t pieces_descriptor(uint32_t address, int piece_bytes) {
    return (address & 0x3FFFF) >> 4 | (uint64_t)(piece_bytes >> 4) << 16 | (uint64_t)(128 >> 4) << 32;
}

DEVICE void wgmma_begin(void) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit(void) { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define WGMMA_WAIT(n_pending) asm volatile("wgmma.wait_group.sync.aligned " #n_pending ";" ::: "memory")

/* Keeps the compiler from moving any use of the accumulators across this point. */
DEVICE void pin_sums(struct acc *sums, int n_tiles) {
    UNROLL for (int t = 0; t < n_tiles; t++) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) asm volatile("" : "+f"(sums[t].v[e])::"memory");
    }
}

/* A wgmma names each accumulator register. A wave's share is a row of tiles in the layout of struct acc. */
#define TILE_SUMS(t)                                                                                         \
    "+f"(d[t].v[0]), "+f"(d[t].v[1]), "+f"(d[t].v[2]), "+f"(d[t].v[3]), "+f"(d[t].v[4]), "+f"(d[t].v[5]),    \
        "+f"(d[t].v[6]), "+f"(d[t].v[7])
#define SUMS_16 TILE_SUMS(0)
#define SUMS_32 SUMS_16, TILE_SUMS(1)
#define SUMS_48 SUMS_32, TILE_SUMS(2)
#define SUMS_64 SUMS_48, TILE_SUMS(3)
#define SUMS_80 SUMS_64, TILE_SUMS(4)
#define SUMS_96 SUMS_80, TILE_SUMS(5)
#define SUMS_112 SUMS_96, TILE_SUMS(6)
#define SUMS_128 SUMS_112, TILE_SUMS(7)
#define SUMS_144 SUMS_128, TILE_SUMS(8)
#define SUMS_160 SUMS_144, TILE_SUMS(9)
#define SUMS_176 SUMS_160, TILE_SUMS(10)
#define SUMS_192 SUMS_176, TILE_SUMS(11)
#define SUMS_208 SUMS_192, TILE_SUMS(12)
#define SUMS_224 SUMS_208, TILE_SUMS(13)
#define SUMS_240 SUMS_224, TILE_SUMS(14)
#define SUMS_256 SUMS_240, TILE_SUMS(15)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NAMES_256 NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
/* After the two operands come: whether to add to d, the signs of a and b, and whether each operand in shared
 * memory is transposed. */
#define WGMMA(n, operands, ...)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." PTX_H16 "." PTX_H16 " {" NAMES_##n        \
                 "}, " operands ";"                                                                          \
                 : SUMS_##n                                                                                  \
                 : __VA_ARGS__)
#define FRAGMENT(a) "r"((a).r[0]), "r"((a).r[1]), "r"((a).r[2]), "r"((a).r[3])

/* d[64][n_cols] += a[64][16] b[n_cols][16]', both operands in shared memory. */
DEVICE void wgmma_step(struct acc *d, int n_cols, uint64_t a, uint64_t b) {
    switch (n_cols) {
    case 16: WGMMA(16, "%8, %9, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 32: WGMMA(32, "%16, %17, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 48: WGMMA(48, "%24, %25, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 64: WGMMA(64, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 80: WGMMA(80, "%40, %41, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 96: WGMMA(96, "%48, %49, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 112: WGMMA(112, "%56, %57, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 128: WGMMA(128, "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 144: WGMMA(144, "%72, %73, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 160: WGMMA(160, "%80, %81, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 176: WGMMA(176, "%88, %89, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 192: WGMMA(192, "%96, %97, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 208: WGMMA(208, "%104, %105, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 224: WGMMA(224, "%112, %113, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 240: WGMMA(240, "%120, %121, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    case 256: WGMMA(256, "%128, %129, 1, 1, 1, 0, 0", "l"(a), "l"(b)); break;
    }
}

#define WGMMA_FP8(n, operands)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" NAMES_##n "}, " operands       \
                                                                                        ", 1, 1;"            \
                 : SUMS_##n                                                                                  \
                 : "l"(a), "l"(b))

/* d[64][n_cols] += a[64][32] b[n_cols][32]' in FP8, or the first step of a sum unless `adds`. n_cols is 16,
 * 32, 64 or 128. */
DEVICE void wgmma_fp8_step(struct acc *d, int n_cols, uint64_t a, uint64_t b, bool adds) {
    switch (n_cols + adds) {
    case 16: WGMMA_FP8(16, "%8, %9, 0"); break;
    case 17: WGMMA_FP8(16, "%8, %9, 1"); break;
    case 32: WGMMA_FP8(32, "%16, %17, 0"); break;
    case 33: WGMMA_FP8(32, "%16, %17, 1"); break;
    case 64: WGMMA_FP8(64, "%32, %33, 0"); break;
    case 65: WGMMA_FP8(64, "%32, %33, 1"); break;
    case 128: WGMMA_FP8(128, "%64, %65, 0"); break;
    case 129: WGMMA_FP8(128, "%64, %65, 1"); break;
    }
}

/* d[64][64] = a[64][16] b[64][16]', the first step of a sum. */
DEVICE void wgmma_first_step(struct acc *d, uint64_t a, uint64_t b) {
    WGMMA(64, "%32, %33, 0, 1, 1, 0, 0", "l"(a), "l"(b));
}

/* d[64][64] += a[64][16] b[64][16]', with `a` in registers; the first step of a sum unless `adds`. */
DEVICE void wgmma_held_step(struct acc *d, struct frag_a a, uint64_t b, bool adds) {
    if (adds)
        WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", FRAGMENT(a), "l"(b));
    else
        WGMMA(64, "{%32, %33, %34, %35}, %36, 0, 1, 1, 0", FRAGMENT(a), "l"(b));
}

/* The same with b[16][64] from a transposed_descriptor. */
DEVICE void wgmma_held_step_transposed(struct acc *d, struct frag_a a, uint64_t b, bool adds) {
    if (adds)
        WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", FRAGMENT(a), "l"(b));
    else
        WGMMA(64, "{%32, %33, %34, %35}, %36, 0, 1, 1, 1", FRAGMENT(a), "l"(b));
}

/* d[64][n_cols] += a[64][16] b[n_cols][16]', with `a` in registers. n_cols is 32, 64, 80, 128 or 256. */
DEVICE void wgmma_held_rows_step(struct acc *d, int n_cols, struct frag_a a, uint64_t b) {
    switch (n_cols) {
    case 32: WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0", FRAGMENT(a), "l"(b)); break;
    case 64: WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", FRAGMENT(a), "l"(b)); break;
    case 80: WGMMA(80, "{%40, %41, %42, %43}, %44, 1, 1, 1, 0", FRAGMENT(a), "l"(b)); break;
    case 128: WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", FRAGMENT(a), "l"(b)); break;
    case 256: WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 0", FRAGMENT(a), "l"(b)); break;
    }
}

/* d[64][n_cols] += a[64][16] b[16][n_cols], with `a` in registers and b from a transposed_descriptor. n_cols
 * is 128 or 256. */
DEVICE void wgmma_step_transposed(struct acc *d, int n_cols, struct frag_a a, uint64_t b) {
    if (n_cols == 128)
        WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", FRAGMENT(a), "l"(b));
    else
        WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1", FRAGMENT(a), "l"(b));
}

#endif
