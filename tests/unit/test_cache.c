/* The scheduler and the cache over a stand-in for the model, which is fast enough for many requests and long
 * prompts. A token's KV, the state after it and its logprob are all a hash of the tokens up to it, and every
 * span is checked for being given the state and the pages of its own prefix. */
#include "unit.h"

#include <ftw.h>
#include <glob.h>
#include <malloc.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/cache/disk_cache.h"
#include "engine/scheduler.h"

enum { TURN_TAG = 257, BAD_TOKEN = 999, COMMON_TOKEN = 3, RARE_TOKEN = 5, N_CLIENTS = 64, LONG = 200000 };

struct rig {
    const idem_model *model;
    struct backend *backend;
    struct engine_limits limits;
    uint64_t (*pages)[PAGE_TOKENS], *slots;
    struct cache cache;
    struct scheduler scheduler;
    bool checks_every_page;
    bool runs_ahead; /* as a GPU's engine does; and draws are then sometimes late, as masks can be */
    const struct pass *in_flight;
    uint64_t n_followed, n_lingered, n_parked;
    int32_t saturating_token;
    struct folder folder;
    int n_disk_waits;       /* steps */
    struct backend_ops ops; /* the CPU's, as if some of the pages were mapped */
};

struct sizes {
    int n_pages, n_sequences, chunk, n_snapshots, n_host;
    bool attention_only;
    int n_mapped;
};

static void move_mapped(struct backend *backend, void *to, void *from, size_t n_bytes, bool exchanges) {
    (void)backend;
    uint64_t old[PAGE_TOKENS];
    memcpy(old, to, n_bytes);
    memcpy(to, from, n_bytes);
    if (exchanges) memcpy(from, old, n_bytes);
}

static struct rig *rig_open(const idem_model *model, struct sizes sizes) {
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

static void rig_close(struct rig *rig) {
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

static void step(struct rig *rig) {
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

static idem_job *submit(struct rig *rig, idem_request request) {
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

static void close_job(struct rig *rig, idem_job *job) {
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

/* Waits for a job and closes it. Returns its cached tokens. */
static size_t finish(struct rig *rig, idem_job *job) {
    while (!job->result.finish) step(rig);
    assert_int_equal(job->result.finish, IDEM_FINISH_LENGTH);
    size_t n_cached = job->result.n_cached;
    close_job(rig, job);
    return n_cached;
}

static size_t run(struct rig *rig, const int32_t *ids, int n_prompt) {
    return finish(rig, submit(rig, (idem_request){ids, (size_t)n_prompt, .max_tokens = 1}));
}

/* The caller frees them. Different keys give different first tokens. */
static int32_t *make_ids(uint64_t key, int count) {
    int32_t *ids = malloc((size_t)count * sizeof *ids);
    assert_non_null(ids);
    for (int i = 0; i < count; i++) ids[i] = 300 + (int32_t)((i ? random_bits(key, (uint64_t)i) : key) % 600);
    return ids;
}

/* ---- Random workloads ---- */

static int draw(uint64_t *key, int limit) { return (int)((*key = random_bits(*key, 0)) % (uint64_t)limit); }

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

static void play(struct rig *rig, uint64_t key, int n_requests) {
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

static void any_budget_gives_every_job_its_own_prefix(void **state) {
    uint64_t n_reused = 0, n_preemptions = 0, n_evictions = 0, n_spills = 0, n_followed = 0, n_lingered = 0,
             n_parked = 0;
    for (uint64_t seed = 1; seed <= 150; seed++) {
        uint64_t key = seed;
        struct sizes sizes = {.n_pages = 1 + draw(&key, seed % 3 ? 16 : 200),
                              .attention_only = seed % 4 == 0};
        sizes.n_sequences = 1 + draw(&key, MIN(sizes.n_pages, seed % 2 ? 4 : N_CLIENTS));
        sizes.chunk = 1 + draw(&key, seed % 10 ? 300 : 8);
        sizes.n_snapshots = draw(&key, 6);
        sizes.n_host = draw(&key, 4);
        if (seed % 5 == 1) sizes.n_mapped = draw(&key, sizes.n_pages);
        struct rig *rig = rig_open(*state, sizes);
        rig->runs_ahead = seed % 7 < 4;
        if (seed % 3 == 0) rig->scheduler.pacing = (struct pacing){1 + draw(&key, 100), 0.01};
        play(rig, key, 150);
        n_followed += rig->n_followed;
        n_lingered += rig->n_lingered;
        n_parked += rig->n_parked;
        n_reused += rig->scheduler.statistics.n_reused;
        n_preemptions += rig->scheduler.statistics.n_preemptions;
        n_evictions += rig->cache.space.n_evictions;
        n_spills += rig->cache.space.n_spills;
        rig_close(rig);
    }
    assert_in_range(n_reused, 100000, UINT64_MAX);
    assert_in_range(n_preemptions, 100, UINT64_MAX);
    assert_in_range(n_evictions, 10000, UINT64_MAX);
    assert_in_range(n_spills, 10000, UINT64_MAX);
    assert_in_range(n_followed, 10000, UINT64_MAX);
    assert_in_range(n_lingered, 100, UINT64_MAX);
    assert_in_range(n_parked, 1000, UINT64_MAX);
}

/* What the tree may add is a few nodes and their logprobs for each page. The sanitizers have their own heap,
 * and look for leaks themselves. */
static void memory_is_flat_over_10000_requests(void **state) {
    if (mallinfo2().uordblks == 0) skip();
    struct rig *rig = rig_open(*state, (struct sizes){40, 8, 128, 4, .n_host = 4});
    play(rig, 0, 1000);
    size_t n_bytes = mallinfo2().uordblks;
    for (uint64_t round = 1; round < 10; round++) {
        play(rig, round, 1000);
        assert_in_range(mallinfo2().uordblks, 0, n_bytes + 100000);
    }
    rig_close(rig);
}

/* Cached pages give up the device to a running job, which then keeps its newest pages there. */
static void older_pages_are_the_mapped_ones(void **state) {
    enum { N_PAGES = 24, N_ON_DEVICE = 4, N_TOKENS = 12 * PAGE_TOKENS };
    struct rig *rig = rig_open(*state, (struct sizes){N_PAGES, 2, 100, 4, .n_mapped = N_PAGES - N_ON_DEVICE});
    for (uint64_t key = 1; key <= 3; key++) {
        int32_t *ids = make_ids(key, N_TOKENS);
        idem_job *job = submit(rig, (idem_request){ids, N_TOKENS, .max_tokens = 2});
        while (job->position < N_TOKENS) {
            step(rig);
            for (int i = 0; i < job->n_pages; i++)
                assert_int_equal(job->pages[i] < N_ON_DEVICE, i >= job->n_pages - N_ON_DEVICE);
        }
        finish(rig, job);
        free(ids);
    }
    rig_close(rig);
}

/* ---- Policies, at the sizes of a GPU ---- */

static const struct sizes CARD = {8192, 128, 4096, 128, .n_host = 0};

static void a_prefix_that_arrives_together_is_read_once(void **state) {
    const int n_shared[] = {1, 2, 369, 3072, 20000}, n_jobs = 600, n_own = 32;
    for (size_t i = 0; i < 8 * COUNT_OF(n_shared); i++) {
        struct sizes sizes = CARD;
        sizes.attention_only = i & 1;
        sizes.n_sequences = i & 2 ? 1 : CARD.n_sequences;
        bool scores = i & 4;
        struct rig *rig = rig_open(*state, sizes);
        int n = n_shared[i / 8];
        int32_t *ids = make_ids(0, n + n_own);
        idem_job *jobs[600];
        for (int k = 0; k < n_jobs; k++) {
            ids[n] = 300 + k;
            jobs[k] = submit(
                rig, (idem_request){ids, (size_t)(n + n_own), 1, .prompt_logprobs = scores && n < 3000});
        }
        while (scheduler_any(&rig->scheduler)) step(rig);
        bool rereads = jobs[0]->request.prompt_logprobs;
        assert_int_equal(rig->scheduler.statistics.n_read, n + n_jobs * n_own + (rereads ? n_jobs - 1 : 0));
        if (sizes.n_sequences > 1) assert_in_range(rig->scheduler.statistics.n_passes, 1, n / 4096 + 8);
        for (int k = 0; k < n_jobs; k++) close_job(rig, jobs[k]);
        free(ids);
        rig_close(rig);
    }
}

static void a_lone_prompt_takes_one_more_pass_and_can_change_its_tail(void **state) {
    struct rig *rig = rig_open(*state, CARD);
    for (int n = 33; n < 400; n++) {
        int32_t *ids = make_ids((uint64_t)n, n);
        uint64_t n_passes = rig->scheduler.statistics.n_passes;
        finish(rig, submit(rig, (idem_request){ids, (size_t)n, 1, .prompt_logprobs = true}));
        assert_in_range(rig->scheduler.statistics.n_passes - n_passes, 1, n > 96 ? 2 : 1);
        ids[n - 32] = 0;
        size_t n_cached =
            finish(rig, submit(rig, (idem_request){ids, (size_t)n, 1, .prompt_logprobs = true}));
        assert_in_range(n - 32 - n_cached, 0, 64);
        free(ids);
    }
    rig_close(rig);
}

static void snapshots_lie_at_turns_forks_and_strides(void **state) {
    struct rig *rig = rig_open(*state, CARD);
    int32_t *ids = make_ids(0, 20000);
    ids[0] = ids[700] = ids[720] = ids[18000] = ids[19995] = TURN_TAG;
    assert_int_equal(run(rig, ids, 20000), 0);
    const int changes[][2] = {
        {19997, 19904}, {18002, 18000}, {10000, 700 + 2 * 4096}, {10000, 10000}, {703, 700}};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        ids[changes[i][0]] = (int32_t)i;
        assert_int_equal(run(rig, ids, 20000), changes[i][1]);
    }
    free(ids);
    rig_close(rig);
}

static void salts_and_missing_logprobs_are_misses(void **state) {
    struct rig *rig = rig_open(*state, CARD);
    int32_t *ids = make_ids(0, 200);
    const struct {
        idem_request request;
        bool hits;
    } cases[] = {{{.seed = 0}, false},
                 {{.seed = 1}, false},
                 {{.seed = 1}, true},
                 {{.prompt_logprobs = true, .n_top = 1}, false},
                 {{.prompt_logprobs = true}, true},
                 {{.prompt_logprobs = true, .n_top = 2}, false},
                 {{.prompt_logprobs = true, .n_top = 1}, true}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        idem_request request = cases[i].request;
        request.prompt = ids;
        request.n_prompt = 200;
        assert_int_equal(finish(rig, submit(rig, request)), cases[i].hits ? 128 : 0);
    }
    free(ids);
    rig_close(rig);
}

static void a_cancelled_prefill_keeps_what_it_finished(void **state) {
    struct rig *rig = rig_open(*state, (struct sizes){100, 2, .chunk = 100});
    int32_t *ids = make_ids(0, 1000);
    idem_job *job = submit(rig, (idem_request){ids, .n_prompt = 1000});
    for (int i = 0; i < 3; i++) step(rig);
    close_job(rig, job);
    assert_int_equal(run(rig, ids, 1000), 300);
    free(ids);
    rig_close(rig);
}

/* The second long prompt does not fit beside the first, and must neither block the short ones nor starve. */
static void short_jobs_move_beside_long_ones(void **state) {
    struct sizes sizes = CARD;
    sizes.n_pages = 4096;
    struct rig *rig = rig_open(*state, sizes);
    idem_job *long_jobs[2];
    for (int i = 0; i < 2; i++) {
        int32_t *ids = make_ids((uint64_t)i, LONG);
        long_jobs[i] = submit(rig, (idem_request){ids, LONG, .max_tokens = 1});
        free(ids);
    }
    for (uint64_t key = 2; !long_jobs[1]->result.finish; key++) {
        uint64_t n_passes = rig->scheduler.statistics.n_passes;
        assert_in_range(n_passes, 0, 2 * LONG / 4096 + 20);
        int32_t *ids = make_ids(key, 300);
        run(rig, ids, 300);
        free(ids);
        assert_in_range(rig->scheduler.statistics.n_passes - n_passes, 1, 2);
    }
    assert_int_equal(rig->scheduler.statistics.n_preemptions, 0);
    for (int i = 0; i < 2; i++) finish(rig, long_jobs[i]);
    rig_close(rig);
}

static void a_flood_of_short_prompts_fills_passes_and_spares_a_long_conversation(void **state) {
    enum { N_JOBS = 512, N_TOKENS = 128, N_CHAT = 32768 };
    struct sizes sizes = CARD;
    sizes.n_snapshots = 16;
    struct rig *rig = rig_open(*state, sizes);
    int32_t *chat = make_ids(N_JOBS, N_CHAT + 200);
    run(rig, chat, N_CHAT);
    uint64_t n_passes = rig->scheduler.statistics.n_passes;
    idem_job *jobs[N_JOBS];
    for (int i = 0; i < N_JOBS; i++) {
        int32_t *ids = make_ids((uint64_t)i, N_TOKENS);
        jobs[i] = submit(rig, (idem_request){ids, N_TOKENS, .max_tokens = 1});
        free(ids);
    }
    for (int i = 0; i < N_JOBS; i++) finish(rig, jobs[i]);
    assert_in_range(rig->scheduler.statistics.n_passes - n_passes, 1, N_JOBS * N_TOKENS / 4096 + 1);
    assert_true(rig->cache.space.n_evictions > N_JOBS);
    assert_in_range(run(rig, chat, N_CHAT + 200), N_CHAT - 96, N_CHAT);
    free(chat);
    rig_close(rig);
}

static void a_conversation_comes_back_from_host_memory(void **state) {
    struct rig *rig = rig_open(*state, (struct sizes){40, 1, 4096, 1, .n_host = 20});
    int32_t *first = make_ids(0, 2100), *second = make_ids(1, 2560);
    run(rig, first, 2000);
    run(rig, second, 2559);
    assert_in_range(run(rig, first, 2100), 2000 - 96, 2000);
    free(first);
    free(second);
    rig_close(rig);
}

/* The pacing of the 9B, as test_plan.c finds it. */
static struct rig *open_paced(void **state) {
    struct sizes sizes = CARD;
    sizes.n_sequences = 256;
    struct rig *rig = rig_open(*state, sizes);
    rig->scheduler.pacing = (struct pacing){1280, 1e-5};
    return rig;
}

static void a_long_prompt_is_paced_only_beside_a_reply(void **state) {
    struct rig *rig = open_paced(state);
    int32_t *ids = make_ids(1, 100000), *other = make_ids(2, 1);
    idem_job *reader = submit(rig, (idem_request){ids, 100000, .max_tokens = 1});
    step(rig);
    assert_int_equal(reader->position, CARD.chunk);
    idem_job *talker = submit(rig, (idem_request){other, 1, .max_tokens = 1000});
    for (size_t n_steps = 1; reader->position < 98000; n_steps++) {
        int position = reader->position;
        step(rig);
        assert_int_equal(talker->result.n_tokens, 1 + n_steps);
        assert_in_range((reader->position - position) * (1 + position * 1e-5), 1270, 1284);
    }
    close_job(rig, talker);
    finish(rig, reader);
    free(ids);
    free(other);
    rig_close(rig);
}

/* Each client sends its next prompt as soon as it has its reply. */
static void pacing_lets_256_clients_fill_their_passes(void **state) {
    enum { N_MANY = 256, N_STEPS = 600, N_PROMPT = 1024, N_REPLY = 128 };
    struct rig *rig = open_paced(state);
    idem_job *jobs[N_MANY] = {0};
    uint64_t n_read_early = 0, n_requests = 0;
    for (int n_steps = 0; n_steps < N_STEPS; n_steps++) {
        for (int i = 0; i < N_MANY; i++) {
            if (jobs[i] && !jobs[i]->result.finish) continue;
            if (jobs[i]) close_job(rig, jobs[i]);
            int32_t *ids = make_ids(n_requests++, N_PROMPT);
            jobs[i] = submit(rig, (idem_request){ids, N_PROMPT, .max_tokens = N_REPLY});
            free(ids);
        }
        if (n_steps == N_STEPS / 2) n_read_early = rig->scheduler.statistics.n_read;
        step(rig);
    }
    assert_in_range((rig->scheduler.statistics.n_read - n_read_early) / (N_STEPS / 2), 2000, CARD.chunk);
    for (int i = 0; i < N_MANY; i++) close_job(rig, jobs[i]);
    rig_close(rig);
}

/* ---- The disk ---- */

#define NO_LIMIT UINT64_MAX
enum { FILE_CHARGE = 4096 }; /* of each of the stand-in's entries */

struct scratch {
    char path[32];
};

static struct scratch make_scratch(void) {
    struct scratch scratch = {"/tmp/idem-cache-XXXXXX"};
    assert_non_null(mkdtemp(scratch.path));
    return scratch;
}

static int remove_file(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)info, (void)type, (void)place;
    return remove(path);
}

static void remove_scratch(const struct scratch *scratch) {
    assert_int_equal(nftw(scratch->path, remove_file, 4, FTW_DEPTH | FTW_PHYS), 0);
}

/* The caller frees the list. */
static glob_t list_files(const struct scratch *scratch, const char *ending) {
    char pattern[128];
    snprintf(pattern, sizeof pattern, "%s/*/*%s", scratch->path, ending);
    glob_t files = {0};
    glob(pattern, 0, NULL, &files);
    return files;
}

static size_t count_files(const struct scratch *scratch, const char *ending) {
    glob_t files = list_files(scratch, ending);
    size_t count = files.gl_pathc;
    globfree(&files);
    return count;
}

static void flip_byte(const char *path, long offset) {
    FILE *file = fopen(path, "r+e");
    assert_non_null(file);
    fseek(file, offset, SEEK_SET);
    int byte = fgetc(file);
    fseek(file, offset, SEEK_SET);
    fputc(byte ^ 1, file);
    fclose(file);
}

static struct rig *open_on_disk(void **state, struct sizes sizes, const struct scratch *scratch,
                                uint64_t max_bytes) {
    struct rig *rig = rig_open(*state, sizes);
    rig->saturating_token = RARE_TOKEN;
    assert_int_equal(folder_open(&rig->folder, scratch->path, max_bytes, NULL), IDEM_OK);
    assert_int_equal(disk_cache_open(&rig->cache, &rig->folder, "the stand-in", NULL), IDEM_OK);
    return rig;
}

static void flush(struct rig *rig) {
    struct writer *writer = &rig->cache.disk->writer;
    for (; writer->n_saves; usleep(20)) writer_step(writer);
    assert_int_equal(writer->failure.status, IDEM_OK);
}

/* Runs a prompt on a new engine, and lets that write what it will. Returns the cached tokens. */
static size_t run_restarted(void **state, struct sizes sizes, const struct scratch *scratch,
                            const int32_t *ids, int n_prompt) {
    struct rig *rig = open_on_disk(state, sizes, scratch, NO_LIMIT);
    size_t n_cached = run(rig, ids, n_prompt);
    assert_int_equal(rig->cache.disk->n_fetched, n_cached);
    flush(rig);
    rig_close(rig);
    return n_cached;
}

/* Each workload is played on several engines in turn. Some end with their saves unwritten, and some files are
 * then damaged or lost. */
static void any_budget_and_any_damage_give_every_job_its_own_prefix(void **state) {
    uint64_t n_fetched = 0, n_bad_entries = 0, n_preemptions = 0;
    struct scratch scratch = make_scratch();
    for (uint64_t seed = 0; seed < 60; seed++) {
        uint64_t key = seed + 1, workload = seed / 4, max_files = workload % 3 ? 1000 : 20;
        struct sizes sizes = {.n_pages = 7 + draw(&key, seed % 3 ? 10 : 200),
                              .chunk = 20 + draw(&key, 280),
                              .attention_only = workload % 2};
        sizes.n_sequences = 1 + draw(&key, MIN(sizes.n_pages, N_CLIENTS));
        sizes.n_snapshots = draw(&key, 12);
        sizes.n_host = draw(&key, 4);
        if (seed % 5 == 1) sizes.n_mapped = draw(&key, sizes.n_pages);
        struct rig *rig = open_on_disk(state, sizes, &scratch, max_files * FILE_CHARGE);
        rig->runs_ahead = seed % 7 < 4;
        rig->cache.disk->store.parcel_pages = 1 + draw(&key, 3);
        rig->cache.disk->refresh_seconds = draw(&key, 2);
        play(rig, workload, 60);
        if (seed % 3) flush(rig);
        n_fetched += rig->cache.disk->n_fetched;
        n_bad_entries += rig->cache.disk->reader.n_bad_entries;
        n_preemptions += rig->scheduler.statistics.n_preemptions;
        bool has_written = rig->cache.disk->writer.n_written_bytes > 0;
        rig_close(rig);
        glob_t files = list_files(&scratch, "-*");
        if (has_written) assert_in_range(files.gl_pathc, 1, max_files);
        for (size_t i = 0; i < files.gl_pathc; i++) {
            int fate = draw(&key, 12);
            if (fate == 0) remove(files.gl_pathv[i]);
            if (fate == 1) flip_byte(files.gl_pathv[i], draw(&key, (int)entry_file_bytes(sizeof(uint64_t))));
        }
        globfree(&files);
    }
    remove_scratch(&scratch);
    print_message("%zu fetched, %zu bad, %zu preemptions\n", n_fetched, n_bad_entries, n_preemptions);
    assert_in_range(n_fetched, 5000, UINT64_MAX);
    assert_in_range(n_bad_entries, 5, UINT64_MAX);
    assert_in_range(n_preemptions, 5, UINT64_MAX);
}

static void saved_states_lie_before_turns_forks_and_tails_and_at_strides(void **state) {
    struct scratch scratch = make_scratch();
    int32_t *ids = make_ids(0, 20300);
    ids[0] = ids[1500] = TURN_TAG;
    assert_int_equal(run_restarted(state, CARD, &scratch, ids, 20000), 0);
    assert_int_equal(count_files(&scratch, ".page"), 19904 / PAGE_TOKENS);
    assert_int_equal(count_files(&scratch, ".state"), 1 + (19904 - 1472) / 2048);
    assert_int_equal(run_restarted(state, CARD, &scratch, ids, 20300), 19904);
    assert_int_equal(count_files(&scratch, ".page"), 19904 / PAGE_TOKENS); /* too small a gain */
    ids[1510] = 0;
    assert_int_equal(run_restarted(state, CARD, &scratch, ids, 3000), 1472);
    assert_int_equal(run_restarted(state, CARD, &scratch, ids, 3000), 2944);

    ids[0] = ids[1500] = 1;
    struct rig *rig = open_on_disk(state, CARD, &scratch, NO_LIMIT);
    idem_job *jobs[2];
    for (int i = 0; i < 2; i++) {
        ids[1300] = i;
        jobs[i] = submit(rig, (idem_request){ids, 1700, .max_tokens = 1});
    }
    for (int i = 0; i < 2; i++) finish(rig, jobs[i]);
    flush(rig);
    rig_close(rig);
    ids[1300] = 2;
    assert_int_equal(run_restarted(state, CARD, &scratch, ids, 1700), 1280);
    free(ids);
    remove_scratch(&scratch);
}

static void a_long_reply_is_saved_while_passes_run_ahead(void **state) {
    for (int attention_only = 0; attention_only < 2; attention_only++) {
        struct scratch scratch = make_scratch();
        struct sizes sizes = CARD;
        sizes.attention_only = attention_only;
        struct rig *rig = open_on_disk(state, sizes, &scratch, NO_LIMIT);
        rig->runs_ahead = true;
        idem_job *job = submit(rig, (idem_request){&(int32_t){1}, 1, .max_tokens = 4200});
        while (!job->result.finish) step(rig);
        flush(rig);
        assert_in_range(rig->n_followed, 3000, 4200);
        assert_int_equal(run_restarted(state, sizes, &scratch, job->ids, 4200), 4096);
        close_job(rig, job);
        rig_close(rig);
        remove_scratch(&scratch);
    }
}

static void jobs_that_arrive_together_fetch_once(void **state) {
    struct scratch scratch = make_scratch();
    int32_t *ids = make_ids(0, 32768 + 40);
    run_restarted(state, CARD, &scratch, ids, 32768 + 40);
    struct rig *rig = open_on_disk(state, CARD, &scratch, NO_LIMIT);
    idem_job *jobs[8];
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        jobs[i] = submit(rig, (idem_request){ids, 32768 + 40, .max_tokens = 1});
    for (size_t i = 0; i < COUNT_OF(jobs); i++) assert_in_range(finish(rig, jobs[i]), 32768, 32768 + 39);
    assert_int_equal(rig->cache.disk->n_fetched, 32768);
    flush(rig);
    assert_int_equal(rig->cache.disk->writer.n_written_bytes, 0);
    rig_close(rig);
    free(ids);
    remove_scratch(&scratch);
}

static void a_bad_entry_costs_only_what_follows_it_and_is_written_again(void **state) {
    const struct {
        const char *ending;
        bool attention_only;
        size_t n_cached;
    } cases[] = {{"-8000.state", false, 6144}, {"-5120.page", false, 4096}, {"-5120.page", true, 5056}};
    int32_t *ids = make_ids(0, 8040);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct scratch scratch = make_scratch();
        struct sizes sizes = CARD;
        sizes.attention_only = cases[i].attention_only;
        run_restarted(state, sizes, &scratch, ids, 8040);
        glob_t files = list_files(&scratch, cases[i].ending);
        assert_int_equal(files.gl_pathc, 1);
        flip_byte(files.gl_pathv[0], (long)sizeof(struct entry_header));
        globfree(&files);
        assert_int_equal(run_restarted(state, sizes, &scratch, ids, 8040), cases[i].n_cached);
        assert_int_equal(run_restarted(state, sizes, &scratch, ids, 8040), 8000);
        remove_scratch(&scratch);
    }
    free(ids);
}

/* The limit has room for three prompts, and part of a fourth. Memory keeps them all, so the disk hears of a
 * use only because it is told. */
static void the_least_recently_used_prefix_loses_its_end_first(void **state) {
    enum { N_PAGES = 64, N_TOKENS = N_PAGES * PAGE_TOKENS + 1, MAX_FILES = 4 * N_PAGES - 8 };
    struct scratch scratch = make_scratch();
    struct sizes sizes = CARD;
    sizes.attention_only = true;
    struct rig *rig = open_on_disk(state, sizes, &scratch, MAX_FILES * FILE_CHARGE);
    rig->cache.disk->refresh_seconds = 0;
    int32_t *ids[4];
    for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = make_ids(i, 5 * N_TOKENS);
    const int order[] = {0, 1, 2, 0, 3};
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        run(rig, ids[order[i]], N_TOKENS);
        flush(rig);
    }
    const size_t n_kept_pages[] = {N_PAGES, N_PAGES - MAX_FILES / 8, N_PAGES, N_PAGES};
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        assert_int_equal(run_restarted(state, sizes, &scratch, ids[i], N_TOKENS),
                         n_kept_pages[i] * PAGE_TOKENS);

    run(rig, ids[0], 5 * N_TOKENS); /* larger than the limit */
    flush(rig);
    assert_in_range(count_files(&scratch, ".page"), 0, MAX_FILES);
    assert_int_equal(run_restarted(state, sizes, &scratch, ids[0], 5 * N_TOKENS),
                     (MAX_FILES - MAX_FILES / 8) * PAGE_TOKENS);
    rig_close(rig);
    for (size_t i = 0; i < COUNT_OF(ids); i++) free(ids[i]);
    remove_scratch(&scratch);
}

struct hang {
    struct io_task task;
    sem_t ends;
};

static void run_hang(struct io_task *task) { sem_wait(&((struct hang *)task)->ends); }

static void passes_go_on_while_the_disk_hangs(void **state) {
    struct scratch scratch = make_scratch();
    int32_t *ids = make_ids(0, 3000), *other = make_ids(1, 3000);
    run_restarted(state, CARD, &scratch, ids, 3000);
    struct rig *rig = open_on_disk(state, CARD, &scratch, NO_LIMIT);
    struct disk_cache *disk = rig->cache.disk;
    struct hang hangs[MAX_WORKERS + 1];
    for (size_t i = 0; i < COUNT_OF(hangs); i++) {
        sem_init(&hangs[i].ends, 0, 0);
        workers_submit(i ? disk->reader.workers : disk->writer.workers, &hangs[i].task, run_hang);
    }
    disk->reader.patience_seconds = 1e9;
    idem_job *fetcher = submit(rig, (idem_request){ids, 3000, .max_tokens = 1});
    idem_job *talker = submit(rig, (idem_request){other, 10, .max_tokens = 50});
    for (size_t n_steps = 1; n_steps <= 50; n_steps++) {
        step(rig);
        assert_int_equal(talker->result.n_tokens, 10 + n_steps);
    }
    close_job(rig, talker);
    assert_int_equal(fetcher->position, 0);
    disk->reader.patience_seconds = 0;
    assert_int_equal(finish(rig, fetcher), 0);
    run(rig, other, 3000);
    assert_in_range(disk->writer.n_saves, 2, MAX_SAVES);
    for (size_t i = 0; i < COUNT_OF(hangs); i++) sem_post(&hangs[i].ends);
    flush(rig);
    rig_close(rig);
    assert_int_equal(run_restarted(state, CARD, &scratch, other, 3000), 2048);
    free(ids);
    free(other);
    remove_scratch(&scratch);
}

static int open_model(void **state) {
    return idem_model_open_random("tiny", NULL, (idem_model **)state, NULL) != IDEM_OK;
}

static int close_model(void **state) {
    idem_model_close(*state);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_budget_gives_every_job_its_own_prefix),
        cmocka_unit_test(memory_is_flat_over_10000_requests),
        cmocka_unit_test(older_pages_are_the_mapped_ones),
        cmocka_unit_test(a_prefix_that_arrives_together_is_read_once),
        cmocka_unit_test(a_lone_prompt_takes_one_more_pass_and_can_change_its_tail),
        cmocka_unit_test(snapshots_lie_at_turns_forks_and_strides),
        cmocka_unit_test(salts_and_missing_logprobs_are_misses),
        cmocka_unit_test(a_cancelled_prefill_keeps_what_it_finished),
        cmocka_unit_test(short_jobs_move_beside_long_ones),
        cmocka_unit_test(a_flood_of_short_prompts_fills_passes_and_spares_a_long_conversation),
        cmocka_unit_test(a_conversation_comes_back_from_host_memory),
        cmocka_unit_test(a_long_prompt_is_paced_only_beside_a_reply),
        cmocka_unit_test(pacing_lets_256_clients_fill_their_passes),
        cmocka_unit_test(any_budget_and_any_damage_give_every_job_its_own_prefix),
        cmocka_unit_test(saved_states_lie_before_turns_forks_and_tails_and_at_strides),
        cmocka_unit_test(a_long_reply_is_saved_while_passes_run_ahead),
        cmocka_unit_test(jobs_that_arrive_together_fetch_once),
        cmocka_unit_test(a_bad_entry_costs_only_what_follows_it_and_is_written_again),
        cmocka_unit_test(the_least_recently_used_prefix_loses_its_end_first),
        cmocka_unit_test(passes_go_on_while_the_disk_hangs),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
