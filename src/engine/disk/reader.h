/* Reading prefixes on other threads. No call here waits for the disk.
 *
 * A fetch first looks for the longest prefix that is stored. Its pages then arrive in order, a parcel at a
 * time, and its state last. If an entry turns out to be bad, the fetch looks again for a prefix that ends
 * before it, and starts over. Older fetches get the parcels first. */
#ifndef IDEM_ENGINE_DISK_READER_H
#define IDEM_ENGINE_DISK_READER_H

#include "engine/disk/store.h"

struct fetch;

struct read_lane {
    struct io_task task;
    const struct folder *folder;
    struct parcel parcel;
    int n_sound;         /* of the parcel's first entries */
    struct fetch *fetch; /* NULL once nobody wants the parcel */
    int number;          /* among its fetch's parcels */
};

struct reader {
    const struct store *store;
    struct workers *workers;
    struct read_lane lanes[MAX_WORKERS];
    TAILQ_HEAD(, fetch) fetches; /* oldest first, with those that have ended but are still being looked for */
    double patience_seconds;     /* while a task takes longer, every fetch misses */
    uint64_t n_bad_entries;
};

/* Close it after a failure too, and after ending every fetch. It must not move once open. */
idem_status reader_open(struct reader *reader, const struct store *store, idem_error *err);
void reader_close(struct reader *reader); /* accepts a zeroed one */
/* Gives the free parcels new work. Those that were taken must be done with. */
void reader_refill(struct reader *reader);

struct page_range {
    int first;            /* the pages before it are not needed */
    int min_end, max_end; /* of a prefix that is worth reading, counted in pages */
};

/* The tokens are copied. NULL if memory ran out, or the disk does not answer. */
struct fetch *fetch_begin(struct reader *reader, const char *salt, const int64_t *tokens,
                          struct page_range range);
void fetch_end(struct fetch *fetch); /* at any stage; accepts NULL */

enum fetch_news {
    FETCH_WAITS,
    FETCH_PARCEL, /* the next has arrived, and lasts until reader_refill */
    FETCH_DONE,   /* all the parcels of a prefix have been taken */
    FETCH_MISSED
};

enum fetch_news fetch_take(struct fetch *fetch, const struct parcel **parcel);
int fetch_n_pages(const struct fetch *fetch); /* of the prefix, once it is done */

#endif
