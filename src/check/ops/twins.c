#include "check/ops/twins.h"

#include "check/ops/product.h"

bool twins_are_made(const struct backend *backend, int width) {
    return backend->math == IDEM_MATH_FP8 && backend->ops->announce && width % FP8_BLOCK == 0;
}

struct twin_reader twin_reader_open(struct trial *trial, int width) {
    struct twin_reader reader = {.spec = {.n_parts = 1, .n_fp8_parts = 1}};
    reader.spec.parts[0] = random_fp8(trial, FP8_BLOCK, width, false);
    reader.matrix = trial_matrix(trial, &reader.spec);
    return reader;
}

struct rows twin_read(struct trial *trial, const struct twin_reader *reader, const struct rows *rows) {
    struct rows out = rows_open(trial, rows->type, rows->n_rows, FP8_BLOCK, GUARD_BYTE);
    trial->backend->ops->matmul(trial->backend, reader->matrix, rows->device, rows->n_rows, out.device,
                                false);
    return out;
}

/* The layer of a mixer that is another one, followed by a product. */
struct chain {
    const struct mixer *first;
    struct twin_reader reader;
    struct rows between;
};

static void call_chain(struct trial *trial, const struct mixer *mixer, const struct mixer_pass *pass) {
    const struct chain *chain = mixer->layer;
    struct backend *backend = trial->backend;
    struct mixer_pass first = *pass;
    first.out = rows_slice(&chain->between, 0, pass->out.n_rows);
    backend_announce(backend, first.out.device, chain->reader.matrix);
    chain->first->call(trial, chain->first, &first);
    backend->ops->matmul(backend, chain->reader.matrix, first.out.device, first.out.n_rows, pass->out.device,
                         false);
}

void mixer_expect_twins(struct trial *trial, const struct mixer *mixer, const struct rows *whole) {
    if (!twins_are_made(trial->backend, whole->width) || whole->n_rows == 0) return;
    struct chain chain = {.first = mixer, .reader = twin_reader_open(trial, whole->width)};
    chain.between = rows_open(trial, whole->type, whole->n_rows, whole->width, GUARD_BYTE);
    trial_prepare(
        trial, (struct workload){.max_rows = whole->n_rows, .matrices = &chain.reader.spec, .n_matrices = 1});
    struct rows want = twin_read(trial, &chain.reader, whole);
    rows_fetch(trial, &want);
    struct mixer both = *mixer;
    both.workload.matrices = &chain.reader.spec;
    both.workload.n_matrices = 1;
    both.layer = &chain;
    both.call = call_chain;
    both.out_width = FP8_BLOCK;
    mixer_expect_same(trial, &both, &want, false);
}
