#include "cli/queue.h"

#include <stdlib.h>

#include "base/json/writer.h"

enum {
    IN_FLIGHT_PER_SEQUENCE = 4, /* enough that the scheduler finds shared prefixes, and passes stay full */
    MAX_HELD_BYTES = 256 << 20  /* of answers that wait for an earlier one */
};

struct queue {
    const struct queue_handlers *handlers;
    void *user;
    STAILQ_HEAD(, entry) entries; /* not yet delivered, oldest first */
    struct entry **in_flight;     /* those that are not finished */
    size_t n_in_flight, max_in_flight, held_bytes;
};

void entry_begin(struct entry *entry, size_t number, const char *id) {
    entry->number = number;
    json_begin(&entry->answer, NULL, '{');
    if (id) json_put_json(&entry->answer, "id", id);
}

void entry_put_error(struct entry *entry) {
    json_put_text(&entry->answer, "error", entry->error.message);
    json_put_int(&entry->answer, "line", (int64_t)entry->number);
}

static void close_job(const struct queue *queue, struct entry *entry) {
    ruled_job_close(&entry->ruled);
    settings_free(&entry->settings);
    if (queue->handlers->free_state) queue->handlers->free_state(entry->state);
}

static void entry_free(const struct queue *queue, struct entry *entry) {
    if (!entry->is_finished) close_job(queue, entry);
    buffer_free(&entry->answer);
    free(entry);
}

/* Waits for input only when no answer is owed, since whoever writes it may be waiting for one. */
static idem_status start_lines(struct queue *queue, idem_error *err) {
    while (queue->n_in_flight < queue->max_in_flight && queue->held_bytes < MAX_HELD_BYTES) {
        struct entry *entry = calloc(1, sizeof *entry + queue->handlers->state_bytes);
        if (!entry) return FAIL_NO_MEMORY(err, "the queue of lines");
        entry->state = entry + 1;
        idem_status status = queue->handlers->start(queue->user, STAILQ_EMPTY(&queue->entries), entry, err);
        if (status != IDEM_OK || !entry->number) {
            entry_free(queue, entry);
            return status;
        }
        STAILQ_INSERT_TAIL(&queue->entries, entry, link);
        queue->in_flight[queue->n_in_flight++] = entry;
    }
    return IDEM_OK;
}

static size_t held_bytes(const struct entry *entry) { return sizeof *entry + entry->answer.capacity; }

static idem_status finish_if_done(struct queue *queue, struct entry *entry, idem_error *err) {
    const idem_result *result = entry->ruled.job ? idem_job_result(entry->ruled.job) : NULL;
    if (result && !result->finish) return IDEM_OK;
    if (result && result->finish == IDEM_FINISH_ERROR) {
        entry->error = result->error;
        result = NULL;
    }
    TRY(queue->handlers->finish(queue->user, entry, result, err));
    close_job(queue, entry);
    entry->is_finished = true;
    queue->held_bytes += held_bytes(entry);
    return IDEM_OK;
}

static idem_status finish_lines(struct queue *queue, idem_error *err) {
    size_t n_left = 0;
    for (size_t i = 0; i < queue->n_in_flight; i++) {
        TRY(finish_if_done(queue, queue->in_flight[i], err));
        if (!queue->in_flight[i]->is_finished) queue->in_flight[n_left++] = queue->in_flight[i];
    }
    queue->n_in_flight = n_left;
    return IDEM_OK;
}

static struct entry *take_oldest(struct queue *queue) {
    struct entry *entry = STAILQ_FIRST(&queue->entries);
    STAILQ_REMOVE_HEAD(&queue->entries, link);
    return entry;
}

static idem_status deliver_lines(struct queue *queue, idem_error *err) {
    while (!STAILQ_EMPTY(&queue->entries) && STAILQ_FIRST(&queue->entries)->is_finished) {
        struct entry *entry = take_oldest(queue);
        queue->held_bytes -= held_bytes(entry);
        idem_status status = queue->handlers->deliver(queue->user, entry, err);
        entry_free(queue, entry);
        TRY(status);
    }
    return IDEM_OK;
}

static idem_status run_all(struct queue *queue, idem_engine *engine, idem_error *err) {
    for (;;) {
        TRY(start_lines(queue, err));
        if (STAILQ_EMPTY(&queue->entries)) return IDEM_OK;
        TRY(idem_engine_step(engine, err));
        TRY(finish_lines(queue, err));
        TRY(deliver_lines(queue, err));
        if (queue->handlers->on_step) queue->handlers->on_step(queue->user);
    }
}

idem_status queue_run(idem_engine *engine, const struct queue_handlers *handlers, void *user,
                      idem_error *err) {
    size_t max_in_flight = IN_FLIGHT_PER_SEQUENCE * (size_t)idem_engine_describe(engine)->max_sequences;
    struct queue queue = {.handlers = handlers,
                          .user = user,
                          .in_flight = malloc(max_in_flight * sizeof(struct entry *)),
                          .max_in_flight = max_in_flight};
    if (!queue.in_flight) return FAIL_NO_MEMORY(err, "the queue of lines");
    STAILQ_INIT(&queue.entries);
    idem_status status = run_all(&queue, engine, err);
    while (!STAILQ_EMPTY(&queue.entries)) entry_free(&queue, take_oldest(&queue));
    free(queue.in_flight);
    return status;
}
