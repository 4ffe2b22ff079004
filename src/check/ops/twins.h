/* In fp8 math, an operation whose outputs were announced also quantizes them. A product must then give the
 * bits that it gives when it quantizes them itself. */
#ifndef IDEM_CHECK_OPS_TWINS_H
#define IDEM_CHECK_OPS_TWINS_H

#include "check/ops/mixer.h"

bool twins_are_made(const struct backend *backend, int width);

struct twin_reader {
    struct matrix_spec spec;
    struct matrix *matrix;
};

struct twin_reader twin_reader_open(struct trial *trial, int width);
/* The workload must list the reader's spec. */
struct rows twin_read(struct trial *trial, const struct twin_reader *reader, const struct rows *rows);

/* For a mixer whose outputs are `whole`. It does nothing unless twins_are_made. */
void mixer_expect_twins(struct trial *trial, const struct mixer *mixer, const struct rows *whole);

#endif
