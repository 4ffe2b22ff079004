/* Kernels for quantized weights. They unpack a few rows at a time from the stored blocks, so nothing is
 * copied at load and only `unpack` knows one type from another.
 *
 * The int8 product. Each block of 32 inputs becomes integers a = nearest(x * (127 / greatest |x|)), ties to
 * even, with a step of greatest |x| / 127. Against the one or two groups of weights that it meets:
 *
 *   t = scale * (sum of q * a)                  for the first group; the integer sums are exact
 *   t = fmaf(scale, sum of q * a, t)            for the second
 *   t = fmaf(offset, sum of a, t)               for each group in turn, if the type has offsets
 *
 * Each slab of SLAB_COLS columns then gives the lane sum of t * step over its blocks, and the slabs are added
 * in order. Instruction sets differ only in how they reach the exact integers, so they give the same bits. */
#ifndef IDEM_BACKEND_CPU_KERNELS_QUANTIZED_H
#define IDEM_BACKEND_CPU_KERNELS_QUANTIZED_H

#include "backend/cpu/kernels/kernels.h"

enum {
    BLOCK_COLS = 32,
    CHUNK_COLS = LANES * BLOCK_COLS, /* a lane for each block */
    SLAB_CHUNKS = SLAB_COLS / CHUNK_COLS,
    MAX_CHUNK_BYTES = LANES * 34, /* as stored, in Q8_0 */
    INPUT_TILE_ROWS = 8,
    MIN_PACKED_ROWS = 4, /* fewer do not repay rearranging the weights; measured on Zen 3 */
    NARROW_BIAS = 32     /* makes an integer of up to 6 bits unsigned */
};

/* A quantized type, as the kernels ask about it. */
struct format {
    enum tensor_type type;
    const struct type_info *info;
    int chunk_bytes;
    int n_groups;     /* in a block of 32 */
    bool has_offsets; /* and then no integer is negative */
};

static inline struct format format_of(enum tensor_type type) {
    const struct type_info *info = type_info(type);
    return (struct format){type, info, (int)type_bytes(type, CHUNK_COLS), BLOCK_COLS / info->group_values,
                           info->has_offsets};
}

static inline size_t format_bytes(const struct format *format, int n_cols) {
    return (size_t)n_cols * format->chunk_bytes / CHUNK_COLS;
}

/* Of one row of weights. With groups of 32 only the first row of scales and of offsets is set. */
struct weight_chunk {
    _Alignas(32) int8_t q[LANES][BLOCK_COLS];
    float scales[2][LANES], offsets[2][LANES]; /* [group of the block][block] */
};

/* Over a block or half of one. */
struct input_sums {
    float sums[LANES];
    /* -NARROW_BIAS times two sums, modulo 2^16: of columns 0 and 1 of every four, and of columns 2 and 3. It
     * takes the bias out of the 16-bit sums of AVX2's byte product. */
    uint16_t unbias[LANES][2];
};

/* Of one row of inputs. Blocks past the end of the row are zero. */
struct input_chunk {
    _Alignas(32) int8_t a[LANES][BLOCK_COLS];
    float steps[LANES]; /* NaN for a block with a value that is not finite */
    struct input_sums whole, halves[2];
};

static inline const struct input_sums *input_sums_of(const struct input_chunk *chunk, int n_groups,
                                                     int group) {
    return n_groups == 1 ? &chunk->whole : &chunk->halves[group];
}

/* Inputs are kept as [tile of rows][chunk][row of the tile]. This is the index of a row's first chunk. */
static inline size_t input_row_start(int row, int n_cols) {
    return (size_t)(row - row % INPUT_TILE_ROWS) * CEIL_DIV(n_cols, CHUNK_COLS) + row % INPUT_TILE_ROWS;
}

/* sums[row][output] += the int8 product, over all the columns. */
struct int8_product {
    struct format format;
    const uint8_t *weights;       /* rows end to end */
    const struct input_chunk *in; /* whole tiles */
    int n_outputs, n_rows, n_cols;
    float *sums; /* [n_rows][PANEL_OUTPUTS]; may be written up to the end of the panel and of the last tile */
};

/* Reads exactly the blocks of n_cols weights, and fills the last chunk with finite weights. */
typedef void unpack_function(const struct format *format, const uint8_t *blocks, int n_cols,
                             struct weight_chunk *out);
typedef void int8_product_function(const struct int8_product *product);

unpack_function unpack_portable, unpack_avx2;
int8_product_function int8_product_portable, int8_product_avx2, int8_product_vnni;

#endif
