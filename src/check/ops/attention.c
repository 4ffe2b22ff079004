/* Checks of attention, dense and sparse. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "check/harness/reference.h"
#include "check/ops/twins.h"
#include "check/suites.h"

/* Products of a query and a key value in the references of one check. */
static const double SMALL_SAMPLE = 3e7, FULL_SAMPLE = 6e8;

struct attention_case {
    const char *name;
    struct attention_shape shape;
    struct sequences sequences;
    bool norms, every_chunk;
};

/* Scores get a deviation of 2, from here or from the q norm, so that single keys matter in a long context. */
static void shape_input(const void *context, int row, int width, float *values) {
    const struct attention_case *c = context;
    (void)row, (void)width;
    for (int i = 0; i < attention_query_width(&c->shape); i++) values[i] *= 2;
}

/* The first position that has more whole blocks than it keeps. */
static int first_sparse(const struct attention_shape *shape) {
    return (shape->n_kept_blocks + 1) * QSA_BLOCK - 1;
}

struct listing {
    const struct attention_case *c;
    struct rows lists;
    uint64_t key;
};

/* Blocks spread over a random range: from neighbours to the whole context. The stale list of a dense row
 * must never be followed. */
static void make_list(void *context, int row, int thread) {
    const struct listing *job = context;
    (void)thread;
    int32_t *list = host_list(&job->lists, row);
    int64_t n_kept = job->lists.width,
            n_blocks = (sequences_position(&job->c->sequences, row) + 1) / QSA_BLOCK;
    if (n_blocks <= n_kept) {
        if (row % 2) list[0] = QSA_SPOILT;
        return;
    }
    uint64_t key = random_bits(job->key, (uint64_t)row);
    int64_t first = (int64_t)(random_bits(key, QSA_MAX_KEPT) % (uint64_t)(n_blocks - n_kept + 1));
    int64_t range = row % 3 == 0 ? n_kept : n_blocks - first;
    if (row % 3 == 2) first = 0, range = n_blocks;
    for (int i = 0; i < n_kept; i++) {
        int64_t low = i * range / n_kept, high = (i + 1) * range / n_kept;
        list[i] = (int32_t)(first + low + (int64_t)(random_bits(key, (uint64_t)i) % (uint64_t)(high - low)));
    }
}

static struct rows random_lists(struct trial *trial, const struct attention_case *c, int n_rows) {
    struct listing job = {c, rows_of_lists(trial, n_rows, c->shape.n_kept_blocks), trial_key(trial)};
    pool_run(trial->backend->pool, make_list, &job, n_rows);
    rows_send(trial, &job.lists);
    return job.lists;
}

/* For one sequence. Nothing that follows QSA_SPOILT is a block. */
static void expect_spoilt_lists(struct trial *trial, const struct mixer *mixer, const struct rows *whole) {
    int first = first_sparse(&mixer->workload.attention);
    for (int row = first; row < whole->n_rows; row++) {
        if (!row_is_spoilt(row)) continue;
        int32_t *list = memset(host_list(&mixer->extra, row), GUARD_BYTE, mixer->extra.row_bytes);
        list[0] = QSA_SPOILT;
    }
    rows_send(trial, &mixer->extra);
    struct rows out = mixer_run_whole(trial, mixer);
    expect_spoilt(trial, "with spoilt lists", &out, whole, first);
}

struct attention_judging {
    const struct attention_case *c;
    const struct rows *in, *lists;
    struct attention_layer layer; /* on the host */
    double *key_values;           /* [kv_head][row][2][head_size] */
    float *scratch;               /* [thread][input width] */
    int step;                     /* one in this many pairs of a row and a head is compared */
    double tolerance;             /* relative to the reference's scale */
};

static double *key_value_at(const struct attention_judging *j, int kv_head, int row) {
    return j->key_values +
           ((size_t)kv_head * (size_t)j->in->n_rows + (size_t)row) * 2 * j->c->shape.head_size;
}

static void make_key_values(void *context, int row, int thread) {
    const struct attention_judging *j = context;
    float *in = j->scratch + (size_t)thread * (size_t)j->in->width;
    rows_read(j->in, row, 0, j->in->width, in);
    for (int kv_head = 0; kv_head < j->c->shape.n_kv_heads; kv_head++)
        reference_key_value(&j->c->shape, &j->layer, kv_head, sequences_position(&j->c->sequences, row), in,
                            key_value_at(j, kv_head, row));
}

static void judge_row(const void *context, int row, float *in, struct verdict *verdict) {
    const struct attention_judging *j = context;
    const struct attention_shape *shape = &j->c->shape;
    int position = sequences_position(&j->c->sequences, row), group = shape->n_heads / shape->n_kv_heads;
    /* Some head is compared at the first tokens and on both sides of every other page's edge. */
    bool edge = position < 4 || (position + 1) % (2 * PAGE_TOKENS) < 2;
    struct attention_layer layer = j->layer;
    if (shape->n_kept_blocks) {
        layer.selected = host_list(j->lists, row);
        edge = abs(position - first_sparse(shape)) <= QSA_BLOCK; /* or around the change to sparse rows */
    }
    int first_head =
        (int)(random_bits(0, (uint64_t)row) % (uint64_t)(edge ? MIN(j->step, shape->n_heads) : j->step));
    struct estimate out[MAX_HEAD_SIZE];
    for (int head = first_head; head < shape->n_heads; head += j->step) {
        rows_read(j->in, row, 0, j->in->width, in);
        reference_attention(shape, &layer, head, position, in, key_value_at(j, head / group, row - position),
                            out);
        for (int i = 0; i < shape->head_size; i++)
            verdict_add(verdict, row, head * shape->head_size + i, out[i].value, j->tolerance * out[i].scale);
    }
}

static void expect_reference(struct trial *trial, struct attention_judging *j, struct rows *whole) {
    const struct attention_shape *shape = &j->c->shape;
    struct pool *pool = trial->backend->pool;
    int n_keys = shape->n_kept_blocks ? first_sparse(shape) : sequences_longest(&j->c->sequences) / 2;
    double n_products = (double)whole->n_rows * n_keys * whole->width;
    j->step = 1 + (int)(n_products / (trial->full ? FULL_SAMPLE : SMALL_SAMPLE));
    /* Rounding q and k moves a score of deviation 2 by about 1.2 roundoffs, and the weight is rounded too.
     * Sixteen leave room for the largest of millions of such errors. */
    j->tolerance = 16 * mixer_roundoff(trial->backend);
    j->key_values = trial_host(
        trial, (size_t)whole->n_rows * (size_t)(2 * shape->n_kv_heads * shape->head_size), sizeof(double));
    j->scratch = trial_host(trial, (size_t)pool_size(pool) * (size_t)j->in->width, sizeof(float));
    pool_run(pool, make_key_values, j, whole->n_rows);
    expect_near(trial, "whole", whole, (struct judging){judge_row, j, whole->n_rows, (size_t)j->in->width});
}

static void run_case(struct trial *trial, const void *parameters) {
    const struct attention_case *c = parameters;
    int n_rows = sequences_start(&c->sequences, c->sequences.count);
    struct rows q_norm = {0}, k_norm = {0};
    if (c->norms) {
        q_norm = rows_uniform(trial, c->shape.head_size, 1, 3);
        k_norm = rows_uniform(trial, c->shape.head_size, 0.5, 1.5);
    }
    struct rows rope = rows_rope(trial, sequences_longest(&c->sequences), c->shape.rope_size);
    struct attention_layer layer = {.q_norm = device_floats(&q_norm),
                                    .k_norm = device_floats(&k_norm),
                                    .epsilon = 1e-6f,
                                    .rope = device_floats(&rope)};
    struct mixer mixer = mixer_of_attention(trial->backend, c->shape, &layer);
    mixer.sequences = c->sequences;
    if (c->shape.n_kept_blocks) mixer.extra = random_lists(trial, c, n_rows);
    mixer.in = rows_input(trial, trial->backend->activation_type, n_rows, attention_input_width(&c->shape),
                          shape_input, c);

    struct attention_judging judging = {.c = c, .in = &mixer.in, .lists = &mixer.extra, .layer = layer};
    judging.layer.q_norm = host_floats(&q_norm);
    judging.layer.k_norm = host_floats(&k_norm);
    judging.layer.rope = host_floats(&rope);
    struct rows whole = mixer_run_whole(trial, &mixer);
    expect_reference(trial, &judging, &whole);
    mixer_expect_same(trial, &mixer, &whole, c->every_chunk);
    mixer_expect_twins(trial, &mixer, &whole);
    if (c->shape.n_kept_blocks && c->sequences.count == 1) expect_spoilt_lists(trial, &mixer, &whole);
}

/* The long sequences cross several of the segments in which a GPU reduces keys: 1024 or 2048, or 128
 * when emulated.
 */
static const struct attention_case SMALL[] = {
    {"no-rows", {1, 1, 64, 64, false, 0}, {1, {0}}, false, false},
    {"head-64/group-1", {2, 2, 64, 32, true, 0}, {1, {140}}, true, false},
    {"head-64/group-3/chunks", {3, 1, 64, 64, false, 0}, {1, {300}}, false, true},
    {"head-64/group-8/batch", {8, 1, 64, 16, false, 0}, {5, {140, 1, 65, 3, 64}}, true, false},
    {"head-128/group-4", {8, 2, 128, 128, false, 0}, {1, {140}}, true, false},
    {"head-128/group-1/batch", {1, 1, 128, 64, true, 0}, {3, {300, 129, 17}}, false, false},
    {"head-256/group-1/chunks", {1, 1, 256, 256, false, 0}, {1, {135}}, false, true},
    {"head-256/group-4", {4, 1, 256, 64, true, 0}, {1, {300}}, true, false},
    {"head-256/group-6/batch", {12, 2, 256, 64, true, 0}, {3, {70, 1, 20}}, true, false},
};

static const struct attention_case FULL[] = {
    {"no-rows", {1, 1, 64, 64, false, 0}, {1, {0}}, false, false},
    {"head-64/group-1", {2, 2, 64, 32, true, 0}, {1, {6500}}, true, false},
    {"head-64/group-3/chunks", {9, 3, 64, 64, false, 0}, {1, {3100}}, false, true},
    {"head-64/group-8/batch", {8, 1, 64, 16, false, 0}, {6, {4200, 1, 2049, 3, 2048, 65}}, true, false},
    {"head-128/group-4/chunks", {8, 2, 128, 128, false, 0}, {2, {2100, 300}}, true, true},
    {"head-128/group-1/batch", {2, 2, 128, 64, true, 0}, {3, {6500, 1029, 17}}, false, false},
    {"head-256/group-1", {1, 1, 256, 256, false, 0}, {1, {2100}}, false, false},
    {"head-256/group-4/chunks", {16, 4, 256, 64, true, 0}, {1, {6500}}, true, true},
    {"head-256/group-6/batch", {24, 4, 256, 64, true, 0}, {4, {4200, 1, 2049, 70}}, true, false},
    {"head-256/group-8", {16, 2, 256, 64, true, 0}, {1, {2100}}, true, false},
};

void check_attention(struct harness *harness) {
    const struct attention_case *cases = harness->full ? FULL : SMALL;
    size_t n_cases = harness->full ? COUNT_OF(FULL) : COUNT_OF(SMALL);
    for (size_t i = 0; i < n_cases; i++)
        trial_run(harness, run_case, &cases[i], "attention/%s", cases[i].name);
}

static const struct attention_case SMALL_SPARSE[] = {
    {"kept-4/group-2/chunks", {2, 1, 256, 64, true, 4}, {1, {70}}, true, true},
    {"kept-4/group-12/batch", {24, 2, 256, 64, true, 4}, {4, {40, 1, 20, 19}}, true, false},
    {"kept-20/group-12", {12, 1, 256, 64, true, 20}, {1, {100}}, true, false},
    {"kept-36/group-2/batch", {4, 2, 256, 64, false, 36}, {2, {160, 3}}, false, false},
};

static const struct attention_case FULL_SPARSE[] = {
    {"kept-4/group-2/chunks", {4, 2, 256, 64, true, 4}, {1, {300}}, true, true},
    {"kept-20/group-12/batch", {24, 2, 256, 64, true, 20}, {6, {400, 1, 83, 84, 3, 129}}, true, false},
    {"kept-512/group-12/chunks", {24, 2, 256, 64, true, 512}, {1, {2400}}, true, true},
    {"kept-512/group-12/batch", {12, 1, 256, 64, true, 512}, {4, {4200, 1, 2052, 70}}, true, false},
    {"kept-512/group-2/long", {2, 1, 256, 64, false, 512}, {2, {34000, 3}}, false, false},
};

void check_sparse_attention(struct harness *harness) {
    const struct attention_case *cases = harness->full ? FULL_SPARSE : SMALL_SPARSE;
    size_t n_cases = harness->full ? COUNT_OF(FULL_SPARSE) : COUNT_OF(SMALL_SPARSE);
    for (size_t i = 0; i < n_cases; i++)
        trial_run(harness, run_case, &cases[i], "qsa/sparse/%s", cases[i].name);
}

/* ---- The int8 KV ---- */

/* Some groups are zero, and some have an outlier. */
static void shape_groups(const void *context, int row, int width, float *values) {
    shape_input(context, row, width, values);
    float *group = values + width - (1 + row % 4) * KV_INT8_GROUP;
    if (row % 5 == 1) memset(group, 0, KV_INT8_GROUP * sizeof *group);
    if (row % 5 == 2) group[row % KV_INT8_GROUP] = row % 2 ? 9 : -9;
}

static void shape_no_turn(const void *context, int row, int width, float *values) {
    (void)context, (void)row;
    for (int i = 0; i < width; i++) values[i] = i % 2 ? 0 : 1;
}

/* The context is a mixer, whose inputs it repeats with the keys and values that int8 keeps. */
static void shape_as_kept(const void *context, int row, int width, float *values) {
    const struct mixer *mixer = context;
    rows_read(&mixer->in, row, 0, width, values);
    for (float *x = values + attention_query_width(&mixer->workload.attention); x < values + width;
         x += KV_INT8_GROUP) {
        float largest = 0;
        for (int i = 0; i < KV_INT8_GROUP; i++) largest = fmaxf(largest, fabsf(x[i]));
        int exponent;
        float fraction = frexpf(largest / 127, &exponent),
              scale = ldexpf(ceilf(fraction * 256), exponent - 8);
        for (int i = 0; scale > 0 && i < KV_INT8_GROUP; i++)
            x[i] = (float)rint((double)x[i] * (1 / scale)) * scale;
    }
}

static void end_int8(void *backend) { ((struct backend *)backend)->int8_kv = false; }

/* Without a norm or a turn, a key is its input. The result must then be exactly that of the plain KV, given
 * inputs that have been through int8. */
static void run_int8_case(struct trial *trial, const void *parameters) {
    const struct attention_case *c = parameters;
    struct backend *backend = trial->backend;
    int n_rows = sequences_start(&c->sequences, c->sequences.count), width = attention_input_width(&c->shape);
    struct rows rope = rows_input(trial, TYPE_F32, sequences_longest(&c->sequences), c->shape.rope_size,
                                  shape_no_turn, NULL);
    struct attention_layer layer = {.rope = device_floats(&rope)};
    struct mixer mixer = mixer_of_attention(backend, c->shape, &layer);
    mixer.sequences = c->sequences;
    if (c->shape.n_kept_blocks) mixer.extra = random_lists(trial, c, n_rows);
    mixer.in = rows_input(trial, backend->activation_type, n_rows, width, shape_groups, c);
    struct mixer plain = mixer;
    plain.in = rows_input(trial, backend->activation_type, n_rows, width, shape_as_kept, &mixer);
    struct rows want = mixer_run_whole(trial, &plain);
    rows_fetch(trial, &want);

    trial_hold(trial, backend, end_int8);
    backend->int8_kv = true;
    mixer.page_bytes = backend->ops->kv_page_bytes(backend, &c->shape);
    struct rows whole = mixer_run_whole(trial, &mixer);
    expect_same(trial, "against the plain KV", &whole, &want, 0);
    mixer_expect_same(trial, &mixer, &want, c->every_chunk);
    if (c->shape.n_kept_blocks && c->sequences.count == 1) expect_spoilt_lists(trial, &mixer, &want);
}

static const struct attention_case SMALL_INT8[] = {
    {"head-64/batch", {3, 1, 64, 64, false, 0}, {3, {140, 1, 65}}, false, false},
    {"head-128", {2, 2, 128, 64, true, 0}, {1, {70}}, false, false},
    {"head-256", {2, 1, 256, 64, true, 0}, {1, {70}}, false, false},
    {"sparse", {2, 2, 256, 64, true, 2}, {1, {135}}, false, false},
};

static const struct attention_case FULL_INT8[] = {
    {"head-64/batch", {9, 3, 64, 64, false, 0}, {6, {4200, 1, 2049, 3, 2048, 65}}, false, false},
    {"head-128", {8, 2, 128, 128, false, 0}, {2, {2100, 300}}, false, false},
    {"head-256/chunks", {16, 4, 256, 64, true, 0}, {1, {2200}}, false, true},
    {"sparse/kept-20/chunks", {24, 2, 256, 64, true, 20}, {1, {700}}, false, true},
    {"sparse/kept-512/batch", {12, 1, 256, 64, true, 512}, {3, {9000, 2200, 70}}, false, false},
};

void check_int8_kv(struct harness *harness) {
    const struct attention_case *cases = harness->full ? FULL_INT8 : SMALL_INT8;
    size_t n_cases = harness->full ? COUNT_OF(FULL_INT8) : COUNT_OF(SMALL_INT8);
    for (size_t i = 0; i < n_cases; i++)
        trial_run(harness, run_int8_case, &cases[i], "kv-int8/%s", cases[i].name);
}
