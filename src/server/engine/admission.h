/* Sharing the engine's sequences among requests, on the engine's thread.
 *
 * All jobs of a request are opened at once, so that the prefix cache sees where their prompts fork, but only
 * the admitted ones may run: the others are paused. Every request has one admitted job, which queues in the
 * engine behind those admitted before. The sequences that are left go to the requests that have the fewest,
 * and are taken back when another request arrives. So a request alone fills the engine, and holds up no
 * other. */
#ifndef IDEM_SERVER_ENGINE_ADMISSION_H
#define IDEM_SERVER_ENGINE_ADMISSION_H

#include "server/engine/task.h"

struct admission {
    struct task_lists lists; /* oldest first */
    size_t max_sequences;
    size_t n_lists, n_admitted, n_paused;
    uint64_t n_tickets;
};

void admission_init(struct admission *admission, size_t max_sequences); /* it must not move afterwards */

/* Opens the list's jobs, all paused. If one is refused, the list has failed; it is added in any case. */
void admission_add(struct admission *admission, struct task_list *list, idem_engine *engine);
/* Closes the job of an admitted task. */
void admission_end(struct admission *admission, struct task_list *list, struct task *task);
/* Closes all the jobs that the list has left, and takes it out. */
void admission_remove(struct admission *admission, struct task_list *list);

/* Before each pass: gives each list its share. Every list must have a job left. */
void admission_share(struct admission *admission);

#endif
