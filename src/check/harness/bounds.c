#include "check/harness/bounds.h"

#include <math.h>

#include "base/half.h"
#include "check/harness/reference.h"

/* The values that packed bf16 arithmetic gives, as formats/quant/types.h defines them. */
static void packed_weights(const struct tensor *tensor, int row, float *weights) {
    const struct type_info *info = type_info(tensor->type);
    const uint8_t *block = tensor_row(tensor, row);
    int centre = type_has_offsets(info) ? (info->max_q + 1) / 2 : 0;
    for (int first = 0; first < tensor->n_cols; first += info->block_values, block += info->block_bytes) {
        int8_t q[MAX_BLOCK_VALUES];
        float scales[MAX_BLOCK_VALUES / MIN_GROUP_VALUES], offsets[MAX_BLOCK_VALUES / MIN_GROUP_VALUES];
        info->unpack(block, (struct block_parts){q, scales, offsets});
        for (int i = 0; i < info->block_values; i++) {
            int group = i / info->group_values;
            float middle = centre ? scales[group] * (float)centre + offsets[group] : -0.0f;
            weights[first + i] = bf16_to_f32(bf16_fma(bf16_from_f32((float)(q[i] - centre)),
                                                      bf16_from_f32(scales[group]), bf16_from_f32(middle)));
        }
    }
}

void operand_weights(const struct backend *backend, const struct tensor *tensor, int row, float *weights) {
    const struct type_info *info = type_info(tensor->type);
    bool is_narrow = !type_is_float(tensor->type) && info->max_q - info->min_q < 128;
    if (backend->has_packed_math && is_narrow && backend->math != IDEM_MATH_INT8) {
        packed_weights(tensor, row, weights);
        return;
    }
    tensor_decode_row(tensor, row, weights);
    enum tensor_type type = operand_type(backend);
    if (backend->math == IDEM_MATH_INT8 || type == tensor->type) return;
    for (int i = 0; i < tensor->n_cols; i++) {
        bool saturates = type == TYPE_F16 && fabsf(weights[i]) > F16_MAX;
        weights[i] = saturates ? copysignf(F16_MAX, weights[i]) : round_to_type(type, weights[i]);
    }
}

void operand_inputs(const struct backend *backend, const struct rows *in, int row, float *x) {
    rows_read(in, row, 0, in->width, x);
    enum tensor_type type = operand_type(backend);
    if (type != in->type)
        for (int i = 0; i < in->width; i++) x[i] = round_to_type(type, x[i]);
}

/* A random walk of sqrt(n) steps. A step gets four roundings, as matrix cores truncate. */
double summing_error(int n, double scale) { return 4 * sqrt(n) * unit_roundoff(TYPE_F32) * scale; }

double function_error(double value) { return 64 * rounding_error(TYPE_F32, value); }

/* The reference has the same rounded operands, which leaves the error of summing in f32.
 *
 * int8 math moves each input by up to half a step of max|x| / 127, which gives the sum a deviation of
 * 0.29 step |w|. Types with offsets meet that error with weights of up to twice |w|. Seven such deviations
 * are allowed. */
struct bounded bounded_sum(const struct backend *backend, const float *weights, const float *x, int n) {
    struct estimate sum = reference_dot(weights, x, n);
    double error = summing_error(n, sum.scale);
    if (backend->math == IDEM_MATH_INT8) {
        float max = 0;
        for (int i = 0; i < n; i++) max = MAX(max, fabsf(x[i]));
        error += 4 * (max / 127) * sqrt(reference_dot(weights, weights, n).value);
    }
    return (struct bounded){sum.value, error};
}

/* silu's slope is below 1.1. */
struct bounded bounded_swiglu(struct bounded gate, struct bounded up) {
    double silu = reference_silu(gate.value), value = silu * up.value;
    return (struct bounded){value, 1.1 * gate.error * (fabs(up.value) + up.error) + fabs(silu) * up.error +
                                       function_error(value)};
}

/* A rounding's deviation is at most 0.58 of its bound, so four bounds are seven deviations. */
void bounded_keep(const struct backend *backend, struct bounded result, float *x, float *x_error) {
    *x = (float)result.value;
    *x_error = (float)(result.error + 4 * rounding_error(operand_type(backend), result.value));
}

/* The inputs err independently, so their errors add in squares. */
struct bounded bounded_chain(const struct backend *backend, const float *weights, const float *x,
                             const float *x_errors, int n) {
    struct bounded sum = bounded_sum(backend, weights, x, n);
    double squares = 0;
    for (int i = 0; i < n; i++) {
        double error = (double)weights[i] * x_errors[i];
        squares += error * error;
    }
    sum.error += sqrt(squares);
    return sum;
}
