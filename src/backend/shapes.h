/* The dimensions of a model's parts, as the model describes them to a back end. */
#ifndef IDEM_BACKEND_SHAPES_H
#define IDEM_BACKEND_SHAPES_H

#include <stdbool.h>

#include "args/constants.h"

struct gdn_shape {
    int n_key_heads, n_value_heads; /* both 0 in a model without GDN layers */
    /* Value head j reads key head j % n_key_heads if tiled (GGUF), else j / (n_value_heads / n_key_heads). */
    bool tiled;
    bool sigmoid_gate; /* the output is gated by sigmoid(z), not by silu(z) */
};

/* An input row is q, k, v (these three go through the convolution), z, b, a. */
static inline int gdn_conv_width(const struct gdn_shape *shape) {
    return (2 * shape->n_key_heads + shape->n_value_heads) * GDN_HEAD_SIZE;
}
static inline int gdn_output_width(const struct gdn_shape *shape) {
    return shape->n_value_heads * GDN_HEAD_SIZE;
}
static inline int gdn_input_width(const struct gdn_shape *shape) {
    return gdn_conv_width(shape) + gdn_output_width(shape) + 2 * shape->n_value_heads;
}

struct attention_shape {
    int n_heads, n_kv_heads;
    int head_size; /* 64, 128 or 256 */
    int rope_size; /* leading values of a head that turn, i paired with i + rope_size / 2; a multiple of 16 */
    bool gated;    /* each head's query is followed by head_size gate values */
    int n_kept_blocks; /* sparse attention: blocks that a query sees; 0 if dense */
};

/* An input row is q (with its gates), k, v. */
static inline int attention_output_width(const struct attention_shape *shape) {
    return shape->n_heads * shape->head_size;
}
static inline int attention_query_width(const struct attention_shape *shape) {
    return attention_output_width(shape) * (shape->gated ? 2 : 1);
}
static inline int attention_input_width(const struct attention_shape *shape) {
    return attention_query_width(shape) + 2 * shape->n_kv_heads * shape->head_size;
}

enum { MAX_INDEX_HEADS = 64, MAX_INDEX_HEAD_SIZE = 512 };

/* The indexer of sparse attention; all 0 if attention is dense. */
struct index_shape {
    int n_heads, head_size; /* the size is a multiple of 8 */
    int block_tokens;       /* that share a key: a multiple of QSA_BLOCK that divides PAGE_TOKENS */
};

/* An input row is the query heads, then one raw key. */
static inline int index_query_width(const struct index_shape *shape) {
    return shape->n_heads * shape->head_size;
}
static inline int index_input_width(const struct index_shape *shape) {
    return index_query_width(shape) + shape->head_size;
}
static inline int index_kept_keys(const struct index_shape *shape) {
    return shape->block_tokens + MAX_TENTATIVE_ROWS;
}
static inline int index_page_blocks(const struct index_shape *shape) {
    return PAGE_TOKENS / shape->block_tokens;
}

enum { EXPERT_WIDTH_MULTIPLE = 32 };

struct moe_shape {
    int n_experts, n_chosen; /* both 0 in a dense model */
    int width, ffn_size;     /* of an expert's input and of its SwiGLU: multiples of EXPERT_WIDTH_MULTIPLE */
    bool softmax_over_all;   /* the weights of the chosen experts are not renormalized */
};

enum { MAX_STREAMS = 8 };

struct hc_shape {
    int width;                  /* of one stream, a multiple of 32; 0 in a model with a plain residual */
    int rank;                   /* of the gates, a multiple of 8 */
    int ple_taps, ple_dilation; /* of the n-gram embedding's convolution; 0 without one */
    int n_streams;              /* 2 to MAX_STREAMS */
};

/* A row of the down-projection is the gates' low-rank input, then a write strength for each stream. */
static inline int hc_low_width(const struct hc_shape *shape) { return shape->rank + shape->n_streams; }
/* Earlier rows that the convolution reaches. */
static inline int ple_history(const struct hc_shape *shape) {
    return (shape->ple_taps - 1) * shape->ple_dilation;
}
static inline int ple_kept_rows(const struct hc_shape *shape) {
    return ple_history(shape) + MAX_TENTATIVE_ROWS;
}

/* The vision tower; all 0 without one. */
struct tower_shape {
    int n_heads;
    int head_size; /* a multiple of 8, up to MAX_TOWER_HEAD */
};

static inline int tower_width(const struct tower_shape *shape) { return shape->n_heads * shape->head_size; }

#endif
