/* The policies of the cache on disk. */
#include "cache_rig.h"

#include <ftw.h>
#include <glob.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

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

int main(void) {
    const struct CMUnitTest tests[] = {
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
