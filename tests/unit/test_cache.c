/* The policies of the scheduler and of the cache in memory. */
#include "cache_rig.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

/* ---- Random workloads ---- */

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
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
