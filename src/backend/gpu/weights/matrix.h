/* Matrices on a card, and their products.
 *
 * A matrix of float tensors is *dense*: 16-bit rows end to end, a SwiGLU's in alternating strips of 16 gate
 * and 16 up rows. One with a quantized part, or that gates streams, is *packed*: each part keeps its blocks,
 * as kernels/args/quant.h lays them out. Both are made of whole strips of 16 rows, the last filled with
 * zeros. In fp8 math a matrix's first parts may instead be *units* (kernels/args/fp8.h). */
#ifndef IDEM_BACKEND_GPU_WEIGHTS_MATRIX_H
#define IDEM_BACKEND_GPU_WEIGHTS_MATRIX_H

#include <stdatomic.h>

#include "args/quant.h"
#include "backend/gpu/internal.h"

struct matrix {
    uint8_t *data; /* on the card */
    size_t n_bytes;
    int n_cols;
    struct {
        int n_outputs;
        bool has_row_scales;
        size_t offset;
    } fp8;
    /* The rest is of the other parts, whose outputs follow. */
    int n_outputs;
    int n_dense_rows; /* of the dense form, which a packed matrix can be expanded to */
    bool swiglu;
    int n_parts; /* 0 if dense */
    struct {
        int type, n_rows, first_output;
        size_t offset;
    } parts[MATRIX_MAX_PARTS];
};

static inline int matrix_outputs(const struct matrix *matrix) {
    return matrix->fp8.n_outputs + matrix->n_outputs;
}

static inline int packed_type(const struct tensor *tensor) {
    return type_is_float(tensor->type) ? BLOCK_H16 : (int)tensor->type;
}

/* The driver takes large allocations in pages of 2 MiB. */
static inline size_t gpu_allocation_bytes(size_t n_bytes) {
    size_t page = n_bytes >= 1 << 20 ? 2 << 20 : 512;
    return ROUND_UP(n_bytes, page);
}

/* Rounding float weights to the card's 16-bit type, on many threads. */
struct narrowing {
    enum tensor_type type;
    bool orders_quads;       /* a quad of this card is not four adjacent values, so pieces are rearranged */
    bool checks_blocks;      /* n_clamped also counts quantized weights */
    atomic_size_t n_clamped; /* weights that do not fit f16 */
};

static inline struct narrowing gpu_narrowing(const struct gpu *gpu) {
    return (struct narrowing){.type = gpu->base.activation_type,
                              .orders_quads = !gpu->card.rdna,
                              .checks_blocks = gpu->base.refuses_clamping};
}

/* matrix.c */
idem_status gpu_check_columns(int n_cols, idem_error *err);
/* Writes one strip of a tensor in host memory. Rows of floats are filled up to whole blocks with zeros. */
void gpu_pack_strip(struct narrowing *narrowing, const struct tensor *tensor, int index, uint8_t *strip);
/* fp8_units.c: the same for a unit. */
void gpu_pack_unit(const struct tensor *tensor, int index, uint8_t *unit);
/* Writes a whole matrix in host memory, with all threads. */
void gpu_pack_matrix(struct gpu *gpu, const struct matrix_spec *spec, struct narrowing *narrowing,
                     uint8_t *to);
idem_status gpu_end_packing(struct gpu *gpu, const struct narrowing *narrowing, idem_error *err);
struct matrix matrix_layout(const struct backend *backend,
                            const struct matrix_spec *spec); /* all but `data` */
size_t gpu_matrix_bytes(const struct backend *backend, const struct matrix_spec *spec);
idem_status gpu_matrix_open(struct backend *backend, const struct matrix_spec *spec, struct matrix **out,
                            idem_error *err);
void gpu_matrix_close(struct backend *backend, struct matrix *matrix);

/* matmul/dense.c and dense_hopper.c: the product with 16-bit weights, as a kernel set names it. */
/* Multiplies each of n_shares equal ranges of a dense matrix's columns on its own, into f32 `shares`:
 * [n_shares][n_rows][the outputs' stride]. */
void gpu_multiply_shares(struct gpu *gpu, const struct matrix *matrix, const h16 *in, int n_rows,
                         int n_shares, float *shares);
void gpu_portable_gemm(struct gpu *gpu, const struct gemm_args *args, bool weights_are_constant);
void gpu_hopper_gemm(struct gpu *gpu, const struct gemm_args *args, bool weights_are_constant);

/* Describes rows of 16-bit values to Hopper's TMA, whose boxes are swizzled panels of box_rows. */
void gpu_map_rows(struct gpu *gpu, struct tensor_map *map, const h16 *data, int n_rows, int n_cols,
                  int stride, int box_rows);
/* matmul/quant_hopper.c */
bool gpu_hopper_quant_gemm(struct gpu *gpu, const struct matrix *matrix, const h16 *in,
                           struct product_out out);

/* matmul/int8.c: the product in int8 math with the parts of a packed matrix whose bits are set in `parts`. */
void gpu_multiply_int8(struct gpu *gpu, const struct matrix *matrix, unsigned parts, const h16 *in,
                       struct product_out out);
size_t gpu_int8_input_bytes(int n_rows, int n_cols); /* the scratch that it needs */

/* matmul/choose.c */
struct gemv_args;
/* Adds a product to a launch for few rows, if that is how it is best run, and if there is room. */
bool gpu_join_gemv(struct gpu *gpu, struct gemv_args *args, const struct product_call *call, int n_rows);
void gpu_matmul_pair(struct backend *backend, const struct product_call calls[2], int n_rows);
size_t gpu_plan_products(const struct gpu *gpu, const struct workload *workload,
                         int n_rows); /* scratch bytes */
void gpu_matmul(struct backend *backend, const struct matrix *matrix, const void *in, int n_rows, void *out,
                bool f32_out);
void gpu_matmul_top(struct backend *backend, const struct matrix *matrix, int n_outputs, const void *in,
                    int n_rows, float *out);
void gpu_embed(struct backend *backend, const struct matrix *table, const int32_t *tokens, float *x);

#endif
