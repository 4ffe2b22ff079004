/* A tile: the rows that go through the output head together, and the lists that tell the device what to make
 * of their logits (args/sample.h). */
#ifndef IDEM_ENGINE_SAMPLE_TILE_H
#define IDEM_ENGINE_SAMPLE_TILE_H

#include "engine/job.h"
#include "forward/forward.h"

struct read {
    idem_job *job;
    size_t position;   /* of the token that the row predicts */
    int row;           /* in the pass, or PARKED_ROW */
    bool is_tentative; /* its span is */
    /* From tile_list on. A draft's row awaits the token before it, if the host must see that to list its
     * draw. */
    enum { READ_IS_LISTED, READ_AWAITS, READ_IS_OVER } state;
};

enum { PARKED_ROW = -1 }; /* the job keeps the row from an earlier pass */

struct tile {
    const idem_model *model;
    struct read *reads; /* [max_reads] */
    int n_reads, max_reads;
    uint8_t *lists; /* pinned [max_list_bytes]: a sample_row for each read, then `rows`, then masks and
                       adjustments */
    size_t max_list_bytes;
    size_t list_bytes; /* the most that the reads can need; after tile_list, what they take */
    /* From tile_list on. */
    int32_t *rows; /* of the reads */
    int n_draws;   /* whose tokens are generated */
    bool has_top;
};

/* Does the read draw a token? */
static inline bool read_draws(const struct read *read) {
    const idem_job *job = read->job;
    return read->position >= job->result.n_prompt && read->position < job->max_length;
}

/* Is the token at its position given, so that the draw is only reported? */
static inline bool read_replays(const struct read *read) { return read->job->drawn && read_draws(read); }

void tile_clear(struct tile *tile);
/* False if the tile is full. An empty one takes any read. */
bool tile_add(struct tile *tile, struct read read);
/* Asks for the reads' masks, and writes the lists. A read leaves the tile if its job fails over its mask, or
 * is parked because that is not ready. */
void tile_list(struct tile *tile);
/* Once those that were listed have been delivered: lists the reads that need await no longer, to be sampled
 * from the same logits. False if there is none. */
bool tile_list_awaiting(struct tile *tile);

/* Makes a row draw as the request does at a position, among the first n_ids, with no mask and no biases. */
void sample_row_set_draw(struct sample_row *row, const idem_request *request, size_t position, int n_ids);

#endif
