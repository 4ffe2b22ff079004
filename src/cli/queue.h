/* Running the lines of an input together, and answering them in order. Many are in flight, so that the engine
 * packs them. One that is done keeps only its answer, so a slow line does not hold up the work behind it. */
#ifndef IDEM_CLI_QUEUE_H
#define IDEM_CLI_QUEUE_H

#include <sys/queue.h>

#include "cli/settings.h"

struct entry {
    size_t number;        /* as in struct record */
    struct buffer answer; /* what has been written of it */
    idem_error error;     /* why the line failed */
    void *state;          /* the command's own, zeroed at first */
    /* Until it is finished. */
    struct settings settings;
    struct ruled_job ruled; /* has no job if the line needs none, or failed */
    /* The queue's. */
    bool is_finished;
    STAILQ_ENTRY(entry) link;
};

/* A failure of these ends the run. */
struct queue_handlers {
    /* Takes the next line into a zeroed entry, and opens its job. The number stays 0 after the last line, or
     * if none has arrived and `wait` is false. */
    idem_status (*start)(void *user, bool wait, struct entry *entry, idem_error *err);
    /* Writes the answer, as soon as the job is done. `result` is NULL if there is no job, or it failed. */
    idem_status (*finish)(void *user, struct entry *entry, const idem_result *result, idem_error *err);
    /* Gives the answer out, in the order of the input. */
    idem_status (*deliver)(void *user, struct entry *entry, idem_error *err);
    /* Optional. */
    void (*on_step)(void *user);
    size_t state_bytes;              /* of each entry */
    void (*free_state)(void *state); /* what it points to, once the entry is finished */
};

idem_status queue_run(idem_engine *engine, const struct queue_handlers *handlers, void *user,
                      idem_error *err);

/* Opens the object of the answer. `id` is JSON, or NULL. */
void entry_begin(struct entry *entry, size_t number, const char *id);
/* Adds its error and the number of its line to the answer. */
void entry_put_error(struct entry *entry);

#endif
