/* The arguments of the Gated DeltaNet kernels. */
#ifndef IDEM_KERNELS_ARGS_GDN_H
#define IDEM_KERNELS_ARGS_GDN_H

#include "args/fp8_rows.h"

enum {
    GDN_CHUNK = 64,
    GDN_THREADS = 128,
    GDN_SCAN_COLS = 64,                 /* value columns of one block of the scan */
    GDN_STEP_ROWS = MAX_TENTATIVE_ROWS, /* the most of a span that gdn_step takes */
    GDN_STEP_THREADS = 256,
    /* A sequence keeps its last raw inputs, position p in row p % GDN_HISTORY. A step never overwrites those
     * that it reads, so its rows can be taken back unless they complete a chunk. */
    GDN_HISTORY = GDN_STEP_ROWS + GDN_CONV_TAPS - 1,
    GDN_TRIANGLE = 10 /* tiles on and below the diagonal of a chunk-by-chunk matrix */
};

/* Does gdn_step take the span? Otherwise gdn_conv, gdn_solve and a scan do. */
ANYWHERE bool is_gdn_step(struct span_info span) {
    return span.n_rows <= GDN_STEP_ROWS && span.position % GDN_CHUNK + span.n_rows <= GDN_CHUNK;
}

/* Where the parts of a sequence's slot start, in bytes. It starts with S at the last boundary: f32 [value
 * head] [GDN_HEAD_SIZE * GDN_HEAD_SIZE], in lane order. The others are h16. */
struct gdn_slot {
    int32_t kept;    /* the open chunk's k and v, convolved: [k and v heads][GDN_CHUNK][GDN_HEAD_SIZE] */
    int32_t gates;   /* its b and a, as they were given: [value head][2][GDN_CHUNK] */
    int32_t history; /* raw q, k and v: [GDN_HISTORY][q, k and v heads][GDN_HEAD_SIZE] */
    int32_t end;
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
    struct fp8_rows twin; /* which gdn_gate does not write */
    const float *conv, *decay, *dt_bias, *norm;
    uint8_t *states;
    struct gdn_slot slot;
    uint64_t slot_bytes;
    h16 *heads;          /* scratch [chunk][q, k and v heads][GDN_CHUNK x GDN_HEAD_SIZE in panels] */
    struct gdn_mix *mix; /* scratch [chunk][value head] */
    const struct span_info *spans;   /* of this launch */
    const struct chunk_info *chunks; /* of all spans but the steps */
    int32_t first_chunk;             /* of this launch, with which the scratch starts */
    int32_t n_key_heads, n_value_heads, tiled, sigmoid_gate;
    int32_t in_stride;
    int32_t heads_a_block;        /* value heads of one key head that a block of gdn_solve takes */
    int32_t n_steps, spans_ahead; /* of gdn_step: its spans, and how far ahead among them it prefetches */
    float epsilon;
};

enum { GDN_SOLVE_HEADS = GDN_THREADS / WAVE }; /* the most for one block: a wave sums each one's gates */

struct gdn_gates {
    float sum[GDN_CHUNK], beta[GDN_CHUNK];
};

struct gdn_solve_work {
    /* -A below the diagonal tiles and their inverses on it: rounded, and what the rounding left out. */
    alignas(16) h16 parts[2][GDN_CHUNK][GDN_CHUNK + SHARED_PAD];
    float diagonals[GDN_CHUNK / TILE][TILE][TILE + 4]; /* of -A, transposed */
};

struct gdn_solve_shared {
    union {
        alignas(16) h16 qk[2][GDN_CHUNK][GDN_HEAD_SIZE + SHARED_PAD];
        struct gdn_solve_work work;
    };
    struct gdn_gates gates[GDN_SOLVE_HEADS];
};

/* q and the outputs have position p in row p % TILE. */
struct gdn_step_shared {
    alignas(16) h16 q[TILE][GDN_HEAD_SIZE + SHARED_PAD];
    h16 k[GDN_CHUNK][GDN_HEAD_SIZE + SHARED_PAD];
    union {
        h16 v[GDN_CHUNK][GDN_HEAD_SIZE + SHARED_PAD];
        struct gdn_solve_work work;
        h16 outputs[TILE][GDN_HEAD_SIZE + SHARED_PAD];
    };
    struct gdn_mix mix;
    struct gdn_gates gates;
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
    h16 mailboxes[2 * HOPPER_SCAN_EPILOGUES][GDN_CHUNK / 2][GDN_SCAN_COLS]; /* the head's other columns */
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
