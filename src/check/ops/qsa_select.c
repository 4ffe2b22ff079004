/* Checks of the block scorer and its top-k. They must give the bits of a naive form: the back end's own
 * matmul of each query head with the keys, and then ReLU, the sum and a stable sort on the host. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/harness/bounds.h"
#include "check/harness/reference.h"
#include "check/ops/mixer.h"
#include "check/suites.h"

enum {
    MAX_INPUT_WIDTH = 17 * 256, /* of the shapes below */
    NAIVE_ROWS = 64,            /* of one matmul */
    SMALL_SAMPLE = 1 << 12,     /* scores that are compared with f64 */
    FULL_SAMPLE = 1 << 17,
    WINNING_BYTE = 0x7B /* a large number in every float type: as a stale key it is chosen if it is read */
};

enum select_data {
    DATA_PLAIN,
    DATA_INTEGERS,  /* small ones, whose sums are exact in any order */
    DATA_EQUAL,     /* one key, so that all of a row's scores are equal */
    DATA_TIES,      /* five keys, so that many scores are equal at the cut */
    DATA_NEAR_TIES, /* scores that differ only in their last bits */
    DATA_RISING,    /* the best blocks are neighbours, and come last */
    DATA_PEAKS,     /* as rising, but one block of each page; the last page's lies ahead of some queries */
    DATA_ZEROS,     /* nearly every product is negative, -0 or +0 */
    DATA_WIDE,      /* in their exponents */
    DATA_CANCELLING,
    DATA_NOT_FINITE, /* some keys, some queries and all the stale keys */
    N_DATA
};

static const char *const DATA_NAMES[N_DATA] = {"plain",     "integers",   "equal",     "ties",
                                               "near-ties", "rising",     "peaks",     "zeros",
                                               "wide",      "cancelling", "not-finite"};

struct select_case {
    int n_kept;
    struct sequences contexts;
    int n_queries[MIXER_SEQUENCES]; /* the last rows of each context */
    enum select_data data;
};

struct shaped_case {
    const struct select_case *c;
    struct index_shape shape;
};

/* A run's outputs, or what they should be. */
struct selection {
    struct rows lists, scores;
};

struct scoring {
    const struct select_case *c;
    struct index_shape shape;
    enum tensor_type operand;
    bool is_exact;
    struct sequences spans;  /* of the queries */
    struct sequences blocks; /* whole ones, of which `keys` holds the sequences' end to end */
    struct rows queries, keys;
    struct cells pages;
    struct selection want; /* on the host only */
    int step;              /* one in this many scores is compared with f64 */
};

/* ---- Data ---- */

static float widened(const struct scoring *s, int row, int i, float noise) {
    uint64_t reach = s->operand == TYPE_F16 ? 13 : 40;
    return ldexpf(noise, (int)(random_bits((uint64_t)row, (uint64_t)i) % (2 * reach)) - (int)reach);
}

/* The block's number, in three digits that every 16-bit type can hold. */
static float rising(int block, int i) { return i < 3 ? ldexpf((float)(block >> 6 * i & 63), 6 * i - 6) : 0; }

static float key_value(const struct scoring *s, int block, int i, const float *noise) {
    int size = s->shape.head_size;
    switch (s->c->data) {
    case DATA_INTEGERS: return roundf(2 * noise[i]);
    case DATA_EQUAL: return random_normal(0, (uint64_t)i);
    case DATA_TIES: return random_normal(random_bits(1, (uint64_t)block) % 5, (uint64_t)i);
    case DATA_NEAR_TIES: return i < 2 ? noise[i] * 0x1p-12f : 1;
    case DATA_RISING: return rising(block, i);
    case DATA_PEAKS: return block % (PAGE_TOKENS / QSA_BLOCK) == 12 ? rising(block, i) : 0;
    case DATA_ZEROS:
        return block % 97 == 96 ? noise[i] : block % 3 == 0 ? -1.0f : block % 3 == 1 ? -0.0f : 0.0f;
    case DATA_WIDE: return widened(s, block, i, noise[i]);
    case DATA_CANCELLING:
        return i % 61 == 60 ? noise[i] : (i < size / 2 ? 1000.0f : -1000.0f) * noise[i % (size / 2)];
    default: return noise[i];
    }
}

static float query_value(const struct scoring *s, int row, int i, const float *noise) {
    int size = s->shape.head_size;
    switch (s->c->data) {
    case DATA_INTEGERS: return roundf(2 * noise[i]);
    case DATA_NEAR_TIES:
    case DATA_ZEROS: return fabsf(noise[i]);
    case DATA_RISING:
    case DATA_PEAKS: return i % size < 3 ? 1 : noise[i];
    case DATA_WIDE: return widened(s, -row - 1, i, noise[i]);
    case DATA_CANCELLING: return i % size % (size / 2) >= 57 ? 0 : noise[i - i % size + i % (size / 2)];
    case DATA_NOT_FINITE: return i == 0 && row % 11 == 5 ? NAN : noise[i];
    default: return noise[i];
    }
}

/* Values are exact as operands, so that matmul does not round them again. A query row's raw key is NaN. */
static void shape_values(const void *context, int row, int width, float *values) {
    const struct scoring *s = context;
    float noise[MAX_INPUT_WIDTH];
    memcpy(noise, values, (size_t)width * sizeof *values);
    for (int i = 0; i < width; i++) {
        float value =
            width == s->shape.head_size ? key_value(s, row, i, noise) : query_value(s, row, i, noise);
        values[i] = i < index_query_width(&s->shape) ? round_to_type(s->operand, value) : NAN;
    }
}

static void fill_pages(struct trial *trial, struct scoring *s) {
    size_t key_bytes = s->keys.row_bytes;
    s->pages = cells_open(trial, &s->c->contexts, PAGE_TOKENS / QSA_BLOCK * key_bytes, true);
    size_t n_bytes = (size_t)s->pages.n_cells * s->pages.stride;
    uint8_t *host = trial_host(trial, n_bytes, 1);
    memset(host, s->c->data == DATA_NOT_FINITE ? NAN_BYTE : WINNING_BYTE, n_bytes);
    const uint8_t *key = s->keys.host;
    for (int i = 0; i < s->blocks.count; i++)
        for (int block = 0; block < s->blocks.lengths[i]; block++, key += key_bytes)
            memcpy(host + cells_key_offset(&s->pages, i, block), key, key_bytes);
    trial->backend->ops->upload(trial->backend, s->pages.device, host, n_bytes);
}

/* ---- What is expected ---- */

struct query {
    int sequence, position;
    int n_scores; /* 0 in a row that is dense or spoilt */
    bool spoilt;
};

static struct query query_at(const struct scoring *s, int row) {
    struct query q = {0};
    while (row >= sequences_start(&s->spans, q.sequence + 1)) q.sequence++;
    q.position = s->c->contexts.lengths[q.sequence] - (sequences_start(&s->spans, q.sequence + 1) - row);
    int n_blocks = (q.position + 1) / QSA_BLOCK;
    q.spoilt = n_blocks > s->c->n_kept && isnan(rows_at(&s->queries, row, 0));
    q.n_scores = n_blocks > s->c->n_kept && !q.spoilt ? n_blocks : 0;
    return q;
}

struct ranked {
    float score;
    int32_t block;
};

static int by_block(const void *a, const void *b) {
    return ((const struct ranked *)a)->block - ((const struct ranked *)b)->block;
}

static int by_rank(const void *a, const void *b) {
    float x = ((const struct ranked *)a)->score, y = ((const struct ranked *)b)->score;
    return x > y ? -1 : x < y ? 1 : by_block(a, b);
}

struct ranking {
    const struct scoring *s;
    int first_row;
    struct rows products;   /* [row][head] of every block */
    struct ranked *scratch; /* [thread][block] */
};

static void rank_row(void *context, int index, int thread) {
    const struct ranking *job = context;
    const struct selection *want = &job->s->want;
    int row = job->first_row + index, n_kept = job->s->c->n_kept, stride = row_stride(job->products.width);
    struct query q = query_at(job->s, row);
    if (!q.n_scores) return;
    int n_heads = job->s->shape.n_heads;
    const float *products = host_floats(&job->products) + (size_t)index * n_heads * (size_t)stride;
    float *scores = (float *)(want->scores.host + (size_t)row * want->scores.row_bytes);
    struct ranked *ranks = job->scratch + (size_t)thread * (size_t)stride;
    for (int block = 0; block < q.n_scores; block++) {
        float score = 0;
        for (int head = 0; head < n_heads; head++)
            if (products[head * stride + block] > 0) score += products[head * stride + block];
        scores[block] = score;
        ranks[block] = (struct ranked){score, block};
    }
    qsort(ranks, (size_t)q.n_scores, sizeof *ranks, by_rank);
    qsort(ranks, (size_t)n_kept, sizeof *ranks, by_block);
    for (int i = 0; i < n_kept; i++) host_list(&want->lists, row)[i] = ranks[i].block;
}

static void select_naively(struct trial *trial, const struct scoring *s, int sequence) {
    struct backend *backend = trial->backend;
    int n_blocks = s->blocks.lengths[sequence], end = sequences_start(&s->spans, sequence + 1);
    if (n_blocks <= s->c->n_kept) return;
    int size = s->shape.head_size, n_heads = s->shape.n_heads;
    const struct holding *mark = trial->holdings;
    struct rows keys = rows_slice(&s->keys, sequences_start(&s->blocks, sequence), n_blocks);
    struct matrix_spec spec = {.parts = {{keys.type, n_blocks, size, .data = keys.host}}, .n_parts = 1};
    trial_prepare(trial,
                  (struct workload){.max_rows = NAIVE_ROWS * n_heads, .matrices = &spec, .n_matrices = 1});
    struct matrix *matrix = trial_matrix(trial, &spec);
    struct rows heads = rows_open(trial, keys.type, NAIVE_ROWS * n_heads, size, NAN_BYTE);
    struct ranking job = {s, sequences_start(&s->spans, sequence), .scratch = NULL};
    job.products = rows_open(trial, TYPE_F32, heads.n_rows, n_blocks, GUARD_BYTE);
    job.scratch = trial_host(trial, (size_t)pool_size(backend->pool),
                             (size_t)row_stride(n_blocks) * sizeof *job.scratch);
    for (size_t n_bytes = n_heads * heads.row_bytes; job.first_row < end; job.first_row += NAIVE_ROWS) {
        int n_rows = MIN(NAIVE_ROWS, end - job.first_row);
        for (int i = 0; i < n_rows; i++)
            backend->ops->copy(backend, heads.device + (size_t)i * n_bytes,
                               rows_slice(&s->queries, job.first_row + i, 1).device, n_bytes);
        job.products.n_rows = n_rows * n_heads;
        backend->ops->matmul(backend, matrix, heads.device, job.products.n_rows, job.products.device, true);
        rows_fetch(trial, &job.products);
        pool_run(backend->pool, rank_row, &job, n_rows);
    }
    trial_release(trial, mark);
}

/* ReLU does not enlarge a head's error, and the sum of the heads rounds once for each but the first. */
static void judge_scores(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct scoring *s = context;
    struct query q = query_at(s, row);
    int size = s->shape.head_size, n_heads = s->shape.n_heads;
    float *query = scratch, *key = query + n_heads * size;
    rows_read(&s->queries, row, 0, n_heads * size, query);
    for (int block = q.n_scores - 1 - row % s->step; block >= 0; block -= s->step) {
        rows_read(&s->keys, sequences_start(&s->blocks, q.sequence) + block, 0, size, key);
        double want = 0, error = 0;
        for (int head = 0; head < n_heads; head++) {
            struct estimate sum = reference_dot(query + head * size, key, size);
            want += fmax(sum.value, 0);
            error += summing_error(size, sum.scale);
        }
        if (s->is_exact)
            verdict_add_exact(verdict, row, block, want);
        else
            verdict_add(verdict, row, block, want, error + (n_heads - 1) * rounding_error(TYPE_F32, want));
    }
}

/* ---- Running ---- */

/* Scores start as a negative number, which no score is. */
static struct selection run_rows(struct trial *trial, const struct scoring *s, int first_row, int n_rows,
                                 bool with_scores) {
    struct backend *backend = trial->backend;
    struct span spans[MIXER_SEQUENCES];
    struct batch batch = {0, 0, trial_host(trial, (size_t)n_rows, sizeof(int32_t)), .spans = spans};
    while (batch.n_rows < n_rows) {
        struct query q = query_at(s, first_row + batch.n_rows);
        int count = MIN(n_rows - batch.n_rows, s->c->contexts.lengths[q.sequence] - q.position);
        spans[batch.n_spans++] = (struct span){batch.n_rows, count, q.position, q.sequence,
                                               .pages = s->pages.order + s->pages.first_of[q.sequence]};
        batch.n_rows += count;
    }
    struct rows queries = rows_clone(trial, &s->queries, first_row, n_rows);
    struct selection got = {.lists = rows_of_lists(trial, n_rows, s->c->n_kept)};
    if (with_scores) {
        got.scores = rows_open(trial, TYPE_F32, n_rows, s->want.scores.width, GUARD_BYTE);
        backend->ops->fill(backend, got.scores.device, GUARD_BYTE, (size_t)n_rows * got.scores.row_bytes);
    }
    struct index_layer layer = {.keys = s->pages.device, .page_bytes = s->pages.stride};
    backend->ops->begin_pass(backend, &batch);
    backend->ops->select_blocks(backend, &layer, queries.device, (int32_t *)got.lists.device,
                                device_floats(&got.scores), row_stride(got.scores.width));
    rows_fetch(trial, &got.lists);
    rows_fetch(trial, &got.scores);
    return got;
}

static void expect_row(struct trial *trial, const struct scoring *s, const struct selection *got,
                       int first_row, int index) {
    int row = first_row + index;
    struct query q = query_at(s, row);
    char what[96];
    snprintf(what, sizeof what, "%d queries from row %d%s: row %d at position %d", got->lists.n_rows,
             first_row, got->scores.n_rows ? "" : " without scores", row, q.position);
    for (int block = 0; got->scores.n_rows && block < q.n_scores; block++) {
        if (host_list(&got->scores, index)[block] != host_list(&s->want.scores, row)[block])
            trial_fail(trial, "%s: block %d scores %.9g, and in the naive form %.9g", what, block,
                       rows_at(&got->scores, index, block), rows_at(&s->want.scores, row, block));
    }
    const int32_t *list = host_list(&got->lists, index), *want = host_list(&s->want.lists, row);
    if (q.spoilt && list[0] != QSA_SPOILT)
        trial_fail(trial, "%s is NaN, but its list starts with block %d", what, list[0]);
    for (int i = 0; !q.spoilt && i < s->c->n_kept; i++) {
        if (list[i] == want[i]) continue;
        if (!q.n_scores)
            trial_fail(trial, "%s is dense, but entry %d of its list became %d", what, i, list[i]);
        trial_fail(trial, "%s: entry %d of the list is block %d, and in the naive form %d", what, i, list[i],
                   want[i]);
    }
    if (q.n_scores)
        trial->n_identical += (size_t)s->c->n_kept + (size_t)(got->scores.n_rows ? q.n_scores : 0);
}

static void expect_rows(struct trial *trial, const struct scoring *s, int first_row, int n_rows,
                        bool with_scores) {
    const struct holding *mark = trial->holdings;
    struct selection got = run_rows(trial, s, first_row, n_rows, with_scores);
    if (with_scores && n_rows == s->queries.n_rows && s->c->data != DATA_NOT_FINITE)
        expect_near(trial, "scores", &got.scores,
                    (struct judging){judge_scores, s, n_rows, (size_t)index_input_width(&s->shape)});
    for (int i = 0; i < n_rows; i++) expect_row(trial, s, &got, first_row, i);
    trial_release(trial, mark);
}

static void run_case(struct trial *trial, const void *parameters) {
    static const int FEWER[] = {1, 6, 64, 256};
    const struct shaped_case *shaped = parameters;
    const struct select_case *c = shaped->c;
    enum tensor_type type = trial->backend->activation_type;
    int count = c->contexts.count;
    struct scoring s = {.c = c,
                        .shape = shaped->shape,
                        .operand = operand_type(trial->backend),
                        .spans.count = count,
                        .blocks.count = count};
    s.is_exact = c->data == DATA_INTEGERS && !trial->backend->has_inexact_sums;
    for (int i = 0; i < count; i++) {
        s.spans.lengths[i] = c->n_queries[i];
        s.blocks.lengths[i] = c->contexts.lengths[i] / QSA_BLOCK;
    }
    int n_rows = sequences_start(&s.spans, count), n_blocks = sequences_longest(&s.blocks);
    s.step = 1 + (int)((double)n_rows * n_blocks / (trial->full ? FULL_SAMPLE : SMALL_SAMPLE));
    s.queries = rows_input(trial, type, n_rows, index_input_width(&s.shape), shape_values, &s);
    s.keys = rows_input(trial, type, sequences_start(&s.blocks, count), s.shape.head_size, shape_values, &s);
    if (c->data == DATA_NOT_FINITE) {
        s.queries = rows_spoil(trial, &s.queries, index_query_width(&s.shape));
        s.keys = rows_spoil(trial, &s.keys, s.shape.head_size);
    }
    fill_pages(trial, &s);
    s.want.lists = rows_of_lists(trial, n_rows, c->n_kept);
    s.want.scores = (struct rows){TYPE_F32, n_rows, n_blocks, (size_t)n_blocks * sizeof(float), NULL, NULL};
    s.want.scores.host = trial_host(trial, (size_t)n_rows, s.want.scores.row_bytes);
    for (int i = 0; i < count; i++) select_naively(trial, &s, i);

    trial_prepare(trial, (struct workload){.max_rows = n_rows,
                                           .max_spans = count,
                                           .max_context = sequences_longest(&c->contexts),
                                           .attention = {2, 1, 256, 64, true, c->n_kept},
                                           .index = s.shape});
    expect_rows(trial, &s, 0, n_rows, true);
    expect_rows(trial, &s, 0, n_rows, false);
    for (size_t i = 0; i < COUNT_OF(FEWER) && FEWER[i] < n_rows; i++)
        expect_rows(trial, &s, MAX(n_rows - FEWER[i] - (int)i, 0), FEWER[i], true);
}

/* The queries start while rows are still dense, or lie on both sides of 16 times the kept blocks, where a
 * top-k may begin to narrow its search by the best of each 16 scores. */
static const struct select_case SMALL[] = {
    {4, {1, {300}}, {300}, DATA_PLAIN},
    {20, {1, {110}}, {40}, DATA_PLAIN},
    {20, {1, {1330}}, {70}, DATA_PLAIN},
    {20, {6, {1501, 3, 84, 83, 700, 130}}, {17, 3, 2, 1, 1, 33}, DATA_PLAIN},
    {512, {1, {2061}}, {14}, DATA_PLAIN},
    {512, {2, {32779, 32700}}, {7, 1}, DATA_PLAIN},
};

static const struct select_case FULL[] = {
    {4, {1, {1100}}, {1100}, DATA_PLAIN},
    {20, {1, {1500}}, {1500}, DATA_PLAIN},
    {512, {1, {4200}}, {4200}, DATA_PLAIN},
    {512, {1, {33300}}, {1100}, DATA_PLAIN},
    {512, {6, {70001, 3, 2052, 2051, 9000, 33000}}, {17, 3, 2, 1, 1, 130}, DATA_PLAIN},
    {512, {1, {131072}}, {256}, DATA_PLAIN},
    {512, {1, {240000}}, {256}, DATA_PLAIN},
};

static void check_case(struct harness *harness, const struct select_case *c) {
    trial_run(harness, run_case, &(struct shaped_case){c, {QSA_HEADS, QSA_HEAD_SIZE, QSA_BLOCK}},
              "qsa/select/kept-%d/%s-%d/%s", c->n_kept, c->contexts.count > 1 ? "batch" : "context",
              c->contexts.lengths[0], DATA_NAMES[c->data]);
}

/* Qwen4's indexers, and one with an odd number of heads. */
static void check_other_shapes(struct harness *harness) {
    static const struct index_shape SHAPES[] = {
        {4, 256, QSA_BLOCK}, {16, 256, QSA_BLOCK}, {3, 128, QSA_BLOCK}};
    static const struct select_case SMALL_BATCH = {4, {2, {563, 64}}, {5, 50}, DATA_PLAIN};
    static const struct select_case FULL_BATCH = {512, {2, {40003, 2500}}, {19, 600}, DATA_PLAIN};
    for (const struct index_shape *shape = SHAPES; shape < SHAPES + COUNT_OF(SHAPES); shape++)
        trial_run(harness, run_case,
                  &(struct shaped_case){harness->full ? &FULL_BATCH : &SMALL_BATCH, *shape},
                  "qsa/select/%d-heads-of-%d", shape->n_heads, shape->head_size);
}

void check_select_blocks(struct harness *harness) {
    const struct select_case *cases = harness->full ? FULL : SMALL;
    size_t n_cases = harness->full ? COUNT_OF(FULL) : COUNT_OF(SMALL);
    for (size_t i = 0; i < n_cases; i++) check_case(harness, &cases[i]);
    check_other_shapes(harness);
    for (enum select_data data = DATA_PLAIN + 1; data < N_DATA; data++) {
        check_case(harness, &(struct select_case){20, {2, {2999, 333}}, {9, 10}, data});
        if (harness->full)
            check_case(harness, &(struct select_case){512, {2, {100003, 9001}}, {19, 50}, data});
    }
}
