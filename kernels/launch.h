/* What the host and the kernels agree on: each kernel's one argument, its threads and its shared memory.
 * All pointers are device pointers. h16 is f16 or bf16: every kernel is compiled once for each. */
#ifndef IDEM_KERNELS_LAUNCH_H
#define IDEM_KERNELS_LAUNCH_H

#include <stdalign.h>
#include <stdint.h>

typedef uint16_t h16;

enum {
    WAVE = 32,      /* lanes */
    TILE = 16,      /* side of the matrix step */
    SHARED_PAD = 8, /* h16 values after each shared row, so that 8 rows meet 8 different banks */
    /* What every NVIDIA card from sm_80 gives one block. Portable kernels ask for no more, unless they size
     * themselves by what the card reports. */
    PORTABLE_SHARED_BYTES = 99 * 1024,
    RDNA_SHARED_BYTES = 64 * 1024 /* and what an AMD card gives */
};

/* ---- The batch ---- */

struct span_info {
    int32_t first_row, n_rows, position, slot;
    int32_t first_page;  /* in batch_info.pages */
    int32_t first_chunk; /* in batch_info.chunks */
};

struct chunk_info {
    struct span_info span; /* a copy, which saves a block one trip to memory */
    int32_t position;      /* a multiple of GDN_CHUNK */
};

struct batch_info {
    const int32_t *tokens, *row_spans; /* [n_rows] */
    const struct span_info *spans;
    const int32_t *pages;
    const struct chunk_info *chunks;
    uint8_t *saturated; /* [n_rows]: set to 1 where a value did not fit f16 */
    int32_t n_rows;
};

/* ---- Row-wise steps ---- */

enum { ROW_THREADS = 256 };

struct norm_args {
    float *x;
    const h16 *delta;
    const float *weight;
    h16 *out;
    uint8_t *saturated;
    int32_t width;
    float epsilon;
};

struct embed_args {
    const h16 *table;
    const int32_t *tokens;
    float *x;
    int32_t width;
};

enum { SUMMARY_THREADS = 1024, SUMMARY_MAX_TOP = 64 };

struct row_summary {
    float max, sum, target_logit;
    int32_t top_ids[SUMMARY_MAX_TOP];
    float top_logits[SUMMARY_MAX_TOP];
};

struct summarize_args {
    const float *logits;
    const int32_t *targets;
    struct row_summary *summaries;
    int32_t stride, n_vocab, n_top;
};

/* ---- Products ---- */

struct product_out {
    void *values; /* h16, or f32 if is_f32 */
    uint8_t *saturated;
    int32_t n_rows, n_outputs, stride;
    int32_t is_f32;
    int32_t swiglu; /* weight rows alternate: TILE of the gate, then the same TILE of up */
};

struct gemm_args {
    const h16 *in;      /* [n_rows][n_cols] */
    const h16 *weights; /* [n_weight_rows][n_cols] */
    struct product_out out;
    int32_t n_weight_rows, n_cols;
};

/* A wave passes its results through this many bytes of shared memory, to store whole sectors. */
enum { STORE_COLS = 32, STORE_BYTES = TILE * (STORE_COLS + SHARED_PAD) * 2 };

/* Portable tiles: rows, weight rows, depth of a stage (whole lines of 128 bytes), stages, threads. */
#define GEMM_NARROW 16, 32, 128, 7, 128
#define GEMM_MEDIUM 64, 64, 64, 6, 128
#define GEMM_WIDE 128, 256, 64, 2, 256
/* On AMD the next stage waits in registers. */
#define RDNA_GEMM_NARROW 16, 32, 256, 1, 128
#define RDNA_GEMM_MEDIUM 64, 64, 64, 1, 128
#define RDNA_GEMM_WIDE 128, 256, 64, 1, 256

/* Hopper's product has a left operand, which a tile takes in multiples of 64 rows, and a right one, which it
 * takes in multiples of 16. Either may be the input. A stage is one or more panels. A panel is 64 deep, one
 * swizzled 128-byte line for each row: the left's, padded to a multiple of 8, then the right's. */
enum { HOPPER_DEPTH = 64, HOPPER_LINE_BYTES = 2 * HOPPER_DEPTH, HOPPER_MAX_STAGES = 16 };

/* Left rows of a tile, and the most right rows for which its sums fit the registers. */
#define HOPPER_64 64, 256
#define HOPPER_128 128, 256
#define HOPPER_192 192, 192
#define HOPPER_256 256, 192

struct tensor_map {
    alignas(64) uint64_t opaque[16];
};

struct hopper_operand {
    struct tensor_map map; /* a box is what a panel holds of it */
    int32_t n_rows;        /* weights: rounded up to whole strips */
    int32_t tile_rows;     /* a SwiGLU's weights: a multiple of 32 */
    int32_t box_rows;      /* a tile's, or fewer if there are no more */
    int32_t cluster_tiles; /* different tiles of it in one cluster */
    int32_t n_clusters;    /* that it takes to cover its rows */
    int32_t is_old;        /* no kernel that may still be running wrote it */
};

struct hopper_gemm_args {
    struct hopper_operand left, right;
    struct product_out out;
    int32_t weights_are_left;
    int32_t band; /* as place_tile takes it */
    int32_t n_steps, n_stages, n_panels, panel_bytes;
};

/* After the stages come STORE_BYTES for each wave that multiplies, then barriers. The start is aligned by
 * hand. */
enum { HOPPER_SHARED_EXTRA = 2 * HOPPER_MAX_STAGES * 8 + 1024 };

/* ---- Gated DeltaNet ---- */

enum {
    GDN_CHUNK = 64,
    GDN_DIM = 128,
    GDN_TAPS = 4,
    GDN_THREADS = 128,
    GDN_SCAN_COLS = 64, /* value columns of one block of the scan */
    /* A sequence keeps the raw inputs of its open chunk and the 3 before it, position p in row p % GDN_RING.
     */
    GDN_RING = GDN_CHUNK + GDN_TAPS - 1,
    GDN_TRIANGLE = 10 /* tiles on and below the diagonal of a chunk-by-chunk matrix */
};

/* What one chunk of one value head needs besides q, k and v. G is the running sum of log decays. */
struct gdn_decays {
    alignas(16) float from_start[GDN_CHUNK]; /* e^G[i] */
    float to_end[GDN_CHUNK];                 /* e^(G[63] - G[i]) */
};

struct gdn_mix {
    alignas(16) h16 matrices[2][GDN_CHUNK * GDN_CHUNK]; /* T and P, a panel each */
    struct gdn_decays decays;
};

struct gdn_args {
    struct batch_info batch;
    const h16 *in;
    h16 *out;
    const float *conv, *decay, *dt_bias, *norm;
    uint8_t *states; /* per slot: S, f32 [value head][GDN_DIM * GDN_DIM] in lane order; then the ring */
    uint64_t slot_bytes;
    h16 *heads;                      /* scratch [chunk][q, k and v heads][GDN_CHUNK x GDN_DIM in panels] */
    struct gdn_mix *mix;             /* scratch [chunk][value head] */
    int32_t first_span, first_chunk; /* of this launch; the scratch starts with that chunk */
    int32_t n_key_heads, n_value_heads, tiled, sigmoid_gate;
    int32_t in_stride, ring_stride;
    int32_t heads_a_block; /* value heads of one key head that a block of gdn_solve takes */
    float epsilon;
};

enum { GDN_SOLVE_HEADS = GDN_THREADS / WAVE }; /* the most for one block: a wave sums each one's gates */

struct gdn_gates {
    float sum[GDN_CHUNK], beta[GDN_CHUNK];
};

struct gdn_solve_shared {
    union {
        alignas(16) h16 qk[2][GDN_CHUNK][GDN_DIM + SHARED_PAD];
        struct {
            /* -A below the diagonal tiles and their inverses on it: rounded, and what the rounding left out.
             */
            alignas(16) h16 parts[2][GDN_CHUNK][GDN_CHUNK + SHARED_PAD];
            float diagonals[GDN_THREADS / WAVE][TILE][TILE + 4]; /* of -A, transposed */
        } work;
    };
    struct gdn_gates gates[GDN_SOLVE_HEADS];
};

struct gdn_scan_stage {
    alignas(16) h16 q[GDN_CHUNK][GDN_DIM + SHARED_PAD];
    h16 k[GDN_CHUNK][GDN_DIM + SHARED_PAD];
    h16 tiles[TILE][2 * GDN_TRIANGLE * TILE + SHARED_PAD]; /* the lower tiles of T, then of P, side by side */
    struct gdn_decays decays;
};

/* Hopper's scan keeps panels as they are. */
struct hopper_scan_stage {
    alignas(1024) h16 q[GDN_CHUNK * GDN_DIM];
    h16 k[GDN_CHUNK * GDN_DIM], v[GDN_CHUNK * GDN_SCAN_COLS];
    struct gdn_mix mix;
};
enum {
    HOPPER_SCAN_SERVERS = 2, /* warpgroups */
    HOPPER_SCAN_THREADS = (1 + HOPPER_SCAN_SERVERS) * GDN_THREADS,
    HOPPER_SCAN_STAGES = 3
};

/* It is aligned by hand. */
struct hopper_scan_shared {
    struct hopper_scan_stage stages[HOPPER_SCAN_STAGES];
    h16 outputs[HOPPER_SCAN_STAGES][GDN_CHUNK][GDN_SCAN_COLS + SHARED_PAD];
    float squares[2 * HOPPER_SCAN_SERVERS][GDN_THREADS][4]; /* from the block with the head's other half */
    uint64_t full[HOPPER_SCAN_STAGES], done[HOPPER_SCAN_STAGES], received[2 * HOPPER_SCAN_SERVERS];
};

struct gdn_scan_shared {
    struct gdn_scan_stage stages[2];
    h16 v[GDN_CHUNK][GDN_SCAN_COLS + SHARED_PAD]; /* each wave loads and reads only its own columns */
};

/* An AMD card has room for one stage. */
struct rdna_scan_shared {
    struct gdn_scan_stage stages[1];
    h16 v[GDN_CHUNK][GDN_SCAN_COLS + SHARED_PAD];
};

/* ---- Attention ---- */

enum {
    KV_PAGE = 64,            /* tokens */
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
    HOPPER_ATTENTION_TILE_BYTES = KV_PAGE * 256 * 2,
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
    const float *q_norm, *k_norm, *rope;
    uint8_t *pages;
    uint64_t page_bytes;
    float *partials; /* scratch [partial][kv head][head size + PARTIAL_EXTRA] */
    int32_t n_heads, n_kv_heads, head_size, rope_size, gated;
    int32_t in_stride, segment_keys;
    float epsilon;
    float scale; /* log2(e) / sqrt(head size) */
};

#endif
