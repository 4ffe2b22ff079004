/* Choosing how a matrix is multiplied or looked up. Within one math mode every way gives the same bits. */
#include <assert.h>

#include "backend/gpu/matmul/fp8.h"
#include "backend/gpu/matmul/gemv.h"

enum {
    /* From here on, decoding the weights once into scratch beats decoding them for every 32 rows (H100). */
    DEQUANTIZE_MIN_ROWS = 161,
    /* Up to here a dense matrix is narrow: tiles of the dense product would leave most of the card idle. */
    NARROW_WEIGHT_ROWS = 1024,
    NARROW_MAX_ROWS = 64,
    GEMV_MAX_ROWS = 16, /* on a card that has a product for more */
    /* An output head is too large for the scratch, and never meets many rows at once. */
    DEQUANTIZE_MAX_WEIGHT_ROWS = 65536
};

/* The parts that int8 math multiplies in int8: the quantized ones, and in a SwiGLU only if both are. */
static unsigned int8_parts(const struct gpu *gpu, const struct matrix *matrix) {
    unsigned parts = 0;
    for (int i = 0; gpu->base.math == IDEM_MATH_INT8 && i < matrix->n_parts; i++)
        if (type_has_integers(matrix->parts[i].type)) parts |= 1U << i;
    return matrix->swiglu && parts != 3 ? 0 : parts;
}

static bool dequantizes(const struct matrix *matrix, int n_rows) {
    return matrix->n_parts && n_rows >= DEQUANTIZE_MIN_ROWS &&
           matrix->n_dense_rows <= DEQUANTIZE_MAX_WEIGHT_ROWS;
}

/* Only a SwiGLU of two wide types may not, on a card with little shared memory. */
static bool fits_gemv(const struct gpu *gpu, const struct matrix *matrix, int n_rows) {
    if (!matrix->swiglu) return true;
    struct gemv_args args = {.n_jobs = 1};
    args.jobs[0] =
        (struct gemv_job){.weights = {{.type = matrix->parts[0].type}, {.type = matrix->parts[1].type}},
                          .form = GEMV_SWIGLU,
                          .n_cols = matrix->n_cols};
    return gemv_fits(gpu, &args, n_rows);
}

size_t gpu_plan_products(const struct gpu *gpu, const struct workload *workload, int n_rows) {
    size_t most = 0;
    for (int i = 0; i < workload->n_matrices; i++) {
        struct matrix matrix = matrix_layout(&gpu->base, &workload->matrices[i]);
        size_t n_bytes = 0;
        if (int8_parts(gpu, &matrix))
            n_bytes = gpu_int8_input_bytes(n_rows, matrix.n_cols);
        else if (dequantizes(&matrix, n_rows) || (matrix.n_parts && !fits_gemv(gpu, &matrix, n_rows)))
            n_bytes = (size_t)matrix.n_dense_rows * (size_t)matrix.n_cols * sizeof(h16);
        most = MAX(most, n_bytes);
    }
    return most;
}

static void dequantize(struct gpu *gpu, const struct matrix *matrix, h16 *dense) {
    for (int i = 0; i < matrix->n_parts; i++) {
        int n_strips = CEIL_DIV(matrix->parts[i].n_rows, TILE);
        int first_row = matrix->swiglu ? i * TILE : matrix->parts[i].first_output;
        struct dequantize_args args = {
            .strips = matrix->data + matrix->parts[i].offset,
            .strip_bytes = block_strip_bytes(matrix->parts[i].type, matrix->n_cols),
            .dense = dense + (size_t)first_row * (size_t)matrix->n_cols,
            .strip_step = matrix->swiglu ? 2 * TILE : TILE,
            .type = matrix->parts[i].type,
            .n_rows = matrix->swiglu ? n_strips * TILE : matrix->parts[i].n_rows,
            .n_cols = matrix->n_cols,
        };
        struct launch launch = {KERNEL_dequantize, CEIL_DIV(matrix->n_cols, K_TILE), n_strips,
                                DEQUANTIZE_THREADS, .shared_bytes = sizeof(struct h16_k_tile)};
        card_launch(&gpu->card, launch, &args, sizeof args);
    }
}

static struct product_out output_of(const struct gpu *gpu, const struct product_call *call, int n_rows) {
    const struct matrix *matrix = call->matrix;
    return (struct product_out){(h16 *)call->out + matrix->fp8.n_outputs,
                                gpu->saturated,
                                n_rows,
                                matrix->n_outputs,
                                row_stride(matrix_outputs(matrix)),
                                call->f32_out,
                                .swiglu = matrix->swiglu};
}

static struct gemm_args describe(const struct gpu *gpu, const struct product_call *call, int n_rows) {
    const struct matrix *matrix = call->matrix;
    return (struct gemm_args){
        call->in,       (const h16 *)matrix->data, output_of(gpu, call, n_rows), matrix->n_dense_rows,
        matrix->n_cols, .stride = matrix->n_cols};
}

static bool suits_gemv(const struct matrix *matrix, int n_rows) {
    if (matrix->n_parts) return !dequantizes(matrix, n_rows);
    return n_rows <= NARROW_MAX_ROWS && matrix->n_dense_rows <= NARROW_WEIGHT_ROWS;
}

static bool suits_quant_gemm(const struct gpu *gpu, const struct matrix *matrix, int n_rows) {
    if (!gpu->set.quant_gemm || !matrix->n_parts) return false;
    bool is_narrow = matrix->n_dense_rows <= NARROW_WEIGHT_ROWS;
    return n_rows > (is_narrow ? NARROW_MAX_ROWS : GEMV_MAX_ROWS) && n_rows <= gpu->set.quant_gemm_rows;
}

static bool join_strips(struct gpu *gpu, struct gemv_args *args, const struct product_call *call,
                        int n_rows) {
    const struct matrix *matrix = call->matrix;
    int n_jobs = args->n_jobs;
    if (int8_parts(gpu, matrix) || !suits_gemv(matrix, n_rows) ||
        n_jobs + MAX(matrix->n_parts, 1) > GEMV_MAX_JOBS)
        return false;
    gemv_add_matrix(args, matrix, ~0U, call->in, output_of(gpu, call, n_rows));
    if (gemv_fits(gpu, args, n_rows)) return true;
    args->n_jobs = n_jobs;
    return false;
}

bool gpu_join_gemv(struct gpu *gpu, struct gemv_args *args, const struct product_call *call, int n_rows) {
    return !call->matrix->fp8.n_outputs && join_strips(gpu, args, call, n_rows);
}

static void multiply(struct gpu *gpu, const struct product_call *call, int n_rows) {
    const struct matrix *matrix = call->matrix;
    assert(!matrix->fp8.n_outputs || !call->f32_out);
    if (matrix->fp8.n_outputs) fp8_multiply(gpu, matrix, call->in, n_rows, call->out);
    if (!matrix->n_outputs) return;
    struct gemm_args args = describe(gpu, call, n_rows);
    struct gemv_args few = {0};
    unsigned parts = int8_parts(gpu, matrix);
    if (parts) {
        gpu_multiply_int8(gpu, matrix, parts, args.in, args.out);
        if (!matrix->swiglu) gemv_add_matrix(&few, matrix, ~parts, args.in, args.out);
    } else if (suits_quant_gemm(gpu, matrix, n_rows) && gpu->set.quant_gemm(gpu, matrix, args.in, args.out)) {
        return;
    } else if (!join_strips(gpu, &few, call, n_rows)) {
        if (matrix->n_parts) {
            dequantize(gpu, matrix, (h16 *)gpu->scratch);
            args.weights = (const h16 *)gpu->scratch;
        }
        gpu->set.gemm(gpu, &args, !matrix->n_parts);
    }
    gemv_launch(gpu, &few, n_rows);
}

void gpu_matmul(struct backend *backend, const struct matrix *matrix, const void *in, int n_rows, void *out,
                bool f32_out) {
    if (n_rows) multiply(gpu_of(backend), &(struct product_call){matrix, in, out, f32_out}, n_rows);
}

_Static_assert((int)MAX_TOP_ROWS < (int)DEQUANTIZE_MIN_ROWS, "the scratch has no room for the top of a head");

void gpu_matmul_top(struct backend *backend, const struct matrix *matrix, int n_outputs, const void *in,
                    int n_rows, float *out) {
    struct matrix top = *matrix;
    top.n_outputs = top.n_dense_rows = top.parts[0].n_rows = n_outputs;
    gpu_matmul(backend, &top, in, n_rows, out, true);
}

void gpu_matmul_pair(struct backend *backend, const struct product_call calls[2], int n_rows) {
    struct gpu *gpu = gpu_of(backend);
    struct gemv_args few = {0};
    for (int i = 0; n_rows && i < 2; i++)
        if (suits_quant_gemm(gpu, calls[i].matrix, n_rows) || !gpu_join_gemv(gpu, &few, &calls[i], n_rows))
            multiply(gpu, &calls[i], n_rows);
    gemv_launch(gpu, &few, n_rows);
}

void gpu_multiply_shares(struct gpu *gpu, const struct matrix *matrix, const h16 *in, int n_rows,
                         int n_shares, float *shares) {
    struct gemm_args args = describe(gpu, &(struct product_call){matrix, in, shares, true}, n_rows);
    struct gemv_args few = {0};
    args.n_cols /= n_shares;
    for (int i = 0; i < n_shares; i++) {
        if (suits_gemv(matrix, n_rows)) {
            struct gemv_job *job = gemv_add_matrix(&few, matrix, 1, args.in, args.out);
            job->weights[0].strips = (const uint8_t *)args.weights;
            job->n_cols = args.n_cols;
        } else {
            gpu->set.gemm(gpu, &args, true);
        }
        args.in += args.n_cols;
        args.weights += args.n_cols;
        args.out.values = (float *)args.out.values + (size_t)n_rows * (size_t)args.out.stride;
    }
    gemv_launch(gpu, &few, n_rows);
}

void gpu_embed(struct backend *backend, const struct matrix *table, const int32_t *tokens, float *x) {
    struct gpu *gpu = gpu_of(backend);
    const struct batch_info *batch = &gpu->pass.batch;
    if (!tokens) tokens = batch->tokens;
    if (table->n_parts) {
        int type = table->parts[0].type;
        struct embed_blocks_args args = {
            table->data, block_strip_bytes(type, table->n_cols), tokens, x, type, table->n_cols};
        card_launch(&gpu->card, (struct launch){KERNEL_embed_blocks, batch->n_rows, .threads = ROW_THREADS},
                    &args, sizeof args);
    } else {
        struct embed_args args = {(const h16 *)table->data, tokens, x, .width = table->n_cols};
        card_launch(&gpu->card, (struct launch){KERNEL_embed, batch->n_rows, .threads = ROW_THREADS}, &args,
                    sizeof args);
    }
}
