/* The arguments of the kernels for sparse attention: its index, the choice of blocks, and attention over
 * them. */
#ifndef IDEM_KERNELS_ARGS_QSA_H
#define IDEM_KERNELS_ARGS_QSA_H

#include "args/attention.h"
#include "args/gdn.h"
#include "args/kv_gather.h"

enum {
    QSA_PAGE_BLOCKS = PAGE_TOKENS / QSA_BLOCK,
    QSA_KEPT_KEYS = QSA_BLOCK + MAX_TENTATIVE_ROWS, /* raw keys in a slot */
    INDEX_THREADS = 128
};

struct index_args {
    struct batch_info batch;
    h16 *in;
    const float *q_norm, *k_norm, *rope;
    struct page_memory keys;
    uint8_t *states;
    uint64_t slot_bytes;
    int32_t n_heads, head_size, rope_size;
    float epsilon;
};

enum {
    SCORE_THREADS = 256,
    SCORE_WAVE_PAGES = 2,
    SCORE_WAVES = SCORE_THREADS / WAVE,
    SCORE_PAGES = SCORE_WAVES * SCORE_WAVE_PAGES, /* of a block */
    /* A block's keys, and then its chunk of queries in their place. */
    SCORE_SHARED_BYTES = GDN_CHUNK * QSA_HEADS * QSA_HEAD_SIZE * 2,
    SELECT_THREADS = 256
};

/* A launch takes some of the batch's chunks, whose rows start at first_row. */
struct select_args {
    struct batch_info batch;
    const h16 *queries;
    const uint8_t *keys;
    uint64_t page_bytes;
    float *scores; /* scratch [row - first_row][n_pages][QSA_PAGE_BLOCKS] */
    float *maxima; /* scratch [row - first_row][n_pages]: each page's best score */
    int32_t *selected;
    int32_t n_heads, head_size;
    int32_t first_chunk, first_row, n_pages, n_kept;
};

struct select_shared {
    alignas(16) uint32_t candidates[QSA_MAX_KEPT * QSA_PAGE_BLOCKS];
    int32_t pages[QSA_MAX_KEPT], best[QSA_MAX_KEPT]; /* the latter among the candidates */
    int32_t histogram[SELECT_THREADS];
    int32_t totals[2][SELECT_THREADS / WAVE];
    int32_t digit, n_wanted;
};

enum {
    SPARSE_WAVES = 2,
    SPARSE_THREADS = SPARSE_WAVES * WAVE,
    SPARSE_PART = SPARSE_HEAD_SIZE / SPARSE_WAVES, /* values of a head that one wave takes */
    SPARSE_PARTIAL = SPARSE_PART + PARTIAL_EXTRA,  /* floats */
    SPARSE_STAGES = 2
};

struct sparse_args {
    struct attention_args attention; /* its partials are [row][segment or 1][head][wave][SPARSE_PARTIAL] */
    const int32_t *selected;
    int32_t n_kept, n_segments;
    int32_t split; /* a block takes one segment, and sparse_fold follows */
    int32_t padding;
};

struct sparse_shared {
    alignas(16) h16 tiles[SPARSE_WAVES][SPARSE_STAGES][2][TILE][SPARSE_PART + SHARED_PAD]; /* keys, values */
    alignas(16) float scores[2][SPARSE_WAVES][TILE * TILE];
    int32_t places[QSA_MAX_KEPT + TILE / QSA_BLOCK]; /* page * QSA_PAGE_BLOCKS + the block within it */
};

/* On AMD there is one stage, whose values are transposed. */
struct rdna_sparse_shared {
    alignas(16) h16 keys[SPARSE_WAVES][TILE][SPARSE_PART + SHARED_PAD];
    struct {
        h16 rows[TILE][TILE + SHARED_PAD];
        h16 padding[2 * TILE]; /* so that stores to neighbouring tiles meet different banks */
    } values[SPARSE_WAVES][SPARSE_PART / TILE];
    alignas(16) float scores[2][SPARSE_WAVES][TILE * TILE];
    int32_t places[QSA_MAX_KEPT + TILE / QSA_BLOCK];
};

#endif
