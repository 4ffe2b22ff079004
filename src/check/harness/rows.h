/* Rows of floats on a device, with their copy on the host. */
#ifndef IDEM_CHECK_HARNESS_ROWS_H
#define IDEM_CHECK_HARNESS_ROWS_H

#include "check/harness/trial.h"

struct rows {
    enum tensor_type type; /* F32, F16 or BF16 */
    int n_rows, width;
    size_t row_bytes; /* padding included */
    uint8_t *device;
    uint8_t *host; /* NULL until rows_fetch, unless made by rows_input */
};

/* Rows of NaN. guard_byte is NAN_BYTE for an input and GUARD_BYTE for an output. */
struct rows rows_open(struct trial *trial, enum tensor_type type, int n_rows, int width, uint8_t guard_byte);

/* Makes the values of one row, which arrive holding unit normal noise. Called from the pool's threads. */
typedef void row_shaper(const void *context, int row, int width, float *values);
/* Random rows, with NaN between and around them. With a NULL shaper they are the noise itself. */
struct rows rows_input(struct trial *trial, enum tensor_type type, int n_rows, int width, row_shaper *shaper,
                       const void *context);
/* A vector of f32 drawn evenly from [low, high), as one row. */
struct rows rows_uniform(struct trial *trial, int width, double low, double high);
/* The cosines and sines of rope, a row for each position. */
struct rows rows_rope(struct trial *trial, int n_positions, int rope_size);
/* Rows of int32 with no padding, on the device and the host, and full of GUARD_BYTE. */
struct rows rows_of_lists(struct trial *trial, int n_rows, int length);

/* A view of some rows. */
struct rows rows_slice(const struct rows *rows, int first_row, int n_rows);
/* Copies on the device, to the first rows of `to`. */
void rows_copy(struct trial *trial, const struct rows *to, const struct rows *from);
/* A device copy of some rows that has guards of its own. */
struct rows rows_clone(struct trial *trial, const struct rows *rows, int first_row, int n_rows);
void rows_fetch(struct trial *trial, struct rows *rows);
void rows_send(struct trial *trial, const struct rows *rows);

static inline bool row_is_spoilt(int row) { return row % 7 == 3; }
/* A copy in which each spoilt row has a NaN or an infinity in one of its first n_columns. */
struct rows rows_spoil(struct trial *trial, const struct rows *rows, int n_columns);

/* Reading the host copy. */
void rows_read(const struct rows *rows, int row, int first_column, int n_values, float *values);
float rows_at(const struct rows *rows, int row, int column);
static inline const float *host_floats(const struct rows *rows) { return (const float *)rows->host; }
static inline float *device_floats(const struct rows *rows) { return (float *)rows->device; }
static inline int32_t *host_list(const struct rows *rows, int row) {
    return (int32_t *)(rows->host + (size_t)row * rows->row_bytes);
}

float round_to_type(enum tensor_type type, float value);

#endif
