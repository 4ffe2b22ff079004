/* Checks of offloaded experts against the same experts on the device, and of what crosses the bus. */
#include <inttypes.h>

#include "check/ops/product.h"
#include "check/suites.h"

enum { FEW_ROWS = 2, ROWS_AN_EXPERT = 16, SCATTER = 7919 };

struct cache_case {
    struct moe_shape shape;
    int n_cached, n_layers;
};

struct layer {
    struct experts_spec spec;
    struct experts *kept, *offloaded;
};

struct subject {
    const struct cache_case *c;
    struct layer *layers;
    uint64_t record_bytes; /* of one expert in each layer */
};

/* As many experts as are cached, all over the layer. */
static void favour_some(const void *context, int row, int width, float *values) {
    (void)row;
    const struct cache_case *c = context;
    for (int i = 0; i < c->n_cached; i++) values[(i + 1) * SCATTER % (width - 1)] += 20;
}

static void close_offload(void *object) {
    struct backend *backend = object;
    backend->ops->offload_close(backend);
}

static struct subject open_layers(struct trial *trial, const struct cache_case *c) {
    const struct moe_shape *shape = &c->shape;
    struct subject s = {c, trial_host(trial, (size_t)c->n_layers, sizeof *s.layers), 0};
    struct offload_spec *specs = trial_host(trial, (size_t)c->n_layers, sizeof *specs);
    for (int i = 0; i < c->n_layers; i++) {
        struct experts_spec *spec = &s.layers[i].spec;
        enum tensor_type type = i % 3 ? TYPE_Q4_0 : TYPE_Q8_0;
        spec->shape = *shape;
        spec->gate = random_experts(trial, type, shape->n_experts, shape->ffn_size, shape->width);
        spec->up = random_experts(trial, type, shape->n_experts, shape->ffn_size, shape->width);
        spec->down = random_experts(trial, type, shape->n_experts, shape->width, shape->ffn_size);
        s.record_bytes += 3 * tensor_bytes(spec->gate);
        s.layers[i].kept = trial_experts(trial, spec);
        specs[i] = (struct offload_spec){
            .experts_spec = spec, .n_cached = c->n_cached, .experts = &s.layers[i].offloaded};
    }
    idem_error err;
    trial_hold(trial, trial->backend, close_offload);
    trial_require(trial, trial->backend->ops->offload_open(trial->backend, specs, c->n_layers, &err), &err);
    return s;
}

/* Every layer gets the same routes, so all use and keep the same experts. Each adds to the last one's output.
 * Returns the counts of one layer, but the bytes of all. */
static struct offload_counts run_pass(struct trial *trial, const struct subject *s, int n_rows,
                                      row_shaper *router) {
    struct backend *backend = trial->backend;
    const struct backend_ops *ops = backend->ops;
    const struct moe_shape *shape = &s->c->shape;
    const struct holding *mark = trial->holdings;
    struct rows routes = rows_input(trial, TYPE_F32, n_rows, shape->n_experts + 1, router, s->c);
    struct rows in = rows_input(trial, backend->activation_type, n_rows, shape->width, NULL, NULL);
    struct rows want = rows_clone(trial, &in, 0, n_rows), got = rows_clone(trial, &in, 0, n_rows);
    const int32_t *zeros = trial_host(trial, (size_t)n_rows, sizeof *zeros);
    const struct span span = {.n_rows = n_rows, .pages = zeros};
    const struct batch batch = {n_rows, 1, zeros, .spans = &span};
    struct offload_counts before = ops->count_offload(backend);
    ops->begin_pass(backend, &batch);
    for (int i = 0; i < s->c->n_layers; i++) {
        ops->enter_layer(backend);
        ops->moe(backend, s->layers[i].offloaded, device_floats(&routes), in.device, n_rows, got.device,
                 NULL);
        ops->leave_layer(backend);
    }
    for (int i = 0; i < s->c->n_layers; i++)
        ops->moe(backend, s->layers[i].kept, device_floats(&routes), in.device, n_rows, want.device, NULL);
    rows_fetch(trial, &want);
    expect_same(trial, "streamed against kept on the device", &got, &want, 0);
    struct offload_counts after = ops->count_offload(backend);
    trial_release(trial, mark);
    uint64_t n_layers = (uint64_t)s->c->n_layers;
    return (struct offload_counts){.n_expert_uses = (after.n_expert_uses - before.n_expert_uses) / n_layers,
                                   .n_expert_hits = (after.n_expert_hits - before.n_expert_hits) / n_layers,
                                   .n_streamed_bytes = after.n_streamed_bytes - before.n_streamed_bytes};
}

static void expect_brought(struct trial *trial, const struct subject *s, const char *what,
                           struct offload_counts seen, uint64_t n_experts) {
    if (seen.n_streamed_bytes != n_experts * s->record_bytes)
        trial_fail(trial, "%s brought %" PRIu64 " bytes, not the %" PRIu64 " of %" PRIu64 " experts a layer",
                   what, seen.n_streamed_bytes, n_experts * s->record_bytes, n_experts);
}

static void run_case(struct trial *trial, const void *parameters) {
    const struct cache_case *c = parameters;
    int many_rows = CEIL_DIV(ROWS_AN_EXPERT * c->shape.n_experts, c->shape.n_chosen);
    uint64_t n_uncached = (uint64_t)(c->shape.n_experts - c->n_cached);
    trial_prepare(trial, (struct workload){.max_rows = many_rows, .max_context = many_rows, .moe = c->shape});
    struct subject s = open_layers(trial, c);
    for (int round = 0; round < (trial->full ? 20 : 1); round++) {
        struct offload_counts seen = run_pass(trial, &s, FEW_ROWS, NULL);
        expect_brought(trial, &s, "a short pass", seen, seen.n_expert_uses - seen.n_expert_hits);
        expect_brought(trial, &s, "a long pass", run_pass(trial, &s, many_rows, favour_some), n_uncached);
        expect_brought(trial, &s, "a pass to the most used experts",
                       run_pass(trial, &s, FEW_ROWS, favour_some), 0);
    }
    expect_brought(trial, &s, "a long pass to every expert", run_pass(trial, &s, many_rows, NULL),
                   n_uncached);
}

void check_expert_cache(struct harness *harness) {
    static const struct cache_case SMALL = {{70, 16, 32, 32, false}, 20, 3},
                                   FULL[] = {{{512, 10, 640, 320, false}, 11, 5},
                                             {{512, 16, 32, 32, false}, 300, 4},
                                             {{256, 8, 256, 64, false}, 12, 1}};
    if (!harness->backend->is_gpu) return;
    const struct cache_case *cases = harness->full ? FULL : &SMALL;
    for (size_t i = 0; i < (harness->full ? COUNT_OF(FULL) : 1); i++)
        trial_run(harness, run_case, &cases[i], "memory/cache-%d-of-%d", cases[i].n_cached,
                  cases[i].shape.n_experts);
}
