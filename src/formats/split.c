#include "formats/split.h"

#include "formats/quant/blocks.h"
#include "formats/quant/fp8.h"

enum { BLOCK_COLS = 128, WORD_CODES = 8, FP4_GROUP = 16 };

enum tensor_type split_type(const struct split_matrix *matrix) {
    if (matrix->layout == SPLIT_FP8) return TYPE_FP8;
    if (matrix->layout == SPLIT_FP4) return TYPE_FP4;
    return matrix->group_cols % BLOCK_COLS || matrix->n_cols % BLOCK_COLS ? TYPE_INT4_32 : TYPE_INT4;
}

static const uint8_t *bytes_at(struct view array, size_t index) {
    return (const uint8_t *)array.data + index;
}
static uint32_t word_at(struct view array, size_t index) { return load_u32(bytes_at(array, 4 * index)); }
static uint8_t nibble_of(uint32_t word, int place) { return word >> 4 * place & 15; }

static bool is_transposed(const struct split_matrix *m) {
    return m->layout == SPLIT_GPTQ || m->layout == SPLIT_AWQ;
}

/* In a word that holds 8 rows. */
static int row_place(const struct split_matrix *m, int row) {
    return m->layout == SPLIT_AWQ ? row % 2 * 4 + row % WORD_CODES / 2 : row % WORD_CODES;
}

static uint32_t read_scale(const struct split_matrix *m, int row, int col) {
    size_t group = (size_t)(col / m->group_cols), n_groups = (size_t)CEIL_DIV(m->n_cols, m->group_cols);
    size_t index = is_transposed(m) ? group * (size_t)m->n_rows + (size_t)row
                                    : (size_t)(row / m->group_rows) * n_groups + group;
    float scale;
    type_decode(m->scale_type, bytes_at(m->scales, type_bytes(m->scale_type, index)), 1, &scale);
    return short_scale_bits(scale);
}

static uint32_t read_zero(const struct split_matrix *m, int row, int col) {
    if (!m->zeros.size) return 8;
    size_t group = (size_t)(col / m->group_cols), n_groups = (size_t)CEIL_DIV(m->n_cols, m->group_cols);
    size_t word = (size_t)row / WORD_CODES;
    size_t index =
        is_transposed(m) ? group * ((size_t)m->n_rows / WORD_CODES) + word : word * n_groups + group;
    return nibble_of(word_at(m->zeros, index) + m->zero_excess, row_place(m, row));
}

static void read_nibbles(const struct split_matrix *m, int row, int col, int n_cols, uint8_t *nibbles) {
    if (m->layout == SPLIT_AWQ) {
        size_t step = (size_t)m->n_rows / WORD_CODES, first = (size_t)col * step + (size_t)row / WORD_CODES;
        int place = row_place(m, row);
        for (int i = 0; i < n_cols; i++) nibbles[i] = nibble_of(word_at(m->codes, first + i * step), place);
        return;
    }
    size_t step = is_transposed(m) ? (size_t)m->n_rows : 1;
    size_t first =
        (size_t)col / WORD_CODES * step + (size_t)row * (is_transposed(m) ? 1 : m->n_cols / WORD_CODES);
    for (int i = 0; i < n_cols / WORD_CODES; i++) {
        uint32_t word = word_at(m->codes, first + i * step);
        for (int j = 0; j < WORD_CODES; j++) nibbles[i * WORD_CODES + j] = nibble_of(word, j);
    }
}

/* Each 16 bytes hold 16 values in their low nibbles, and the next 16 in their high ones. */
static void layer_nibbles(const uint8_t *nibbles, int n_values, uint8_t *to) {
    for (int first = 0; first < n_values; first += 32)
        for (int i = 0; i < 16; i++) to[first / 2 + i] = nibbles[first + i] | nibbles[first + 16 + i] << 4;
}

static bool has_nan(const uint8_t *codes) {
    uint8_t greatest = 0;
    for (int i = 0; i < FP8_BLOCK; i++) greatest = MAX(greatest, codes[i] & 0x7F);
    return fp8_is_nan(greatest);
}

void split_read_block(const struct split_matrix *matrix, int row, int index, uint8_t *block) {
    const struct type_info *info = type_info(split_type(matrix));
    int col = index * info->block_values, n_cols = MIN(info->block_values, matrix->n_cols - col);
    size_t first = (size_t)row * (size_t)matrix->n_cols + (size_t)col;
    uint32_t head;
    memset(block, 0, (size_t)info->block_bytes);
    if (matrix->layout == SPLIT_FP8) {
        memcpy(block + sizeof head, bytes_at(matrix->codes, first), (size_t)n_cols);
        head = has_nan(block + sizeof head) ? f32_to_bits(NAN) : read_scale(matrix, row, col);
    } else {
        uint8_t nibbles[BLOCK_COLS] = {0};
        read_nibbles(matrix, row, col, n_cols, nibbles);
        layer_nibbles(nibbles, info->block_values, block + info->block_bytes - info->block_values / 2);
        if (matrix->layout == SPLIT_FP4) {
            for (size_t i = 0; i < (size_t)n_cols; i += FP4_GROUP)
                block[sizeof head + i / FP4_GROUP] =
                    *bytes_at(matrix->scales, (first + i) / matrix->group_cols);
            head = short_scale_bits(matrix->factor);
        } else {
            head = read_scale(matrix, row, col) | read_zero(matrix, row, col);
        }
    }
    memcpy(block, &head, sizeof head);
}
