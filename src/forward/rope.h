/* The table of rotary angles on a device: [position][rope_size / 2][2], cosine then sine. */
#ifndef IDEM_FORWARD_ROPE_H
#define IDEM_FORWARD_ROPE_H

#include "model/model.h"

enum { ROPE_MAX_PAIRS = 128 };

struct rope {
    float *table; /* device */
    float *block; /* host: rows on their way to the table */
    int n_pairs, n_positions, n_filled;
    float scale; /* YaRN's, of cosine and sine */
    float frequencies[ROPE_MAX_PAIRS];
};

size_t rope_bytes(const struct model_config *config, int n_positions);
/* Allocates the table and fills none of it. Close it after a failure too. */
idem_status rope_open(struct rope *rope, const struct model_config *config, int n_positions,
                      struct backend *backend, idem_error *err);
void rope_close(struct rope *rope, struct backend *backend);
/* Fills the table for at least the positions below `end`. */
void rope_reach(struct rope *rope, struct backend *backend, int end);

#endif
