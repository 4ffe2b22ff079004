/* A model's file that changes while it is in use, and the SIGBUS handler that makes that survivable. */
#include "base/file_map.h"
#include "support/small_model.h"
#include "unit.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { HOST_HANDLER_STATUS = 42 };

static const idem_engine_options OPTIONS = {.device = "cpu", .context = 64, .n_threads = 2, .no_cache = true};
static const int32_t PROMPT[] = {0, 1, 2, 3, 2};

struct fixture {
    char *directory, *path, *other_path;
    struct buffer bytes;
};

static bool write_file(const char *path, int flags, const struct buffer *bytes) {
    int descriptor = open(path, O_WRONLY | O_CREAT | flags, 0600);
    bool is_written = write(descriptor, bytes->data, bytes->size) == (ssize_t)bytes->size;
    close(descriptor);
    return is_written;
}

static int set_up(void **state) {
    struct fixture *fixture = *state = calloc(1, sizeof *fixture);
    if (!fixture) return -1;
    fixture->directory = path_join(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "idem-test-XXXXXX");
    assert_non_null(mkdtemp(fixture->directory));
    fixture->path = path_join(fixture->directory, "model.gguf");
    fixture->other_path = path_join(fixture->directory, "other.gguf");
    struct small_tensor tensors[SMALL_MAX_TENSORS];
    size_t n_tensors = small_tensors(SMALL_NEXT, SMALL_GGUF, tensors);
    struct small_keys keys = {0};
    small_model_keys(&keys, SMALL_NEXT);
    small_data(&fixture->bytes, small_gguf_header(&fixture->bytes, &keys, tensors, n_tensors));
    buffer_free(&keys.bytes);
    assert_true(write_file(fixture->path, 0, &fixture->bytes));
    /* Past a tick of the clock that stamps files. */
    return nanosleep(&(struct timespec){.tv_nsec = 20 * 1000 * 1000}, NULL);
}

static int tear_down(void **state) {
    struct fixture *fixture = *state;
    unlink(fixture->path);
    unlink(fixture->other_path);
    int status = rmdir(fixture->directory);
    buffer_free(&fixture->bytes);
    free(fixture->path);
    free(fixture->other_path);
    free(fixture->directory);
    free(fixture);
    return status;
}

/* ---- What happens to the file ---- */

typedef void file_change(struct fixture *fixture);

static void overwrite(struct fixture *fixture) {
    fixture->bytes.data[fixture->bytes.size - 2] ^= 1;
    assert_true(write_file(fixture->path, 0, &fixture->bytes));
}

static void overwrite_and_restore_the_times(struct fixture *fixture) {
    struct stat before;
    assert_int_equal(stat(fixture->path, &before), 0);
    overwrite(fixture);
    assert_int_equal(
        utimensat(AT_FDCWD, fixture->path, (struct timespec[]){before.st_atim, before.st_mtim}, 0), 0);
}

static void cut_short(struct fixture *fixture) { assert_int_equal(truncate(fixture->path, 100), 0); }

static void replace_by_rename(struct fixture *fixture) {
    assert_true(write_file(fixture->other_path, 0, &(struct buffer){.data = "other", .size = 5}));
    assert_int_equal(rename(fixture->other_path, fixture->path), 0);
}

static void move_away(struct fixture *fixture) {
    assert_int_equal(rename(fixture->path, fixture->other_path), 0);
}
static void add_link(struct fixture *fixture) {
    assert_int_equal(link(fixture->path, fixture->other_path), 0);
}
static void change_mode(struct fixture *fixture) { assert_int_equal(chmod(fixture->path, 0400), 0); }

/* ---- Under an engine ---- */

static void assert_names_the_file(const struct fixture *fixture, idem_status status, const idem_error *err) {
    assert_int_equal(status, IDEM_ERR_IO);
    if (!strstr(err->message, fixture->path) || !strstr(err->message, "was changed while in use"))
        fail_msg("%s", err->message);
}

static void count_call(void *user, size_t position, const float *logits) {
    (void)position;
    (void)logits;
    ++*(int *)user;
}

static void check_harmful(struct fixture *fixture, file_change *change) {
    idem_model *model;
    idem_engine *engine, *later;
    idem_job *job;
    idem_error err;
    int n_calls = 0;
    const idem_request request = {.prompt = PROMPT,
                                  .n_prompt = COUNT_OF(PROMPT),
                                  .max_tokens = 2,
                                  .ignore_eos = true,
                                  .on_logits = count_call,
                                  .user = &n_calls};
    assert_int_equal(idem_model_open(fixture->path, NULL, &model, NULL), IDEM_OK);
    assert_int_equal(idem_engine_open(model, &OPTIONS, &engine, NULL), IDEM_OK);
    change(fixture);
    assert_int_equal(idem_job_open(engine, &request, &job, NULL), IDEM_OK);
    assert_names_the_file(fixture, idem_job_wait(job, &err), &err);
    assert_int_equal(idem_job_result(job)->finish, IDEM_FINISH_ERROR);
    assert_int_equal(idem_job_result(job)->n_tokens, COUNT_OF(PROMPT));
    assert_int_equal(n_calls, 0);

    char fingerprint[IDEM_FINGERPRINT_SIZE];
    assert_names_the_file(fixture, idem_fingerprint(model, &OPTIONS, fingerprint, &err), &err);
    assert_names_the_file(fixture, idem_engine_open(model, &OPTIONS, &later, &err), &err);
    idem_job_close(job);
    idem_engine_close(engine);
    idem_model_close(model);
}

static void no_hidden_row_leaves_either(void **state) {
    struct fixture *fixture = *state;
    const idem_request request = {.prompt = PROMPT, .n_prompt = COUNT_OF(PROMPT), .last_hidden = true};
    idem_model *model;
    idem_engine *engine;
    idem_job *job;
    idem_error err;
    assert_int_equal(idem_model_open(fixture->path, NULL, &model, NULL), IDEM_OK);
    assert_int_equal(idem_engine_open(model, &OPTIONS, &engine, NULL), IDEM_OK);
    overwrite(fixture);
    assert_int_equal(idem_job_open(engine, &request, &job, NULL), IDEM_OK);
    assert_names_the_file(fixture, idem_job_wait(job, &err), &err);
    assert_null(idem_job_result(job)->last_hidden);
    idem_job_close(job);
    idem_engine_close(engine);
    idem_model_close(model);
}

static float last_logprob(idem_engine *engine) {
    const idem_request request = {.prompt = PROMPT, .n_prompt = COUNT_OF(PROMPT), .prompt_logprobs = true};
    idem_job *job;
    idem_error err;
    assert_int_equal(idem_job_open(engine, &request, &job, NULL), IDEM_OK);
    if (idem_job_wait(job, &err) != IDEM_OK) fail_msg("%s", err.message);
    float logprob = idem_job_result(job)->logprobs[COUNT_OF(PROMPT) - 1];
    idem_job_close(job);
    return logprob;
}

static void check_harmless(struct fixture *fixture, file_change *change) {
    idem_model *model;
    idem_engine *engine;
    assert_int_equal(idem_model_open(fixture->path, NULL, &model, NULL), IDEM_OK);
    assert_int_equal(idem_engine_open(model, &OPTIONS, &engine, NULL), IDEM_OK);
    float before = last_logprob(engine);
    change(fixture);
    assert_true(last_logprob(engine) == before);
    idem_engine_close(engine);
    idem_model_close(model);
}

static void overwriting_is_an_error(void **state) { check_harmful(*state, overwrite); }
static void restored_times_hide_nothing(void **state) {
    check_harmful(*state, overwrite_and_restore_the_times);
}
static void truncating_is_an_error(void **state) { check_harmful(*state, cut_short); }
static void replacing_by_rename_is_harmless(void **state) { check_harmless(*state, replace_by_rename); }
static void moving_is_harmless(void **state) { check_harmless(*state, move_away); }
static void linking_is_harmless(void **state) { check_harmless(*state, add_link); }
static void another_mode_is_harmless(void **state) { check_harmless(*state, change_mode); }

/* ---- While it opens ---- */

struct rewriter {
    const struct fixture *fixture;
    atomic_bool is_done;
};

static void *rewrite(void *argument) {
    struct rewriter *rewriter = argument;
    while (!rewriter->is_done) write_file(rewriter->fixture->path, O_TRUNC, &rewriter->fixture->bytes);
    return NULL;
}

static void a_file_that_is_rewritten_as_it_opens_is_named(void **state) {
    const struct fixture *fixture = *state;
    struct rewriter rewriter = {fixture, false};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, rewrite, &rewriter), 0);
    int n_unnamed = 0;
    for (int n_caught = 0; n_caught < 3;) {
        idem_model *model;
        idem_error err;
        if (idem_model_open(fixture->path, NULL, &model, &err) != IDEM_OK) {
            n_unnamed += !strstr(err.message, fixture->path);
            n_caught += strstr(err.message, "was changed while in use") != NULL;
        }
        idem_model_close(model);
    }
    rewriter.is_done = true;
    pthread_join(thread, NULL);
    assert_int_equal(n_unnamed, 0);
}

/* ---- The host program's SIGBUS ---- */

static void host_handler(int number) {
    (void)number;
    _exit(HOST_HANDLER_STATUS);
}

/* In a child with this action, reads past the end of a mapping of its own while a file_map is open. */
static int fault_elsewhere(const struct fixture *fixture, void (*action)(int)) {
    pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(SIGBUS, action);
        struct file_map map;
        if (file_map_open(fixture->path, &map, NULL) != IDEM_OK) _exit(1);
        int descriptor = open(fixture->other_path, O_RDWR | O_CREAT, 0600);
        const volatile char *empty = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, descriptor, 0);
        _exit(*empty);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static void other_faults_go_where_they_went_before(void **state) {
    int status = fault_elsewhere(*state, host_handler);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == HOST_HANDLER_STATUS);
    status = fault_elsewhere(*state, SIG_DFL);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGBUS);
}

static bool has_host_handler(void) {
    struct sigaction action;
    sigaction(SIGBUS, NULL, &action);
    return action.sa_handler == host_handler;
}

static void the_last_map_puts_the_handler_back(void **state) {
    struct fixture *fixture = *state;
    struct file_map first, second;
    signal(SIGBUS, host_handler);
    assert_int_equal(file_map_open(fixture->path, &first, NULL), IDEM_OK);
    assert_int_equal(file_map_open(fixture->path, &second, NULL), IDEM_OK);
    file_map_close(&first);
    cut_short(fixture);
    assert_int_equal(second.data[second.size - 1], 0);
    assert_false(has_host_handler());
    file_map_close(&second);
    assert_true(has_host_handler());
}

#define WITH_FILE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_FILE(overwriting_is_an_error),
        WITH_FILE(restored_times_hide_nothing),
        WITH_FILE(truncating_is_an_error),
        WITH_FILE(no_hidden_row_leaves_either),
        WITH_FILE(replacing_by_rename_is_harmless),
        WITH_FILE(moving_is_harmless),
        WITH_FILE(linking_is_harmless),
        WITH_FILE(another_mode_is_harmless),
        WITH_FILE(a_file_that_is_rewritten_as_it_opens_is_named),
        WITH_FILE(other_faults_go_where_they_went_before),
        WITH_FILE(the_last_map_puts_the_handler_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
