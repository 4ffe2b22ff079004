/* Memory: the plan against budgets of every size, what the forward pass really takes, and the rotary table.
 */
#include "unit.h"

#include <math.h>
#include <string.h>

#include "engine/plan/plan.h"
#include "forward/rope.h"

#define GIB ((size_t)1 << 30)

/* The CPU's table, with a memory size that a test sets and a count of what is allocated. */
struct metered_ops {
    struct backend_ops ops;
    const struct backend_ops *real;
    size_t available, allocated;
    int n_allowed; /* allocations that will succeed */
};

struct fixture {
    idem_model *model;
    struct backend *backend;
    struct metered_ops metered;
};

static struct metered_ops *meter(struct backend *backend) { return (struct metered_ops *)backend->ops; }

static size_t available_bytes(struct backend *backend) { return meter(backend)->available; }

static idem_status alloc(struct backend *backend, size_t n_bytes, void **device, idem_error *err) {
    *device = NULL;
    if (meter(backend)->n_allowed-- == 0) return FAIL(err, IDEM_ERR_MEMORY, "refused");
    meter(backend)->allocated += n_bytes;
    return meter(backend)->real->alloc(backend, n_bytes, device, err);
}

static idem_status prepare(struct backend *backend, const struct workload *workload, idem_error *err) {
    meter(backend)->allocated += backend->ops->scratch_bytes(backend, workload);
    return meter(backend)->real->prepare(backend, workload, err);
}

static idem_status matrix_open(struct backend *backend, const struct matrix_spec *spec, struct matrix **out,
                               idem_error *err) {
    meter(backend)->allocated += backend->ops->matrix_bytes(backend, spec);
    return meter(backend)->real->matrix_open(backend, spec, out, err);
}

static void set_up(struct fixture *fixture, const char *shape, double yarn_factor) {
    assert_int_equal(idem_model_open_random(
                         shape,
                         &(idem_model_options){.yarn_factor = yarn_factor, .no_mtp = true, .no_vision = true},
                         &fixture->model, NULL),
                     IDEM_OK);
    const idem_engine_options options = {.device = "cpu", .n_threads = 1};
    assert_int_equal(plan_open_backend(fixture->model, &options, &fixture->backend, NULL), IDEM_OK);
    const struct backend_ops *real = fixture->backend->ops;
    fixture->metered =
        (struct metered_ops){.ops = *real, .real = real, .available = 100 * GIB, .n_allowed = 100};
    fixture->metered.ops.available_bytes = available_bytes;
    fixture->metered.ops.alloc = alloc;
    fixture->metered.ops.prepare = prepare;
    fixture->metered.ops.matrix_open = matrix_open;
    fixture->backend->ops = &fixture->metered.ops;
}

static void tear_down(struct fixture *fixture) {
    backend_close(fixture->backend);
    idem_model_close(fixture->model);
}

static idem_status make(struct fixture *fixture, idem_engine_options options, idem_plan *plan,
                        idem_error *err) {
    struct engine_limits limits;
    return plan_make(fixture->model, &options, fixture->backend, plan, &limits, err);
}

static size_t total(const idem_plan *plan) {
    return plan->weight_bytes + plan->kv_bytes + plan->state_bytes + plan->scratch_bytes + plan->cache_bytes;
}

static void defaults_fit_any_memory_and_use_it(void **state) {
    (void)state;
    struct fixture fixture;
    set_up(&fixture, "9b:q8_0", 0);
    idem_plan roomy, plan;
    assert_int_equal(make(&fixture, (idem_engine_options){0}, &roomy, NULL), IDEM_OK);
    assert_int_equal(roomy.context, 262144);
    assert_int_equal(roomy.chunk, fixture.backend->default_chunk);
    for (size_t spare = GIB / 4; spare < 16 * GIB; spare += spare / 3) {
        fixture.metered.available = roomy.weight_bytes + spare;
        assert_int_equal(make(&fixture, (idem_engine_options){0}, &plan, NULL), IDEM_OK);
        assert_in_range(total(&plan), fixture.metered.available - spare / 16, fixture.metered.available);
        assert_in_range(plan.chunk, 64, roomy.chunk);
        assert_in_range(plan.max_sequences, 1, roomy.max_sequences);
        assert_true(spare < GIB || plan.kv_bytes > spare / 2);
    }
    tear_down(&fixture);
}

/* The CPU, planned for as if it were a card. Its KV is twice a card's, and its states are smaller. */
static void a_card_serves_many_and_paces_its_prompts(void **state) {
    (void)state;
    struct fixture fixture;
    set_up(&fixture, "9b:bf16", 0);
    fixture.backend->is_gpu = true;
    fixture.backend->default_chunk = 4096;
    fixture.metered.available = 78 * GIB;
    idem_plan plan;
    struct engine_limits limits;
    assert_int_equal(plan_make(fixture.model, NULL, fixture.backend, &plan, &limits, NULL), IDEM_OK);
    assert_true(plan.max_sequences == 256 && plan.context == 262144);
    assert_int_equal(limits.pacing.work, 1280);
    /* 8 layers of 16 heads of 256, twice, against 6.9 billion weights. */
    assert_true(fabs(limits.pacing.work_a_key * 6.9e9 / (8 * 16 * 256 * 2) - 1) < 0.01);
    tear_down(&fixture);
}

static void explicit_sizes_are_kept_or_refused(void **state) {
    (void)state;
    struct fixture fixture;
    set_up(&fixture, "9b:q8_0", 0);
    const idem_engine_options options = {
        .context = 10000, .chunk = 1000, .max_sequences = 7, .cache_memory = GIB, .draft = IDEM_DRAFT_OFF};
    idem_plan plan;
    idem_error err;
    assert_int_equal(make(&fixture, options, &plan, NULL), IDEM_OK);
    fixture.metered.available = total(&plan);
    assert_int_equal(make(&fixture, options, &plan, NULL), IDEM_OK);
    assert_true(plan.context == 10000 && plan.chunk == 1000 && plan.max_sequences == 7);
    assert_in_range(plan.cache_bytes, GIB - GIB / 100, GIB);
    fixture.metered.available--;
    assert_int_equal(make(&fixture, options, &plan, &err), IDEM_ERR_MEMORY);
    assert_non_null(strstr(err.message, "KV 628.00 MiB for a context of 10000"));
    assert_int_equal(make(&fixture, (idem_engine_options){.context = 10000}, &plan, NULL), IDEM_OK);
    fixture.metered.available = GIB;
    assert_int_equal(make(&fixture, (idem_engine_options){0}, &plan, &err), IDEM_ERR_MEMORY);
    assert_non_null(strstr(err.message, "1.00 GiB available"));
    assert_non_null(strstr(err.message, "smaller model"));

    fixture.metered.available = 100 * GIB;
    assert_int_equal(make(&fixture, (idem_engine_options){.context = 100}, &plan, NULL), IDEM_OK);
    assert_true(plan.context == 100 && plan.chunk == 128 && plan.max_sequences == 2);
    const idem_engine_options bad[] = {{.context = -1},
                                       {.context = MAX_CONTEXT + 1},
                                       {.chunk = MAX_CHUNK + 1},
                                       {.max_sequences = MAX_SEQUENCES + 1}};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_int_equal(idem_engine_plan(fixture.model, &bad[i], &plan, NULL), IDEM_ERR_ARGUMENT);
    tear_down(&fixture);
}

/* Each allocation is refused in turn; the sanitizers see whether that leaks. */
static void the_plan_is_what_gets_allocated(void **state) {
    (void)state;
    const char *shapes[] = {"tiny", "tiny-plain"};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct fixture fixture;
        set_up(&fixture, shapes[i], 0);
        idem_plan plan;
        struct engine_limits limits;
        assert_int_equal(plan_make(fixture.model, NULL, fixture.backend, &plan, &limits, NULL), IDEM_OK);
        struct forward *forward = NULL;
        for (int n_allowed = 0; !forward; n_allowed++) {
            assert_in_range(n_allowed, 0, 5);
            fixture.metered.n_allowed = n_allowed;
            fixture.metered.allocated = 0;
            idem_status status =
                forward_open(fixture.model, fixture.backend, &limits.forward, &forward, NULL);
            assert_int_equal(status, forward ? IDEM_OK : IDEM_ERR_MEMORY);
        }
        assert_int_equal(fixture.metered.allocated, total(&plan));
        forward_close(forward);
        tear_down(&fixture);
    }
}

/* An angle has been through at most eight roundings to f32, each of 2^-24. */
static void check_rope_row(const struct model_config *config, const float *row, int position) {
    const struct rope_config *rope = &config->rope;
    int size = config->attention.rope_size;
    double low =
        fmax(floor(size * log(rope->original_context / (2 * M_PI * 32)) / (2 * log(rope->theta))), 0);
    double high =
        fmin(ceil(size * log(rope->original_context / (2 * M_PI)) / (2 * log(rope->theta))), size - 1);
    double scale = 1 + 0.1 * log(rope->yarn_factor);
    for (int i = 0; i < size / 2; i++) {
        double ramp = fmin(fmax((i - low) / (high - low), 0), 1);
        double angle = position * pow(rope->theta, -2.0 * i / size) * (1 - ramp + ramp / rope->yarn_factor);
        double error = hypot(row[2 * i] - scale * cos(angle), row[2 * i + 1] - scale * sin(angle));
        if (!(error <= (angle + 1) * scale * 0x1p-21))
            fail_msg("position %d, pair %d: %g", position, i, error);
    }
}

static void rope_is_filled_as_far_as_it_is_reached(void **state) {
    (void)state;
    for (int factor = 1; factor <= 4; factor += 3) {
        struct fixture fixture;
        set_up(&fixture, "tiny", factor);
        const struct model_config *config = &fixture.model->config;
        struct rope rope;
        assert_int_equal(rope_open(&rope, config, 3001, 0, fixture.backend, NULL), IDEM_OK);
        rope_reach(&rope, fixture.backend, 10);
        assert_in_range(rope.n_filled, 10, 1000);
        rope_reach(&rope, fixture.backend, 3001);
        for (int position = 0; position < 3001; position++)
            check_rope_row(config, rope.table + position * config->attention.rope_size, position);
        rope_close(&rope, fixture.backend);
        tear_down(&fixture);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_fit_any_memory_and_use_it),
        cmocka_unit_test(a_card_serves_many_and_paces_its_prompts),
        cmocka_unit_test(explicit_sizes_are_kept_or_refused),
        cmocka_unit_test(the_plan_is_what_gets_allocated),
        cmocka_unit_test(rope_is_filled_as_far_as_it_is_reached),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
