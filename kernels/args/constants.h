/* The sizes that the engine, the back ends and the kernels all build on. */
#ifndef IDEM_KERNELS_ARGS_CONSTANTS_H
#define IDEM_KERNELS_ARGS_CONSTANTS_H

enum {
    PAGE_TOKENS = 64,     /* tokens in a KV page */
    MATRIX_MAX_PARTS = 4, /* tensors in one matrix */
    /* Of a span that can be taken back: a token and its drafts. */
    MAX_TENTATIVE_ROWS = 8,
    DRAFT_KEPT_ROWS = MAX_TENTATIVE_ROWS + 1, /* hidden rows in a slot, for the draft layer */
    MAX_EXPERTS = 512,
    MAX_CHOSEN_EXPERTS = 16,
    HC_WIDTH = 4 /* hyper-connections: the streams of the residual that a GPU runs */
};

/* An int8 KV keeps each head in groups of this many values. A group's scale is its largest magnitude / 127,
 * rounded up to bf16; 0 if that magnitude is at most 1e-30, and NaN if a value is not finite. A value x is
 * kept as the integer nearest to x * (1 / scale), and read as that times the scale, in the activation type.
 */
enum { KV_INT8_GROUP = 32 };

/* Gated DeltaNet heads have one size, and its convolution one length, in every published model. */
enum { GDN_HEAD_SIZE = 128, GDN_CONV_TAPS = 4 };

/* Sparse attention (QSA) on a GPU. Its scorer takes any number of heads of QSA_HEAD_SIZE or twice that, and
 * has a form of its own for Flash-Next's. */
enum {
    QSA_HEADS = 4,
    QSA_HEAD_SIZE = 128,
    QSA_BLOCK = 4, /* tokens that share a key */
    QSA_MAX_KEPT = 512,
    QSA_SPOILT = -1,        /* in place of a block; see select_blocks in backend.h */
    SPARSE_HEAD_SIZE = 256, /* of the attention itself */
    MAX_SPARSE_GROUP = 16   /* its query heads for each KV head */
};

#endif
