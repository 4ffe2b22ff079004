/* Sums of products in f64, with the most that a sound back end may differ from them. */
#ifndef IDEM_CHECK_HARNESS_BOUNDS_H
#define IDEM_CHECK_HARNESS_BOUNDS_H

#include "check/harness/expect.h"

struct bounded {
    double value, error;
};

/* A row of weights in the operand type. */
void rounded_weights(const struct backend *backend, const struct tensor *tensor, int row, float *weights);
/* A row of weights, or of inputs, as the math mode takes it. */
void operand_weights(const struct backend *backend, const struct tensor *tensor, int row, float *weights);
void operand_inputs(const struct backend *backend, const struct rows *in, int row, float *x);

/* The error of summing n products in f32, whose magnitudes add up to `scale`. */
double summing_error(int n, double scale);
/* The error of a result that takes a fast exp and a division. */
double function_error(double value);

struct bounded bounded_sum(const struct backend *backend, const float *weights, const float *x, int n);
struct bounded bounded_swiglu(struct bounded gate, struct bounded up);
/* Stores a result that the back end will round and multiply further, and its error for bounded_chain. */
void bounded_keep(const struct backend *backend, struct bounded result, float *x, float *x_error);
/* A sum whose inputs come from bounded_keep. */
struct bounded bounded_chain(const struct backend *backend, const float *weights, const float *x,
                             const float *x_errors, int n);

#endif
