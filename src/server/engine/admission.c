#include "server/engine/admission.h"

/* After one pass, a job may be queued only because the prefix that it waited for has just been read. */
enum { STALLED_PASSES = 2 };

void admission_init(struct admission *admission, size_t max_sequences) {
    *admission = (struct admission){.max_sequences = max_sequences};
    TAILQ_INIT(&admission->lists);
}

/* ---- Moving tasks between a list's queues ---- */

static void admit_first_paused(struct admission *admission, struct task_list *list) {
    struct task *task = TAILQ_FIRST(&list->paused);
    TAILQ_REMOVE(&list->paused, task, link);
    admission->n_paused--;
    idem_job_resume(task->job);
    task->ticket = ++admission->n_tickets;
    TAILQ_INSERT_TAIL(&list->admitted, task, link);
    list->n_admitted++;
    admission->n_admitted++;
}

static void leave_admitted(struct admission *admission, struct task_list *list, struct task *task) {
    TAILQ_REMOVE(&list->admitted, task, link);
    list->n_admitted--;
    admission->n_admitted--;
}

/* It is the next to be admitted, while its work is still in the cache. */
static void pause_task(struct admission *admission, struct task_list *list, struct task *task) {
    leave_admitted(admission, list, task);
    idem_job_pause(task->job);
    TAILQ_INSERT_HEAD(&list->paused, task, link);
    admission->n_paused++;
}

static void close_job(struct task_list *list, struct task *task) {
    idem_job_close(task->job);
    task->job = NULL;
    account_release(list->sequences, 1);
}

/* ---- Lists ---- */

void admission_add(struct admission *admission, struct task_list *list, idem_engine *engine) {
    TAILQ_INIT(&list->admitted);
    TAILQ_INIT(&list->paused);
    TAILQ_INSERT_TAIL(&admission->lists, list, link);
    admission->n_lists++;
    for (struct task *task = list->tasks; task < list->tasks + list->n_tasks; task++) {
        idem_error error;
        if (idem_job_open(engine, &task->request, &task->job, &error) != IDEM_OK) {
            task_list_fail(list, &error);
            return;
        }
        idem_job_pause(task->job);
        TAILQ_INSERT_TAIL(&list->paused, task, link);
        admission->n_paused++;
    }
}

void admission_end(struct admission *admission, struct task_list *list, struct task *task) {
    leave_admitted(admission, list, task);
    close_job(list, task);
}

void admission_remove(struct admission *admission, struct task_list *list) {
    while (list->n_admitted) admission_end(admission, list, TAILQ_FIRST(&list->admitted));
    for (struct task *task = TAILQ_FIRST(&list->paused); task; task = TAILQ_NEXT(task, link)) {
        close_job(list, task);
        admission->n_paused--;
    }
    TAILQ_REMOVE(&admission->lists, list, link);
    admission->n_lists--;
}

/* ---- Sharing ---- */

/* Of the lists that have a paused job, the oldest with the fewest admitted ones; NULL if there is none. */
static struct task_list *find_poorest(const struct admission *admission) {
    struct task_list *poorest = NULL;
    if (admission->n_paused == 0) return NULL;
    for (struct task_list *list = TAILQ_FIRST(&admission->lists); list; list = TAILQ_NEXT(list, link))
        if (!TAILQ_EMPTY(&list->paused) && (!poorest || list->n_admitted < poorest->n_admitted))
            poorest = list;
    return poorest;
}

/* The youngest of the lists with the most admitted jobs. There must be a list. */
static struct task_list *find_richest(const struct admission *admission) {
    struct task_list *richest = TAILQ_FIRST(&admission->lists);
    for (struct task_list *list = richest; list; list = TAILQ_NEXT(list, link))
        if (list->n_admitted >= richest->n_admitted) richest = list;
    return richest;
}

static void pause_youngest(struct admission *admission, struct task_list *list) {
    pause_task(admission, list, TAILQ_LAST(&list->admitted, task_queue));
}

static void share_sequences(struct admission *admission) {
    if (admission->n_paused == 0) return;
    for (struct task_list *list = TAILQ_FIRST(&admission->lists); list; list = TAILQ_NEXT(list, link))
        if (list->n_admitted == 0) admit_first_paused(admission, list);
    while (admission->n_admitted > MAX(admission->max_sequences, admission->n_lists))
        pause_youngest(admission, find_richest(admission));
    for (struct task_list *poorest; (poorest = find_poorest(admission));) {
        if (admission->n_admitted >= admission->max_sequences) {
            struct task_list *richest = find_richest(admission);
            if (richest->n_admitted < poorest->n_admitted + 2) return; /* a swap would gain nothing */
            pause_youngest(admission, richest);
        }
        admit_first_paused(admission, poorest);
    }
}

/* Pauses the later half of the jobs that were admitted before `ticket`, but never the list's first. They are
 * admitted again before the next pass. Halving frees enough pages in a few passes, and stops few jobs
 * needlessly. */
static void give_way(struct admission *admission, struct task_list *list, uint64_t ticket) {
    struct task *last = NULL;
    size_t n_ahead = 0;
    for (struct task *task = TAILQ_FIRST(&list->admitted); task && task->ticket < ticket;
         task = TAILQ_NEXT(task, link)) {
        last = task;
        n_ahead++;
    }
    for (size_t i = 0; i < n_ahead / 2; i++) {
        struct task *before = TAILQ_PREV(last, task_queue, link);
        pause_task(admission, list, last);
        last = before;
    }
}

/* The engine gives out KV pages in the order of admission. When they run out, a request with none may be
 * queued behind the many jobs of another, which then go to the back of that queue. */
static void share_pages(struct admission *admission) {
    uint64_t ticket = 0; /* the latest of a stalled list's first job */
    for (struct task_list *list = TAILQ_FIRST(&admission->lists); list; list = TAILQ_NEXT(list, link)) {
        const struct task *first = TAILQ_FIRST(&list->admitted);
        list->n_stalled_passes = first && idem_job_is_queued(first->job) ? list->n_stalled_passes + 1 : 0;
        if (first && list->n_stalled_passes >= STALLED_PASSES) ticket = MAX(ticket, first->ticket);
    }
    if (ticket == 0) return;
    for (struct task_list *list = TAILQ_FIRST(&admission->lists); list; list = TAILQ_NEXT(list, link))
        give_way(admission, list, ticket);
}

void admission_share(struct admission *admission) {
    share_pages(admission);
    share_sequences(admission);
}
