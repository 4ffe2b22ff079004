/* Replaying runs of launches as graphs, which takes the host's cost of a launch out of a decode step.
 *
 * While a card records, its launches only go into a log, which is flushed before anything else reaches the
 * stream. A log that equals earlier ones byte for byte becomes a graph. So a graph can never be stale, and no
 * operation knows of graphs: it need only keep what changes from step to step out of its arguments. */
#ifndef IDEM_BACKEND_GPU_DEVICE_REPLAY_H
#define IDEM_BACKEND_GPU_DEVICE_REPLAY_H

#include "base/buffer.h"

enum { MAX_REPLAYS = 128 };

struct card;

/* A launch as the driver takes it. */
struct dispatch {
    void *function;
    const char *name;
    int grid_x, grid_y, threads, shared_bytes, cluster_size;
    int uses_pdl;
    size_t argument_bytes;
};

struct replay {
    uint64_t digest[2]; /* of the log */
    uint64_t last_use;
    int n_uses;
    void *graph; /* ready to launch, or NULL */
};

struct recorder {
    bool is_on;
    struct buffer log; /* each dispatch, followed by its argument */
    int n_launches;
    int flush_at; /* launches; 0 for no limit */
    struct replay replays[MAX_REPLAYS];
    uint64_t n_flushes;
};

void replay_record(struct card *card, const struct dispatch *dispatch, const void *argument);
/* For a pass that the host could not queue ahead. Until the pass ends, the log is flushed in growing pieces,
 * so that the card works on one while the host records the next. */
void replay_hurry(struct card *card);
/* Puts the logged launches in the stream. The card must be current. */
void replay_flush(struct card *card);
/* The card must be current and idle. */
void replay_close(struct card *card);

#endif
