#include "engine/scheduler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cache/disk_cache.h"
#include "engine/cache/residency.h"
#include "engine/images/placing.h"

enum {
    OLDEST_PROMPT_SHARE = 4, /* of a pass */
    /* Many replies mean many new prompts, which must keep up: each reply allows this much more work. */
    WORK_A_REPLY = 4
};

idem_status scheduler_open(struct scheduler *scheduler, struct cache *cache,
                           const struct engine_limits *limits, idem_error *err) {
    size_t n_jobs = (size_t)limits->forward.max_sequences;
    *scheduler = (struct scheduler){.cache = cache,
                                    .max_rows = limits->forward.max_rows,
                                    .max_running = limits->forward.max_sequences,
                                    .pacing = limits->pacing,
                                    .drafts.rules = limits->drafts,
                                    .pass = scheduler->passes};
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->running);
    scheduler->tokens = malloc((size_t)scheduler->max_rows * sizeof *scheduler->tokens);
    bool is_taken = scheduler->tokens != NULL;
    for (size_t i = 0; i < COUNT_OF(scheduler->passes); i++) {
        struct pass *pass = &scheduler->passes[i];
        pass->spans = malloc(n_jobs * sizeof *pass->spans);
        pass->jobs = malloc(n_jobs * sizeof(idem_job *));
        pass->parked = malloc(n_jobs * sizeof(idem_job *));
        pass->sequences = malloc(n_jobs * sizeof(const int32_t *));
        is_taken &= pass->spans && pass->jobs && pass->parked && pass->sequences;
    }
    return is_taken ? IDEM_OK : FAIL_NO_MEMORY(err, "the scheduler");
}

void scheduler_close(struct scheduler *scheduler) {
    for (size_t i = 0; i < COUNT_OF(scheduler->passes); i++) {
        struct pass *pass = &scheduler->passes[i];
        free(pass->sequences);
        free(pass->parked);
        free(pass->jobs);
        free(pass->spans);
    }
    free(scheduler->tokens);
}

/* ---- The queues ---- */

static void enqueue(struct scheduler *scheduler, idem_job *job) {
    job->serial = ++scheduler->n_jobs;
    TAILQ_INSERT_TAIL(&scheduler->waiting, job, link);
    scheduler->statistics.n_waiting++;
    scheduler->has_changed = true;
}

idem_status scheduler_add(struct scheduler *scheduler, idem_job *job, const char *salt, idem_error *err) {
    TRY(cache_add(scheduler->cache, job, salt, err));
    enqueue(scheduler, job);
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

static void preempt(struct scheduler *scheduler, idem_job *job) {
    cache_stop(scheduler->cache, job);
    change_queue(scheduler, job);
    job->is_parked = false; /* it will read its last row again */
    job->drafts.rereads = false;
    scheduler->statistics.n_preemptions++;
}

void scheduler_resume(struct scheduler *scheduler, idem_job *job) {
    job->is_paused = false;
    if (job->running) return;
    scheduler->n_paused--;
    enqueue(scheduler, job);
}

/* If it was resumed while it was still in its last pass, it goes straight to the back of the queue. */
static void set_aside(struct scheduler *scheduler, idem_job *job) {
    if (job->running) preempt(scheduler, job);
    job->yields = false;
    leave_queue(scheduler, job);
    scheduler->n_paused++;
    scheduler->has_changed = true;
    if (!job->is_paused) scheduler_resume(scheduler, job);
}

void scheduler_pause(struct scheduler *scheduler, idem_job *job, bool is_in_pass) {
    job->is_paused = true;
    job->yields = is_in_pass;
    if (!is_in_pass) set_aside(scheduler, job);
}

void scheduler_remove(struct scheduler *scheduler, idem_job *job) {
    if (job->is_paused) scheduler_resume(scheduler, job);
    if (job->running) cache_stop(scheduler->cache, job);
    cache_remove(scheduler->cache, job);
    leave_queue(scheduler, job);
    scheduler->n_lingering -= job->lingers;
    job->lingers = job->running = false;
    scheduler->has_changed = true;
}

void scheduler_linger(struct scheduler *scheduler, idem_job *job) {
    scheduler->n_lingering += !job->lingers;
    job->lingers = true;
}

idem_job *scheduler_any(const struct scheduler *scheduler) {
    return TAILQ_FIRST(TAILQ_EMPTY(&scheduler->running) ? &scheduler->waiting : &scheduler->running);
}

/* ---- Starting jobs ---- */

/* The pages that are left once the running jobs have read the tokens that they have. */
static int spare_pages(const struct scheduler *scheduler) {
    int n_spare = space_room(&scheduler->cache->space, KV_BLOCK);
    for (const idem_job *job = TAILQ_FIRST(&scheduler->running); job; job = TAILQ_NEXT(job, link))
        n_spare -= MAX(CEIL_DIV((int)job->result.n_tokens, PAGE_TOKENS) - job->n_pages, 0);
    return n_spare;
}

static void count_reused(struct scheduler *scheduler, idem_job *job) {
    idem_result *result = &job->result;
    if ((size_t)job->position <= result->n_read) return;
    result->n_cached += (size_t)job->position - result->n_read;
    scheduler->statistics.n_reused += (size_t)job->position - result->n_read;
    result->n_read = (size_t)job->position;
}

static void start(struct scheduler *scheduler, idem_job *job, struct offer offer) {
    cache_start(scheduler->cache, job, offer);
    change_queue(scheduler, job);
    count_reused(scheduler, job);
}

static void fetch_from_disk(struct scheduler *scheduler) {
    for (idem_job *job = TAILQ_FIRST(&scheduler->running); job; job = TAILQ_NEXT(job, link)) {
        if (!job->place.fetch) continue;
        disk_cache_fetch(scheduler->cache, job);
        count_reused(scheduler, job);
    }
    reader_refill(&scheduler->cache->disk->reader);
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

void scheduler_admit(struct scheduler *scheduler) {
    if (scheduler->cache->disk) fetch_from_disk(scheduler);
    start_jobs(scheduler);
    scheduler->has_changed = false;
}

/* ---- Packing a pass ---- */

static int compare_unread(const void *a, const void *b) {
    const idem_job *x = *(idem_job *const *)a, *y = *(idem_job *const *)b;
    if (job_unread(x) != job_unread(y)) return job_unread(x) - job_unread(y);
    return x->serial < y->serial ? -1 : 1;
}

static int rows_within(const struct scheduler *scheduler, idem_job *job, int max_rows) {
    if (max_rows <= 0 || job->is_parked || job->place.fetch) return 0;
    int end = images_cut(job, job->position + MIN(job_unread(job), max_rows));
    return end > job->position ? cache_cut(scheduler->cache, job, end) - job->position : 0;
}

/* What is left of a pass. Work is counted in rows at the start of a prompt. */
struct room {
    int n_rows;
    double work;
};

static double row_work(const struct scheduler *scheduler, const idem_job *job) {
    return 1 + job->position * scheduler->pacing.work_a_key;
}

/* Gives a prompt as many rows as there is room for, and at least min_rows whatever their work. Returns the
 * room that they take. */
static struct room fit_prompt(const struct scheduler *scheduler, idem_job *job, struct room room,
                              int min_rows) {
    double work = row_work(scheduler, job), n_paced = MAX(room.work / work, min_rows);
    job->n_rows = rows_within(scheduler, job, (int)MIN(n_paced, room.n_rows));
    return (struct room){job->n_rows, job->n_rows * work};
}

static bool reads_prompt(const idem_job *job) { return job_unread(job) > 1 && !job->drafts.rereads; }

static void share_rows(struct scheduler *scheduler) {
    idem_job **jobs = scheduler->pass->jobs, *oldest_prompt = NULL;
    int n_jobs = 0, n_replies = 0;
    for (idem_job *job = TAILQ_FIRST(&scheduler->running); job; job = TAILQ_NEXT(job, link)) {
        jobs[n_jobs++] = job;
        n_replies += !reads_prompt(job) && job->max_length > job->result.n_prompt;
        if (!oldest_prompt && reads_prompt(job) && !job->place.fetch) oldest_prompt = job;
    }
    qsort(jobs, (size_t)n_jobs, sizeof(idem_job *), compare_unread);
    struct room left = {scheduler->max_rows, INFINITY}, kept = {0};
    if (n_replies && scheduler->pacing.work) left.work = scheduler->pacing.work + WORK_A_REPLY * n_replies;
    struct room share = {CEIL_DIV(left.n_rows, OLDEST_PROMPT_SHARE), left.work / OLDEST_PROMPT_SHARE};
    if (oldest_prompt) kept = fit_prompt(scheduler, oldest_prompt, share, 1);
    for (int i = 0; i < n_jobs; i++) {
        idem_job *job = jobs[i];
        if (reads_prompt(job)) {
            if (job == oldest_prompt) kept = (struct room){0};
            struct room room = {left.n_rows - kept.n_rows, left.work - kept.work};
            left.work -= fit_prompt(scheduler, job, room, job == oldest_prompt).work;
        } else {
            job->n_rows = rows_within(scheduler, job, left.n_rows);
        }
        left.n_rows -= job->n_rows;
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
            preempt(scheduler, youngest);
        }
    }
}

/* Cuts a job's drafts to what its memory allows, and returns how many are left. */
static int fit_drafts(struct scheduler *scheduler, idem_job *job, int count) {
    struct cache *cache = scheduler->cache;
    int start = (int)job->result.n_tokens, end = cache_cut(cache, job, start + count);
    if (end > job->n_pages * PAGE_TOKENS && space_room(&cache->space, KV_BLOCK) > 0) cache_grow(cache, job);
    end = MIN(end, job->n_pages * PAGE_TOKENS);
    if (end > start) end = cache_guard(cache, job, end);
    return MAX(end - start, 0);
}

static void add_drafts(struct scheduler *scheduler, idem_job *const *jobs, int n_jobs) {
    const struct draft_rules *rules = &scheduler->drafts.rules;
    struct depths depths = policy_depths(&scheduler->drafts, jobs, n_jobs);
    int n_rows_left = scheduler->max_rows, n_mtp_jobs = 0;
    for (int i = 0; i < n_jobs; i++) n_rows_left -= jobs[i]->n_rows;
    for (int i = 0; i < n_jobs; i++) {
        idem_job *job = jobs[i];
        int room = job->n_rows == job_unread(job) ? MIN(rules->max_rows - job->n_rows, n_rows_left) : 0;
        if (n_mtp_jobs == rules->max_mtp_jobs) depths.mtp = 0;
        int count = policy_draft(&scheduler->drafts, depths, job, room);
        if (count) count = fit_drafts(scheduler, job, count);
        job->drafts.start = (int)job->result.n_tokens;
        job->drafts.count = count;
        job->drafts.are_live = count > 0;
        job->drafts.rests = false;
        job->n_rows += count;
        n_rows_left -= count;
        n_mtp_jobs += count && job->drafts.are_from_mtp;
    }
}

/* Takes turns between the two passes, since the last may not be over. */
static struct pass *begin_pass(struct scheduler *scheduler, const int32_t *tokens) {
    struct pass *pass = &scheduler->passes[scheduler->pass == scheduler->passes];
    pass->batch = (struct batch){.tokens = tokens, .spans = pass->spans};
    pass->n_parked = 0;
    pass->is_followed = false;
    scheduler->pass = pass;
    return pass;
}

static void add_span(struct scheduler *scheduler, idem_job *job) {
    struct pass *pass = scheduler->pass;
    struct batch *batch = &pass->batch;
    pass->jobs[batch->n_spans] = job;
    pass->sequences[batch->n_spans] = job->ids;
    pass->spans[batch->n_spans++] = (struct span){.first_row = batch->n_rows,
                                                  .n_rows = job->n_rows,
                                                  .position = job->position,
                                                  .slot = job->slot,
                                                  .pages = job->pages,
                                                  .is_tentative = job->drafts.count > 0,
                                                  .images = job_images(job)};
    cache_mark_waypoints(scheduler->cache, job, &pass->spans[batch->n_spans - 1]);
    batch->n_rows += job->n_rows;
}

static const struct pass *end_pass(struct scheduler *scheduler) {
    struct pass *pass = scheduler->pass;
    kv_make_resident(&scheduler->cache->space.pools[KV_BLOCK], pass->jobs, pass->batch.n_spans);
    return pass;
}

/* If the only job that got rows found no page for them, the oldest runs instead. It can always have one. */
const struct pass *scheduler_pack(struct scheduler *scheduler) {
    struct pass *pass = begin_pass(scheduler, scheduler->tokens);
    share_rows(scheduler);
    int n_jobs = 0;
    for (idem_job *job = TAILQ_FIRST(&scheduler->running); job; job = TAILQ_NEXT(job, link)) {
        find_pages(scheduler, job);
        if (job->n_rows) pass->jobs[n_jobs++] = job;
    }
    idem_job *oldest = TAILQ_FIRST(&scheduler->running);
    if (n_jobs == 0 && oldest) {
        oldest->n_rows = rows_within(scheduler, oldest, scheduler->max_rows);
        find_pages(scheduler, oldest);
        if (oldest->n_rows) pass->jobs[n_jobs++] = oldest;
    }
    add_drafts(scheduler, pass->jobs, n_jobs);
    for (int i = 0; i < n_jobs; i++) add_span(scheduler, pass->jobs[i]);
    for (idem_job *job = oldest; job; job = TAILQ_NEXT(job, link))
        if (job->is_parked) pass->parked[pass->n_parked++] = job;
    return end_pass(scheduler);
}

void scheduler_seal(struct scheduler *scheduler) {
    const struct pass *pass = scheduler->pass;
    for (int i = 0; i < pass->batch.n_spans; i++) {
        const struct span *span = &pass->spans[i];
        memcpy(scheduler->tokens + span->first_row, pass->jobs[i]->ids + span->position,
               (size_t)span->n_rows * sizeof *scheduler->tokens);
    }
}

/* ---- Following a pass ---- */

static bool can_follow(const struct scheduler *scheduler) {
    const struct pass *last = scheduler->pass;
    const idem_statistics *counts = &scheduler->statistics;
    bool may_start_job =
        scheduler->has_changed && counts->n_waiting && counts->n_running < scheduler->max_running;
    if (may_start_job || scheduler->n_lingering || last->batch.n_spans != counts->n_running) return false;
    int n_new_pages = 0;
    for (int i = 0; i < last->batch.n_spans; i++) {
        const idem_job *job = last->jobs[i];
        if (job->yields || job->drafts.count) return false;
        int end = job->position + job->n_rows;
        if ((size_t)end + 1 == job->max_length || !cache_is_idle(scheduler->cache, job, end)) return false;
        n_new_pages += end == job->n_pages * PAGE_TOKENS;
    }
    return n_new_pages <= space_room(&scheduler->cache->space, KV_BLOCK) &&
           !policy_wants_drafts(&scheduler->drafts, last->jobs, last->batch.n_spans);
}

const struct pass *scheduler_follow(struct scheduler *scheduler) {
    if (!can_follow(scheduler)) return NULL;
    struct pass *last = scheduler->pass;
    last->is_followed = true;
    begin_pass(scheduler, NULL);
    for (int i = 0; i < last->batch.n_spans; i++) {
        idem_job *job = last->jobs[i];
        job->position += job->n_rows;
        job->n_rows = 1;
        find_pages(scheduler, job);
        add_span(scheduler, job);
    }
    return end_pass(scheduler);
}

/* ---- After a pass ---- */

static void count_read(idem_job *job, int end) {
    idem_result *result = &job->result;
    result->n_read = MAX(result->n_read, (size_t)end);
    if (!result->finish && result->n_read == job->max_length) job_finish_reading(job);
}

/* Takes back the rows of a tentative span from the job's last token on, or all if it gave no token. Returns
 * where the job's memory then ends. */
static int settle_drafts(struct scheduler *scheduler, idem_job *job) {
    struct drafts *drafts = &job->drafts;
    int n_tokens = (int)job->result.n_tokens;
    drafts->rests = n_tokens == drafts->start;
    job->result.n_drafted += (size_t)drafts->count;
    job->result.n_accepted += (size_t)drafts->n_accepted;
    scheduler->statistics.n_drafted += (uint64_t)drafts->count;
    scheduler->statistics.n_accepted += (uint64_t)drafts->n_accepted;
    if (!drafts->rests) count_read(job, n_tokens - 1);
    return cache_take_back(scheduler->cache, job, drafts->rests ? job->position : n_tokens - 1);
}

void scheduler_advance(struct scheduler *scheduler, const struct pass *pass) {
    scheduler->statistics.n_passes += pass->batch.n_rows > 0;
    policy_end_pass(&scheduler->drafts);
    for (int i = 0; i < pass->batch.n_spans; i++) {
        idem_job *job = pass->jobs[i];
        const struct span *span = &pass->spans[i];
        int end = span->is_tentative ? settle_drafts(scheduler, job) : span->position + span->n_rows;
        scheduler->statistics.n_read += (uint64_t)(end - span->position);
        policy_learn(&scheduler->drafts, job);
        job->drafts.rereads =
            (span->is_tentative || job->drafts.rereads) && end + 1 < (int)job->result.n_tokens;
        job->drafts.count = job->drafts.n_accepted = 0;
        if (!job->lingers) count_read(job, end);
        if (pass->is_followed) {
            if (job->result.finish) scheduler_linger(scheduler, job);
            continue;
        }
        job->position = end;
        if (job->result.finish || job->lingers)
            scheduler_remove(scheduler, job);
        else if (job->yields)
            set_aside(scheduler, job);
        else
            cache_keep(scheduler->cache, job);
    }
    for (int i = 0; i < pass->n_parked; i++)
        if (pass->parked[i]->result.finish) scheduler_remove(scheduler, pass->parked[i]);
}
