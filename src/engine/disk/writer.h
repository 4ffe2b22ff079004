/* Writing prefixes from the tree, one at a time and on another thread. No call but writer_close waits for the
 * disk.
 *
 * A save first surveys the folder, which also marks the entries that are there as used. It then writes the
 * state, which memory loses soonest, and the missing pages in order. It pins no block, so jobs never lack
 * memory for its sake: if a block that it needs has been evicted, it gives up. */
#ifndef IDEM_ENGINE_DISK_WRITER_H
#define IDEM_ENGINE_DISK_WRITER_H

#include "engine/cache/eviction.h"
#include "engine/disk/store.h"

enum { MAX_SAVES = 256 };

struct save {
    struct io_task task;
    struct parcel parcel;
    struct chain chain;  /* closed between saves */
    struct node **nodes; /* [chain.n_pages]: each ends a page */
    bool *lacks_page;    /* the same */
    bool lacks_state;
    int next_page;
    struct timespec stamp;
    idem_error failure;
};

struct writer {
    const struct store *store;
    struct space *space;
    struct workers *workers;
    struct node *queue[MAX_SAVES]; /* a ring of held nodes; the first is that of `save` */
    int first, n_saves;
    struct save save;
    uint64_t n_written_bytes;
    idem_error failure; /* the latest. It drops the queue, and later saves try again. */
};

/* Close it after a failure too, and before the space. It must not move once open. */
idem_status writer_open(struct writer *writer, const struct store *store, struct space *space,
                        idem_error *err);
/* Queues the prefix up to a node that ends a page, and sets its saved_seconds, unless the queue is full. */
void writer_add(struct writer *writer, struct node *node);
/* Between passes: if the worker is free, gives it its next task. That copies a parcel at most. */
void writer_step(struct writer *writer);
/* Waits for the task in progress, and drops the other saves. Accepts a zeroed one. */
void writer_close(struct writer *writer);

#endif
