/* Laying a matrix out and sending it to the card, a strip of 16 rows at a time. */
#include "backend/gpu/weights/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "args/fp8.h"
#include "base/half.h"

static size_t strip_bytes(const struct matrix *matrix, int part) {
    if (!matrix->n_parts) return block_strip_bytes(BLOCK_H16, matrix->n_cols);
    return block_strip_bytes(matrix->parts[part].type, ROUND_UP(matrix->n_cols, BLOCK_GROUP));
}

/* The parts that follow the units. */
static struct matrix_spec strip_parts(const struct backend *backend, const struct matrix_spec *spec) {
    struct matrix_spec rest = *spec;
    int first = backend_fp8_parts(backend, spec);
    rest.n_parts -= first;
    memmove(rest.parts, rest.parts + first, (size_t)rest.n_parts * sizeof *rest.parts);
    return rest;
}

static struct matrix lay_out_strips(const struct matrix_spec *spec) {
    struct matrix m = {
        .n_cols = spec->parts[0].n_cols,
        .n_outputs = spec->n_parts ? matrix_spec_outputs(spec) : 0,
        .swiglu = spec->swiglu,
    };
    m.n_dense_rows = m.swiglu ? 2 * ROUND_UP(m.n_outputs, TILE) : m.n_outputs;
    for (int i = 0; i < spec->n_parts; i++)
        if (!type_is_float(spec->parts[i].type) || spec->is_hc_gate) m.n_parts = spec->n_parts;
    if (!m.n_parts) m.n_bytes = (size_t)CEIL_DIV(m.n_dense_rows, TILE) * strip_bytes(&m, 0);
    for (int i = 0, first_output = 0; i < m.n_parts; i++) {
        const struct tensor *tensor = &spec->parts[i];
        m.parts[i].type = packed_type(tensor);
        m.parts[i].n_rows = tensor->n_rows;
        m.parts[i].first_output = first_output;
        m.parts[i].offset = m.n_bytes;
        m.n_bytes += (size_t)CEIL_DIV(tensor->n_rows, TILE) * strip_bytes(&m, i);
        if (!m.swiglu) first_output += tensor->n_rows;
    }
    return m;
}

static size_t unit_bytes(const struct matrix *matrix) {
    return (size_t)fp8_unit_bytes(matrix->n_cols / FP8_BLOCK);
}
static int count_units(const struct matrix *matrix) {
    return matrix->fp8.n_outputs / FP8_UNIT_ROWS * (matrix->swiglu ? 2 : 1);
}

struct matrix matrix_layout(const struct backend *backend, const struct matrix_spec *spec) {
    struct matrix_spec rest = strip_parts(backend, spec);
    struct matrix m = lay_out_strips(&rest);
    m.fp8.n_outputs = matrix_spec_outputs(spec) - m.n_outputs;
    if (!m.fp8.n_outputs) return m;
    m.fp8.has_row_scales = tensor_has_row_scales(spec->parts);
    m.fp8.offset = ROUND_UP(m.n_bytes, FP8_BLOCK);
    m.n_bytes = m.fp8.offset + (size_t)count_units(&m) * unit_bytes(&m);
    return m;
}

size_t gpu_matrix_bytes(const struct backend *backend, const struct matrix_spec *spec) {
    return gpu_allocation_bytes(matrix_layout(backend, spec).n_bytes);
}

struct packing {
    const struct matrix_spec *spec;
    const struct matrix *matrix;
    struct narrowing *narrowing;
    int part, first_strip;
    uint8_t *buffer;
};

/* Rounds floats to the card's 16-bit type. */
static void narrow_values(struct narrowing *n, enum tensor_type type, const uint8_t *from, int n_values,
                          h16 *to) {
    const struct type_info *info = type_info(type);
    if (type == n->type) {
        memcpy(to, from, (size_t)n_values * sizeof *to);
        return;
    }
    for (int first = 0; first < n_values; first += WIDTH_MULTIPLE) {
        float values[WIDTH_MULTIPLE];
        type_decode(type, from + (size_t)first * (size_t)info->block_bytes, WIDTH_MULTIPLE, values);
        for (int i = 0; i < WIDTH_MULTIPLE; i++) {
            to[first + i] =
                n->type == TYPE_F16 ? f16_from_f32_saturated(values[i]) : bf16_from_f32(values[i]);
            if (n->type == TYPE_F16 && fabsf(values[i]) > F16_MAX) atomic_fetch_add(&n->n_clamped, 1);
        }
    }
}

static void make_dense_strip(void *context, int index, int thread) {
    (void)thread;
    struct packing *t = context;
    int n_cols = t->matrix->n_cols, strip = t->first_strip + index;
    h16 *to = (h16 *)t->buffer + (size_t)index * TILE * (size_t)n_cols;
    for (int r = 0; r < TILE; r++, to += n_cols) {
        int part = t->spec->swiglu ? strip % 2 : 0, row = (t->spec->swiglu ? strip / 2 : strip) * TILE + r;
        while (!t->spec->swiglu && part + 1 < t->spec->n_parts && row >= t->spec->parts[part].n_rows)
            row -= t->spec->parts[part++].n_rows;
        if (row < t->spec->parts[part].n_rows)
            narrow_values(t->narrowing, t->spec->parts[part].type, tensor_row(&t->spec->parts[part], row),
                          n_cols, to);
        else
            memset(to, 0, (size_t)n_cols * sizeof *to);
    }
}

/* NVIDIA's quad q is the pairs q and q + 4 of a piece. */
static void order_quads(const uint8_t *piece, uint8_t *to) {
    uint16_t pairs[PIECE / 2], ordered[PIECE / 2];
    memcpy(pairs, piece, PIECE);
    for (int i = 0; i < PIECE / 2; i++) ordered[i] = pairs[i / 2 + i % 2 * 4];
    memcpy(to, ordered, PIECE);
}

static void scatter_block(struct block_type type, const uint8_t *block, int row, uint8_t *tile) {
    int offset = type.head;
    memcpy(tile + block_place(type, row, 0), block, (size_t)offset);
    for (; offset + PIECE <= type.bytes; offset += PIECE) {
        if (offset >= type.quads_from && offset < type.quads_to)
            order_quads(block + offset, tile + offset * TILE + row * PIECE);
        else
            memcpy(tile + offset * TILE + row * PIECE, block + offset, PIECE);
    }
    if (offset < type.bytes)
        memcpy(tile + block_place(type, row, offset), block + offset, (size_t)(type.bytes - offset));
}

static bool has_small_factor(const uint8_t *block, int offset) {
    uint16_t factor;
    memcpy(&factor, block + offset, sizeof factor);
    return fabsf(f16_to_f32(factor)) <= 1;
}

/* The kernels would clamp these. No type's integers take a factor of 1 that far, so few blocks are decoded.
 */
static void count_huge_values(struct narrowing *n, enum tensor_type type, const uint8_t *block) {
    const struct type_info *info = type_info(type);
    bool has_small_scales = info->d_at >= 0 && has_small_factor(block, info->d_at);
    if (has_small_scales && (info->m_at < 0 || has_small_factor(block, info->m_at))) return;
    float values[MAX_BLOCK_VALUES];
    type_decode(type, block, 1, values);
    for (int i = 0; i < info->block_values; i++)
        if (fabsf(values[i]) > F16_MAX) atomic_fetch_add(&n->n_clamped, 1);
}

void gpu_pack_strip(struct narrowing *narrowing, const struct tensor *tensor, int index, uint8_t *strip) {
    struct block_type type = block_type(packed_type(tensor));
    if (!narrowing->orders_quads) type.quads_to = 0;
    int first_row = index * TILE, n_rows = MIN(TILE, tensor->n_rows - first_row);
    size_t tile_bytes = TILE * (size_t)type.bytes, value_bytes = (size_t)type_info(tensor->type)->block_bytes;
    if (n_rows < TILE) memset(strip, 0, (size_t)CEIL_DIV(tensor->n_cols, type.values) * tile_bytes);
    /* Block by block, which suits a tensor that is stored transposed. */
    const uint8_t *rows[TILE] = {0};
    for (int r = 0; !tensor->split && r < n_rows; r++) rows[r] = tensor_row(tensor, first_row + r);
    for (int col = 0, block = 0; col < tensor->n_cols; col += type.values, block++, strip += tile_bytes) {
        for (int r = 0; r < n_rows; r++) {
            alignas(h16) uint8_t room[MAX_BLOCK_BYTES];
            const uint8_t *bytes = room;
            if (rows[r] && type_is_float(tensor->type)) {
                memset(room, 0, (size_t)type.bytes);
                narrow_values(narrowing, tensor->type, rows[r] + (size_t)col * value_bytes,
                              MIN(BLOCK_GROUP, tensor->n_cols - col), (h16 *)room);
            } else {
                bytes =
                    rows[r] ? rows[r] + block * type.bytes : tensor_block(tensor, first_row + r, block, room);
                if (narrowing->checks_blocks) count_huge_values(narrowing, tensor->type, bytes);
            }
            scatter_block(type, bytes, r, strip);
        }
    }
}

static void make_unit(void *context, int index, int thread) {
    (void)thread;
    struct packing *t = context;
    const struct tensor *part = t->spec->parts;
    int unit = t->first_strip + index;
    for (; unit >= part->n_rows / FP8_UNIT_ROWS; part++) unit -= part->n_rows / FP8_UNIT_ROWS;
    gpu_pack_unit(part, unit, t->buffer + (size_t)index * unit_bytes(t->matrix));
}

static void make_packed_strip(void *context, int index, int thread) {
    (void)thread;
    struct packing *t = context;
    gpu_pack_strip(t->narrowing, &t->spec->parts[t->part], t->first_strip + index,
                   t->buffer + (size_t)index * strip_bytes(t->matrix, t->part));
}

idem_status gpu_check_columns(int n_cols, idem_error *err) {
    if (block_strip_bytes(BLOCK_H16, n_cols) <= TRANSFER_BYTES) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED, "a matrix has %d columns, and the GPU takes at most %d", n_cols,
                TRANSFER_BYTES / TILE / 2);
}

idem_status gpu_end_packing(struct gpu *gpu, const struct narrowing *narrowing, idem_error *err) {
    size_t n_clamped = atomic_load(&narrowing->n_clamped);
    gpu->base.n_clamped_weights += n_clamped;
    if (n_clamped && gpu->base.refuses_clamping)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "a weight is beyond 65504, the range of f16, and a card has no bf16; use the CPU");
    if (n_clamped && gpu->set.has_bf16)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "a weight is beyond 65504, the range of f16 math; use bf16 math");
    return gpu->card.failure.status == IDEM_OK ? IDEM_OK : card_sync(&gpu->card, err);
}

void gpu_pack_matrix(struct gpu *gpu, const struct matrix_spec *spec, struct narrowing *narrowing,
                     uint8_t *to) {
    struct matrix m = matrix_layout(&gpu->base, spec);
    struct matrix_spec rest = strip_parts(&gpu->base, spec);
    struct packing t = {.spec = spec, .matrix = &m, .narrowing = narrowing, .buffer = to + m.fp8.offset};
    pool_run(gpu->base.pool, make_unit, &t, count_units(&m));
    t.spec = &rest;
    t.buffer = to;
    if (!m.n_parts) pool_run(gpu->base.pool, make_dense_strip, &t, CEIL_DIV(m.n_dense_rows, TILE));
    for (; t.part < m.n_parts; t.part++) {
        t.buffer = to + m.parts[t.part].offset;
        pool_run(gpu->base.pool, make_packed_strip, &t, CEIL_DIV(m.parts[t.part].n_rows, TILE));
    }
}

static void send_strips(struct gpu *gpu, struct packing *t, pool_task *make, int n_strips, size_t n_bytes,
                        uint8_t *to) {
    int most = (int)(TRANSFER_BYTES / n_bytes);
    for (t->first_strip = 0; t->first_strip < n_strips && (t->buffer = gpu_take_transfer_buffer(gpu));
         t->first_strip += most) {
        int count = MIN(most, n_strips - t->first_strip);
        pool_run(gpu->base.pool, make, t, count);
        gpu_send_transfer_buffer(gpu, to + (size_t)t->first_strip * n_bytes, (size_t)count * n_bytes);
    }
}

static idem_status send_matrix(struct gpu *gpu, const struct matrix_spec *spec, struct matrix *m,
                               idem_error *err) {
    TRY(gpu_check_columns(m->n_cols, err));
    TRY(card_alloc(&gpu->card, m->n_bytes, (void **)&m->data, err));
    struct narrowing narrowing = gpu_narrowing(gpu);
    struct packing t = {.spec = spec, .matrix = m, .narrowing = &narrowing};
    if (m->fp8.n_outputs)
        send_strips(gpu, &t, make_unit, count_units(m), unit_bytes(m), m->data + m->fp8.offset);
    struct matrix_spec rest = strip_parts(&gpu->base, spec);
    t.spec = &rest;
    if (!m->n_parts)
        send_strips(gpu, &t, make_dense_strip, CEIL_DIV(m->n_dense_rows, TILE), strip_bytes(m, 0), m->data);
    for (; t.part < m->n_parts; t.part++)
        send_strips(gpu, &t, make_packed_strip, CEIL_DIV(m->parts[t.part].n_rows, TILE),
                    strip_bytes(m, t.part), m->data + m->parts[t.part].offset);
    return gpu_end_packing(gpu, &narrowing, err);
}

idem_status gpu_matrix_open(struct backend *backend, const struct matrix_spec *spec, struct matrix **out,
                            idem_error *err) {
    *out = NULL;
    struct matrix *matrix = malloc(sizeof *matrix);
    if (!matrix) return FAIL_NO_MEMORY(err, "a matrix");
    *matrix = matrix_layout(backend, spec);
    idem_status status = send_matrix(gpu_of(backend), spec, matrix, err);
    if (status == IDEM_OK)
        *out = matrix;
    else
        gpu_matrix_close(backend, matrix);
    return status;
}

void gpu_matrix_close(struct backend *backend, struct matrix *matrix) {
    if (matrix) card_free(&gpu_of(backend)->card, matrix->data);
    free(matrix);
}
