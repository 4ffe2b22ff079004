/* A matrix under test: running it, and what its outputs must be. */
#ifndef IDEM_CHECK_OPS_PRODUCT_H
#define IDEM_CHECK_OPS_PRODUCT_H

#include "check/harness/expect.h"

/* Weights that turn inputs of unit variance into outputs of unit variance. */
struct tensor random_tensor(struct trial *trial, enum tensor_type type, int n_rows, int n_cols);
struct tensor random_fp8(struct trial *trial, int n_rows, int n_cols, bool has_row_scales);
const struct tensor *random_experts(struct trial *trial, enum tensor_type type, int n_experts, int n_rows,
                                    int n_cols); /* [n_experts] */
/* Goes round all the types. */
enum tensor_type next_type(enum tensor_type type);

struct product {
    struct matrix_spec spec;
    bool f32_out;
    struct hc_shape hc; /* if it has a width, the matrix goes through hc_down */
    bool exact;         /* no sum needs rounding, so only the output's own rounding is allowed */
    /* Set by product_run. */
    struct backend *backend;
    struct matrix *matrix;
    struct rows in, out;
};

/* Multiplies random rows, made as by rows_input, and compares the outputs with f64. Where that would take
 * long, it compares a sample that has every column. */
void product_run(struct trial *trial, struct product *product, int n_rows, row_shaper *shaper);
/* Multiplies some of the same rows on their own, which must give the same bits. */
void product_rerun(struct trial *trial, const struct product *product, int first_row, int n_rows);

#endif
