/* The f32 product. Every (row, output) pair has eight sums of its own, so the shape of the register tile,
 * which follows the row count, cannot move a bit. */
#ifndef IDEM_BACKEND_CPU_KERNELS_PRODUCT_H
#define IDEM_BACKEND_CPU_KERNELS_PRODUCT_H

/* Rows that pass over a panel together: 192 KiB of a slab, which stays in L2. */
enum { ROWS_IN_CACHE = 16 * TILE_ROWS };

INLINE const uint8_t *stored_at(enum tensor_type type, const uint8_t *stored, int col) {
    return stored + (size_t)col * (type == TYPE_F32 ? 4 : 2);
}

INLINE vec load_stored(enum tensor_type type, const uint8_t *stored, int col) {
    stored = stored_at(type, stored, col);
    return type == TYPE_F32   ? vec_load(stored)
           : type == TYPE_F16 ? vec_load_f16(stored)
                              : vec_load_bf16(stored);
}

INLINE void widen_fp8(const uint8_t *block, int width, float *values) {
    for (int first = 0; first < width; first += FP8_BLOCK, block += sizeof(float) + FP8_BLOCK) {
        float scale;
        memcpy(&scale, block, sizeof scale);
        UNROLL
        for (int i = 0; i < FP8_BLOCK; i += LANES)
            vec_store(values + first + i,
                      vec_mul(vec_load_fp8(block + sizeof scale + i), vec_splat(256 * scale)));
    }
}

KERNEL void widen(enum tensor_type type, const uint8_t *stored, int width, float *values) {
    if (type == TYPE_FP8) {
        widen_fp8(stored, width, values);
        return;
    }
    for (int i = 0; i < width; i += LANES) vec_store(values + i, load_stored(type, stored, i));
}

/* `type` and n_rows are constants at each call. Outputs past the last repeat it. */
INLINE void multiply_tile(const struct product *p, enum tensor_type type, int n_rows, int row, int output) {
    const float *in = p->in + (size_t)row * p->in_stride;
    const uint8_t *weights[TILE_OUTPUTS];
    vec sums[TILE_ROWS][TILE_OUTPUTS];
    UNROLL
    for (int o = 0; o < TILE_OUTPUTS; o++) {
        weights[o] = p->weights + (size_t)MIN(output + o, p->n_outputs - 1) * p->weight_row_bytes;
        UNROLL
        for (int r = 0; r < n_rows; r++) sums[r][o] = vec_splat(0);
    }
    for (int k = 0; k < p->n_cols; k += LANES) {
        vec x[TILE_ROWS];
        UNROLL
        for (int r = 0; r < n_rows; r++) x[r] = vec_load(in + r * p->in_stride + k);
        UNROLL
        for (int o = 0; o < TILE_OUTPUTS; o++) {
            /* A short tile waits for memory, and rows are too short for the hardware to see a stream. */
            if (n_rows < TILE_ROWS)
                __builtin_prefetch(stored_at(type, weights[o], k) + TILE_OUTPUTS * p->weight_row_bytes);
            vec w = load_stored(type, weights[o], k);
            UNROLL
            for (int r = 0; r < n_rows; r++) sums[r][o] = vec_fma(w, x[r], sums[r][o]);
        }
    }
    UNROLL
    for (int r = 0; r < n_rows; r++) vec_add_four_sums(sums[r], p->sums + (row + r) * PANEL_OUTPUTS + output);
}

INLINE void multiply_as(const struct product *p, enum tensor_type type) {
    for (int first = 0; first < p->n_rows; first += ROWS_IN_CACHE) {
        int end = MIN(first + ROWS_IN_CACHE, p->n_rows);
        for (int output = 0; output < p->n_outputs; output += TILE_OUTPUTS) {
            int row = first;
            for (; end - row >= TILE_ROWS; row += TILE_ROWS) multiply_tile(p, type, TILE_ROWS, row, output);
            if (end - row == 2) multiply_tile(p, type, 2, row, output);
            if (end - row == 1) multiply_tile(p, type, 1, row, output);
        }
    }
}

KERNEL void multiply(const struct product *product) {
    switch (product->type) {
    case TYPE_F16: multiply_as(product, TYPE_F16); break;
    case TYPE_BF16: multiply_as(product, TYPE_BF16); break;
    default: multiply_as(product, TYPE_F32); break;
    }
}

#endif
