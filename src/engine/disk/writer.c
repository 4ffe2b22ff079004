#include "engine/disk/writer.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"

/* ---- On the worker ---- */

static bool lacks(int directory, const struct save *save, enum block_kind kind, int page) {
    const struct entry entry = chain_entry(&save->chain, kind, page);
    return directory < 0 || !folder_touch(directory, &entry, save->stamp);
}

static void run_survey(struct io_task *task) {
    struct save *save = (struct save *)task;
    struct chain *chain = &save->chain;
    if (!chain_hash(chain)) {
        error_set(&save->failure, IDEM_ERR_MEMORY, "out of host memory for the cache on disk");
        return;
    }
    clock_gettime(CLOCK_REALTIME, &save->stamp);
    int directory = folder_enter(chain->store->folder);
    for (int page = 0; page < chain->n_pages; page++)
        save->lacks_page[page] = lacks(directory, save, KV_BLOCK, page);
    save->lacks_state =
        store_has_states(chain->store) && lacks(directory, save, STATE_BLOCK, chain->n_pages - 1);
    if (directory >= 0) close(directory);
}

static void run_write(struct io_task *task) {
    struct save *save = (struct save *)task;
    folder_write(save->chain.store->folder, save->parcel.entries, save->parcel.n_entries, save->stamp,
                 &save->failure);
}

/* ---- The queue ---- */

void writer_add(struct writer *writer, struct node *node) {
    if (writer->n_saves == MAX_SAVES) return;
    node->n_holds++;
    node->saved_seconds = clock_seconds();
    writer->queue[(writer->first + writer->n_saves) % MAX_SAVES] = node;
    writer->n_saves++;
}

static void end_save(struct writer *writer, bool is_saved) {
    struct save *save = &writer->save;
    chain_close(&save->chain);
    free(save->nodes);
    free(save->lacks_page);
    *save = (struct save){.parcel.bytes = save->parcel.bytes};
    struct node *node = writer->queue[writer->first];
    writer->first = (writer->first + 1) % MAX_SAVES;
    writer->n_saves--;
    if (!is_saved) node->saved_seconds = 0;
    node->n_holds--;
    tree_prune(&writer->space->tree, node);
}

static void drop_saves(struct writer *writer) {
    while (writer->n_saves) end_save(writer, false);
}

idem_status writer_open(struct writer *writer, const struct store *store, struct space *space,
                        idem_error *err) {
    *writer = (struct writer){.store = store, .space = space};
    TRY(parcel_open(&writer->save.parcel, store, err));
    return workers_open(1, &writer->workers, err);
}

void writer_close(struct writer *writer) {
    workers_close(writer->workers);
    drop_saves(writer);
    parcel_close(&writer->save.parcel, writer->store);
}

/* ---- The first save ---- */

/* The nodes above a held one stay, and go on standing for their positions. */
static void begin_save(struct writer *writer) {
    struct save *save = &writer->save;
    struct node *last = writer->queue[writer->first], *root = last;
    while (root->parent) root = root->parent;
    int n_pages = last->end / PAGE_TOKENS;
    save->nodes = malloc((size_t)n_pages * sizeof(struct node *));
    save->lacks_page = malloc((size_t)n_pages * sizeof *save->lacks_page);
    if (!chain_open(&save->chain, writer->store, root->salt, n_pages) || !save->nodes || !save->lacks_page) {
        end_save(writer, false);
        return;
    }
    bool is_saturated = false; /* an entry has no flags for that */
    for (struct node *node = last; node != root; node = node->parent) {
        memcpy(save->chain.tokens + node->start, node->tokens,
               (size_t)(node->end - node->start) * sizeof *node->tokens);
        if (node->end % PAGE_TOKENS) continue;
        save->nodes[node->start / PAGE_TOKENS] = node;
        is_saturated |= node->saturated != 0;
    }
    if (is_saturated)
        end_save(writer, false);
    else
        workers_submit(writer->workers, &save->task, run_survey);
}

static bool has_sources(const struct save *save) {
    int n_pages = save->chain.n_pages;
    for (int page = save->next_page; page < n_pages; page++)
        if (save->lacks_page[page] && !save->nodes[page]->blocks[KV_BLOCK]) return false;
    return !save->lacks_state || save->nodes[n_pages - 1]->blocks[STATE_BLOCK];
}

static void pack(struct writer *writer, enum block_kind kind, int page) {
    struct save *save = &writer->save;
    uint8_t *bytes = parcel_add(&save->parcel, chain_entry(&save->chain, kind, page));
    block_pool_download(&writer->space->pools[kind], save->nodes[page]->blocks[kind], bytes);
}

/* Returns false if the device has failed, which the next pass reports. */
static bool fill_parcel(struct writer *writer) {
    struct save *save = &writer->save;
    if (save->lacks_state) {
        pack(writer, STATE_BLOCK, save->chain.n_pages - 1);
        save->lacks_state = false;
        return block_pool_wait(&writer->space->pools[STATE_BLOCK]);
    }
    for (; save->next_page < save->chain.n_pages && save->parcel.n_entries < writer->store->parcel_pages;
         save->next_page++)
        if (save->lacks_page[save->next_page]) pack(writer, KV_BLOCK, save->next_page);
    return !save->parcel.n_entries || block_pool_wait(&writer->space->pools[KV_BLOCK]);
}

static void continue_save(struct writer *writer) {
    struct save *save = &writer->save;
    if (save->failure.status != IDEM_OK) {
        writer->failure = save->failure;
        drop_saves(writer);
        return;
    }
    for (int i = 0; i < save->parcel.n_entries; i++)
        writer->n_written_bytes += entry_file_bytes(save->parcel.entries[i].n_bytes);
    save->parcel.n_entries = 0;
    if (!has_sources(save) || !fill_parcel(writer))
        end_save(writer, false);
    else if (save->parcel.n_entries)
        workers_submit(writer->workers, &save->task, run_write);
    else
        end_save(writer, true);
}

void writer_step(struct writer *writer) {
    struct save *save = &writer->save;
    if (!writer->n_saves || save->task.is_pending) return;
    if (save->nodes) continue_save(writer);
    if (writer->n_saves && !save->nodes) begin_save(writer);
}
