#include "cache_rig.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int open_model(void **state) {
    return idem_model_open_random("tiny", NULL, (idem_model **)state, NULL) != IDEM_OK;
}

int close_model(void **state) {
    idem_model_close(*state);
    return 0;
}

static void move_mapped(struct backend *backend, void *to, void *from, size_t n_bytes, bool exchanges) {
    (void)backend;
    uint64_t old[PAGE_TOKENS];
    memcpy(old, to, n_bytes);
    memcpy(to, from, n_bytes);
    if (exchanges) memcpy(from, old, n_bytes);
}

struct rig *rig_open(const idem_model *model, struct sizes sizes) {
    struct rig *rig = calloc(1, sizeof *rig);
    assert_non_null(rig);
    rig->model = model;
    rig->saturating_token = COMMON_TOKEN;
    rig->checks_every_page = sizes.n_pages < 1000;
    rig->limits = (struct engine_limits){.forward = {.max_rows = sizes.chunk,
                                                     .max_context = sizes.n_pages * PAGE_TOKENS,
                                                     .max_sequences = sizes.n_sequences,
                                                     .n_pages = sizes.n_pages,
                                                     .n_slots = sizes.n_sequences + sizes.n_snapshots,
                                                     .n_mapped_pages = sizes.n_mapped},
                                         .n_host_pages = sizes.n_mapped ? 0 : 4 * sizes.n_host,
                                         .n_host_slots = sizes.attention_only ? 0 : sizes.n_host,
                                         .pass_rows = sizes.chunk,
                                         .caches = true,
                                         .drafts.mode = IDEM_DRAFT_OFF};
    rig->pages = calloc((size_t)sizes.n_pages, sizeof *rig->pages);
    rig->slots = calloc((size_t)rig->limits.forward.n_slots, sizeof *rig->slots);
    const idem_engine_options options = {.device = "cpu", .n_threads = 1};
    assert_int_equal(plan_open_backend(model, &options, &rig->backend, NULL), IDEM_OK);
    struct forward_memory memory = {rig->pages,
                                    rig->slots,
                                    sizeof *rig->pages,
                                    sizes.attention_only ? 0 : sizeof *rig->slots,
                                    rig->pages + sizes.n_pages - sizes.n_mapped,
                                    rig->backend,
                                    .mapped_on_host = rig->pages + sizes.n_pages - sizes.n_mapped};
    memory.trunk_bytes = memory.slot_bytes;
    rig->ops = *rig->backend->ops;
    rig->ops.move_mapped = move_mapped;
    rig->backend->ops = &rig->ops;
    assert_int_equal(cache_open(&rig->cache, model, &memory, 1, &rig->limits, NULL), IDEM_OK);
    assert_int_equal(scheduler_open(&rig->scheduler, &rig->cache, &rig->limits, NULL), IDEM_OK);
    return rig;
}

void rig_close(struct rig *rig) {
    for (int kind = 0; kind < N_BLOCK_KINDS; kind++) {
        assert_int_equal(rig->cache.space.pools[kind].device.n_pinned, 0);
        assert_int_equal(rig->cache.space.pools[kind].host.n_pinned, 0);
    }
    scheduler_close(&rig->scheduler);
    cache_close(&rig->cache);
    assert_null(rig->cache.space.tree.roots);
    backend_close(rig->backend);
    free(rig->pages);
    free(rig->slots);
    free(rig);
}

/* ---- The stand-in ---- */

/* 0 stands for NaN, and stays. */
static uint64_t hash_token(uint64_t before, int32_t id) {
    return id == BAD_TOKEN || !before ? 0 : random_bits(before, (uint64_t)id) | 1;
}

static uint64_t first_hash(const idem_job *job) { return 1 + job->request.seed % 2; } /* one for each salt */

static float logprob_of(uint64_t hash, int32_t id) { return -(float)(random_bits(hash, (uint64_t)id) >> 44); }

static uint64_t *kv_at(const struct rig *rig, const idem_job *job, int position) {
    return &rig->pages[job->pages[position / PAGE_TOKENS]][position % PAGE_TOKENS];
}

static void read_logits(const struct rig *rig, idem_job *job, size_t position, uint64_t hash) {
    if (!hash) {
        job_fail(job, &(idem_error){.status = IDEM_ERR_NOT_FINITE});
        return;
    }
    assert_int_equal(position, job->next_read++);
    int32_t id = position < job->result.n_prompt ? job->ids[position] : (int32_t)(hash >> 8 & 3);
    struct logit_summary summary = {.sum = 1, .top_logits = {logprob_of(hash, 0), logprob_of(hash, 1)}};
    job_record(job, position, logprob_of(hash, id), &summary);
    if (position >= job->result.n_prompt) job_append(job, rig->model, id);
}

static void run_span(const struct rig *rig, idem_job *job, const struct span *span, const int32_t *tokens) {
    assert_in_range(span->position + span->n_rows, 1,
                    MIN(job->n_pages * PAGE_TOKENS, (int)job->result.n_tokens));
    uint64_t hash = first_hash(job);
    for (int position = 0; rig->checks_every_page && position < span->position; position++)
        assert_true(*kv_at(rig, job, position) == (hash = hash_token(hash, job->ids[position])));
    if (span->position) hash = *kv_at(rig, job, span->position - 1);
    if (span->position && rig->cache.has_state) assert_true(rig->slots[span->slot] == hash);
    if (span->position <= (int)job->result.n_cached) assert_true(hash != 0);
    for (int row = 0, position = span->position; row < span->n_rows; row++, position++) {
        *kv_at(rig, job, position) = hash = hash_token(hash, tokens[row]);
        if (tokens[row] == rig->saturating_token)
            job_note_saturated(job, position / PAGE_TOKENS, UINT64_C(1) << position % PAGE_TOKENS);
        bool waits = job->is_parked && row + 1 == span->n_rows;
        if (!job->result.finish && !job->lingers && !waits && job_reads(job, (size_t)position + 1))
            read_logits(rig, job, (size_t)position + 1, hash);
    }
    rig->slots[span->slot] = hash;
    job->uncacheable |= !hash;
}

/* Parks some of the jobs that would draw. Returns whether every row of the pass then draws. */
static bool park_some(struct rig *rig, const struct pass *pass) {
    int n_draws = 0;
    for (int i = 0; i < pass->batch.n_spans; i++) {
        idem_job *job = pass->jobs[i];
        size_t end = (size_t)pass->spans[i].position + (size_t)pass->spans[i].n_rows;
        if (job->lingers || end < job->result.n_tokens || end == job->max_length) continue;
        job->is_parked = random_bits(job->serial, end) % 40 == 0;
        rig->n_parked += job->is_parked;
        n_draws += !job->is_parked;
    }
    return n_draws == pass->batch.n_rows && !pass->n_parked;
}

static bool awaits_disk(const struct rig *rig) {
    for (const idem_job *job = TAILQ_FIRST(&rig->scheduler.running); job; job = TAILQ_NEXT(job, link))
        if (job->place.fetch) return true;
    return false;
}

void step(struct rig *rig) {
    if (rig->cache.disk) writer_step(&rig->cache.disk->writer);
    if (!rig->in_flight) scheduler_admit(&rig->scheduler);
    const struct pass *pass = rig->in_flight ? rig->in_flight : scheduler_pack(&rig->scheduler);
    if (!rig->in_flight) scheduler_seal(&rig->scheduler);
    const struct batch *batch = &pass->batch;
    if (!batch->n_rows && !pass->n_parked) {
        assert_true(awaits_disk(rig));
        rig->n_disk_waits++;
        usleep(20);
        return;
    }
    assert_in_range(batch->n_rows, 0, rig->limits.forward.max_rows);
    rig->in_flight = rig->runs_ahead && park_some(rig, pass) ? scheduler_follow(&rig->scheduler) : NULL;
    rig->n_followed += pass->is_followed;
    for (int i = 0; i < pass->n_parked; i++) {
        idem_job *job = pass->parked[i];
        job->is_parked = random_bits(job->serial, rig->n_parked++) % 2;
        if (!job->is_parked) read_logits(rig, job, job->result.n_tokens, *kv_at(rig, job, job->position - 1));
    }
    for (int i = 0; i < batch->n_spans; i++) {
        const struct span *span = &batch->spans[i];
        idem_job *job = pass->jobs[i];
        rig->n_lingered += job->lingers;
        run_span(rig, job, span, batch->tokens ? batch->tokens + span->first_row : job->ids + span->position);
    }
    scheduler_advance(&rig->scheduler, pass);
    for (int i = 0; i < batch->n_spans; i++)
        if (pass->jobs[i]->is_closed) job_destroy(pass->jobs[i]);
}

idem_job *submit(struct rig *rig, idem_request request) {
    idem_job *job;
    request.ignore_eos = true;
    assert_int_equal(job_create(rig->model, rig->limits.forward.max_context, &request, &job, NULL), IDEM_OK);
    assert_int_equal(scheduler_add(&rig->scheduler, job, request.seed % 2 ? "salt" : NULL, NULL), IDEM_OK);
    return job;
}

static void check_result(const struct rig *rig, const idem_job *job) {
    const idem_result *result = &job->result;
    uint64_t hash = first_hash(job);
    size_t n_saturated = 0, n_top = (size_t)job->request.n_top;
    for (size_t i = 0; i < result->n_tokens; hash = hash_token(hash, result->ids[i++])) {
        n_saturated += i < result->n_read && result->ids[i] == rig->saturating_token;
        if (i == 0 || (i < result->n_prompt && !job->request.prompt_logprobs)) continue;
        assert_true(hash && result->logprobs[i] == logprob_of(hash, result->ids[i]));
        for (size_t k = 0; k < n_top; k++)
            assert_true(result->top[i * n_top + k].logprob == logprob_of(hash, (int32_t)k));
    }
    if (result->finish == IDEM_FINISH_LENGTH) assert_int_equal(result->n_tokens, job->max_length);
    assert_int_equal(result->n_saturated, n_saturated);
    assert_in_range(result->n_cached, 0, result->n_prompt - 1);
}

void close_job(struct rig *rig, idem_job *job) {
    if (job->result.finish == IDEM_FINISH_LENGTH || job->result.finish == IDEM_FINISH_STOP)
        check_result(rig, job);
    if (job->running && rig->in_flight) {
        job->is_closed = true;
        scheduler_linger(&rig->scheduler, job);
        return;
    }
    if (!job->result.finish) scheduler_remove(&rig->scheduler, job);
    job_destroy(job);
}

size_t finish(struct rig *rig, idem_job *job) {
    while (!job->result.finish) step(rig);
    assert_int_equal(job->result.finish, IDEM_FINISH_LENGTH);
    size_t n_cached = job->result.n_cached;
    close_job(rig, job);
    return n_cached;
}

size_t run(struct rig *rig, const int32_t *ids, int n_prompt) {
    return finish(rig, submit(rig, (idem_request){ids, (size_t)n_prompt, .max_tokens = 1}));
}

int32_t *make_ids(uint64_t key, int count) {
    int32_t *ids = malloc((size_t)count * sizeof *ids);
    assert_non_null(ids);
    for (int i = 0; i < count; i++) ids[i] = 300 + (int32_t)((i ? random_bits(key, (uint64_t)i) : key) % 600);
    return ids;
}

/* ---- Random workloads ---- */

int draw(uint64_t *key, int limit) { return (int)((*key = random_bits(*key, 0)) % (uint64_t)limit); }

enum { N_STORIES = 6, MAX_STORY = 400 };

/* A request retells a story, changing it from some point on. Few tokens are used, so forks are everywhere. */
static idem_job *submit_random(struct rig *rig, uint64_t *key, int32_t stories[N_STORIES][MAX_STORY]) {
    int32_t *story = stories[draw(key, N_STORIES)], ids[MAX_STORY];
    int n_prompt = 1 + draw(key, MIN(MAX_STORY, rig->limits.forward.max_context));
    int n_kept = draw(key, 2) ? draw(key, MAX_STORY) : n_prompt - draw(key, 8);
    for (int i = MAX(n_kept, 0); i < n_prompt; i++) story[i] = draw(key, 30) ? draw(key, 4) : TURN_TAG;
    memcpy(ids, story, sizeof ids);
    if (draw(key, 30) == 0) ids[draw(key, n_prompt)] = BAD_TOKEN;
    if (rig->cache.disk && draw(key, 20) == 0) ids[draw(key, n_prompt)] = RARE_TOKEN;
    idem_request request = {ids, .n_prompt = (size_t)n_prompt};
    request.max_tokens = draw(key, 4) ? draw(key, 4) : draw(key, 100);
    request.prompt_logprobs = draw(key, 3) == 0;
    request.n_top = draw(key, 3);
    request.seed = draw(key, 10) == 0;
    request.stop_token_ids = &(int32_t){0};
    request.n_stop_token_ids = draw(key, 5) == 0;
    return submit(rig, request);
}

void play(struct rig *rig, uint64_t key, int n_requests) {
    int32_t stories[N_STORIES][MAX_STORY] = {0};
    idem_job *jobs[N_CLIENTS] = {0};
    int n_clients = 1 + draw(&key, N_CLIENTS);
    for (int n_steps = 0, n_left = n_requests; n_left || scheduler_any(&rig->scheduler); n_steps++) {
        assert_in_range(n_steps, 0, n_requests * 2 * MAX_STORY + rig->n_disk_waits);
        for (int i = 0; i < n_clients && n_left; i++)
            if (!jobs[i] && draw(&key, 4) == 0) jobs[i] = (n_left--, submit_random(rig, &key, stories));
        if (scheduler_any(&rig->scheduler)) step(rig);
        int leaving = draw(&key, 20 * N_CLIENTS);
        for (int i = 0; i < n_clients; i++) {
            if (!jobs[i] || !(jobs[i]->result.finish || i == leaving)) continue;
            if (jobs[i]->result.finish)
                memcpy(stories[0], jobs[i]->ids, MIN(jobs[i]->result.n_tokens, MAX_STORY) * sizeof(int32_t));
            for (int k = 0; k < MAX_STORY; k++) stories[0][k] %= BAD_TOKEN;
            close_job(rig, jobs[i]);
            jobs[i] = NULL;
        }
    }
}
