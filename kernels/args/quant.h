/* Quantized weights on a GPU: the list of types, where their bytes lie, and the arguments of their kernels.
 * To add a type, give it a line here and a case in portable/quant/dequant.h.
 *
 * A matrix is stored in strips of 16 rows, and a strip is one tile for each block along the rows. A tile
 * holds the file's bytes, no more, but interleaved: a block is cut into a head, then pieces of 16 bytes, then
 * a tail, and each of these is stored for all 16 rows together. So every piece is aligned, lanes that take
 * different rows meet different banks, and a strip is one run of memory that can be copied without knowing
 * its type. A piece whose byte i belongs to value i of a step is stored quad by quad (wave/wave.h), so that
 * a lane reads its codes as one word. */
#ifndef IDEM_KERNELS_ARGS_QUANT_H
#define IDEM_KERNELS_ARGS_QUANT_H

#include "args/anywhere.h"
#include "args/gemm.h"
#include "args/routing.h"
#include "formats/quant/types.h"

enum {
    PIECE = 16,       /* bytes */
    BLOCK_GROUP = 32, /* values that are decoded at a time: two matrix steps */
    K_TILE = 256,     /* values of a row in one stage of a pipeline */
    /* A float part of a matrix that also has quantized ones: 16-bit values, in blocks of 32. */
    BLOCK_H16 = TYPE_F16,
    BLOCK_DENSE = TYPE_BF16 /* 16-bit values in plain rows, which only gemv takes as a type */
};

struct block_type {
    int values, bytes, head;
    int bias;         /* a code, less this, is the weight's integer */
    int scale_values; /* that share a scale: 16 or 32 */
    int has_offsets;
    int grid_bytes;           /* of its codebook, if that is too large for registers */
    int quads_from, quads_to; /* the bytes of a block whose pieces are stored quad by quad */
};

/* clang-format off */
#define EACH_INTEGER_TYPE(X)                                                   \
    /*             values bytes head bias scale offsets  grid    quads */      \
    X(TYPE_Q4_0,     32,    18,   2,   8,  32,    0,        0,   2,  18)       \
    X(TYPE_Q4_1,     32,    20,   4,   0,  32,    1,        0,   4,  20)       \
    X(TYPE_Q5_0,     32,    22,   6,  16,  32,    0,        0,   6,  22)       \
    X(TYPE_Q5_1,     32,    24,   8,   0,  32,    1,        0,   8,  24)       \
    X(TYPE_Q8_0,     32,    34,   2, 128,  32,    0,        0,   2,  34)       \
    X(TYPE_Q2_0,     64,    18,   2,   1,  32,    0,        0,   0,   0)       \
    X(TYPE_Q2_K,    256,    84,   0,   0,  16,    1,        0,  16,  80)       \
    X(TYPE_Q3_K,    256,   110,   0,   4,  16,    0,        0,   0,  96)       \
    X(TYPE_Q4_K,    256,   144,   0,   0,  32,    1,        0,  16, 144)       \
    X(TYPE_Q5_K,    256,   176,   0,   0,  32,    1,        0,  16, 176)       \
    X(TYPE_Q6_K,    256,   210,   0,  32,  16,    0,        0,   0, 192)       \
    X(TYPE_IQ4_NL,   32,    18,   2, 128,  32,    0,        0,   0,   0)       \
    X(TYPE_IQ4_XS,  256,   136,   8, 128,  32,    0,        0,   0,   0)       \
    X(TYPE_MXFP4,    32,    17,   1, 128,  32,    0,        0,   0,   0)       \
    X(TYPE_NVFP4,    64,    36,   4, 128,  16,    0,        0,   0,   0)       \
    X(TYPE_IQ3_S,   256,   110,   2,  64,  32,    0,     2048,   0,   0)       \
    X(TYPE_IQ3_XXS, 256,    98,   2,  64,  32,    0,     1024,   0,   0)       \
    X(TYPE_IQ2_S,   256,    82,   2,  64,  16,    0,     8192,   0,   0)       \
    X(TYPE_IQ2_XS,  256,    74,   2,  64,  16,    0,     4096,   0,   0)       \
    X(TYPE_IQ2_XXS, 256,    66,   2,  64,  32,    0,     2048,   0,   0)       \
    X(TYPE_IQ1_S,   256,    50,   2,   9,  32,    0,    16384,   0,   0)       \
    X(TYPE_IQ1_M,   256,    56,   0,   9,  16,    0,    16384,   0,   0)       \
    X(TYPE_INT4,    128,    68,   4,   0,  32,    1,        0,   4,  68)       \
    X(TYPE_INT4_32,  32,    20,   4,   0,  32,    1,        0,   4,  20)       \
    X(TYPE_FP4,     128,    76,  12, 128,  16,    0,        0,  12,  76)
#define EACH_BLOCK_TYPE(X)                                                     \
    EACH_INTEGER_TYPE(X)                                                       \
    X(TYPE_FP8,     128,   132,   4,   0,  32,    0,        0,   4, 132)
/* clang-format on */

ANYWHERE struct block_type block_type(int type) {
#define DESCRIBE(id, ...)                                                                                    \
    if (type == (id)) {                                                                                      \
        struct block_type found = {__VA_ARGS__};                                                             \
        return found;                                                                                        \
    }
    EACH_BLOCK_TYPE(DESCRIBE)
#undef DESCRIBE
    struct block_type halves = {BLOCK_GROUP, 2 * BLOCK_GROUP, 0, 0, BLOCK_GROUP, 0, 0, 0, 0};
    return halves;
}

/* Where byte `offset` of one row's block lies in its tile. */
ANYWHERE int block_place(struct block_type type, int row, int offset) {
    if (offset < type.head) return row * type.head + offset;
    int within = (int)((unsigned)(offset - type.head) % PIECE), start = offset - within;
    return start * TILE + row * (type.bytes - start < PIECE ? type.bytes - start : PIECE) + within;
}

/* The bytes of a strip, or of its first n_cols. */
ANYWHERE size_t block_strip_bytes(int type, int n_cols) {
    struct block_type t = block_type(type);
    return (size_t)n_cols * TILE * (size_t)t.bytes / (size_t)t.values;
}

ANYWHERE bool is_quantized(int type) { return type != BLOCK_H16 && type != BLOCK_DENSE; }

/* The words that hold the scales and offsets of one group of a row (struct factors in dequant.h). */
ANYWHERE int factor_words(int type) {
    struct block_type t = block_type(type);
    return is_quantized(type) ? BLOCK_GROUP / t.scale_values * (1 + t.has_offsets) : 0;
}

/* ---- Whole weights in 16 bits: rows of the embedding, and the dense form of a part ---- */

enum { DEQUANTIZE_THREADS = TILE * K_TILE / BLOCK_GROUP };

struct dequantize_args {
    const uint8_t *strips;
    uint64_t strip_bytes;
    h16 *dense;         /* where the part's first row goes */
    int32_t strip_step; /* dense rows from one strip to the next */
    int32_t type, n_rows, n_cols;
};

struct embed_blocks_args {
    const uint8_t *strips;
    uint64_t strip_bytes;
    const int32_t *tokens;
    float *x;
    int32_t type, width;
};

/* ---- The product in int8 math. A wave takes one strip, and a block's waves share their input. ---- */

enum {
    STRIP_MIN_WAVES = 4,
    STRIP_MAX_WAVES = 12,
    STRIP_MAX_THREADS = STRIP_MAX_WAVES * WAVE,
    INT8_MAX_TILES = 8,
    INT8_TILE_STEP = 2,  /* tiles that are multiplied together, so that their steps overlap */
    RDNA_INT8_TILES = 6, /* the most that leave an AMD card room for the weights */
    RDNA_HELD_INPUT = 9  /* pieces of the next K tile's input that a lane can keep in registers */
};

/* One K tile of 16 rows of 16-bit values. */
struct h16_k_tile {
    alignas(16) h16 values[TILE][K_TILE + SHARED_PAD];
};

/* The input of int8 math, as quantize_rows leaves it in memory: [K tile][row tile]. For routed experts each
 * tile of the routing has the same number of row tiles there, of which it fills the first. */
struct int8_k_tile {
    alignas(16) uint8_t codes[TILE][K_TILE + 16]; /* each 16 in the order of their quads */
    float scales[K_TILE / BLOCK_GROUP][TILE];
    float sums[K_TILE / BLOCK_GROUP][2][TILE]; /* of a group's values as quantized: of all, of the first 16 */
};

struct quantize_args {
    const h16 *in;
    struct int8_k_tile *k_tiles;
    struct routing routing; /* zeros, unless the rows are gathered for experts */
    int32_t n_rows, n_cols; /* of k_tiles */
    int32_t n_tiles;        /* for each tile of the routing */
    int32_t pairs_a_row;    /* of `in` */
};

struct strip_part {
    uint64_t offset; /* of its strips, within the matrix or an expert's record */
    int32_t type, n_rows, first_output;
    int32_t first_block;              /* of the grid's x */
    int32_t n_waves;                  /* of each block, that have a strip */
    int32_t k_tile_bytes, slot_bytes; /* of one wave in one stage: used, and set aside */
    int32_t grid_offset, grid_bytes;  /* of its codebook in shared memory */
    int32_t padding;
};

/* In a SwiGLU even waves take the gate and odd ones up, and both parts have one n_waves and slot_bytes. */
struct strip_args {
    const struct int8_k_tile *in;
    const uint8_t *matrix;         /* or NULL, and then */
    const uint8_t *const *experts; /* their records, */
    struct routing routing;        /* and the pairs that are the rows of `out` */
    struct product_out out;        /* its n_rows are those of `in` */
    struct strip_part parts[MATRIX_MAX_PARTS];
    int32_t n_parts, n_cols;
    int32_t n_threads, n_tiles; /* of a block */
    int32_t n_stages;           /* 2 or 3; on AMD 1 */
    int32_t in_bytes, stage_bytes;
    int32_t padding;
};

#endif
