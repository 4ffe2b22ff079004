/* Checks of the products of fp8 math. Their names start with w8a8, as `matmul/FP8` is of those weights in
 * 16-bit math. */
#include <math.h>
#include <stdio.h>

#include "check/harness/bounds.h"
#include "check/harness/reference.h"
#include "check/ops/product.h"
#include "check/suites.h"

enum scales { BY_BLOCK, BY_ROW, FROM_FLOATS };

static struct tensor make_weights(struct trial *trial, enum scales scales, int n_rows, int n_cols) {
    return scales == FROM_FLOATS ? random_tensor(trial, TYPE_BF16, n_rows, n_cols)
                                 : random_fp8(trial, n_rows, n_cols, scales == BY_ROW);
}

/* Blocks differ in size by up to 2^7, and some are zero. */
static void shape_blocks(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) {
        int size = (int)(random_bits((uint64_t)row, (uint64_t)i / FP8_BLOCK) % 9);
        values[i] *= size == 8 ? 0 : ldexpf(1, size - 5);
    }
}

/* ---- Matrices ---- */

struct matrix_case {
    const char *name;
    enum scales scales;
    int n_cols, heights[MATRIX_MAX_PARTS], n_fp8_parts;
    bool swiglu, is_large;
};

static void matrix(struct trial *trial, const void *parameters) {
    static const int ROW_COUNTS[] = {1,   2,   15,  16,  17,  32,  33,   64,   65,   127,  128, 129,
                                     200, 256, 300, 384, 512, 700, 1024, 1153, 2047, 3000, 4095};
    const struct matrix_case *c = parameters;
    struct product product = {.spec = {.swiglu = c->swiglu, .n_fp8_parts = c->n_fp8_parts}};
    for (int i = 0; i < MATRIX_MAX_PARTS && c->heights[i]; i++)
        product.spec.parts[product.spec.n_parts++] =
            make_weights(trial, i < c->n_fp8_parts ? c->scales : FROM_FLOATS, c->heights[i], c->n_cols);
    int n_rows = trial->backend->is_gpu ? 4096 : 70;
    product_run(trial, &product, n_rows, shape_blocks);
    for (size_t i = 0; i < COUNT_OF(ROW_COUNTS) && ROW_COUNTS[i] < n_rows; i++)
        product_rerun(trial, &product, (int)i * 37 % (n_rows - ROW_COUNTS[i] + 1), ROW_COUNTS[i]);
}

/* ---- Whoever quantizes an input, it has the same bits ---- */

struct block {
    struct matrix *inner, *outer;
    struct rows x, norm;
    int ffn_size;
};

static struct rows feed_forward(struct trial *trial, const struct block *block, int n_rows, bool announces) {
    struct backend *backend = trial->backend;
    int width = block->x.width;
    struct rows x = rows_clone(trial, &block->x, 0, n_rows);
    struct rows normed = rows_open(trial, backend->activation_type, n_rows, width, GUARD_BYTE);
    struct rows hidden = rows_open(trial, backend->activation_type, n_rows, block->ffn_size, GUARD_BYTE);
    struct rows out = rows_open(trial, backend->activation_type, n_rows, width, GUARD_BYTE);
    backend_announce(backend, normed.device, announces ? block->inner : NULL);
    backend->ops->add_norm(backend, device_floats(&x), NULL, device_floats(&block->norm), 1e-6f, n_rows,
                           width, normed.device);
    backend_announce(backend, hidden.device, announces ? block->outer : NULL);
    backend->ops->matmul(backend, block->inner, normed.device, n_rows, hidden.device, false);
    backend->ops->matmul(backend, block->outer, hidden.device, n_rows, out.device, false);
    return out;
}

static void announced(struct trial *trial, const void *parameters) {
    enum { FFN_SIZE = 1152, MOST_ROWS = 2000 };
    static const int ROW_COUNTS[] = {1, 2, 15, 17, 33, 64, 70, 130, MOST_ROWS};
    int width = *(const int *)parameters;
    struct matrix_spec specs[] = {{.n_parts = 2, .swiglu = true, .n_fp8_parts = 2},
                                  {.n_parts = 1, .n_fp8_parts = 1}};
    for (int i = 0; i < 2; i++) specs[0].parts[i] = make_weights(trial, BY_BLOCK, FFN_SIZE, width);
    specs[1].parts[0] = make_weights(trial, BY_BLOCK, width, FFN_SIZE);
    trial_prepare(trial, (struct workload){.max_rows = MOST_ROWS, .matrices = specs, .n_matrices = 2});
    struct block block = {.inner = trial_matrix(trial, &specs[0]), .ffn_size = FFN_SIZE};
    block.outer = trial_matrix(trial, &specs[1]);
    block.x = rows_input(trial, TYPE_F32, MOST_ROWS, width, shape_blocks, NULL);
    block.norm = rows_uniform(trial, width, 0.5, 1.5);
    struct rows want = feed_forward(trial, &block, MOST_ROWS, false);
    rows_fetch(trial, &want);
    for (size_t i = 0; i < COUNT_OF(ROW_COUNTS); i++) {
        struct rows got = feed_forward(trial, &block, ROW_COUNTS[i], true);
        expect_same(trial, "announced rows", &got, &want, 0);
    }
}

/* ---- Experts, against the same weights as matrices ---- */

enum { N_EXPERTS = 7, N_CHOSEN = 2, EXPERT_WIDTH = 384, EXPERT_SIZE = 640 };

struct mixture {
    struct rows routes, results[N_EXPERTS];
};

static void judge_mixture(const void *context, int row, float *scratch, struct verdict *verdict) {
    (void)scratch;
    const struct mixture *m = context;
    const float *logits = host_floats(&m->routes) + (size_t)row * (size_t)row_stride(N_EXPERTS + 1);
    int best = reference_next_best(logits, N_EXPERTS, -1),
        second = reference_next_best(logits, N_EXPERTS, best);
    double share = reference_sigmoid(logits[best] - logits[second]);
    for (int column = 0; column < EXPERT_WIDTH; column++) {
        double first_term = share * rows_at(&m->results[best], row, column);
        double second_term = (1 - share) * rows_at(&m->results[second], row, column);
        verdict_add(verdict, row, column, first_term + second_term,
                    function_error(fabs(first_term) + fabs(second_term)) * 4);
    }
}

static void shape_zeros(const void *context, int row, int width, float *values) {
    (void)context, (void)row;
    memset(values, 0, (size_t)width * sizeof *values);
}

static struct rows mix(struct trial *trial, const struct experts *experts, const struct mixture *m,
                       const struct rows *all, int first_row, int n_rows) {
    struct rows routes = rows_clone(trial, &m->routes, first_row, n_rows);
    struct rows in = rows_clone(trial, all, first_row, n_rows);
    struct rows zeros = rows_input(trial, in.type, n_rows, in.width, shape_zeros, NULL);
    struct rows out = rows_open(trial, in.type, n_rows, in.width, GUARD_BYTE);
    rows_copy(trial, &out, &zeros);
    trial->backend->ops->moe(trial->backend, experts, device_floats(&routes), in.device, n_rows, out.device,
                             NULL);
    return out;
}

static void experts(struct trial *trial, const void *parameters) {
    static const int ROW_COUNTS[] = {1, 3, 5, 30, 60, 150, 230, 500};
    enum scales scales = *(const enum scales *)parameters;
    struct backend *backend = trial->backend;
    int n_rows = backend->is_gpu ? 9000 : 40;
    struct tensor tensors[3][N_EXPERTS];
    struct matrix_spec specs[N_EXPERTS][2];
    for (int e = 0; e < N_EXPERTS; e++) {
        for (int i = 0; i < 2; i++) tensors[i][e] = make_weights(trial, scales, EXPERT_SIZE, EXPERT_WIDTH);
        tensors[2][e] = make_weights(trial, scales, EXPERT_WIDTH, EXPERT_SIZE);
        specs[e][0] = (struct matrix_spec){{tensors[0][e], tensors[1][e]}, 2, true, .n_fp8_parts = 2};
        specs[e][1] = (struct matrix_spec){{tensors[2][e]}, 1, .n_fp8_parts = 1};
    }
    const struct experts_spec spec = {
        {.n_experts = N_EXPERTS, .n_chosen = N_CHOSEN, .width = EXPERT_WIDTH, .ffn_size = EXPERT_SIZE},
        tensors[0],
        tensors[1],
        tensors[2],
        true};
    trial_prepare(trial, (struct workload){
                             .max_rows = n_rows, .matrices = specs[0], .n_matrices = 2, .moe = spec.shape});
    struct rows in = rows_input(trial, backend->activation_type, n_rows, EXPERT_WIDTH, shape_blocks, NULL);
    struct rows hidden = rows_open(trial, in.type, n_rows, EXPERT_SIZE, GUARD_BYTE);
    struct mixture m = {.routes = rows_input(trial, TYPE_F32, n_rows, N_EXPERTS + 1, NULL, NULL)};
    for (int e = 0; e < N_EXPERTS; e++) {
        m.results[e] = rows_open(trial, in.type, n_rows, EXPERT_WIDTH, GUARD_BYTE);
        backend->ops->matmul(backend, trial_matrix(trial, &specs[e][0]), in.device, n_rows, hidden.device,
                             false);
        backend->ops->matmul(backend, trial_matrix(trial, &specs[e][1]), hidden.device, n_rows,
                             m.results[e].device, false);
        rows_fetch(trial, &m.results[e]);
    }
    const struct experts *routed = trial_experts(trial, &spec);
    struct rows out = mix(trial, routed, &m, &in, 0, n_rows);
    expect_near(trial, "all rows", &out, (struct judging){judge_mixture, &m, n_rows, 0});
    for (size_t i = 0; i < COUNT_OF(ROW_COUNTS) && ROW_COUNTS[i] < n_rows; i++) {
        char what[32];
        snprintf(what, sizeof what, "%d rows", ROW_COUNTS[i]);
        struct rows some = mix(trial, routed, &m, &in, (int)i, ROW_COUNTS[i]);
        expect_same(trial, what, &some, &out, (int)i);
    }
}

void check_fp8(struct harness *harness) {
    static const struct matrix_case CASES[] = {
        {"one-block", BY_BLOCK, 128, {128}, 1, false, false},
        {"block-scales", BY_BLOCK, 640, {384, 256}, 2, false, false},
        {"row-scales", BY_ROW, 640, {384, 256}, 2, false, false},
        {"floats", FROM_FLOATS, 384, {640}, 1, false, false},
        {"with-16-bit-parts", BY_BLOCK, 256, {256, 128, 6, 6}, 2, false, false},
        {"swiglu", BY_BLOCK, 384, {384, 384}, 2, true, false},
        {"swiglu-row-scales", BY_ROW, 384, {384, 384}, 2, true, false},
        {"27b-qkvz", BY_BLOCK, 5120, {10240, 6144, 48, 48}, 2, false, true},
        {"27b-gate-up", BY_BLOCK, 5120, {17408, 17408}, 2, true, true},
        {"27b-down", BY_ROW, 17408, {5120}, 1, false, true},
    };
    static const int WIDTHS[] = {384, 7296}; /* the second is more than a block of threads holds */
    if (harness->backend->math != IDEM_MATH_FP8) return;
    for (const struct matrix_case *c = CASES; c < CASES + COUNT_OF(CASES); c++)
        if (harness->full || !c->is_large) trial_run(harness, matrix, c, "w8a8/%s", c->name);
    for (size_t i = 0; harness->backend->ops->announce && i < COUNT_OF(WIDTHS); i++)
        trial_run(harness, announced, &WIDTHS[i], "w8a8/announced-%d", WIDTHS[i]);
    for (enum scales scales = BY_BLOCK; scales <= BY_ROW; scales++)
        trial_run(harness, experts, &scales, "w8a8/experts-by-%s", scales == BY_ROW ? "row" : "block");
}
