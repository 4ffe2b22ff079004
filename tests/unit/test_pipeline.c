/* Several devices: that they work at the same time, and that none fails unnoticed. */
#include "unit.h"

#include <semaphore.h>
#include <time.h>

#include "engine/devices.h"
#include "engine/plan/plan.h"

enum { N_ROWS = 64, N_LEGS = 2, PATIENCE_SECONDS = 300 /* only a hang takes this long */ };

struct watched_ops {
    struct backend_ops ops;
    const struct backend_ops *real;
    sem_t arrived, *other;
    int n_microbatches, meeting_microbatch;
    bool met;
};

struct rig {
    idem_model *model;
    struct pipeline pipeline;
    struct watched_ops watched[N_LEGS];
};

/* The first rank's second microbatch and the second rank's first each wait for the other. */
static void begin_pass(struct backend *backend, const struct batch *batch) {
    struct watched_ops *watched = (struct watched_ops *)backend->ops;
    if (watched->n_microbatches++ == watched->meeting_microbatch) {
        sem_post(&watched->arrived);
        watched->met =
            sem_timedwait(watched->other, &(struct timespec){time(NULL) + PATIENCE_SECONDS, 0}) == 0;
    }
    watched->real->begin_pass(backend, batch);
}

static idem_status fail_to_sync(struct backend *backend, idem_error *err) {
    (void)backend;
    return FAIL(err, IDEM_ERR_DEVICE, "gone");
}

static void rig_open(struct rig *rig) {
    const idem_engine_options options = {
        .device = "cpu,cpu", .context = N_ROWS, .chunk = N_ROWS, .n_threads = 1};
    idem_plan plan;
    struct engine_limits limits;
    assert_int_equal(idem_model_open_random("tiny-plain:f32", NULL, &rig->model, NULL), IDEM_OK);
    assert_int_equal(devices_open(rig->model, &options, &rig->pipeline, NULL), IDEM_OK);
    assert_int_equal(plan_pipeline(rig->model, &options, &rig->pipeline, &plan, &limits, NULL), IDEM_OK);
    assert_int_equal(plan.piece_rows, N_ROWS / 4);
    assert_int_equal(pipeline_load(&rig->pipeline, NULL), IDEM_OK);
    for (int i = 0; i < N_LEGS; i++) {
        struct backend *backend = rig->pipeline.ranks[i].backend;
        struct watched_ops *watched = &rig->watched[i];
        *watched = (struct watched_ops){*backend->ops, backend->ops, .other = &rig->watched[1 - i].arrived,
                                        .meeting_microbatch = 1 - i};
        assert_int_equal(sem_init(&watched->arrived, 0, 0), 0);
        watched->ops.begin_pass = begin_pass;
        backend->ops = &watched->ops;
    }
}

static idem_status run_and_close(struct rig *rig) {
    static const int32_t TOKENS[N_ROWS] = {0}, PAGES[] = {0};
    const struct batch batch = {N_ROWS, 1, TOKENS, .spans = &(struct span){.n_rows = N_ROWS, .pages = PAGES}};
    idem_status status = pipeline_pass(&rig->pipeline, &batch, (const int32_t *[]){TOKENS}, 0, NULL);
    pipeline_close(&rig->pipeline);
    idem_model_close(rig->model);
    return status;
}

static void the_devices_work_on_different_microbatches_at_once(void **state) {
    (void)state;
    struct rig rig = {0};
    rig_open(&rig);
    assert_int_equal(run_and_close(&rig), IDEM_OK);
    for (int i = 0; i < N_LEGS; i++) assert_true(rig.watched[i].met && rig.watched[i].n_microbatches == 4);
}

static void a_failure_of_the_first_device_fails_the_pass(void **state) {
    (void)state;
    struct rig rig = {0};
    rig_open(&rig);
    rig.watched[0].ops.sync = fail_to_sync;
    assert_int_equal(run_and_close(&rig), IDEM_ERR_DEVICE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_devices_work_on_different_microbatches_at_once),
        cmocka_unit_test(a_failure_of_the_first_device_fails_the_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
