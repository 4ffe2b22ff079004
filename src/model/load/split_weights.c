/* Finding a matrix whose codes and scales are separate tensors, and checking that they fit each other. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "formats/quant/blocks.h"
#include "model/load/stored.h"

enum { WORD_CODES = 8, FP4_GROUP = 16, LEAST_INT4_GROUP = 32, SCALES_AT_ONCE = 1024 };

/* The tensors of one linear layer, or of a stack of them. */
struct module {
    const struct weight_reader *reader;
    struct weight weight;
    const struct weight_location *at;
    struct split_matrix matrix;
    bool is_huge; /* for its type */
    idem_error *err;
};

/* The module's tensor that is named as its weight is, with `suffix` after it, or in place of ".weight" if the
 * suffix starts with a dot. */
static struct stored_tensor *find_named(const struct module *m, const char *suffix, char name[NAME_BYTES]) {
    char stem[2 * STEM_BYTES];
    const char *last = strstr(m->at->stem, ".weight");
    int length = suffix[0] == '.' && last ? (int)(last - m->at->stem) : STEM_BYTES;
    snprintf(stem, sizeof stem, "%.*s%s", length, m->at->stem, suffix);
    struct stored_tensor *stored = find_stored(m->reader, m->weight.layer, stem, name);
    if (stored) stored->taken = true;
    return stored;
}

static struct stored_tensor *find(const struct module *m, const char *suffix) {
    char name[NAME_BYTES];
    return find_named(m, suffix, name);
}

static idem_status need(const struct module *m, const char *suffix, struct stored_tensor **out) {
    char name[NAME_BYTES];
    *out = find_named(m, suffix, name);
    return *out ? IDEM_OK : refuse_missing(m->reader, name, m->err);
}

static bool has_type(const struct stored_tensor *stored, const char *type_name) {
    return stored->raw && !strcmp(stored->type_name, type_name);
}

static idem_status refuse_damaged(const struct module *m, const struct stored_tensor *stored,
                                  const char *problem) {
    return FAIL(m->err, IDEM_ERR_FORMAT, "%s: tensor '%s' %s; the file is damaged", stored->path,
                stored->name, problem);
}

static idem_status refuse_variant(const struct module *m, const struct stored_tensor *stored,
                                  const char *variant) {
    return FAIL(m->err, IDEM_ERR_UNSUPPORTED, "%s: tensor '%s' calls for %s, which idem does not run",
                stored->path, stored->name, variant);
}

/* The weight's own entry, if the tensor is a stack. */
static struct view own_part(const struct module *m, const uint8_t *bytes, size_t n_bytes) {
    size_t entry = m->at->n_stacked > 1 ? (size_t)m->weight.expert : 0;
    return (struct view){(const char *)bytes + entry * n_bytes, n_bytes};
}

/* Of bytes, or of 32-bit words if the type is "I32". */
static idem_status take_array(const struct module *m, const struct stored_tensor *stored,
                              const char *type_name, int n_rows, int n_cols, struct view *out) {
    if (!has_type(stored, type_name))
        return FAIL(m->err, IDEM_ERR_UNSUPPORTED, "%s: tensor '%s' has type %s, and idem runs it only in %s",
                    stored->path, stored->name,
                    stored->data ? type_info(stored->type)->name : stored->type_name, type_name);
    TRY(check_shape(stored, m->at->n_stacked, n_rows, n_cols, m->err));
    size_t n_bytes = (size_t)n_rows * (size_t)n_cols * (strcmp(type_name, "I32") ? 1 : 4);
    if (stored->n_raw_bytes != n_bytes * (size_t)m->at->n_stacked)
        return refuse_damaged(m, stored, "has not the bytes that its shape needs");
    *out = own_part(m, stored->raw, n_bytes);
    return IDEM_OK;
}

/* ---- Scales ---- */

static bool is_sound_scale(float scale) { return fabsf(scale) < SCALE_LIMIT; }

static idem_status refuse_scales(const struct module *m, const struct stored_tensor *stored) {
    return refuse_damaged(m, stored, "has a scale that is not finite, or 128 or more");
}

/* All of a side, one of it, or a power of two; 0 if none gives that many groups. */
static int group_size(int side, uint64_t n_groups) {
    if (n_groups == 1) return side;
    for (int size = 1; size < side; size *= 2)
        if ((uint64_t)CEIL_DIV(side, size) == n_groups) return size;
    return 0;
}

/* Sets the groups from the scales' shape. That is a number for each group of rows and of columns, in either
 * order, with any dimensions of 1; a lone number counts rows. */
static idem_status find_groups(struct module *m, const struct stored_tensor *stored) {
    struct split_matrix *matrix = &m->matrix;
    uint64_t n_scales, n_down = 1;
    TRY(stored_tensor_values(stored, &n_scales, m->err));
    int first = m->at->n_stacked > 1;
    bool is_stacked_alike = !first || (stored->n_dims && stored->dims[0] == (uint64_t)m->at->n_stacked);
    if (stored->n_dims > first) n_down = stored->dims[first];
    uint64_t n_across = n_scales ? n_scales / (uint64_t)m->at->n_stacked / n_down : 0;
    bool is_transposed = matrix->layout == SPLIT_GPTQ || matrix->layout == SPLIT_AWQ;
    matrix->group_rows = group_size(matrix->n_rows, is_transposed ? n_across : n_down);
    matrix->group_cols = group_size(matrix->n_cols, is_transposed ? n_down : n_across);
    bool has_rows = matrix->layout == SPLIT_FP8 ? matrix->group_rows > 0 : matrix->group_rows == 1;
    if (is_stacked_alike && has_rows && matrix->group_cols) return IDEM_OK;
    return FAIL(m->err, IDEM_ERR_FORMAT,
                "%s: tensor '%s' has %" PRIu64 " x %" PRIu64
                " scales, which do not fit %d x %d weights; the file is damaged",
                stored->path, stored->name, n_down, n_across, matrix->n_rows, matrix->n_cols);
}

static idem_status take_scales(struct module *m, const struct stored_tensor *stored, int least_group) {
    struct split_matrix *matrix = &m->matrix;
    if (!stored->data || !type_is_float(stored->type))
        return refuse_variant(m, stored, "scales that are not F32, F16 or BF16, as in the MX formats");
    TRY(find_groups(m, stored));
    if (matrix->group_cols < MIN(least_group, matrix->n_cols))
        return refuse_variant(m, stored,
                              least_group == FP8_BLOCK ? "FP8 in groups of fewer than 128 columns"
                                                       : "groups of fewer than 32 columns");
    size_t n_scales = (size_t)CEIL_DIV(matrix->n_rows, matrix->group_rows) *
                      (size_t)CEIL_DIV(matrix->n_cols, matrix->group_cols);
    matrix->scale_type = stored->type;
    matrix->scales = own_part(m, stored->data, type_bytes(stored->type, n_scales));
    for (size_t first = 0; first < n_scales; first += SCALES_AT_ONCE) {
        float scales[SCALES_AT_ONCE] = {0};
        type_decode(stored->type, (const uint8_t *)matrix->scales.data + type_bytes(stored->type, first),
                    MIN(SCALES_AT_ONCE, n_scales - first), scales);
        int n_sound = 0;
        for (int i = 0; i < SCALES_AT_ONCE; i++) n_sound += is_sound_scale(scales[i]);
        if (n_sound < SCALES_AT_ONCE) return refuse_scales(m, stored);
    }
    return IDEM_OK;
}

/* ---- The formats ---- */

static idem_status read_fp8(struct module *m, const struct stored_tensor *codes) {
    static const float ONE = 1;
    struct split_matrix *matrix = &m->matrix;
    bool is_gguf = m->reader->format == FORMAT_GGUF;
    matrix->layout = SPLIT_FP8;
    TRY(take_array(m, codes, FP8_NAME, matrix->n_rows, matrix->n_cols, &matrix->codes));
    struct stored_tensor *scales = find(m, is_gguf ? ".scale" : "_scale");
    if (!scales && is_gguf) {
        matrix->scales = (struct view){(const char *)&ONE, sizeof ONE};
        matrix->group_rows = matrix->n_rows;
        matrix->group_cols = matrix->n_cols;
        return IDEM_OK;
    }
    if (!scales) TRY(need(m, "_scale_inv", &scales)); /* it multiplies, despite its name */
    if (is_gguf) TRY(check_shape(scales, 1, 1, m->at->n_stacked, m->err));
    return take_scales(m, scales, FP8_BLOCK);
}

/* compressed-tensors divides by its global scale, and ModelOpt multiplies. */
static idem_status read_fp4(struct module *m, const struct stored_tensor *codes, bool divides) {
    struct split_matrix *matrix = &m->matrix;
    struct stored_tensor *scales, *global;
    matrix->layout = SPLIT_FP4;
    if (matrix->n_cols % FP4_GROUP) return refuse_variant(m, codes, "rows that are not whole groups of 16");
    TRY(take_array(m, codes, "U8", matrix->n_rows, matrix->n_cols / 2, &matrix->codes));
    TRY(need(m, "_scale", &scales));
    uint64_t n_groups = scales->n_dims ? scales->dims[scales->n_dims - 1] : 0;
    bool has_double_groups =
        matrix->n_cols % (2 * FP4_GROUP) == 0 && n_groups == (uint64_t)matrix->n_cols / (2 * FP4_GROUP);
    matrix->group_cols = has_double_groups ? 2 * FP4_GROUP : FP4_GROUP;
    TRY(take_array(m, scales, FP8_NAME, matrix->n_rows, matrix->n_cols / matrix->group_cols,
                   &matrix->scales));
    uint8_t greatest = 0;
    for (size_t i = 0; i < matrix->scales.size; i++)
        greatest = MAX(greatest, (uint8_t)matrix->scales.data[i]);
    if (greatest >= FP8_NAN) return refuse_damaged(m, scales, "has a scale that is negative or not a number");
    TRY(need(m, divides ? "_global_scale" : "_scale_2", &global));
    TRY(read_scale(global, m->at->n_stacked, m->at->n_stacked > 1 ? m->weight.expert : 0, &matrix->factor,
                   m->err));
    if (divides) matrix->factor = 1 / matrix->factor;
    m->is_huge = fabsf(matrix->factor) * fp8_value(greatest) >= FP4_SCALE_LIMIT;
    return is_sound_scale(matrix->factor) ? IDEM_OK : refuse_scales(m, global);
}

/* Each column's group, if the file lists them. */
static idem_status check_order(const struct module *m, const struct stored_tensor *stored) {
    struct view groups;
    if (!stored) return IDEM_OK;
    TRY(take_array(m, stored, "I32", 1, m->matrix.n_cols, &groups));
    for (int col = 0; col < m->matrix.n_cols; col++)
        if (load_u32((const uint8_t *)groups.data + 4 * (size_t)col) !=
            (uint32_t)(col / m->matrix.group_cols))
            return refuse_variant(m, stored, "groups of reordered columns (desc_act, or actorder 'group')");
    return IDEM_OK;
}

static idem_status read_int4(struct module *m, const struct stored_tensor *codes) {
    struct split_matrix *matrix = &m->matrix;
    struct stored_tensor *scales, *zeros = find(m, "_zero_point");
    matrix->layout = SPLIT_INT4;
    find(m, "_shape"); /* which the configuration has settled */
    TRY(take_array(m, codes, "I32", matrix->n_rows, matrix->n_cols / WORD_CODES, &matrix->codes));
    TRY(need(m, "_scale", &scales));
    TRY(take_scales(m, scales, LEAST_INT4_GROUP));
    if (zeros)
        TRY(take_array(m, zeros, "I32", CEIL_DIV(matrix->n_rows, WORD_CODES),
                       CEIL_DIV(matrix->n_cols, matrix->group_cols), &matrix->zeros));
    return check_order(m, find(m, "_g_idx"));
}

/* AutoGPTQ writes a bias of zeros for a layer that has none. */
static void excuse_empty_bias(const struct module *m) {
    struct stored_tensor *bias = find(m, ".bias");
    uint64_t n_bytes = 0;
    if (!bias) return;
    bias->taken = bias->data && stored_tensor_bytes(bias, &n_bytes, NULL) == IDEM_OK;
    for (uint64_t i = 0; bias->taken && i < n_bytes; i++) bias->taken = bias->data[i] == 0;
}

static idem_status read_transposed(struct module *m, const struct stored_tensor *codes) {
    struct split_matrix *matrix = &m->matrix;
    enum packing packing = m->reader->loader->packing;
    struct stored_tensor *scales, *zeros;
    if (packing == PACKING_UNSTATED)
        return FAIL(m->err, IDEM_ERR_FORMAT,
                    "%s: config.json has no quantization_config for GPTQ, AWQ or AutoRound, which '%s' needs",
                    m->reader->source, codes->name);
    if (matrix->n_rows % WORD_CODES) return refuse_variant(m, codes, "rows that are no multiple of 8");
    matrix->layout = packing == PACKING_AWQ ? SPLIT_AWQ : SPLIT_GPTQ;
    matrix->zero_excess = packing == PACKING_GPTQ ? 0x11111111 : 0;
    int row_words = matrix->n_rows / WORD_CODES;
    if (packing == PACKING_AWQ)
        TRY(take_array(m, codes, "I32", matrix->n_cols, row_words, &matrix->codes));
    else
        TRY(take_array(m, codes, "I32", matrix->n_cols / WORD_CODES, matrix->n_rows, &matrix->codes));
    TRY(need(m, ".scales", &scales));
    TRY(take_scales(m, scales, LEAST_INT4_GROUP));
    TRY(need(m, ".qzeros", &zeros));
    TRY(take_array(m, zeros, "I32", CEIL_DIV(matrix->n_cols, matrix->group_cols), row_words, &matrix->zeros));
    excuse_empty_bias(m);
    return check_order(m, find(m, ".g_idx"));
}

/* ---- The tensor ---- */

/* For rows that are not whole blocks, which only small matrices have, and for weights of 18 or more in FP4.
 */
static idem_status expand(const struct module *m, struct tensor *out) {
    const struct type_info *info = type_info(out->type);
    float *values = model_alloc(m->reader->loader->model, (size_t)out->n_rows * out->n_cols * sizeof *values);
    if (!values) return FAIL_NO_MEMORY(m->err, "quantized weights");
    for (int row = 0; row < out->n_rows; row++) {
        for (int col = 0; col < out->n_cols; col += info->block_values) {
            uint8_t block[MAX_BLOCK_BYTES];
            float decoded[MAX_BLOCK_VALUES];
            split_read_block(&m->matrix, out->first_row + row, col / info->block_values, block);
            type_decode(out->type, block, 1, decoded);
            memcpy(values + (size_t)row * out->n_cols + col, decoded,
                   (size_t)MIN(info->block_values, out->n_cols - col) * sizeof *values);
        }
    }
    *out = (struct tensor){TYPE_F32, out->n_rows, out->n_cols, .data = (const uint8_t *)values};
    return IDEM_OK;
}

static idem_status make_tensor(const struct module *m, struct tensor *out) {
    *out = (struct tensor){split_type(&m->matrix), m->weight.n_rows, m->weight.n_cols,
                           (const uint8_t *)m->matrix.codes.data, .first_row = m->at->first_row};
    if (m->is_huge || out->n_cols % type_info(out->type)->block_values) return expand(m, out);
    struct split_matrix *kept = model_alloc(m->reader->loader->model, sizeof *kept);
    if (!kept) return FAIL_NO_MEMORY(m->err, "quantized weights");
    *kept = m->matrix;
    out->split = kept;
    return IDEM_OK;
}

idem_status take_split(const struct weight_reader *reader, struct weight weight,
                       const struct weight_location *at, struct tensor *out, idem_error *err) {
    struct module m = {reader, weight, at, {.n_rows = at->n_rows, .n_cols = weight.n_cols}, .err = err};
    const struct stored_tensor *plain = find(&m, ""), *packed = plain ? NULL : find(&m, "_packed");
    const struct stored_tensor *transposed = plain || packed ? NULL : find(&m, ".qweight");
    out->data = NULL;
    if (plain && stored_is_fp8(plain))
        TRY(read_fp8(&m, plain));
    else if (plain && has_type(plain, "U8") && find(&m, "_scale_2"))
        TRY(read_fp4(&m, plain, false));
    else if (plain)
        return refuse_type(plain, err);
    else if (packed)
        TRY(has_type(packed, "U8") ? read_fp4(&m, packed, true) : read_int4(&m, packed));
    else if (transposed)
        TRY(read_transposed(&m, transposed));
    else
        return IDEM_OK;
    return make_tensor(&m, out);
}
