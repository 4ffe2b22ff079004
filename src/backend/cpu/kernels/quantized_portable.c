/* The kernels of quantized.h in plain C, for every type that formats/quant/types.h has. */
#include "backend/cpu/kernels/lanes_portable.h"
#include "backend/cpu/kernels/quantized.h"

void unpack_portable(const struct format *format, const uint8_t *blocks, int n_cols,
                     struct weight_chunk *out) {
    const struct type_info *info = format->info;
    for (int first = 0; first < n_cols; first += CHUNK_COLS, out++) {
        float scales[2 * LANES] = {0}, offsets[2 * LANES] = {0};
        memset(out->q, 0, sizeof out->q);
        for (int col = 0; col < MIN(CHUNK_COLS, n_cols - first); col += info->block_values) {
            int group = col / info->group_values;
            info->unpack(blocks,
                         (struct block_parts){(int8_t *)out->q + col, scales + group, offsets + group});
            blocks += info->block_bytes;
        }
        for (int group = 0; group < format->n_groups * LANES; group++) {
            out->scales[group % format->n_groups][group / format->n_groups] = scales[group];
            out->offsets[group % format->n_groups][group / format->n_groups] = offsets[group];
        }
    }
}

static int dot_half(const int8_t *q, const int8_t *a) {
    int sum = 0;
    for (int i = 0; i < BLOCK_COLS / 2; i++) sum += q[i] * a[i];
    return sum;
}

static float block_term(const struct format *format, const struct weight_chunk *w,
                        const struct input_chunk *x, int b) {
    int low = dot_half(w->q[b], x->a[b]), high = dot_half(w->q[b] + BLOCK_COLS / 2, x->a[b] + BLOCK_COLS / 2);
    if (format->n_groups == 1) {
        float t = w->scales[0][b] * (float)(low + high);
        return format->has_offsets ? fmaf(w->offsets[0][b], x->whole.sums[b], t) : t;
    }
    float t = fmaf(w->scales[1][b], (float)high, w->scales[0][b] * (float)low);
    for (int g = 0; g < 2 && format->has_offsets; g++) t = fmaf(w->offsets[g][b], x->halves[g].sums[b], t);
    return t;
}

static float dot_slab(const struct format *format, const struct weight_chunk *w, const struct input_chunk *x,
                      int n_cols) {
    vec sums = vec_splat(0);
    for (int col = 0; col < n_cols; col += CHUNK_COLS, w++, x += INPUT_TILE_ROWS)
        for (int b = 0; b < LANES; b++)
            sums.lane[b] = fmaf(block_term(format, w, x, b), x->steps[b], sums.lane[b]);
    return vec_sum(sums);
}

void int8_product_portable(const struct int8_product *p) {
    const uint8_t *blocks = p->weights;
    for (int output = 0; output < p->n_outputs; output++) {
        for (int col = 0; col < p->n_cols; col += SLAB_COLS) {
            int n_cols = MIN(SLAB_COLS, p->n_cols - col);
            struct weight_chunk weights[SLAB_CHUNKS];
            unpack_portable(&p->format, blocks, n_cols, weights);
            blocks += format_bytes(&p->format, n_cols);
            const struct input_chunk *slab = p->in + col / CHUNK_COLS * INPUT_TILE_ROWS;
            for (int row = 0; row < p->n_rows; row++)
                p->sums[row * PANEL_OUTPUTS + output] +=
                    dot_slab(&p->format, weights, slab + input_row_start(row, p->n_cols), n_cols);
        }
    }
}
