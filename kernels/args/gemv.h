/* The arguments of the product for few rows (portable/quant/gemv.c). One launch runs several jobs, none of
 * which reads another's results. */
#ifndef IDEM_KERNELS_ARGS_GEMV_H
#define IDEM_KERNELS_ARGS_GEMV_H

#include "args/grouped.h"

enum {
    GEMV_MAX_JOBS = 6,
    SCHEDULERS = 4, /* of a multiprocessor */
    /* The most strips of a block of each kernel, as its registers allow. */
    GEMV_8_STRIPS = 20,
    GEMV_16_STRIPS = 16,
    GEMV_32_STRIPS = 12,
    /* Slots of a strip's ring. A multiprocessor with few strips needs deep rings to cover the memory's
     * latency. AMD's copies are not asynchronous, so a slot that fills beside the one in use is enough. */
    GEMV_STAGES = 4,
    GEMV_DEEP_STAGES = 8,
    RDNA_GEMV_STAGES = 2,
    GEMV_IN_STRIDE = K_TILE + SHARED_PAD,
    GEMV_SUM_STRIDE = TILE + 4, /* floats */
    /* A word of the factors of every group of a strip's K tile. */
    GEMV_FACTOR_BYTES = TILE * K_TILE / BLOCK_GROUP * 4
};

/* Of a block with the most strips: the multipliers, their loaders, and the input's wave. */
#define GEMV_MOST_THREADS(n_strips) (((n_strips) + (n_strips) / 2 + 1) * WAVE)

/* A block's waves go to the schedulers in turn. Where the multipliers are few, the first schedulers have one
 * more than the others, and the helpers that follow leave those out. */
ANYWHERE int gemv_full_schedulers(int n_strips) { return n_strips == 3 ? 3 : n_strips == 6 ? 2 : 0; }

/* Which helper a wave past the multipliers is, or -1 for none. The loaders come first, then the input's. */
ANYWHERE int gemv_helper(int n_strips, int wave) {
    int n_full = gemv_full_schedulers(n_strips), round = wave / SCHEDULERS - n_strips / SCHEDULERS;
    return wave % SCHEDULERS < n_full ? -1 : wave - n_strips - round * n_full;
}

ANYWHERE int gemv_waves(int n_strips) {
    return gemv_full_schedulers(n_strips) ? 3 * SCHEDULERS : GEMV_MOST_THREADS(n_strips) / WAVE;
}

/* A lone row has GEMV_DEEP_STAGES instead. */
ANYWHERE int gemv_input_stages(int tile_rows, int rdna) {
    return rdna ? RDNA_GEMV_STAGES : tile_rows < TILE ? 4 : 3;
}

/* Where a block's results go. It waits in shared memory, as the multipliers have no registers for it. */
struct gemv_outputs {
    alignas(16) int32_t rows[WAVE];
    int32_t first_strip, n_rows;
};

/* Each value is the number of strips of weights that make one strip of outputs. */
enum gemv_form {
    GEMV_PLAIN = 1,
    GEMV_SWIGLU = 2,    /* the gate, then up */
    GEMV_MIX = HC_WIDTH /* the gates of each stream, which mix the streams */
};

struct gemv_weights {
    const uint8_t *strips;
    uint32_t offset;     /* if routed, in place of `strips`: within an expert's record */
    uint32_t strip_step; /* bytes from one strip to the next */
    int32_t type;
    int32_t padding;
    int32_t grid_offset, grid_bytes; /* of its codebook in shared memory */
};

struct gemv_job {
    struct gemv_weights weights[2]; /* the second is a SwiGLU's up */
    const h16 *in;
    const float *low;   /* unless NULL, `in` is its activation (portable/hc/gates.h): [n_rows][low_stride] */
    const h16 *streams; /* GEMV_MIX: [n_rows][HC_WIDTH * n_outputs] */
    struct product_out out; /* `values` is the job's own first output */
    int32_t form, n_cols, low_stride;
    int32_t stride;      /* of the rows of `in`, and of dense weights */
    int32_t n_strips;    /* of a block: 3 or even, and a multiple of 4 if it mixes, or has two types */
    int32_t is_routed;   /* its tiles of rows are the routing's, and a row of `out` is a pair */
    int32_t pairs_a_row; /* of `in`, if routed */
    int32_t first_block, n_row_tiles;
    /* Shared memory holds struct gemv_outputs, the input's stages, each strip's ring, and the codebooks. A
     * ring has n_stages slots, or fewer if the strip is shorter, and ends with two sets of factors. */
    int32_t ring_offset, ring_bytes;
    int32_t n_stages, slot_bytes, factor_bytes;
};

struct gemv_args {
    struct gemv_job jobs[GEMV_MAX_JOBS];
    struct routing routing;
    const uint8_t *const *experts; /* where each one's record lies */
    int32_t n_jobs;
    int32_t in_rows; /* of a stage of input: 1, or a tile's */
    int32_t in_stages, padding;
};

#endif
