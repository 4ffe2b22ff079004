/* Checks that each kernel set of this processor gives the bits of the plain C one. */
#include "backend/cpu/cpu.h"
#include "check/ops/product.h"
#include "check/suites.h"

enum { N_ROWS = 13, N_OUTPUTS = 37 };

struct comparison {
    enum tensor_type type;
    int set;
};

/* Rows that reach the limits of integer sums and of the inputs' steps. */
static void shape_extremes(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) {
        if (row == 0 || row == 1) values[i] = row ? -1 : 1;
        if (row == 2 && i / 32 % 2) values[i] = 0;
        if (row == 3) values[i] *= i % 67 ? 0x1p-8f : 100;
    }
}

/* The rows are long enough to be summed in two slabs, and end raggedly if the type allows it. */
static void compare_products(struct trial *trial, const void *parameters) {
    const struct comparison *comparison = parameters;
    int n_cols = ROUND_UP(1024 + 296, type_info(comparison->type)->block_values);
    struct tensor tensor = random_tensor(trial, comparison->type, N_OUTPUTS, n_cols);
    struct product product = {.spec = {.parts = {tensor}, .n_parts = 1}};
    cpu_use_kernel_set(trial->backend, 0);
    product_run(trial, &product, N_ROWS, shape_extremes);
    cpu_use_kernel_set(trial->backend, comparison->set);
    product_rerun(trial, &product, 0, N_ROWS);
    for (int n_rows = 1; n_rows <= 5; n_rows++) product_rerun(trial, &product, n_rows - 1, n_rows);
}

static void compare_sets(struct harness *harness) {
    for (int set = 1; set < cpu_count_kernel_sets(); set++)
        for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++)
            if (type_info(type))
                trial_run(harness, compare_products, &(struct comparison){type, set}, "kernels/%s/%s/%s",
                          cpu_kernel_set_name(set), math_name(harness->backend->math), type_info(type)->name);
}

/* In every math mode, whichever was asked for: only int8 reaches the integer kernels. */
idem_status check_kernel_sets(struct harness *harness, idem_engine_options options, idem_error *err) {
    for (options.math = IDEM_MATH_F32; options.math <= IDEM_MATH_FP8; options.math++) {
        TRY(cpu_open(&(struct backend_options){.math = options.math, .n_threads = options.n_threads},
                     &harness->backend, err));
        compare_sets(harness);
        backend_close(harness->backend);
        harness->backend = NULL;
    }
    return IDEM_OK;
}
