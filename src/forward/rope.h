/* The table of rotary angles on a device: [position][rope_size / 2][2], cosine then sine. Spare rows
 * follow the positions, for spans that meet an image. */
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
    int side_pairs[2]; /* as in struct rope_config */
};

/* Some tokens of an image. */
struct rope_grid {
    int origin; /* the position by which its first token turns */
    int n_columns, first, count;
};

/* The indexer turns a block by its first token, which may lie this far before a span. */
static inline int rope_lookback(const struct model_config *config) {
    return MAX(config->index.block_tokens - 1, 0);
}

size_t rope_bytes(const struct model_config *config, int n_rows);
/* Allocates the table and fills none of it. Close it after a failure too. */
idem_status rope_open(struct rope *rope, const struct model_config *config, int n_positions, int n_spare_rows,
                      struct backend *backend, idem_error *err);
void rope_close(struct rope *rope, struct backend *backend);
/* Fills the table for at least the positions below `end`. */
void rope_reach(struct rope *rope, struct backend *backend, int end);
/* These fill spare rows: with those of positions that have been reached, or with the angles of an image. */
void rope_copy(struct rope *rope, struct backend *backend, int row, int position, int count);
void rope_write_grid(struct rope *rope, struct backend *backend, int row, struct rope_grid grid);

#endif
