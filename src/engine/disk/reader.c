#include "engine/disk/reader.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 10 };

struct fetch {
    struct io_task lookup;
    struct chain chain;
    struct page_range range;
    int n_pages; /* of the prefix that the lookup found, or 0 */

    struct reader *reader;
    int n_asked, n_taken; /* parcels */
    bool has_ended;
    TAILQ_ENTRY(fetch) link;
};

/* ---- On the workers ---- */

static bool has_entry(int directory, const struct chain *chain, enum block_kind kind, int page) {
    const struct entry entry = chain_entry(chain, kind, page);
    return folder_has(directory, &entry);
}

static int find_longest(int directory, const struct chain *chain, struct page_range range) {
    int end = range.first;
    while (end < range.max_end && has_entry(directory, chain, KV_BLOCK, end)) end++;
    if (store_has_states(chain->store))
        while (end >= range.min_end && !has_entry(directory, chain, STATE_BLOCK, end - 1)) end--;
    return end >= range.min_end ? end : 0;
}

static void run_lookup(struct io_task *task) {
    struct fetch *fetch = (struct fetch *)task;
    fetch->n_pages = 0;
    int directory = folder_enter(fetch->chain.store->folder);
    if (directory < 0) return;
    if (chain_hash(&fetch->chain)) fetch->n_pages = find_longest(directory, &fetch->chain, fetch->range);
    close(directory);
}

static void run_read(struct io_task *task) {
    struct read_lane *lane = (struct read_lane *)task;
    const struct parcel *parcel = &lane->parcel;
    lane->n_sound = 0;
    int directory = folder_enter(lane->folder);
    if (directory < 0) return;
    while (lane->n_sound < parcel->n_entries && folder_read(directory, &parcel->entries[lane->n_sound]))
        lane->n_sound++;
    close(directory);
}

/* ---- The reader ---- */

idem_status reader_open(struct reader *reader, const struct store *store, idem_error *err) {
    *reader = (struct reader){.store = store,
                              .fetches = TAILQ_HEAD_INITIALIZER(reader->fetches),
                              .patience_seconds = PATIENCE_SECONDS};
    for (size_t i = 0; i < COUNT_OF(reader->lanes); i++) {
        reader->lanes[i].folder = store->folder;
        TRY(parcel_open(&reader->lanes[i].parcel, store, err));
    }
    return workers_open(COUNT_OF(reader->lanes), &reader->workers, err);
}

static void free_ended(struct reader *reader) {
    for (struct fetch *fetch = TAILQ_FIRST(&reader->fetches), *next; fetch; fetch = next) {
        next = TAILQ_NEXT(fetch, link);
        if (!fetch->has_ended || fetch->lookup.is_pending) continue;
        TAILQ_REMOVE(&reader->fetches, fetch, link);
        chain_close(&fetch->chain);
        free(fetch);
    }
}

void reader_close(struct reader *reader) {
    workers_close(reader->workers);
    free_ended(reader);
    for (size_t i = 0; i < COUNT_OF(reader->lanes); i++)
        parcel_close(&reader->lanes[i].parcel, reader->store);
}

static int count_page_parcels(const struct fetch *fetch) {
    return CEIL_DIV(fetch->n_pages - fetch->range.first, fetch->reader->store->parcel_pages);
}

static int count_parcels(const struct fetch *fetch) {
    return fetch->n_pages ? count_page_parcels(fetch) + store_has_states(fetch->reader->store) : 0;
}

static void ask_next(struct fetch *fetch, struct read_lane *lane) {
    const struct store *store = fetch->reader->store;
    lane->fetch = fetch;
    lane->number = fetch->n_asked++;
    lane->parcel.n_entries = 0;
    int first = fetch->range.first + lane->number * store->parcel_pages;
    for (int page = first; page < MIN(first + store->parcel_pages, fetch->n_pages); page++)
        parcel_add(&lane->parcel, chain_entry(&fetch->chain, KV_BLOCK, page));
    if (lane->number == count_page_parcels(fetch))
        parcel_add(&lane->parcel, chain_entry(&fetch->chain, STATE_BLOCK, fetch->n_pages - 1));
    workers_submit(fetch->reader->workers, &lane->task, run_read);
}

static struct fetch *find_asker(const struct reader *reader) {
    for (struct fetch *fetch = TAILQ_FIRST(&reader->fetches); fetch; fetch = TAILQ_NEXT(fetch, link))
        if (!fetch->has_ended && !fetch->lookup.is_pending && fetch->n_asked < count_parcels(fetch))
            return fetch;
    return NULL;
}

void reader_refill(struct reader *reader) {
    for (struct read_lane *lane = reader->lanes; lane < reader->lanes + COUNT_OF(reader->lanes); lane++) {
        struct fetch *asker = lane->fetch || lane->task.is_pending ? NULL : find_asker(reader);
        if (asker) ask_next(asker, lane);
    }
    free_ended(reader);
}

static bool is_stalled(const struct reader *reader) {
    return workers_busy_seconds(reader->workers) > reader->patience_seconds;
}

/* ---- A fetch ---- */

struct fetch *fetch_begin(struct reader *reader, const char *salt, const int64_t *tokens,
                          struct page_range range) {
    struct fetch *fetch = is_stalled(reader) ? NULL : malloc(sizeof *fetch);
    if (!fetch) return NULL;
    *fetch = (struct fetch){.range = range, .reader = reader};
    if (!chain_open(&fetch->chain, reader->store, salt, range.max_end)) {
        chain_close(&fetch->chain);
        free(fetch);
        return NULL;
    }
    memcpy(fetch->chain.tokens, tokens, (size_t)range.max_end * PAGE_TOKENS * sizeof *tokens);
    TAILQ_INSERT_TAIL(&reader->fetches, fetch, link);
    workers_submit(reader->workers, &fetch->lookup, run_lookup);
    return fetch;
}

static void release_lanes(struct fetch *fetch) {
    struct reader *reader = fetch->reader;
    for (size_t i = 0; i < COUNT_OF(reader->lanes); i++)
        if (reader->lanes[i].fetch == fetch) reader->lanes[i].fetch = NULL;
}

void fetch_end(struct fetch *fetch) {
    if (!fetch) return;
    release_lanes(fetch);
    fetch->has_ended = true;
}

/* The range shrinks each time, so this ends even if a bad entry cannot be deleted. */
static void look_before(struct fetch *fetch, const struct entry *bad) {
    fetch->reader->n_bad_entries++;
    release_lanes(fetch);
    fetch->range.max_end = bad->end / PAGE_TOKENS - 1;
    fetch->n_asked = fetch->n_taken = 0;
    workers_submit(fetch->reader->workers, &fetch->lookup, run_lookup);
}

static struct read_lane *find_arrived(const struct fetch *fetch) {
    struct reader *reader = fetch->reader;
    for (struct read_lane *lane = reader->lanes; lane < reader->lanes + COUNT_OF(reader->lanes); lane++)
        if (lane->fetch == fetch && lane->number == fetch->n_taken && !lane->task.is_pending) return lane;
    return NULL;
}

enum fetch_news fetch_take(struct fetch *fetch, const struct parcel **parcel) {
    if (!fetch->lookup.is_pending && fetch->n_taken == count_parcels(fetch))
        return fetch->n_pages ? FETCH_DONE : FETCH_MISSED;
    struct read_lane *lane = find_arrived(fetch);
    if (!lane) return is_stalled(fetch->reader) ? FETCH_MISSED : FETCH_WAITS;
    if (lane->n_sound < lane->parcel.n_entries) {
        look_before(fetch, &lane->parcel.entries[lane->n_sound]);
        return FETCH_WAITS;
    }
    lane->fetch = NULL;
    fetch->n_taken++;
    *parcel = &lane->parcel;
    return FETCH_PARCEL;
}

int fetch_n_pages(const struct fetch *fetch) { return fetch->n_pages; }
