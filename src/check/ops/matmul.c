/* Checks of matmul. */
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "check/ops/product.h"
#include "check/suites.h"

static enum tensor_type as_type(const void *parameters) { return *(const enum tensor_type *)parameters; }

/* The least width from `width` up that the type allows. */
static int fit(enum tensor_type type, int width) { return ROUND_UP(width, type_info(type)->block_values); }

static struct product single(struct trial *trial, enum tensor_type type, int n_outputs, int n_cols) {
    return (struct product){.spec = {.parts = {random_tensor(trial, type, n_outputs, n_cols)}, .n_parts = 1}};
}

/* A back end picks tiles and decoding by the row count, so try a count of each kind. */
static void run_few_and_many(struct trial *trial, struct product *product) {
    product_run(trial, product, trial->full ? 1063 : 131, NULL);
    product_rerun(trial, product, 2, 1);
    product_rerun(trial, product, 37, 19);
    if (trial->full) product_rerun(trial, product, 1, 131);
}

/* ---- Each type ---- */

static void widths(struct trial *trial, const void *parameters) {
    static const int WIDTHS[] = {8, 32, 72, 160, 256, 320, 576, 640, 768};
    enum tensor_type type = as_type(parameters);
    for (size_t i = 0; i < COUNT_OF(WIDTHS); i++) {
        if (fit(type, WIDTHS[i]) != WIDTHS[i]) continue;
        struct product product = single(trial, type, i % 3 ? 43 : 1 + (int)i, WIDTHS[i]);
        product.f32_out = i % 2;
        run_few_and_many(trial, &product);
    }
}

/* Between two and three strips for each multiprocessor of an H100, or of an emulated card. */
static void three_strips(struct trial *trial, const void *parameters) {
    enum tensor_type type = as_type(parameters);
    struct product product = single(trial, type, trial->full ? 5100 : 150, fit(type, 544));
    product.f32_out = true;
    product_run(trial, &product, 20, NULL);
    product_rerun(trial, &product, 3, 1);
    product_rerun(trial, &product, 5, 8);
}

static void rerun_around_tiles(struct trial *trial, struct product product) {
    product_run(trial, &product, 300, NULL);
    product_rerun(trial, &product, 0, 1);
    for (int tile = 16; tile <= 256; tile *= 2)
        for (int n_rows = tile - 1; n_rows <= tile + 1; n_rows++)
            product_rerun(trial, &product, n_rows == tile ? 0 : n_rows % 37, n_rows);
}

static void row_counts(struct trial *trial, const void *parameters) {
    enum tensor_type type = as_type(parameters);
    struct product product =
        single(trial, type, trial->full ? 1003 : 83, fit(type, trial->full ? 1064 : 136));
    rerun_around_tiles(trial, product);
    if (trial->backend->activation_type == TYPE_F32) return;
    /* Rounding to 16 bits nearly always hides another order of summation. */
    product.f32_out = true;
    rerun_around_tiles(trial, product);
}

static void shape_one_hot(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) values[i] = i == row ? 1.0f : 0.0f;
}

static void one_hot(struct trial *trial, const void *parameters) {
    if (trial->backend->math == IDEM_MATH_INT8) trial_skip(trial, "int8 math does not round single weights");
    int n_cols = fit(as_type(parameters), 136);
    struct product product = single(trial, as_type(parameters), 27, n_cols);
    product.f32_out = product.exact = true;
    product_run(trial, &product, n_cols, shape_one_hot);
    for (int row = 0; row < n_cols; row += 16) product_rerun(trial, &product, row, MIN(16, n_cols - row));
}

/* A quantized weight beyond the range of f16 is clamped, whether it is decoded for few rows or for many. */
static void huge_weights(struct trial *trial, const void *parameters) {
    enum { N_OUTPUTS = 27, N_COLS = 256 };
    const struct type_info *info = type_info(as_type(parameters));
    size_t n_blocks = (size_t)(N_OUTPUTS * N_COLS / info->block_values);
    uint8_t *blocks = trial_host(trial, n_blocks, (size_t)info->block_bytes);
    type_randomize(as_type(parameters), trial_key(trial), F16_MAX / 1.5f, n_blocks, blocks);
    struct tensor tensor = {
        .type = as_type(parameters), .n_rows = N_OUTPUTS, .n_cols = N_COLS, .data = blocks};
    struct product product = {.spec = {.parts = {tensor}, .n_parts = 1}, .f32_out = true, .exact = true};
    product_run(trial, &product, N_COLS, shape_one_hot);
    product_rerun(trial, &product, 30, 40);
}

/* Their sum does not fit in f16, where some engines keep the sum of a block. */
static void shape_outliers(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < 32; i++) values[row * 16 % (width - 16) + i] = 3000;
}

static void outliers(struct trial *trial, const void *parameters) {
    struct product product = single(trial, as_type(parameters), 24, fit(as_type(parameters), 256));
    product_run(trial, &product, 67, shape_outliers);
    product_rerun(trial, &product, 0, 1);
}

static void swiglu(struct trial *trial, enum tensor_type gate, enum tensor_type up, bool f32_out) {
    int n_outputs = trial->full ? 1000 : 72, n_cols = fit(up, fit(gate, 160));
    struct product product = {.spec = {.n_parts = 2, .swiglu = true}, .f32_out = f32_out};
    product.spec.parts[0] = random_tensor(trial, gate, n_outputs, n_cols);
    product.spec.parts[1] = random_tensor(trial, up, n_outputs, n_cols);
    run_few_and_many(trial, &product);
}

static void swiglu_one_type(struct trial *trial, const void *parameters) {
    swiglu(trial, as_type(parameters), as_type(parameters), false);
}

/* ---- Several types in one matrix: each type with the ones that follow it ---- */

static void swiglu_two_types(struct trial *trial, const void *parameters) {
    enum tensor_type gate = as_type(parameters);
    swiglu(trial, gate, next_type(gate), gate % 2);
}

static void parts(struct trial *trial, const void *parameters) {
    static const int HEIGHTS[MATRIX_MAX_PARTS] = {67, 24, 3, 6};
    enum tensor_type type = as_type(parameters);
    enum tensor_type types[MATRIX_MAX_PARTS] = {type, next_type(type), type, type};
    struct product product = {.spec = {.n_parts = MATRIX_MAX_PARTS}, .f32_out = type % 2};
    int n_cols = fit(types[1], fit(type, 72));
    for (int i = 0; i < MATRIX_MAX_PARTS; i++)
        product.spec.parts[i] = random_tensor(trial, types[i], HEIGHTS[i], n_cols);
    run_few_and_many(trial, &product);
}

/* A float part takes the most shared memory, once its rows are long enough to fill a pipeline. */
static void long_float_part(struct trial *trial, const void *parameters) {
    enum { N_COLS = 2304 };
    struct product product = {.spec = {.n_parts = 2}};
    product.spec.parts[0] = random_tensor(trial, as_type(parameters), 32, N_COLS);
    product.spec.parts[1] = random_tensor(trial, TYPE_F32, 8, N_COLS);
    run_few_and_many(trial, &product);
}

/* ---- Small integers, whose sums are exact in any order ---- */

/* A 127 in every block makes the step of int8 math 1. */
static void shape_integers(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) values[i] = i % 32 == row % 32 ? 127 : roundf(2 * values[i]);
}

static struct tensor integer_tensor(struct trial *trial, enum tensor_type type, int n_rows, int n_cols) {
    struct tensor tensor = {.type = type, .n_rows = n_rows, .n_cols = n_cols};
    uint8_t *at = trial_host(trial, tensor_bytes(&tensor), 1);
    tensor.data = at;
    uint64_t key = trial_key(trial);
    for (int i = 0; i < n_rows * n_cols; i++) {
        float value = roundf(2 * random_normal(key, (uint64_t)i));
        uint16_t half = type == TYPE_BF16 ? bf16_from_f32(value) : f16_from_f32(type == TYPE_F16 ? value : 1);
        if (type == TYPE_F32)
            at = mempcpy(at, &value, sizeof value);
        else if (type != TYPE_Q8_0 || i % 32 == 0)
            at = mempcpy(at, &half, sizeof half); /* a value, or a block's scale of 1 */
        if (type == TYPE_Q8_0) *at++ = (uint8_t)(int8_t)value;
    }
    return tensor;
}

static void integers(struct trial *trial, const void *parameters) {
    struct tensor tensor = integer_tensor(trial, as_type(parameters), 75, 320);
    for (int f32_out = 0; f32_out < 2; f32_out++) {
        struct product product = {
            .spec = {.parts = {tensor}, .n_parts = 1}, .f32_out = f32_out, .exact = true};
        product_run(trial, &product, 70, shape_integers);
        product_rerun(trial, &product, 3, 1);
    }
}

/* ---- The projections of real models ---- */

struct projection {
    const char *name;
    int n_cols, heights[MATRIX_MAX_PARTS];
    bool swiglu;
    enum tensor_type type;
};

/* qkvz is the input of a GDN layer, and qkv that of attention: named so, they stay out of `only` = "gdn". */
static const struct projection PROJECTIONS[] = {
    {.name = "4b-qkvz", 2560, {8192, 4096, 32, 32}},
    {.name = "4b-mixer-output", 4096, {2560}},
    {.name = "4b-qkv", 2560, {8192, 1024, 1024}},
    {.name = "4b-gate-up", 2560, {9216, 9216}, true},
    {.name = "4b-down", 9216, {2560}},
    {.name = "9b-qkvz", 4096, {8192, 4096, 32, 32}},
    {.name = "9b-mixer-output", 4096, {4096}},
    {.name = "9b-qkv", 4096, {8192, 1024, 1024}},
    {.name = "9b-gate-up", 4096, {12288, 12288}, true},
    {.name = "9b-down", 12288, {4096}},
    {.name = "27b-qkvz", 5120, {10240, 6144, 48, 48}},
    {.name = "27b-mixer-output", 6144, {5120}},
    {.name = "27b-qkv", 5120, {12288, 1024, 1024}},
    {.name = "27b-gate-up", 5120, {17408, 17408}, true},
    {.name = "27b-down", 17408, {5120}},
};
enum { QUANTIZED_PROJECTION = 8 }; /* the one that is also run in the common quantized types */

static void projection(struct trial *trial, const void *parameters) {
    enum { N_ROWS = 4096 };
    static const int FEWER[] = {1, 7, 16, 32, 64, 107, 128, 300, 512, 1063},
                     SHIFTS[] = {1, 37, 64, 1000, 3000};
    const struct projection *shape = parameters;
    struct product product = {.spec = {.swiglu = shape->swiglu}};
    for (int i = 0; i < MATRIX_MAX_PARTS && shape->heights[i]; i++)
        product.spec.parts[product.spec.n_parts++] =
            random_tensor(trial, shape->type, shape->heights[i], shape->n_cols);
    product_run(trial, &product, N_ROWS, NULL);
    for (size_t i = 0; i < COUNT_OF(FEWER); i++) product_rerun(trial, &product, 0, FEWER[i]);
    for (size_t i = 0; i < COUNT_OF(SHIFTS); i++)
        product_rerun(trial, &product, SHIFTS[i], N_ROWS - SHIFTS[i]);
}

static void check_projection(struct harness *harness, struct projection shape, enum tensor_type type) {
    shape.type = type;
    trial_run(harness, projection, &shape, "matmul/projection/%s/%s", shape.name, type_info(type)->name);
}

static bool is_common(const struct type_info *info) {
    static const char *const NAMES[] = {"Q8_0", "Q6_K", "Q4_K", "IQ4_XS", "IQ3_S"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (strcmp(info->name, NAMES[i]) == 0) return true;
    return false;
}

/* Every third row sums to F16_OVERFLOW, and the others to just below it. */
static void near_overflow(const void *context, int row, int width, float *values) {
    (void)context;
    float sign = row % 2 ? -1 : 1;
    memset(values, 0, (size_t)width * sizeof *values);
    values[0] = sign * F16_MAX;
    values[1] = sign * (F16_OVERFLOW - F16_MAX - (row % 3 ? 1.0f : 0.0f));
}

/* The same rows are flagged whichever kernel their number selects. */
static void saturation(struct trial *trial, const void *parameters) {
    (void)parameters;
    static const int ROW_COUNTS[] = {3, 40, 107, 160, 300};
    enum { MOST = 300 };
    if (trial->backend->has_inexact_sums)
        trial_skip(trial, "this card's sums are too inexact to land on the limit");
    int n_outputs = trial->full ? 2560 : 40, width = trial->full ? 4096 : 64;
    float *weights = trial_host(trial, (size_t)n_outputs * (size_t)width, sizeof *weights);
    weights[(size_t)(n_outputs - 1) * (size_t)width] = weights[(size_t)(n_outputs - 1) * (size_t)width + 1] =
        1;
    struct matrix_spec spec = {.parts = {{TYPE_F32, n_outputs, width, .data = (const uint8_t *)weights}},
                               .n_parts = 1};
    trial_prepare(trial, (struct workload){.max_rows = MOST, .matrices = &spec, .n_matrices = 1});
    const struct matrix *matrix = trial_matrix(trial, &spec);
    struct rows in = rows_input(trial, TYPE_F16, MOST, width, near_overflow, NULL);
    struct rows out = rows_open(trial, TYPE_F16, MOST, n_outputs, GUARD_BYTE);
    for (size_t i = 0; i < COUNT_OF(ROW_COUNTS); i++) {
        uint8_t flags[MOST];
        trial->backend->ops->matmul(trial->backend, matrix, in.device, ROW_COUNTS[i], out.device, false);
        trial->backend->ops->take_saturation(trial->backend, ROW_COUNTS[i], flags);
        rows_fetch(trial, &out);
        for (int row = 0; row < ROW_COUNTS[i]; row++, trial->n_measured++) {
            float value = rows_at(&out, row, n_outputs - 1);
            if (flags[row] != (row % 3 == 0) || fabsf(value) != F16_MAX)
                trial_fail(trial, "row %d of %d is %g, and its flag %d", row, ROW_COUNTS[i], value,
                           flags[row]);
        }
    }
}

void check_matmul(struct harness *harness) {
    for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++) {
        if (!type_info(type)) continue;
        const char *name = type_info(type)->name, *next = type_info(next_type(type))->name;
        if (type_is_float(type) || type == TYPE_Q8_0)
            trial_run(harness, integers, &type, "matmul/%s/integers", name);
        trial_run(harness, one_hot, &type, "matmul/%s/one-hot", name);
        if (harness->backend->math == IDEM_MATH_F16 && (type == TYPE_Q8_0 || type == TYPE_Q4_K))
            trial_run(harness, huge_weights, &type, "matmul/%s/huge-weights", name);
        trial_run(harness, widths, &type, "matmul/%s/widths", name);
        trial_run(harness, row_counts, &type, "matmul/%s/row-counts", name);
        trial_run(harness, three_strips, &type, "matmul/%s/three-strips", name);
        trial_run(harness, outliers, &type, "matmul/%s/outliers", name);
        trial_run(harness, swiglu_one_type, &type, "matmul/%s/swiglu", name);
        trial_run(harness, swiglu_two_types, &type, "matmul/%s/swiglu-with-%s", name, next);
        trial_run(harness, parts, &type, "matmul/%s/parts-with-%s", name, next);
        if (type == TYPE_Q4_K) trial_run(harness, long_float_part, &type, "matmul/%s/long-float-part", name);
    }
    if (harness->backend->activation_type == TYPE_F16)
        trial_run(harness, saturation, NULL, "matmul/saturation");
    if (!harness->full) return;
    enum tensor_type half = backend_saturates(harness->backend) ? TYPE_F16 : TYPE_BF16;
    for (size_t i = 0; i < COUNT_OF(PROJECTIONS); i++) check_projection(harness, PROJECTIONS[i], half);
    for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++)
        if (type_info(type) && is_common(type_info(type)))
            check_projection(harness, PROJECTIONS[QUANTIZED_PROJECTION], type);
}
