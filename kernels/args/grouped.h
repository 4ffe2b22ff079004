/* The arguments of the kernels for routed experts, and of the grouped product that they share with the gates
 * of hyper-connections. */
#ifndef IDEM_KERNELS_ARGS_GROUPED_H
#define IDEM_KERNELS_ARGS_GROUPED_H

#include "args/quant.h"

enum { ROUTE_THREADS = 128, COMBINE_THREADS = 128 };

struct route_args {
    struct routing routing;
    const float *logits;
    const h16 *results; /* [pair][width] */
    h16 *out;
    uint8_t *saturated;
    int32_t logit_stride, width, softmax_over_all;
    int32_t row_step; /* in which the product takes a tile's rows; divides tile_rows */
};

enum {
    GROUPED_WAVES = 4,
    GROUPED_THREADS = GROUPED_WAVES * WAVE,
    GROUPED_STRIPS = 2, /* of a wave */
    GROUPED_COLS = GROUPED_WAVES * GROUPED_STRIPS * TILE,
    GROUPED_ROW_STEP = 2 * TILE, /* rows that are multiplied together */
    GROUPED_MAX_ROWS = 128,
    RDNA_GROUPED_ROWS = 96, /* what AMD cards have registers for */
    GROUPED_DEPTH = 64      /* of a stage */
};

enum grouped_form {
    GROUPED_SWIGLU, /* a wave's strips are gate and up; reads rows and writes pairs */
    GROUPED_DOWN,   /* reads and writes pairs */
    GROUPED_MIX     /* no groups: a wave takes the gates of one stream, and a block mixes the streams */
};

/* The matrix that one of a wave's strips comes from. A strip passes through a ring of slots in shared memory.
 * A slot is one stage deep, or one block if that is deeper. */
struct grouped_part {
    int32_t type;
    int32_t strip_bytes;
    uint64_t offset;                 /* within a group's weights */
    int32_t slot_shift;              /* log2 of the stages that a slot lasts */
    int32_t slot_bytes, ring_bytes;  /* of one wave */
    int32_t ring_offset;             /* of the first wave's ring in shared memory */
    int32_t grid_offset, grid_bytes; /* of its codebook there */
};

/* Shared memory starts with an int32_t for each of GROUPED_MAX_ROWS, and the input's stages. */
struct grouped_args {
    struct routing routing;        /* GROUPED_MIX has only n_rows, tile_rows and max_tiles */
    const uint8_t *const *experts; /* where each one's weights lie */
    const uint8_t *gates;          /* GROUPED_MIX: the weights */
    const h16 *streams;            /* GROUPED_MIX: [n_rows][GROUPED_WAVES * n_outputs] */
    const h16 *in;
    h16 *out;
    uint8_t *saturated;
    struct grouped_part parts[GROUPED_STRIPS];
    int32_t form, n_cols, n_outputs;
    int32_t n_stages; /* 2 or 3; on AMD 1, of RDNA_GROUPED_ROWS whatever the tile */
};

enum {
    HOPPER_GROUPED_THREADS = 512,
    HOPPER_GROUPED_ROWS = 192,
    HOPPER_GROUPED_STAGES = 6,
    HOPPER_GROUPED_SLOTS = 3 /* the most in a ring */
};

/* A ring of Hopper's is two slots of 256 values, or three shorter ones if a type is larger than Q6_K. Values
 * of 16 bits need none. */
ANYWHERE int hopper_slot_cols(int type) {
    return type == TYPE_Q8_0 || type == TYPE_FP8 ? K_TILE / 2 : K_TILE;
}
ANYWHERE int hopper_slot_bytes(int type) { return (int)block_strip_bytes(type, hopper_slot_cols(type)); }
ANYWHERE int hopper_ring_slots(int type) {
    return type == BLOCK_H16 ? 0 : hopper_slot_cols(type) == K_TILE ? 2 : HOPPER_GROUPED_SLOTS;
}

/* The start of Hopper's shared memory. The stages follow, aligned to 1024, and then the parts. */
struct hopper_grouped_shared {
    alignas(16) h16 staging[2][2 * STORE_BYTES]; /* for each warpgroup */
    int32_t pairs[2][256];
    uint64_t full[HOPPER_GROUPED_STAGES], empty[HOPPER_GROUPED_STAGES];
    uint64_t landed[GROUPED_COLS / TILE][HOPPER_GROUPED_SLOTS];
};

#endif
