/* Which rows meet which routed expert. A *pair* is one row with one of its chosen experts:
 * row * n_chosen + rank. */
#ifndef IDEM_KERNELS_ARGS_ROUTING_H
#define IDEM_KERNELS_ARGS_ROUTING_H

#include "args/anywhere.h"

/* Consecutive entries of one expert's list. */
struct group_tile {
    int32_t expert, first, n_rows;
};

struct routing {
    int32_t *counts;          /* [n_experts]: zero between layers */
    int32_t *lists;           /* [n_experts][n_rows]: each expert's pairs, in any order */
    float *weights;           /* [pair] */
    struct group_tile *tiles; /* [max_tiles]; those past the last have no rows */
    int32_t n_rows, n_experts, n_chosen;
    int32_t tile_rows, max_tiles;
    int32_t is_unlisted; /* tile p is pair p alone, so `route` makes the tiles, and nothing is counted */
};

#endif
