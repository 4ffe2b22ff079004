/* Choosing how a matrix is multiplied or looked up. Within one math mode every way gives the same bits. */
#include "backend/gpu/weights/matrix.h"

enum {
    /* From here on, decoding the weights once into scratch beats decoding them for every 32 rows (H100). */
    DEQUANTIZE_MIN_ROWS = 161,
    /* An output head is too large for the scratch, and never meets many rows at once. */
    DEQUANTIZE_MAX_WEIGHT_ROWS = 65536
};

/* The parts that int8 math multiplies in int8: the quantized ones, and in a SwiGLU only if both are. */
static unsigned int8_parts(const struct gpu *gpu, const struct matrix *matrix) {
    unsigned parts = 0;
    for (int i = 0; gpu->base.math == IDEM_MATH_INT8 && i < matrix->n_parts; i++)
        if (matrix->parts[i].type != BLOCK_H16) parts |= 1U << i;
    return matrix->swiglu && parts != 3 ? 0 : parts;
}

static bool dequantizes(const struct matrix *matrix, int n_rows) {
    return matrix->n_parts && n_rows >= DEQUANTIZE_MIN_ROWS &&
           matrix->n_dense_rows <= DEQUANTIZE_MAX_WEIGHT_ROWS;
}

size_t gpu_plan_products(const struct gpu *gpu, const struct workload *workload, int n_rows) {
    size_t most = 0;
    for (int i = 0; i < workload->n_matrices; i++) {
        struct matrix matrix = matrix_layout(&workload->matrices[i]);
        size_t n_bytes = 0;
        if (int8_parts(gpu, &matrix))
            n_bytes = (size_t)CEIL_DIV(n_rows, TILE) * (size_t)CEIL_DIV(matrix.n_cols, K_TILE) *
                      sizeof(struct int8_k_tile);
        else if (dequantizes(&matrix, n_rows))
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
        struct launch launch = {"dequantize:dequantize", CEIL_DIV(matrix->n_cols, K_TILE), n_strips,
                                DEQUANTIZE_THREADS, .shared_bytes = sizeof(struct h16_k_tile)};
        card_launch(&gpu->card, launch, &args);
    }
}

static void multiply_int8(struct gpu *gpu, const struct matrix *matrix, unsigned parts, const void *in,
                          struct product_out out) {
    struct quantize_args args = {in, (struct int8_k_tile *)gpu->scratch, out.n_rows, matrix->n_cols};
    struct launch launch = {"quant_gemm_int8:quantize_rows", CEIL_DIV(matrix->n_cols, K_TILE),
                            CEIL_DIV(out.n_rows, TILE), .threads = K_TILE};
    card_launch(&gpu->card, launch, &args);
    gpu_multiply_strips(gpu, matrix, parts, args.k_tiles, true, out);
    gpu_multiply_strips(gpu, matrix, ~parts, in, false, out);
}

void gpu_matmul(struct backend *backend, const struct matrix *matrix, const void *in, int n_rows, void *out,
                bool f32_out) {
    struct gpu *gpu = gpu_of(backend);
    if (n_rows == 0) return;
    struct gemm_args args = {
        .in = in,
        .weights = (const h16 *)matrix->data,
        .out = {out, gpu->saturated, n_rows, matrix->n_outputs, row_stride(matrix->n_outputs), f32_out,
                matrix->swiglu},
        .n_weight_rows = matrix->n_dense_rows,
        .n_cols = matrix->n_cols,
    };
    unsigned parts = int8_parts(gpu, matrix);
    if (parts) {
        multiply_int8(gpu, matrix, parts, in, args.out);
    } else if (matrix->n_parts && !dequantizes(matrix, n_rows)) {
        gpu_multiply_strips(gpu, matrix, ~0U, in, false, args.out);
    } else {
        if (matrix->n_parts) {
            dequantize(gpu, matrix, (h16 *)gpu->scratch);
            args.weights = (const h16 *)gpu->scratch;
        }
        if (gpu->hopper)
            gpu_hopper_gemm(gpu, &args, !matrix->n_parts);
        else
            gpu_portable_gemm(gpu, &args);
    }
}

void gpu_embed(struct backend *backend, const struct matrix *table, const int32_t *tokens, float *x) {
    struct gpu *gpu = gpu_of(backend);
    const struct batch_info *batch = &gpu->pass.batch;
    if (!tokens) tokens = batch->tokens;
    if (table->n_parts) {
        int type = table->parts[0].type;
        struct embed_blocks_args args = {
            table->data, block_strip_bytes(type, table->n_cols), tokens, x, type, table->n_cols};
        card_launch(&gpu->card,
                    (struct launch){"dequantize:embed_blocks", batch->n_rows, .threads = ROW_THREADS}, &args);
    } else {
        struct embed_args args = {(const h16 *)table->data, tokens, x, table->n_cols};
        card_launch(&gpu->card, (struct launch){"rowwise:embed", batch->n_rows, .threads = ROW_THREADS},
                    &args);
    }
}
