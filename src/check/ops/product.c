#include "check/ops/product.h"

#include <math.h>
#include <stdio.h>

#include "check/harness/bounds.h"
#include "formats/quant/fp8.h"

enum {
    STORED_VALUES = 1 << 20, /* a larger tensor is made of windows */
    WINDOW_VALUES = 1 << 20,
    SMALL_SAMPLE = 1 << 21, /* multiplications in the references of one product */
    FULL_SAMPLE = 1 << 24,
    COLUMNS_PER_SHARE = 8
};

/* Every code but NaN occurs, and their root mean square is about this. */
static const float FP8_CODE_DEVIATION = 100;

struct tensor random_fp8(struct trial *trial, int n_rows, int n_cols, bool has_row_scales) {
    int group_rows = has_row_scales ? 1 : FP8_BLOCK, group_cols = has_row_scales ? n_cols : FP8_BLOCK;
    size_t n_codes = (size_t)n_rows * (size_t)n_cols;
    size_t n_scales = (size_t)CEIL_DIV(n_rows, group_rows) * (size_t)(n_cols / group_cols);
    uint64_t *codes = trial_host(trial, n_codes, 1), key = trial_key(trial);
    float *scales = trial_host(trial, n_scales, sizeof *scales);
    for (size_t i = 0; i < n_codes / sizeof *codes; i++) {
        uint64_t bits = random_bits(key, i);
        codes[i] = bits - (((bits & 0x7F7F7F7F7F7F7F7F) + 0x0101010101010101) >> 7 & 0x0101010101010101);
    }
    for (size_t i = 0; i < n_scales; i++)
        scales[i] = (float)(0.5 + random_unit(~key, i)) / FP8_CODE_DEVIATION / sqrtf((float)n_cols);
    struct split_matrix *split = trial_host(trial, 1, sizeof *split);
    *split = (struct split_matrix){.layout = SPLIT_FP8,
                                   .codes = {(const char *)codes, n_codes},
                                   .scales = {(const char *)scales, n_scales * sizeof *scales},
                                   .scale_type = TYPE_F32,
                                   .n_rows = n_rows,
                                   .n_cols = n_cols,
                                   .group_rows = group_rows,
                                   .group_cols = group_cols};
    return (struct tensor){TYPE_FP8, n_rows, n_cols, (const uint8_t *)codes, .split = split};
}

struct tensor random_tensor(struct trial *trial, enum tensor_type type, int n_rows, int n_cols) {
    if (type == TYPE_FP8) return random_fp8(trial, n_rows, n_cols, n_rows < FP8_BLOCK);
    const struct type_info *info = type_info(type);
    struct tensor tensor = {.type = type, .n_rows = n_rows, .n_cols = n_cols, .seed = trial_key(trial)};
    size_t n_values = (size_t)n_rows * (size_t)n_cols;
    if (n_values > STORED_VALUES) {
        tensor.n_windows = WINDOW_VALUES / (uint32_t)info->block_values;
        n_values = WINDOW_VALUES + (size_t)n_cols;
    }
    size_t n_blocks = n_values / (size_t)info->block_values;
    uint8_t *blocks = trial_host(trial, n_blocks, (size_t)info->block_bytes);
    type_randomize(type, trial_key(trial), 1 / sqrtf((float)n_cols), n_blocks, blocks);
    tensor.data = blocks;
    return tensor;
}

enum tensor_type next_type(enum tensor_type type) {
    do type = (type + 1) % TYPE_ID_LIMIT;
    while (!type_info(type));
    return type;
}

/* The weights of one sum, counting through the parts. Returns whether it is in 8 bits. */
static bool read_weights(const struct product *product, int row, float *weights) {
    const struct tensor *part = product->spec.parts;
    for (; row >= part->n_rows; part++) row -= part->n_rows;
    if (part - product->spec.parts >= backend_fp8_parts(product->backend, &product->spec)) {
        operand_weights(product->backend, part, row, weights);
        return false;
    }
    tensor_decode_row(part, row, weights);
    if (part->type == TYPE_FP8) return true;
    float scale = tensor_row_scale(part, row);
    for (int i = 0; i < part->n_cols; i++) weights[i] = fp8_to_f32(fp8_from_f32(weights[i] / scale)) * scale;
    return true;
}

/* A card's FP8 step truncates each of its 32 products to 13 bits below the greatest. Seven deviations of that
 * come to this share of the terms' norm. */
static struct bounded sum_of(const struct product *product, const float *weights, const float *x,
                             bool is_fp8) {
    struct bounded sum = bounded_sum(product->backend, weights, x, product->in.width);
    double squares = 0;
    if (!is_fp8 || !product->backend->is_gpu) return sum;
    for (int i = 0; i < product->in.width; i++) squares += (double)weights[i] * x[i] * weights[i] * x[i];
    sum.error += 0x1p-8 * sqrt(squares);
    return sum;
}

struct sample {
    const struct product *product;
    int n_rows; /* of each column; the next column goes on with the next rows */
};

/* Sums of int8 products are exact on every device. */
static bool is_exact(const struct product *product) {
    bool in_int8 = product->backend->math == IDEM_MATH_INT8 && type_has_integers(product->spec.parts[0].type);
    return product->exact && (in_int8 || !product->backend->has_inexact_sums);
}

static void judge_column(const struct sample *sample, int column, float *scratch, struct verdict *verdict) {
    const struct product *product = sample->product;
    const struct rows *out = &product->out;
    int n = product->in.width;
    float *x = scratch, *weights = x + n, *up_weights = weights + n;
    bool is_fp8 = read_weights(product, column, weights);
    if (product->spec.swiglu) read_weights(product, out->width + column, up_weights);
    for (int i = 0; i < sample->n_rows; i++) {
        /* The second term keeps a column's rows from being tied to its place in a tile. */
        int row = (int)(((int64_t)column * sample->n_rows + column / 61 + i) % out->n_rows);
        operand_inputs(product->backend, &product->in, row, x);
        if (is_fp8) fp8_round_input(x, n);
        struct bounded want = sum_of(product, weights, x, is_fp8);
        if (product->spec.swiglu) want = bounded_swiglu(want, sum_of(product, up_weights, x, is_fp8));
        if (is_exact(product))
            verdict_add_exact(verdict, row, column, want.value);
        else
            verdict_add(verdict, row, column, want.value, want.error);
    }
}

static void judge_columns(const void *context, int index, float *scratch, struct verdict *verdict) {
    const struct sample *sample = context;
    int end = MIN((index + 1) * COLUMNS_PER_SHARE, sample->product->out.width);
    for (int column = index * COLUMNS_PER_SHARE; column < end; column++)
        judge_column(sample, column, scratch, verdict);
}

static struct rows multiply(struct trial *trial, const struct product *product, const struct rows *in) {
    struct backend *backend = trial->backend;
    struct rows out = rows_open(trial, product->f32_out ? TYPE_F32 : backend->activation_type, in->n_rows,
                                matrix_spec_outputs(&product->spec), GUARD_BYTE);
    if (product->hc.width)
        backend->ops->hc_down(backend, product->matrix, in->device, in->n_rows, device_floats(&out));
    else
        backend->ops->matmul(backend, product->matrix, in->device, in->n_rows, out.device, product->f32_out);
    return out;
}

static void describe(const struct product *product, int first_row, int n_rows, char *text, size_t size) {
    snprintf(text, size, "%d rows from row %d, %d inputs, %d %s outputs", n_rows, first_row,
             product->in.width, product->out.width, type_info(product->out.type)->name);
}

void product_run(struct trial *trial, struct product *product, int n_rows, row_shaper *shaper) {
    int n_cols = product->spec.parts[0].n_cols;
    trial_prepare(trial,
                  (struct workload){
                      .max_rows = n_rows, .matrices = &product->spec, .n_matrices = 1, .hc = product->hc});
    product->backend = trial->backend;
    product->matrix = trial_matrix(trial, &product->spec);
    product->in = rows_input(trial, trial->backend->activation_type, n_rows, n_cols, shaper, NULL);
    product->out = multiply(trial, product, &product->in);

    int n_outputs = product->out.width;
    int affordable = (trial->full ? FULL_SAMPLE : SMALL_SAMPLE) / n_cols / n_outputs;
    struct sample sample = {product, product->exact ? n_rows : MIN(n_rows, MAX(affordable, 1))};
    char what[96];
    describe(product, 0, n_rows, what, sizeof what);
    expect_near(
        trial, what, &product->out,
        (struct judging){judge_columns, &sample, CEIL_DIV(n_outputs, COLUMNS_PER_SHARE), 3 * (size_t)n_cols});
}

void product_rerun(struct trial *trial, const struct product *product, int first_row, int n_rows) {
    const struct holding *mark = trial->holdings;
    struct rows in = rows_clone(trial, &product->in, first_row, n_rows);
    struct rows out = multiply(trial, product, &in);
    char what[96];
    describe(product, first_row, n_rows, what, sizeof what);
    expect_same(trial, what, &out, &product->out, first_row);
    trial_release(trial, mark);
}

const struct tensor *random_experts(struct trial *trial, enum tensor_type type, int n_experts, int n_rows,
                                    int n_cols) {
    struct tensor all = random_tensor(trial, type, n_experts * n_rows, n_cols);
    struct tensor *experts = trial_host(trial, (size_t)n_experts, sizeof *experts);
    for (int e = 0; e < n_experts; e++) {
        experts[e] = all;
        experts[e].n_rows = n_rows;
        experts[e].seed = trial_key(trial);
        if (all.split)
            experts[e].first_row = e * n_rows;
        else if (!all.n_windows)
            experts[e].data = tensor_row(&all, e * n_rows);
    }
    return experts;
}
