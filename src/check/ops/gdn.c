/* Checks of the Gated DeltaNet. */
#include "check/harness/reference.h"
#include "check/ops/twins.h"
#include "check/suites.h"

enum gdn_data {
    DATA_PLAIN,
    DATA_WEAK_DECAY,   /* the state carries over thousands of tokens */
    DATA_STRONG_DECAY, /* exp of minus a chunk's summed decay overflows */
    DATA_ZERO_BETA,    /* runs of tokens that write nothing, the first token and whole chunks among them */
    DATA_REPEATED_KEYS /* with beta near 1 and weak decay: the worst case for the chunked form's inverse */
};

struct gdn_case {
    const char *name;
    struct gdn_shape shape;
    struct sequences sequences;
    enum gdn_data data;
    bool every_chunk;
};

static void shape_input(const void *context, int row, int width, float *values) {
    const struct gdn_case *c = context;
    int n_heads = c->shape.n_value_heads, n_keys = c->shape.n_key_heads * GDN_HEAD_SIZE;
    float *k = values + n_keys, *a = values + width - n_heads, *b = a - n_heads;
    for (int head = 0; head < n_heads; head++) {
        if (c->data == DATA_STRONG_DECAY && row % 3) a[head] += 100;
        if (c->data == DATA_ZERO_BETA && (row < 3 || row % 200 >= 60) && row % 200 < 135) b[head] = -200;
        if (c->data == DATA_REPEATED_KEYS) b[head] += 4;
    }
    if (c->data == DATA_REPEATED_KEYS)
        for (int i = 0; i < n_keys; i++) k[i] = random_normal((uint64_t)(row / 100), (uint64_t)i);
}

struct gdn_judging {
    const struct gdn_case *c;
    const struct rows *in;
    struct gdn_layer layer; /* on the host */
    double tolerance;       /* relative to the reference's scale */
};

static void judge_head(const void *context, int index, float *in, struct verdict *verdict) {
    const struct gdn_judging *j = context;
    int sequence = index / j->c->shape.n_value_heads, head = index % j->c->shape.n_value_heads;
    int start = sequences_start(&j->c->sequences, sequence);
    struct gdn_head memory = {0};
    struct estimate out[GDN_HEAD_SIZE];
    for (int row = start; row < start + j->c->sequences.lengths[sequence]; row++) {
        rows_read(j->in, row, 0, j->in->width, in);
        reference_gdn(&j->c->shape, &j->layer, head, in, &memory, out);
        for (int i = 0; i < GDN_HEAD_SIZE; i++)
            verdict_add(verdict, row, head * GDN_HEAD_SIZE + i, out[i].value, j->tolerance * out[i].scale);
    }
}

/* The chunked form rounds about six operands on the way to an output (q, k, v, the inverse, the updates and
 * the state), which makes a deviation of one roundoff. Sixteen leave room for the largest of millions of
 * errors, in a column of the state that is larger than most. With repeated keys each of a chunk's 64 updates
 * undoes the one before while their errors stay, which makes the largest errors four times as large. */
static double gdn_tolerance(const struct backend *backend, enum gdn_data data) {
    return (data == DATA_REPEATED_KEYS ? 64 : 16) * mixer_roundoff(backend);
}

static void run_case(struct trial *trial, const void *parameters) {
    const struct gdn_case *c = parameters;
    int n_heads = c->shape.n_value_heads, n_rows = sequences_start(&c->sequences, c->sequences.count);
    double fastest = c->data == DATA_PLAIN ? -0.2 : c->data == DATA_STRONG_DECAY ? -2 : -1e-3;
    struct rows conv = rows_uniform(trial, GDN_CONV_TAPS * gdn_conv_width(&c->shape), -1, 1);
    struct rows decay = rows_uniform(trial, n_heads, fastest, fastest / 20);
    struct rows dt_bias = rows_uniform(trial, n_heads, -1, 1);
    struct rows norm = rows_uniform(trial, GDN_HEAD_SIZE, 0.5, 1.5);
    struct gdn_layer layer = {.conv = device_floats(&conv),
                              .decay = device_floats(&decay),
                              .dt_bias = device_floats(&dt_bias),
                              .norm = device_floats(&norm),
                              .epsilon = 1e-6f};
    struct mixer mixer = mixer_of_gdn(trial->backend, c->shape, &layer);
    mixer.sequences = c->sequences;
    mixer.in = rows_input(trial, trial->backend->activation_type, n_rows, gdn_input_width(&c->shape),
                          shape_input, c);

    struct gdn_judging judging = {c, &mixer.in, layer, gdn_tolerance(trial->backend, c->data)};
    judging.layer.conv = host_floats(&conv);
    judging.layer.decay = host_floats(&decay);
    judging.layer.dt_bias = host_floats(&dt_bias);
    judging.layer.norm = host_floats(&norm);
    struct rows whole = mixer_run_whole(trial, &mixer);
    expect_near(trial, "whole", &whole,
                (struct judging){judge_head, &judging, c->sequences.count * n_heads, (size_t)mixer.in.width});
    mixer_expect_same(trial, &mixer, &whole, c->every_chunk);
    mixer_expect_twins(trial, &mixer, &whole);
}

static const struct gdn_case SMALL[] = {
    {"chunks", {1, 1, false, false}, {1, {135}}, DATA_WEAK_DECAY, true},
    /* Enough chunks for the emulated card to solve a key head's value heads together, if they are few enough.
     */
    {"grouped-heads", {2, 6, false, false}, {1, {195}}, DATA_PLAIN, false},
    {"tiled-heads", {2, 8, true, false}, {1, {195}}, DATA_PLAIN, false},
    {"many-heads", {2, 10, false, false}, {1, {195}}, DATA_PLAIN, false},
    {"batch", {2, 2, false, false}, {5, {66, 1, 130, 3, 64}}, DATA_PLAIN, false},
    {"sigmoid-gate", {1, 2, false, true}, {2, {70, 3}}, DATA_PLAIN, false},
    {"weak-decay", {1, 1, false, false}, {1, {400}}, DATA_WEAK_DECAY, false},
    {"strong-decay", {1, 1, false, false}, {1, {135}}, DATA_STRONG_DECAY, false},
    {"zero-beta", {1, 1, false, false}, {1, {210}}, DATA_ZERO_BETA, false},
    {"repeated-keys", {1, 1, false, false}, {1, {210}}, DATA_REPEATED_KEYS, false},
};

static const struct gdn_case FULL[] = {
    {"chunks", {2, 6, false, false}, {2, {1100, 300}}, DATA_WEAK_DECAY, true},
    {"0.8b-heads", {16, 16, false, false}, {1, {600}}, DATA_PLAIN, false},
    {"9b-heads", {16, 32, false, false}, {1, {600}}, DATA_PLAIN, true},
    {"27b-heads", {16, 48, false, false}, {1, {600}}, DATA_PLAIN, false},
    {"27b-tiled-heads", {16, 48, true, false}, {3, {200, 1, 70}}, DATA_PLAIN, false},
    {"long-tiled-heads", {4, 16, true, false}, {1, {4400}}, DATA_PLAIN, false},
    {"many-heads", {4, 20, false, false}, {1, {4400}}, DATA_PLAIN, false},
    {"batch", {2, 6, true, false}, {6, {660, 1, 2049, 3, 64, 129}}, DATA_PLAIN, false},
    {"sigmoid-gate", {16, 48, true, true}, {2, {200, 3}}, DATA_PLAIN, false},
    {"weak-decay", {2, 6, false, false}, {1, {16385}}, DATA_WEAK_DECAY, false},
    {"strong-decay", {2, 6, false, false}, {1, {1100}}, DATA_STRONG_DECAY, false},
    {"zero-beta", {2, 6, false, false}, {1, {1100}}, DATA_ZERO_BETA, false},
    {"repeated-keys", {2, 6, false, false}, {1, {1100}}, DATA_REPEATED_KEYS, false},
};

void check_gdn(struct harness *harness) {
    static const int LENGTHS[] = {0, 1, 2, 3, 4, 63, 64, 65, 129, 1024, 4097, 16385};
    for (size_t i = 0; i < COUNT_OF(LENGTHS) && (harness->full || LENGTHS[i] < 1024); i++) {
        struct gdn_case c = {.shape = {1, harness->full ? 3 : 1, false, false},
                             .sequences = {1, {LENGTHS[i]}}};
        trial_run(harness, run_case, &c, "gdn/length-%d", LENGTHS[i]);
    }
    const struct gdn_case *cases = harness->full ? FULL : SMALL;
    size_t n_cases = harness->full ? COUNT_OF(FULL) : COUNT_OF(SMALL);
    for (size_t i = 0; i < n_cases; i++) trial_run(harness, run_case, &cases[i], "gdn/%s", cases[i].name);
}
