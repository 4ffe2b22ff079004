/* The arguments of the kernels of dense attention. */
#ifndef IDEM_KERNELS_ARGS_ATTENTION_H
#define IDEM_KERNELS_ARGS_ATTENTION_H

#include "args/fp8_rows.h"

enum {
    ATTENTION_KEYS = 32,     /* of a tile */
    ATTENTION_STAGES = 3,    /* AMD has one, with its values transposed */
    ATTENTION_QUERIES = 128, /* of a block */
    ATTENTION_THREADS = 256,
    PREPARE_THREADS = 64,
    PREPARE_HEADS = 4,
    PARTIAL_EXTRA = 4 /* floats after a partial result's values: its maximum, its sum, padding */
};

/* Hopper's kernel, for heads of 256: two panels of queries, two stages each of keys and values, barriers. */
enum {
    HOPPER_ATTENTION_THREADS = 384,
    HOPPER_ATTENTION_TILE_BYTES = PAGE_TOKENS * 256 * 2,
    HOPPER_ATTENTION_SHARED_BYTES = 6 * HOPPER_ATTENTION_TILE_BYTES + 64 + 1024
};

/* The queries that share a KV head are numbered row * group + head within their span. */
struct attention_item {
    int32_t span, first_query, n_queries;
    int32_t segment;       /* the one segment to reduce, or -1 to reduce and fold them all */
    int32_t first_partial; /* of its n_queries results; of whole tiles of them if it takes all segments */
};

struct attention_args {
    struct batch_info batch;
    const struct attention_item *items;
    const h16 *in;
    h16 *out; /* holds the prepared queries until the results replace them */
    struct fp8_rows twin;
    const float *q_norm, *k_norm, *rope;
    uint8_t *pages;
    uint64_t page_bytes;
    float *partials; /* scratch [partial][kv head][head size + PARTIAL_EXTRA] */
    int32_t n_heads, n_kv_heads, head_size, rope_size, gated;
    int32_t in_stride, segment_keys;
    float epsilon;
    float scale;       /* log2(e) / sqrt(head size) */
    int32_t first_key; /* that a query sees: 0 or 1 */
};

#endif
