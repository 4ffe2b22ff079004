/* The arguments of the kernels that keep some of a layer's experts on the card, the rest being in host
 * memory.
 *
 * Each cached expert has a *slot*. The others have places in a buffer, in the order of their numbers, and are
 * brought there before they are multiplied. */
#ifndef IDEM_KERNELS_ARGS_EXPERT_CACHE_H
#define IDEM_KERNELS_ARGS_EXPERT_CACHE_H

#include "args/grouped.h"

enum { NO_SLOT = -1, MOVE_THREADS = 256 };

/* What one layer keeps from pass to pass. */
struct expert_usage {
    int32_t slots[MAX_EXPERTS];
    float shares[MAX_EXPERTS]; /* of the recent rows, those that chose the expert */
};

struct record_move {
    const uint8_t *from;
    uint8_t *to;
};

struct record_moves {
    int32_t count;
    struct record_move list[MAX_EXPERTS];
};

/* A use is one expert in one pass, however many rows chose it. */
struct expert_totals {
    uint64_t n_uses, n_hits, n_fetched_bytes;
};

/* What all layers share. */
struct expert_traffic {
    const uint8_t *table[MAX_EXPERTS]; /* of the layer at work */
    struct record_moves fetches;       /* from the host to the buffer, before the products */
    struct record_moves admissions;    /* from the buffer to slots, after them */
    struct expert_totals totals;
};

struct locate_args {
    const int32_t *counts; /* the routing's */
    struct expert_usage *usage;
    struct expert_traffic *traffic;
    const uint8_t *host; /* every record */
    uint8_t *slots, *buffer;
    uint64_t record_bytes;
    int32_t n_experts, n_slots;
    int32_t buffer_is_full; /* so nothing is fetched */
    float fade, gain;       /* share = fade * share + gain * count */
    int32_t padding;
};

struct locate_shared {
    float shares[MAX_EXPERTS];
    int32_t free_slots[MAX_EXPERTS];
    int32_t totals[2][MAX_EXPERTS / WAVE];
};

struct move_args {
    const struct record_moves *moves;
    uint64_t record_bytes; /* a multiple of 16 */
    int32_t n_blocks;
    int32_t padding;
};

#endif
