#include "check/harness/rows.h"

#include <math.h>

#include "base/half.h"

float round_to_type(enum tensor_type type, float value) {
    if (type == TYPE_F16) return f16_to_f32(f16_from_f32(value));
    return type == TYPE_BF16 ? bf16_to_f32(bf16_from_f32(value)) : value;
}

static size_t rows_bytes(const struct rows *rows) { return (size_t)rows->n_rows * rows->row_bytes; }

struct rows rows_open(struct trial *trial, enum tensor_type type, int n_rows, int width, uint8_t guard_byte) {
    struct rows rows = {type, n_rows, width, type_bytes(type, (size_t)row_stride(width)), NULL, NULL};
    rows.device = trial_device(trial, rows_bytes(&rows), guard_byte);
    return rows;
}

struct generation {
    struct rows rows;
    uint64_t key;
    row_shaper *shaper;
    const void *context;
    float *scratch; /* [thread][width] */
};

static void generate_row(void *context, int row, int thread) {
    const struct generation *job = context;
    const struct rows *rows = &job->rows;
    float *values = job->scratch + (size_t)thread * (size_t)rows->width;
    uint64_t key = random_bits(job->key, (uint64_t)row);
    for (int i = 0; i < rows->width; i++) values[i] = random_normal(key, (uint64_t)i);
    if (job->shaper) job->shaper(job->context, row, rows->width, values);

    void *bytes = rows->host + (size_t)row * rows->row_bytes;
    uint16_t *halves = bytes;
    memset(bytes, NAN_BYTE, rows->row_bytes);
    if (rows->type == TYPE_F32)
        memcpy(bytes, values, (size_t)rows->width * sizeof *values);
    else
        for (int i = 0; i < rows->width; i++)
            halves[i] = rows->type == TYPE_F16 ? f16_from_f32(values[i]) : bf16_from_f32(values[i]);
}

struct rows rows_input(struct trial *trial, enum tensor_type type, int n_rows, int width, row_shaper *shaper,
                       const void *context) {
    struct backend *backend = trial->backend;
    struct generation job = {.shaper = shaper, .context = context, .key = trial_key(trial)};
    job.rows = rows_open(trial, type, n_rows, width, NAN_BYTE);
    job.rows.host = trial_host(trial, (size_t)n_rows, job.rows.row_bytes);
    job.scratch = trial_host(trial, (size_t)pool_size(backend->pool) * (size_t)width, sizeof(float));
    pool_run(backend->pool, generate_row, &job, n_rows);
    rows_send(trial, &job.rows);
    return job.rows;
}

struct range {
    double low, high;
    uint64_t key;
};

static void shape_uniform(const void *context, int row, int width, float *values) {
    const struct range *range = context;
    (void)row;
    for (int i = 0; i < width; i++)
        values[i] = (float)(range->low + (range->high - range->low) * random_unit(range->key, (uint64_t)i));
}

struct rows rows_uniform(struct trial *trial, int width, double low, double high) {
    struct range range = {low, high, trial_key(trial)};
    return rows_input(trial, TYPE_F32, 1, width, shape_uniform, &range);
}

static void shape_rope(const void *context, int position, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i += 2) {
        double angle = position * pow(1e4, -(double)i / width);
        values[i] = (float)cos(angle);
        values[i + 1] = (float)sin(angle);
    }
}

struct rows rows_rope(struct trial *trial, int n_positions, int rope_size) {
    return rows_input(trial, TYPE_F32, n_positions, rope_size, shape_rope, NULL);
}

struct rows rows_of_lists(struct trial *trial, int n_rows, int length) {
    struct rows rows = {TYPE_F32, n_rows, length, (size_t)length * sizeof(int32_t), NULL, NULL};
    rows.device = trial_device(trial, rows_bytes(&rows), GUARD_BYTE);
    rows.host = memset(trial_host(trial, rows_bytes(&rows), 1), GUARD_BYTE, rows_bytes(&rows));
    rows_send(trial, &rows);
    return rows;
}

struct rows rows_slice(const struct rows *rows, int first_row, int n_rows) {
    struct rows slice = *rows;
    size_t offset = (size_t)first_row * rows->row_bytes;
    slice.n_rows = n_rows;
    slice.device += offset;
    if (slice.host) slice.host += offset;
    return slice;
}

void rows_copy(struct trial *trial, const struct rows *to, const struct rows *from) {
    if (from->n_rows) trial->backend->ops->copy(trial->backend, to->device, from->device, rows_bytes(from));
}

struct rows rows_clone(struct trial *trial, const struct rows *rows, int first_row, int n_rows) {
    struct rows from = rows_slice(rows, first_row, n_rows), clone = from;
    clone.device = trial_device(trial, rows_bytes(&from), NAN_BYTE);
    clone.host = NULL;
    rows_copy(trial, &clone, &from);
    return clone;
}

void rows_fetch(struct trial *trial, struct rows *rows) {
    if (!rows->host) rows->host = trial_host(trial, (size_t)rows->n_rows, rows->row_bytes);
    if (rows->n_rows)
        trial->backend->ops->download(trial->backend, rows->host, rows->device, rows_bytes(rows));
    trial_sync(trial);
}

void rows_send(struct trial *trial, const struct rows *rows) {
    if (rows->n_rows) trial->backend->ops->upload(trial->backend, rows->device, rows->host, rows_bytes(rows));
}

struct rows rows_spoil(struct trial *trial, const struct rows *rows, int n_columns) {
    static const float SINGLES[] = {NAN, INFINITY, -INFINITY};
    static const uint16_t F16[] = {0x7E00, 0x7C00, 0xFC00}, BF16[] = {0x7FC0, 0x7F80, 0xFF80};
    size_t size = type_bytes(rows->type, 1);
    const uint8_t *bad = rows->type == TYPE_F32 ? (const void *)SINGLES : rows->type == TYPE_F16 ? F16 : BF16;
    struct rows copy = rows_clone(trial, rows, 0, rows->n_rows);
    rows_fetch(trial, &copy);
    for (int row = 0, count = 0; row < copy.n_rows; row++) {
        if (!row_is_spoilt(row)) continue;
        size_t column = count % 4 ? trial_key(trial) % (size_t)n_columns : (size_t)n_columns - 1;
        memcpy(copy.host + (size_t)row * copy.row_bytes + column * size, bad + count++ % 3 * size, size);
    }
    rows_send(trial, &copy);
    return copy;
}

void rows_read(const struct rows *rows, int row, int first_column, int n_values, float *values) {
    const struct type_info *info = type_info(rows->type);
    size_t offset = (size_t)row * rows->row_bytes + (size_t)first_column * (size_t)info->block_bytes;
    type_decode(rows->type, rows->host + offset, (size_t)n_values, values);
}

float rows_at(const struct rows *rows, int row, int column) {
    float value;
    rows_read(rows, row, column, 1, &value);
    return value;
}
