/* A thread that does one piece of work each time it is asked, and that may be left to itself. XGrammar cannot
 * be interrupted, so each reply has a worker of its own: the system then shares the processors fairly, and a
 * slow grammar holds up no other. */
#ifndef IDEM_GRAMMAR_WORKER_H
#define IDEM_GRAMMAR_WORKER_H

#include "base/error.h"

enum { WORKER_MAX_SECONDS = 10 }; /* of processor time for one piece, so a busy machine does not count */

struct worker;

/* The worker takes `state`, after a failure too. Others may touch that only while no work is under way. */
idem_status worker_open(void (*work)(void *state), void (*release)(void *state), void *state,
                        struct worker **out, idem_error *err);
idem_status worker_start(struct worker *worker, idem_error *err);
/* Waits until the work is done, or clock_seconds() reaches `until`. Fails if the work has taken too long. */
idem_status worker_wait(struct worker *worker, double until, bool *is_done, idem_error *err);
/* Accepts NULL, and never waits for work: that goes on at the lowest priority, and then releases the state.
 */
void worker_close(struct worker *worker);

#endif
