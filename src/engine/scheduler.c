#include "engine/scheduler.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cache/residency.h"

enum { OLDEST_PROMPT_SHARE = 4 }; /* of a pass */

idem_status scheduler_open(struct scheduler *scheduler, struct cache *cache,
                           const struct forward_limits *limits, idem_error *err) {
    *scheduler = (struct scheduler){
        .cache = cache, .max_rows = limits->max_rows, .max_running = limits->max_sequences};
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->running);
    scheduler->tokens = malloc((size_t)limits->max_rows * sizeof *scheduler->tokens);
    scheduler->spans = malloc((size_t)limits->max_sequences * sizeof *scheduler->spans);
    scheduler->pass.jobs = malloc((size_t)limits->max_sequences * sizeof(idem_job *));
    scheduler->pass.sequences = malloc((size_t)limits->max_sequences * sizeof(const int32_t *));
    if (!scheduler->tokens || !scheduler->spans || !scheduler->pass.jobs || !scheduler->pass.sequences)
        return FAIL_NO_MEMORY(err, "the scheduler");
    return IDEM_OK;
}

void scheduler_close(struct scheduler *scheduler) {
    free(scheduler->pass.sequences);
    free(scheduler->pass.jobs);
    free(scheduler->spans);
    free(scheduler->tokens);
}

/* ---- The queues ---- */

idem_status scheduler_add(struct scheduler *scheduler, idem_job *job, const char *salt, idem_error *err) {
    job->serial = ++scheduler->n_jobs;
    TRY(cache_add(scheduler->cache, job, salt, err));
    TAILQ_INSERT_TAIL(&scheduler->waiting, job, link);
    scheduler->statistics.n_waiting++;
    return IDEM_OK;
}

/* Its place is nearly always at one of the ends. */
static void insert_by_age(struct job_queue *queue, idem_job *job) {
    idem_job *last = TAILQ_LAST(queue, job_queue);
    if (!last || last->serial < job->serial) {
        TAILQ_INSERT_TAIL(queue, job, link);
        return;
    }
    idem_job *younger = TAILQ_FIRST(queue);
    while (younger->serial < job->serial) younger = TAILQ_NEXT(younger, link);
    TAILQ_INSERT_BEFORE(younger, job, link);
}

static void leave_queue(struct scheduler *scheduler, idem_job *job) {
    struct job_queue *queue = job->running ? &scheduler->running : &scheduler->waiting;
    TAILQ_REMOVE(queue, job, link);
    --*(job->running ? &scheduler->statistics.n_running : &scheduler->statistics.n_waiting);
}

static void change_queue(struct scheduler *scheduler, idem_job *job) {
    leave_queue(scheduler, job);
    job->running = !job->running;
    insert_by_age(job->running ? &scheduler->running : &scheduler->waiting, job);
    ++*(job->running ? &scheduler->statistics.n_running : &scheduler->statistics.n_waiting);
}

void scheduler_remove(struct scheduler *scheduler, idem_job *job) {
    if (job->running) cache_stop(scheduler->cache, job);
    cache_remove(scheduler->cache, job);
    leave_queue(scheduler, job);
}

idem_job *scheduler_any(const struct scheduler *scheduler) {
    return TAILQ_FIRST(TAILQ_EMPTY(&scheduler->running) ? &scheduler->waiting : &scheduler->running);
}

/* ---- Starting jobs ---- */

static int n_unread(const idem_job *job) { return (int)job->result.n_tokens - job->position; }

/* The pages that are left once the running jobs have read the tokens that they have. */
static int spare_pages(const struct scheduler *scheduler) {
    int n_spare = space_room(&scheduler->cache->space, KV_BLOCK);
    for (const idem_job *job = TAILQ_FIRST(&scheduler->running); job; job = TAILQ_NEXT(job, link))
        n_spare -= CEIL_DIV((int)job->result.n_tokens, PAGE_TOKENS) - job->n_pages;
    return n_spare;
}

static void start(struct scheduler *scheduler, idem_job *job, struct offer offer) {
    cache_start(scheduler->cache, job, offer);
    change_queue(scheduler, job);
    idem_result *result = &job->result;
    if ((size_t)job->position <= result->n_read) return;
    result->n_cached += (size_t)job->position - result->n_read;
    scheduler->statistics.n_reused += (size_t)job->position - result->n_read;
    result->n_read = (size_t)job->position;
}

/* Others may overtake a job that does not fit, but only while an older one runs: otherwise small jobs could
 * keep a large one out for ever. A look walks the job's whole path, so those behind get another only when
 * what they needed at the last one is there. */
static void start_jobs(struct scheduler *scheduler) {
    int n_spare = spare_pages(scheduler);
    bool overtaking = false;
    for (idem_job *job = TAILQ_FIRST(&scheduler->waiting), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (cache_waits(job) || (overtaking && job->n_pages_needed > n_spare)) continue;
        struct offer offer = cache_look(scheduler->cache, job);
        if (cache_waits(job)) continue;
        if (scheduler->statistics.n_running == scheduler->max_running) return;
        job->n_pages_needed = offer.n_pages;
        if (offer.n_pages <= n_spare) {
            start(scheduler, job, offer);
            n_spare -= offer.n_pages;
        } else if (TAILQ_FIRST(&scheduler->running)->serial < job->serial) {
            overtaking = true;
        } else {
            return;
        }
    }
}

/* ---- Packing a pass ---- */

static int compare_unread(const void *a, const void *b) {
    const idem_job *x = *(idem_job *const *)a, *y = *(idem_job *const *)b;
    if (n_unread(x) != n_unread(y)) return n_unread(x) - n_unread(y);
    return x->serial < y->serial ? -1 : 1;
}

static int rows_within(const struct scheduler *scheduler, idem_job *job, int max_rows) {
    if (max_rows <= 0) return 0;
    return cache_cut(scheduler->cache, job, job->position + MIN(n_unread(job), max_rows)) - job->position;
}

static void share_rows(struct scheduler *scheduler) {
    idem_job **jobs = scheduler->pass.jobs, *oldest_prompt = NULL;
    size_t n_jobs = 0;
    for (idem_job *job = TAILQ_FIRST(&scheduler->running); job; job = TAILQ_NEXT(job, link)) {
        jobs[n_jobs++] = job;
        if (!oldest_prompt && n_unread(job) > 1) oldest_prompt = job;
    }
    qsort(jobs, n_jobs, sizeof(idem_job *), compare_unread);
    int n_left = scheduler->max_rows;
    int n_kept =
        oldest_prompt ? rows_within(scheduler, oldest_prompt, CEIL_DIV(n_left, OLDEST_PROMPT_SHARE)) : 0;
    for (size_t i = 0; i < n_jobs; i++) {
        if (n_kept && jobs[i] == oldest_prompt) n_kept = 0;
        jobs[i]->n_rows = rows_within(scheduler, jobs[i], n_unread(jobs[i]) > 1 ? n_left - n_kept : n_left);
        n_left -= jobs[i]->n_rows;
    }
}

/* Finds pages for the job's rows, if need be those of younger jobs, and cuts the rows to what it got. */
static void find_pages(struct scheduler *scheduler, idem_job *job) {
    while (job->n_pages * PAGE_TOKENS < job->position + job->n_rows) {
        idem_job *youngest = TAILQ_LAST(&scheduler->running, job_queue);
        if (space_room(&scheduler->cache->space, KV_BLOCK) > 0) {
            cache_grow(scheduler->cache, job);
        } else if (youngest == job) {
            job->n_rows = job->n_pages * PAGE_TOKENS - job->position;
        } else {
            cache_stop(scheduler->cache, youngest);
            change_queue(scheduler, youngest);
            scheduler->statistics.n_preemptions++;
        }
    }
}

static void add_span(struct scheduler *scheduler, idem_job *job) {
    struct batch *batch = &scheduler->pass.batch;
    memcpy(scheduler->tokens + batch->n_rows, job->ids + job->position,
           (size_t)job->n_rows * sizeof *job->ids);
    scheduler->pass.jobs[batch->n_spans] = job;
    scheduler->pass.sequences[batch->n_spans] = job->ids;
    scheduler->spans[batch->n_spans++] = (struct span){.first_row = batch->n_rows,
                                                       .n_rows = job->n_rows,
                                                       .position = job->position,
                                                       .slot = job->slot,
                                                       .pages = job->pages};
    batch->n_rows += job->n_rows;
}

/* If the only job that got rows found no page for them, the oldest runs instead. It can always have one. */
const struct pass *scheduler_pack(struct scheduler *scheduler) {
    start_jobs(scheduler);
    share_rows(scheduler);
    scheduler->pass.batch = (struct batch){.tokens = scheduler->tokens, .spans = scheduler->spans};
    for (idem_job *job = TAILQ_FIRST(&scheduler->running); job; job = TAILQ_NEXT(job, link)) {
        find_pages(scheduler, job);
        if (job->n_rows) add_span(scheduler, job);
    }
    if (scheduler->pass.batch.n_rows == 0) {
        idem_job *oldest = TAILQ_FIRST(&scheduler->running);
        assert(oldest);
        oldest->n_rows = rows_within(scheduler, oldest, scheduler->max_rows);
        find_pages(scheduler, oldest);
        add_span(scheduler, oldest);
    }
    kv_make_resident(&scheduler->cache->space.pools[KV_BLOCK], scheduler->pass.jobs,
                     scheduler->pass.batch.n_spans);
    return &scheduler->pass;
}

void scheduler_advance(struct scheduler *scheduler) {
    const struct pass *pass = &scheduler->pass;
    scheduler->statistics.n_passes++;
    scheduler->statistics.n_read += (uint64_t)pass->batch.n_rows;
    for (int i = 0; i < pass->batch.n_spans; i++) {
        idem_job *job = pass->jobs[i];
        idem_result *result = &job->result;
        job->position += job->n_rows;
        result->n_read = MAX(result->n_read, (size_t)job->position);
        if (!result->finish && result->n_read == job->max_length) result->finish = IDEM_FINISH_LENGTH;
        if (result->finish)
            scheduler_remove(scheduler, job);
        else
            cache_keep(scheduler->cache, job);
    }
}
