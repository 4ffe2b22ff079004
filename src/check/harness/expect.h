/* Comparing results: with a reference within a tolerance, or with other results bit for bit. */
#ifndef IDEM_CHECK_HARNESS_EXPECT_H
#define IDEM_CHECK_HARNESS_EXPECT_H

#include "check/harness/rows.h"

/* The largest relative error of rounding to a float type. */
double unit_roundoff(enum tensor_type type);
/* The most that rounding to `type` moves `value`, subnormal or not. */
double rounding_error(enum tensor_type type, double value);
/* The type to which the math mode rounds the operands of a product. */
enum tensor_type operand_type(const struct backend *backend);
/* The relative error that each step of a mixer may add. */
double mixer_roundoff(const struct backend *backend);

struct verdict;

/* Records that the output at (row, column), before it was rounded to its type, should lie within `tolerance`
 * of `want`. A NaN never does. */
void verdict_add(struct verdict *verdict, int row, int column, double want, double tolerance);
/* The same where it must be `want`, correctly rounded. */
void verdict_add_exact(struct verdict *verdict, int row, int column, double want);

/* Computes one share of the references, on any thread. */
typedef void judge(const void *context, int index, float *scratch, struct verdict *verdict);

struct judging {
    judge *judge;
    const void *context;
    int n_shares;
    size_t n_scratch; /* floats that a share needs */
};

/* Fetches `out`. All of it must be finite, and near its reference where the judge gives one. */
void expect_near(struct trial *trial, const char *what, struct rows *out, struct judging judging);

/* `got`, on the device, must have the bits of the fetched rows of `want` from `first_row` on. */
void expect_same(struct trial *trial, const char *what, const struct rows *got, const struct rows *want,
                 int first_row);
/* From `first_row` on, the spoilt rows of `got` must be all NaN. Every other row must have the bits of the
 * fetched `want`. */
void expect_spoilt(struct trial *trial, const char *what, struct rows *got, const struct rows *want,
                   int first_row);

#endif
