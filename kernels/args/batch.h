/* What the host and all kernels agree on. Each header here gives its kernels' one argument, threads and
 * shared memory. All pointers are device pointers. h16 is f16 or bf16: every kernel is compiled once for
 * each.
 * An argument spells out its padding, so that equal launches have equal bytes and can be replayed. */
#ifndef IDEM_KERNELS_ARGS_BATCH_H
#define IDEM_KERNELS_ARGS_BATCH_H

#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>

#include "args/anywhere.h"
#include "args/constants.h"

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

struct span_info {
    int32_t first_row, n_rows, position, slot;
    int32_t first_page;  /* in batch_info.pages */
    int32_t first_chunk; /* in gdn_args.chunks */
    int32_t rope_offset; /* from a position to its row of the rotary table */
    int32_t source_slot; /* of a scan's first state; another than `slot` after a snapshot */
};

struct chunk_info {
    struct span_info span; /* a copy, which saves a block one trip to memory */
    int32_t position;      /* a multiple of GDN_CHUNK */
};

struct batch_info {
    const int32_t *tokens, *row_spans; /* [n_rows] */
    const struct span_info *spans;
    const int32_t *pages;
    const struct chunk_info *chunks; /* of every span, if attention is sparse */
    uint8_t *saturated;              /* [n_rows]: set to 1 where a value did not fit f16 */
    int32_t n_rows;
    int32_t padding;
};

#endif
