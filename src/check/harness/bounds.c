#include "check/harness/bounds.h"

#include <math.h>

#include "base/half.h"
#include "check/harness/reference.h"
#include "formats/quant/fp8.h"

static float centre_of(float scale, float offset) {
    float reciprocal = f32_from_bits(ROUGH_RECIPROCAL - f32_to_bits(scale));
    return round_to_type(TYPE_BF16, fminf(fmaxf(fmaf(-offset, reciprocal, 128), 128), 255)) - 128;
}

/* The values that packed bf16 arithmetic gives, as formats/quant/types.h defines them. */
static void packed_weights(const struct tensor *tensor, int row, float *weights) {
    const struct type_info *info = type_info(tensor->type);
    for (int first = 0; first < tensor->n_cols; first += info->block_values) {
        uint8_t room[MAX_BLOCK_BYTES];
        const uint8_t *block = tensor_block(tensor, row, first / info->block_values, room);
        int8_t q[MAX_BLOCK_VALUES];
        float scales[MAX_BLOCK_VALUES / MIN_GROUP_VALUES], offsets[MAX_BLOCK_VALUES / MIN_GROUP_VALUES];
        info->unpack(block, (struct block_parts){q, scales, offsets});
        for (int i = 0; i < info->block_values; i++) {
            int group = i / info->group_values;
            float scale = scales[group], centre = 0, middle = -0.0f;
            if (info->has_offsets) {
                centre = centre_of(scale, offsets[group]);
                middle = fmaf(centre, scale, offsets[group]);
            }
            uint16_t high = bf16_from_f32(scale), low = bf16_from_f32(scale - bf16_to_f32(high));
            uint16_t centred =
                bf16_from_f32(tensor->type == TYPE_FP8 ? fp8_value((uint8_t)q[i]) : (float)q[i] - centre);
            uint16_t rest = bf16_fma(centred, low, bf16_from_f32(middle));
            weights[first + i] = bf16_to_f32(bf16_fma(centred, high, rest));
        }
    }
}

void rounded_weights(const struct backend *backend, const struct tensor *tensor, int row, float *weights) {
    const struct type_info *info = type_info(tensor->type);
    bool is_narrow = !type_is_float(tensor->type) && info->max_q - info->min_q < 128;
    if (backend->has_packed_math && is_narrow) {
        packed_weights(tensor, row, weights);
        return;
    }
    tensor_decode_row(tensor, row, weights);
    enum tensor_type type = operand_type(backend);
    if (type == tensor->type) return;
    for (int i = 0; i < tensor->n_cols; i++) {
        bool saturates = type == TYPE_F16 && fabsf(weights[i]) > F16_MAX;
        weights[i] = saturates ? copysignf(F16_MAX, weights[i]) : round_to_type(type, weights[i]);
    }
}

void operand_weights(const struct backend *backend, const struct tensor *tensor, int row, float *weights) {
    if (backend->math == IDEM_MATH_INT8 && tensor->type != TYPE_FP8)
        tensor_decode_row(tensor, row, weights);
    else
        rounded_weights(backend, tensor, row, weights);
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
