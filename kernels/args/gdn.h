/* The arguments of the Gated DeltaNet kernels. */
#ifndef IDEM_KERNELS_ARGS_GDN_H
#define IDEM_KERNELS_ARGS_GDN_H

#include "args/batch.h"

enum {
    GDN_CHUNK = 64,
    GDN_THREADS = 128,
    GDN_SCAN_COLS = 64, /* value columns of one block of the scan */
    /* A sequence keeps the raw inputs of its open chunk and the 3 before it, position p in row p % GDN_RING.
     */
    GDN_RING = GDN_CHUNK + GDN_CONV_TAPS - 1,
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
    uint8_t *states; /* per slot: S, f32 [value head][GDN_HEAD_SIZE * GDN_HEAD_SIZE] in lane order; then the
                        ring */
    uint64_t slot_bytes;
    h16 *heads;          /* scratch [chunk][q, k and v heads][GDN_CHUNK x GDN_HEAD_SIZE in panels] */
    struct gdn_mix *mix; /* scratch [chunk][value head] */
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
        alignas(16) h16 qk[2][GDN_CHUNK][GDN_HEAD_SIZE + SHARED_PAD];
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
    alignas(16) h16 q[GDN_CHUNK][GDN_HEAD_SIZE + SHARED_PAD];
    h16 k[GDN_CHUNK][GDN_HEAD_SIZE + SHARED_PAD];
    h16 tiles[TILE][2 * GDN_TRIANGLE * TILE + SHARED_PAD]; /* the lower tiles of T, then of P, side by side */
    struct gdn_decays decays;
};

/* Hopper's scan keeps panels as they are. */
struct hopper_scan_stage {
    alignas(1024) h16 q[GDN_CHUNK * GDN_HEAD_SIZE];
    h16 k[GDN_CHUNK * GDN_HEAD_SIZE], v[GDN_CHUNK * GDN_SCAN_COLS];
    struct gdn_mix mix;
};
enum {
    HOPPER_SCAN_EPILOGUES = 2, /* warpgroups */
    HOPPER_SCAN_THREADS = (1 + HOPPER_SCAN_EPILOGUES) * GDN_THREADS,
    HOPPER_SCAN_STAGES = 3
};

/* It is aligned by hand. */
struct hopper_scan_shared {
    struct hopper_scan_stage stages[HOPPER_SCAN_STAGES];
    h16 outputs[HOPPER_SCAN_STAGES][GDN_CHUNK][GDN_SCAN_COLS + SHARED_PAD];
    float squares[2 * HOPPER_SCAN_EPILOGUES][GDN_THREADS][4]; /* from the block with the head's other half */
    uint64_t full[HOPPER_SCAN_STAGES], done[HOPPER_SCAN_STAGES], received[2 * HOPPER_SCAN_EPILOGUES];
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

#endif
