/* The engine, on a thread of its own. Other threads hand it lists of tasks, and look at their progress
 * (task.h).
 *
 * Between two passes the device waits for this thread. So it takes no lock that many threads use for long,
 * reads no statistics that wait for the device, and makes one system call however many requests have news
 * (waker.h). */
#ifndef IDEM_SERVER_ENGINE_RUNNER_H
#define IDEM_SERVER_ENGINE_RUNNER_H

#include "server/engine/task.h"

struct runner;

/* Called on the engine's thread when the engine has failed, perhaps more than once. */
struct failure_hook {
    void (*on_failure)(void *user);
    void *user;
};

idem_status runner_open(const idem_model *model, const idem_engine_options *options, struct failure_hook hook,
                        struct runner **out, idem_error *err);
void runner_close(struct runner *runner); /* accepts NULL; all lists must have been withdrawn */
/* Waits until every list has ended, and then for idem_engine_reload. None may be submitted meanwhile. */
idem_status runner_reload(struct runner *runner, const idem_model *model, idem_error *err);
const idem_plan *runner_plan(const struct runner *runner); /* not during a reload */
idem_statistics runner_statistics(struct runner *runner);  /* as of the last step */
/* Returns IDEM_ERR_DEVICE once the engine has failed, whatever the cause. So does every list from then on. */
idem_status runner_check(struct runner *runner, idem_error *err);

/* Every list that is submitted must be withdrawn. */
void runner_submit(struct runner *runner, struct task_list *list);
/* Ends the jobs that are left, waiting for the pass in progress if there are any. */
void runner_withdraw(struct task_list *list);

#endif
