/* Laying weights out for fp8 math (kernels/args/fp8.h). */
#include "args/fp8.h"
#include "backend/gpu/weights/matrix.h"

void gpu_pack_unit(const struct tensor *tensor, int index, uint8_t *unit) {
    int n_blocks = tensor->n_cols / FP8_BLOCK;
    float row_scales[FP8_UNIT_ROWS];
    memset(unit + fp8_scales_at(n_blocks), 0, (size_t)(fp8_unit_bytes(n_blocks) - fp8_scales_at(n_blocks)));
    for (int row = 0; row < FP8_UNIT_ROWS; row++) {
        int line = line_row(row);
        row_scales[row] = tensor_row_scale(tensor, index * FP8_UNIT_ROWS + row);
        for (int block = 0; block < n_blocks; block++) {
            uint8_t codes[FP8_BLOCK], *to = unit + block * FP8_PANEL_BYTES + line * FP8_BLOCK;
            float scale =
                tensor_fp8_block(tensor, index * FP8_UNIT_ROWS + row, block, row_scales[row], codes);
            for (int i = 0; i < FP8_BLOCK; i += PIECE) memcpy(to + (i ^ line % 8 * PIECE), codes + i, PIECE);
            if (row == 0)
                memcpy(unit + fp8_scales_at(n_blocks) + block * FP8_SCALE_BYTES, &scale, sizeof scale);
        }
    }
    memcpy(unit + fp8_row_scales_at(n_blocks), row_scales, sizeof row_scales);
}
