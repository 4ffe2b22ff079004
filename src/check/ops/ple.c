/* Checks of the n-gram embedding's way into the streams. */
#include <math.h>

#include "check/harness/bounds.h"
#include "check/harness/reference.h"
#include "check/ops/mixer.h"
#include "check/suites.h"

struct ple_case {
    const char *name;
    struct hc_shape shape;
    struct sequences sequences;
    bool every_chunk;
};

/* Some keys are zero, which is a gate of its own, and some keys and values are dominated by epsilon. */
static void shape_input(const void *context, int row, int width, float *values) {
    (void)context;
    int part = width / (HC_WIDTH + 1);
    for (int i = 0; i < width; i++) {
        int kind = (row + i / part) % 11;
        if (kind < 2) values[i] *= kind ? 1e-3f : 0;
    }
}

struct ple_judging {
    const struct mixer *mixer;
    struct ple_layer layer; /* on the host */
    double roundoff;
};

static double gate_of(double d) { return reference_sigmoid(((d > 0) - (d < 0)) * sqrt(fmax(fabs(d), 1e-6))); }

/* The root is steep near zero, so the gate's error is found by trying both ends of its argument's. */
static struct bounded stream_gate(const struct ple_judging *j, int row, int first, float *key, float *query) {
    int width = j->mixer->workload.hc.width;
    rows_read(&j->mixer->in, row, first, width, key);
    rows_read(&j->mixer->extra, row, first, width, query);
    double factor = reference_inverse_rms(key, width, j->layer.epsilon) *
                    reference_inverse_rms(query, width, j->layer.epsilon) / sqrt(width);
    double d = 0, scale = 0;
    for (int i = 0; i < width; i++) {
        double term =
            factor * key[i] * j->layer.key_norm[first + i] * query[i] * j->layer.query_norm[first + i];
        d += term;
        scale += fabs(term);
    }
    double gate = gate_of(d), error = summing_error(width, scale);
    return (struct bounded){gate, fmax(gate_of(d + error) - gate, gate - gate_of(d - error)) +
                                      function_error(gate)};
}

/* The convolution's inputs are rounded to activations, and the gated values before them may be too. */
static void judge_stream(const void *context, int index, float *scratch, struct verdict *verdict) {
    const struct ple_judging *j = context;
    const struct hc_shape *shape = &j->mixer->workload.hc;
    int width = shape->width, row = index / HC_WIDTH, first = index % HC_WIDTH * width;
    int position = sequences_position(&j->mixer->sequences, row);
    /* The sums are short, and the tolerance allows for keeping them in f32. */
    float *value = scratch, *other = value + width, *sums = other + width, *errors = sums + width;
    for (int i = 0; i < width; i++) sums[i] = errors[i] = 0;
    struct bounded gate = {0, 0};
    for (int tap = 0; tap < shape->ple_taps; tap++) {
        int back = (shape->ple_taps - 1 - tap) * shape->ple_dilation;
        if (back > position) continue;
        gate = stream_gate(j, row - back, first, value, other);
        rows_read(&j->mixer->in, row - back, HC_WIDTH * width, width, value);
        double factor = reference_inverse_rms(value, width, j->layer.epsilon / (gate.value * gate.value));
        /* The norm undoes the gate, and its error with it, but for epsilon's share of the mean square. */
        double share = j->layer.epsilon * pow(factor / gate.value, 2);
        double relative = 2 * j->roundoff + share * gate.error / gate.value;
        const float *conv = j->layer.conv + (size_t)tap * HC_WIDTH * (size_t)width + first;
        for (int i = 0; i < width; i++) {
            double normed = value[i] * factor * j->layer.conv_norm[first + i];
            sums[i] += (float)(conv[i] * normed);
            errors[i] +=
                (float)(fabsf(conv[i]) * (relative * fabs(normed) + rounding_error(j->mixer->in.type, 0)));
        }
    }
    /* The last tap has left this row's gate and value. silu's slope is below 1.1. */
    for (int i = 0; i < width; i++) {
        double before = rows_at(&j->mixer->extra, row, first + i), silu = reference_silu(sums[i]);
        verdict_add(verdict, row, first + i, before + gate.value * value[i] + silu,
                    (gate.error + j->roundoff * gate.value) * fabsf(value[i]) + 1.1 * errors[i] +
                        function_error(silu) + rounding_error(TYPE_F32, before));
    }
}

static void call_ple(struct trial *trial, const struct mixer *mixer, const struct mixer_pass *pass) {
    struct ple_layer layer = *(const struct ple_layer *)mixer->layer;
    layer.states = pass->states.device;
    layer.slot_bytes = pass->states.stride;
    rows_copy(trial, &pass->out, &pass->extra);
    trial->backend->ops->ple(trial->backend, &layer, pass->in.device, device_floats(&pass->out));
}

static void run_case(struct trial *trial, const void *parameters) {
    const struct ple_case *c = parameters;
    const struct backend *backend = trial->backend;
    int wide = HC_WIDTH * c->shape.width, n_rows = sequences_start(&c->sequences, c->sequences.count);
    struct rows key_norm = rows_uniform(trial, wide, 0.5, 1.5), query_norm = rows_uniform(trial, wide, -2, 2);
    struct rows conv_norm = rows_uniform(trial, wide, 0.5, 1.5);
    struct rows conv = rows_uniform(trial, c->shape.ple_taps * wide, -1, 1);
    struct ple_layer layer = {device_floats(&key_norm), device_floats(&query_norm), device_floats(&conv_norm),
                              device_floats(&conv), .epsilon = 1e-6f};
    struct mixer mixer = {.workload = {.hc = c->shape},
                          .layer = &layer,
                          .state_bytes =
                              (size_t)ple_kept_rows(&c->shape) * activation_row_bytes(backend, wide),
                          .call = call_ple,
                          .sequences = c->sequences,
                          .out_type = TYPE_F32,
                          .out_width = wide,
                          .restarts = true};
    mixer.in = rows_input(trial, backend->activation_type, n_rows, wide + c->shape.width, shape_input, NULL);
    mixer.extra = rows_input(trial, TYPE_F32, n_rows, wide, NULL, NULL);

    struct ple_judging judging = {&mixer, .roundoff = mixer_roundoff(backend)};
    judging.layer = (struct ple_layer){host_floats(&key_norm), host_floats(&query_norm),
                                       host_floats(&conv_norm), host_floats(&conv), .epsilon = layer.epsilon};
    struct rows whole = mixer_run_whole(trial, &mixer);
    expect_near(trial, "whole", &whole,
                (struct judging){judge_stream, &judging, n_rows * HC_WIDTH, 4 * (size_t)c->shape.width});
    mixer_expect_same(trial, &mixer, &whole, c->every_chunk);
}

static const struct ple_case SMALL[] = {
    {"chunks", {32, 8, 4, 3, HC_WIDTH}, {1, {70}}, true},
    {"batch", {160, 8, 4, 3, HC_WIDTH}, {6, {30, 1, 9, 10, 3, 8}}, false},
    {"two-taps", {64, 8, 2, 2, HC_WIDTH}, {2, {20, 2}}, false},
    {"width-2560", {2560, 320, 4, 3, HC_WIDTH}, {1, {12}}, false},
};

static const struct ple_case FULL[] = {
    {"chunks", {32, 8, 4, 3, HC_WIDTH}, {2, {300, 70}}, true},
    {"batch", {160, 8, 4, 3, HC_WIDTH}, {6, {2100, 1, 9, 10, 3, 8}}, false},
    {"two-taps", {64, 8, 2, 2, HC_WIDTH}, {2, {200, 2}}, true},
    {"width-2560", {2560, 320, 4, 3, HC_WIDTH}, {3, {300, 7, 70}}, true},
};

void check_ple(struct harness *harness) {
    const struct ple_case *cases = harness->full ? FULL : SMALL;
    size_t n_cases = harness->full ? COUNT_OF(FULL) : COUNT_OF(SMALL);
    for (size_t i = 0; i < n_cases; i++) trial_run(harness, run_case, &cases[i], "ple/%s", cases[i].name);
}
