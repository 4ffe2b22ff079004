/* The speed of the main kernels, for the report. These are measurements and not checks: they are never
 * counted as passed. A real GPU gets the shapes of the 9B model. */
#include <math.h>
#include <stdio.h>

#include "check/ops/mixer.h"
#include "check/ops/product.h"
#include "check/suites.h"

enum { REPEATS = 4 }; /* of which the first may load the kernels */

struct sizes {
    int n_rows, n_outputs, n_cols;
    size_t rotated_bytes; /* one-row products cycle through this much of weights, more than a cache holds */
    struct gdn_shape gdn;
    struct attention_shape attention;
};

static const struct sizes ON_GPU = {
    2048,
    12288,
    4096,
    256 << 20,
    {.n_key_heads = 16, .n_value_heads = 32},
    {.n_heads = 16, .n_kv_heads = 4, .head_size = 256, .rope_size = 64, .gated = true}};
static const struct sizes ON_CPU = {
    256,
    3584,
    1024,
    0,
    {.n_key_heads = 16, .n_value_heads = 16},
    {.n_heads = 8, .n_kv_heads = 2, .head_size = 256, .rope_size = 64, .gated = true}};
static const struct sizes EMULATED = {
    64,
    64,
    256,
    0,
    {.n_key_heads = 1, .n_value_heads = 1},
    {.n_heads = 1, .n_kv_heads = 1, .head_size = 256, .rope_size = 64, .gated = true}};

/* The least time, on the device's own clock, that the marked part of `run` takes. */
static double best_seconds(struct trial *trial, void (*run)(struct trial *, const void *),
                           const void *subject) {
    struct backend *backend = trial->backend;
    double best = INFINITY;
    backend->profiling = true;
    for (int i = 0; i < REPEATS; i++) {
        const struct holding *mark = trial->holdings;
        backend->n_stages = 0;
        run(trial, subject);
        trial_release(trial, mark);
        trial_sync(trial);
        double seconds = 0; /* an operation may mark stages of its own */
        for (int stage = 0; stage < backend->n_stages; stage++) seconds += backend->stages[stage].seconds;
        best = fmin(best, seconds);
    }
    return best;
}

struct products {
    const struct sizes *sizes;
    enum tensor_type type;
    int n_rows, n_matrices;
    struct matrix **matrices;
    struct rows in, out;
};

static void run_products(struct trial *trial, const void *subject) {
    const struct products *p = subject;
    struct backend *backend = trial->backend;
    backend_mark(backend, "products");
    for (int i = 0; i < p->n_matrices; i++)
        backend->ops->matmul(backend, p->matrices[i], p->in.device, p->n_rows, p->out.device, false);
    backend_mark(backend, NULL);
}

static void time_product(struct trial *trial, const void *parameters) {
    struct products p = *(const struct products *)parameters;
    const struct sizes *sizes = p.sizes;
    struct matrix_spec spec = {.parts = {random_tensor(trial, p.type, sizes->n_outputs, sizes->n_cols)},
                               .n_parts = 1};
    size_t n_bytes = tensor_bytes(spec.parts);
    trial_prepare(trial, (struct workload){.max_rows = p.n_rows, .matrices = &spec, .n_matrices = 1});
    p.n_matrices = 1 + (p.n_rows == 1 ? (int)(sizes->rotated_bytes / MAX(n_bytes, 1)) : 0);
    p.matrices = trial_host(trial, (size_t)p.n_matrices, sizeof(struct matrix *));
    for (int i = 0; i < p.n_matrices; i++) p.matrices[i] = trial_matrix(trial, &spec);
    p.in = rows_input(trial, trial->backend->activation_type, p.n_rows, sizes->n_cols, NULL, NULL);
    p.out = rows_open(trial, p.in.type, p.n_rows, sizes->n_outputs, GUARD_BYTE);
    double seconds = best_seconds(trial, run_products, &p) / p.n_matrices;
    if (p.n_rows == 1)
        trial_figure(trial, seconds, 1e-9 * (double)n_bytes, "GB/s of weights");
    else
        trial_figure(trial, seconds, 2e-12 * p.n_rows * sizes->n_outputs * sizes->n_cols, "TFLOP/s");
}

static void run_mixer(struct trial *trial, const void *mixer) { mixer_run_whole(trial, mixer); }

static void time_mixer(struct trial *trial, struct mixer mixer, int n_rows, int width) {
    mixer.sequences = (struct sequences){1, {n_rows}};
    mixer.in = rows_input(trial, trial->backend->activation_type, n_rows, width, NULL, NULL);
    trial_figure(trial, best_seconds(trial, run_mixer, &mixer), 1e-3 * n_rows, "tokens/ms");
}

static const float *uniform_floats(struct trial *trial, int count, double low, double high) {
    struct rows rows = rows_uniform(trial, count, low, high);
    return device_floats(&rows);
}

static void time_gdn(struct trial *trial, const void *parameters) {
    const struct sizes *sizes = parameters;
    const float *vector = uniform_floats(trial, GDN_CONV_TAPS * gdn_conv_width(&sizes->gdn), -1, 1);
    struct gdn_layer layer = {.conv = vector,
                              .decay = uniform_floats(trial, sizes->gdn.n_value_heads, -0.2, -0.01),
                              .dt_bias = vector,
                              .norm = vector,
                              .epsilon = 1e-6f};
    time_mixer(trial, mixer_of_gdn(trial->backend, sizes->gdn, &layer), sizes->n_rows,
               gdn_input_width(&sizes->gdn));
}

static void time_attention(struct trial *trial, const void *parameters) {
    const struct sizes *sizes = parameters;
    const float *vector = uniform_floats(trial, sizes->n_rows * sizes->attention.rope_size, -1, 1);
    struct attention_layer layer = {.q_norm = vector, .k_norm = vector, .epsilon = 1e-6f, .rope = vector};
    time_mixer(trial, mixer_of_attention(trial->backend, sizes->attention, &layer), sizes->n_rows,
               attention_input_width(&sizes->attention));
}

void measure_speeds(struct harness *harness) {
    struct backend *backend = harness->backend;
    const struct sizes *sizes = backend->is_emulated ? &EMULATED : backend->is_gpu ? &ON_GPU : &ON_CPU;
    const enum tensor_type types[] = {backend_saturates(backend) ? TYPE_F16 : TYPE_BF16, TYPE_Q4_K};
    harness->measuring = true;
    for (size_t i = 0; i < 2 * COUNT_OF(types); i++) {
        struct products p = {.sizes = sizes, .type = types[i / 2], .n_rows = i % 2 ? 1 : sizes->n_rows};
        trial_run(harness, time_product, &p, "speed/product/%s/%dx%dx%d", type_info(p.type)->name, p.n_rows,
                  sizes->n_outputs, sizes->n_cols);
    }
    trial_run(harness, time_gdn, sizes, "speed/gdn/%d-heads/%d-tokens", sizes->gdn.n_value_heads,
              sizes->n_rows);
    trial_run(harness, time_attention, sizes, "speed/attention/%d-heads/%d-tokens", sizes->attention.n_heads,
              sizes->n_rows);
    backend->profiling = harness->measuring = false;
}
