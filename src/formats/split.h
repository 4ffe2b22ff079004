/* Matrices whose codes and scales lie in different tensors, as quantized safetensors keep them. They are read
 * where they lie, a block of one of idem's own types at a time. */
#ifndef IDEM_FORMATS_SPLIT_H
#define IDEM_FORMATS_SPLIT_H

#include "base/view.h"
#include "formats/quant/types.h"

/* For N rows and K columns, in G groups. A word is 8 nibbles, the first lowest. */
enum split_layout {
    SPLIT_FP8,  /* codes [N][K]; scales [groups of rows][G] */
    SPLIT_FP4,  /* nibbles [N][K]; E4M3 scales [N][G], for 16 or 32 columns each */
    SPLIT_INT4, /* words [N][K / 8]; scales [N][G]; any zero points in words [N / 8][G], and else 8 */
    SPLIT_GPTQ, /* words [K / 8][N]; scales [G][N]; zero points in words [G][N / 8] */
    SPLIT_AWQ   /* as that, but words [K][N / 8]; each word has its even rows first */
};

struct split_matrix {
    enum split_layout layout;
    struct view codes, scales, zeros;
    enum tensor_type scale_type; /* a float type, but for SPLIT_FP4 */
    int n_rows, n_cols;
    int group_rows, group_cols; /* that share a scale */
    float factor;               /* of SPLIT_FP4's scales */
    uint32_t zero_excess;       /* to be added to each word of zero points, with carries */
};

/* The type of its blocks. */
enum tensor_type split_type(const struct split_matrix *matrix);
/* A block that reaches past the last column has codes of zero there. One with a NaN gets a scale of NaN. */
void split_read_block(const struct split_matrix *matrix, int row, int index, uint8_t *block);

#endif
