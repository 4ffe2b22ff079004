#include "check/mixer.h"

#include <stdio.h>

enum { CELL_GAP = 256 }; /* bytes after each state or page, where an engine keeps other layers' */

/* How sequences are cut into passes. A positive value is the rows of each sequence in a pass. */
enum { CUT_WHOLE_ALONE = -1, CUT_WHOLE_TOGETHER = -2, CUT_AT_RANDOM = -3 };

int sequences_start(const struct sequences *sequences, int index) {
    int start = 0;
    for (int i = 0; i < index; i++) start += sequences->lengths[i];
    return start;
}

int sequences_longest(const struct sequences *sequences) {
    int longest = 0;
    for (int i = 0; i < sequences->count; i++) longest = MAX(longest, sequences->lengths[i]);
    return longest;
}

/* A cell is a GDN state or a KV page. */
struct cells {
    uint8_t *device;
    size_t cell_bytes, stride;
    int n_cells, n_used;
    int32_t *order;                /* a shuffle of the cells, of which sequences use the first n_used */
    int first_of[MIXER_SEQUENCES]; /* where each sequence's start in it */
};

static struct cells cells_open(struct trial *trial, const struct mixer *mixer) {
    struct backend *backend = trial->backend;
    struct cells cells = {0};
    cells.cell_bytes = mixer->gdn ? backend->ops->gdn_state_bytes(backend, &mixer->workload.gdn)
                                  : backend->ops->kv_page_bytes(backend, &mixer->workload.attention);
    cells.stride = cells.cell_bytes + CELL_GAP;
    for (int i = 0; i < mixer->sequences.count; i++) {
        cells.first_of[i] = cells.n_used;
        cells.n_used += mixer->gdn ? 1 : CEIL_DIV(mixer->sequences.lengths[i], PAGE_TOKENS);
    }
    cells.n_cells = cells.n_used + 3;
    cells.order = trial_host(trial, (size_t)cells.n_cells, sizeof *cells.order);
    for (int i = 0; i < cells.n_cells; i++) {
        int other = (int)(trial_key(trial) % (uint64_t)(i + 1));
        cells.order[i] = cells.order[other];
        cells.order[other] = i;
    }
    cells.device = trial_device(trial, (size_t)cells.n_cells * cells.stride, GUARD_BYTE);
    return cells;
}

static void expect_others_untouched(struct trial *trial, const struct cells *cells) {
    uint8_t *host = trial_host(trial, cells->stride, 1);
    for (int i = 0; i < cells->n_cells; i++) {
        size_t start = i < cells->n_used ? cells->cell_bytes : 0;
        const uint8_t *cell = cells->device + (size_t)cells->order[i] * cells->stride;
        trial->backend->ops->download(trial->backend, host + start, cell + start, cells->stride - start);
        trial_sync(trial);
        for (size_t byte = start; byte < cells->stride; byte++)
            if (host[byte] != NAN_BYTE)
                trial_fail(trial, "a stray write: byte %zu of %s state or page %d, which has %zu bytes", byte,
                           i < cells->n_used ? "used" : "unused", cells->order[i], cells->cell_bytes);
    }
}

struct run {
    const struct mixer *mixer;
    int cut;
    struct cells cells;
    struct rows pass_in, pass_out, out;
    int32_t *tokens;
    int positions[MIXER_SEQUENCES];
};

/* Random cuts mix absent sequences, single rows, short chunks and long ones; a pass may be empty. */
static int random_rows(struct trial *trial, int length) {
    uint64_t kind = trial_key(trial) % 8, bits = trial_key(trial);
    if (kind < 4) return kind > 0;
    return 2 + (int)(bits % (uint64_t)(kind < 6 ? 20 : 60 + length / 3));
}

static int plan_pass(struct trial *trial, const struct run *run, struct span *spans, int *sequence_of) {
    const struct sequences *sequences = &run->mixer->sequences;
    int n_spans = 0, first_row = 0, rotation = (int)(trial_key(trial) % MIXER_SEQUENCES);
    for (int i = 0; i < sequences->count && !(run->cut == CUT_WHOLE_ALONE && n_spans); i++) {
        int s = (i + rotation) % sequences->count, length = sequences->lengths[s];
        int wanted = run->cut == CUT_AT_RANDOM ? random_rows(trial, length)
                     : run->cut > 0            ? run->cut
                                               : length;
        int n_rows = MIN(wanted, length - run->positions[s]);
        if (n_rows == 0) continue;
        /* Both mixers get valid slots and pages, as in an engine. */
        const int32_t *cells = run->cells.order + run->cells.first_of[s];
        bool gdn = run->mixer->gdn;
        spans[n_spans] =
            (struct span){first_row, n_rows, run->positions[s], gdn ? *cells : s, gdn ? run->tokens : cells};
        sequence_of[n_spans++] = s;
        first_row += n_rows;
    }
    return n_spans;
}

static void call_mixer(struct backend *backend, const struct run *run, const void *in, void *out) {
    if (run->mixer->gdn) {
        struct gdn_layer layer = *run->mixer->gdn;
        layer.states = run->cells.device;
        layer.slot_bytes = run->cells.stride;
        backend->ops->gdn(backend, &layer, in, out);
    } else {
        struct attention_layer layer = *run->mixer->attention;
        layer.pages = run->cells.device;
        layer.page_bytes = run->cells.stride;
        backend->ops->attention(backend, &layer, in, out);
    }
}

/* Returns its rows. They end where their buffers do, right before the guards. */
static int run_pass(struct trial *trial, struct run *run) {
    struct backend *backend = trial->backend;
    struct span spans[MIXER_SEQUENCES];
    int sequence_of[MIXER_SEQUENCES], homes[MIXER_SEQUENCES];
    int n_spans = plan_pass(trial, run, spans, sequence_of);
    struct batch batch = {0, n_spans, run->tokens, spans};
    for (int i = 0; i < n_spans; i++) batch.n_rows += spans[i].n_rows;
    struct rows in = rows_slice(&run->pass_in, run->pass_in.n_rows - batch.n_rows, batch.n_rows);
    struct rows out = rows_slice(&run->pass_out, run->pass_out.n_rows - batch.n_rows, batch.n_rows);
    for (int i = 0; i < n_spans; i++) {
        homes[i] = sequences_start(&run->mixer->sequences, sequence_of[i]) + spans[i].position;
        struct rows from = rows_slice(&run->mixer->in, homes[i], spans[i].n_rows);
        struct rows to = rows_slice(&in, spans[i].first_row, spans[i].n_rows);
        rows_copy(trial, &to, &from);
    }
    if (batch.n_rows) backend->ops->fill(backend, out.device, NAN_BYTE, (size_t)out.n_rows * out.row_bytes);
    backend->ops->begin_pass(backend, &batch);
    backend_mark(backend, "mixer");
    call_mixer(backend, run, in.device, out.device);
    backend_mark(backend, NULL);
    for (int i = 0; i < n_spans; i++) {
        struct rows from = rows_slice(&out, spans[i].first_row, spans[i].n_rows);
        struct rows to = rows_slice(&run->out, homes[i], spans[i].n_rows);
        rows_copy(trial, &to, &from);
        run->positions[sequence_of[i]] += spans[i].n_rows;
    }
    return batch.n_rows;
}

static struct rows run_cut(struct trial *trial, const struct mixer *mixer, int cut) {
    const struct rows *in = &mixer->in;
    struct workload workload = mixer->workload;
    int width = mixer->gdn ? gdn_output_width(&workload.gdn) : attention_output_width(&workload.attention);
    workload.max_rows = cut > 0 ? MIN(in->n_rows, cut * mixer->sequences.count) : in->n_rows;
    workload.max_spans = mixer->sequences.count;
    workload.max_context = sequences_longest(&mixer->sequences);
    trial_prepare(trial, workload);

    struct run run = {.mixer = mixer, .cut = cut};
    run.out = rows_open(trial, in->type, in->n_rows, width, GUARD_BYTE);
    const struct holding *mark = trial->holdings;
    run.cells = cells_open(trial, mixer);
    run.pass_in = rows_open(trial, in->type, workload.max_rows, in->width, NAN_BYTE);
    run.pass_out = rows_open(trial, in->type, workload.max_rows, width, GUARD_BYTE);
    run.tokens = trial_host(trial, (size_t)in->n_rows, sizeof *run.tokens);
    int n_done = 0;
    do n_done += run_pass(trial, &run);
    while (n_done < in->n_rows);
    expect_others_untouched(trial, &run.cells);
    trial_release(trial, mark);
    return run.out;
}

struct rows mixer_run_whole(struct trial *trial, const struct mixer *mixer) {
    return run_cut(trial, mixer, CUT_WHOLE_ALONE);
}

static void expect_cut(struct trial *trial, const struct mixer *mixer, const struct rows *whole, int cut,
                       const char *what) {
    const struct holding *mark = trial->holdings;
    struct rows out = run_cut(trial, mixer, cut);
    expect_same(trial, what, &out, whole, 0);
    trial_release(trial, mark);
}

void mixer_expect_same(struct trial *trial, const struct mixer *mixer, const struct rows *whole,
                       bool every_chunk) {
    static const int CHUNKS[] = {64, 65, 63, 37, 1};
    if (mixer->sequences.count > 1) expect_cut(trial, mixer, whole, CUT_WHOLE_TOGETHER, "whole in one batch");
    for (size_t i = 0; every_chunk && i < COUNT_OF(CHUNKS); i++) {
        char what[32];
        snprintf(what, sizeof what, "in chunks of %d", CHUNKS[i]);
        expect_cut(trial, mixer, whole, CHUNKS[i], what);
    }
    expect_cut(trial, mixer, whole, CUT_AT_RANDOM, "cut at random");
}
