#include "check/ops/mixer.h"

#include <stdio.h>
#include <string.h>

enum { SPARE_CELLS = 3 };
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

int sequences_position(const struct sequences *sequences, int row) {
    for (const int *length = sequences->lengths; row >= *length; length++) row -= *length;
    return row;
}

static int count_cells(const struct sequences *sequences, bool paged) {
    int n_cells = 0;
    for (int i = 0; i < sequences->count; i++)
        n_cells += paged ? CEIL_DIV(sequences->lengths[i], PAGE_TOKENS) : 1;
    return n_cells;
}

struct cells cells_open(struct trial *trial, const struct sequences *sequences, size_t cell_bytes,
                        bool paged) {
    struct cells cells = {.cell_bytes = cell_bytes, .stride = cell_bytes + CELL_GAP};
    for (int i = 0; i < sequences->count; i++) {
        cells.first_of[i] = cells.n_used;
        cells.n_used += paged ? CEIL_DIV(sequences->lengths[i], PAGE_TOKENS) : 1;
    }
    cells.n_cells = cells.n_used + SPARE_CELLS;
    cells.order = trial_host(trial, (size_t)cells.n_cells, sizeof *cells.order);
    for (int i = 0; i < cells.n_cells; i++) {
        int other = (int)(trial_key(trial) % (uint64_t)(i + 1));
        cells.order[i] = cells.order[other];
        cells.order[other] = i;
    }
    cells.device = trial_device(trial, (size_t)cells.n_cells * cells.stride, GUARD_BYTE);
    return cells;
}

size_t cells_key_offset(const struct cells *pages, int sequence, int block) {
    enum { PAGE_BLOCKS = PAGE_TOKENS / QSA_BLOCK };
    size_t page = (size_t)pages->order[pages->first_of[sequence] + block / PAGE_BLOCKS];
    return page * pages->stride + (size_t)(block % PAGE_BLOCKS) * (pages->cell_bytes / PAGE_BLOCKS);
}

static void expect_others_untouched(struct trial *trial, const struct cells *cells) {
    if (!cells->cell_bytes) return;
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

static void call_gdn(struct trial *trial, const struct mixer *mixer, const struct mixer_pass *pass) {
    struct gdn_layer layer = *(const struct gdn_layer *)mixer->layer;
    layer.states = pass->states.device;
    layer.slot_bytes = pass->states.stride;
    trial->backend->ops->gdn(trial->backend, &layer, pass->in.device, pass->out.device);
}

struct mixer mixer_of_gdn(const struct backend *backend, struct gdn_shape shape,
                          const struct gdn_layer *layer) {
    return (struct mixer){.workload = {.gdn = shape},
                          .layer = layer,
                          .state_bytes = backend->ops->gdn_state_bytes(backend, &shape),
                          .call = call_gdn,
                          .out_type = backend->activation_type,
                          .out_width = gdn_output_width(&shape)};
}

static void call_attention(struct trial *trial, const struct mixer *mixer, const struct mixer_pass *pass) {
    struct attention_layer layer = *(const struct attention_layer *)mixer->layer;
    layer.pages = pass->pages.device;
    layer.page_bytes = pass->pages.stride;
    layer.selected = (const int32_t *)pass->extra.device;
    trial->backend->ops->attention(trial->backend, &layer, pass->in.device, pass->out.device);
}

struct mixer mixer_of_attention(const struct backend *backend, struct attention_shape shape,
                                const struct attention_layer *layer) {
    return (struct mixer){.workload = {.attention = shape, .index.block_tokens = QSA_BLOCK},
                          .layer = layer,
                          .page_bytes = backend->ops->kv_page_bytes(backend, &shape),
                          .call = call_attention,
                          .out_type = backend->activation_type,
                          .out_width = attention_output_width(&shape)};
}

struct run {
    const struct mixer *mixer;
    int cut;
    struct mixer_pass largest;
    struct rows out;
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
        /* Every operation gets valid slots and pages, as in an engine. */
        const struct cells *states = &run->largest.states, *pages = &run->largest.pages;
        spans[n_spans] = (struct span){first_row, n_rows, run->positions[s], states->order[s],
                                       .pages = pages->order + pages->first_of[s]};
        sequence_of[n_spans++] = s;
        first_row += n_rows;
    }
    return n_spans;
}

static struct rows last_rows(const struct rows *rows, int n_rows) {
    return rows_slice(rows, rows->n_rows - n_rows, n_rows);
}

static void copy_some(struct trial *trial, const struct rows *to, int to_row, const struct rows *from,
                      int from_row, int n_rows) {
    struct rows source = rows_slice(from, from_row, n_rows), target = rows_slice(to, to_row, n_rows);
    rows_copy(trial, &target, &source);
}

/* Returns its rows. They end where their buffers do, right before the guards. */
static int run_pass(struct trial *trial, struct run *run) {
    struct backend *backend = trial->backend;
    struct span spans[MIXER_SEQUENCES];
    int sequence_of[MIXER_SEQUENCES], homes[MIXER_SEQUENCES];
    int n_spans = plan_pass(trial, run, spans, sequence_of);
    struct batch batch = {0, n_spans, run->tokens, .spans = spans};
    for (int i = 0; i < n_spans; i++) batch.n_rows += spans[i].n_rows;
    const struct mixer *mixer = run->mixer;
    struct mixer_pass pass = run->largest;
    pass.in = last_rows(&pass.in, batch.n_rows);
    pass.out = last_rows(&pass.out, batch.n_rows);
    if (mixer->extra.width) pass.extra = last_rows(&pass.extra, batch.n_rows);
    for (int i = 0; i < n_spans; i++) {
        homes[i] = sequences_start(&mixer->sequences, sequence_of[i]) + spans[i].position;
        copy_some(trial, &pass.in, spans[i].first_row, &mixer->in, homes[i], spans[i].n_rows);
        if (mixer->extra.width)
            copy_some(trial, &pass.extra, spans[i].first_row, &mixer->extra, homes[i], spans[i].n_rows);
    }
    if (batch.n_rows)
        backend->ops->fill(backend, pass.out.device, NAN_BYTE, (size_t)batch.n_rows * pass.out.row_bytes);
    backend->ops->begin_pass(backend, &batch);
    backend_mark(backend, "mixer");
    mixer->call(trial, mixer, &pass);
    backend_mark(backend, NULL);
    for (int i = 0; i < n_spans; i++) {
        copy_some(trial, &run->out, homes[i], &pass.out, spans[i].first_row, spans[i].n_rows);
        run->positions[sequence_of[i]] += spans[i].n_rows;
    }
    return batch.n_rows;
}

static struct rows run_cut(struct trial *trial, const struct mixer *mixer, int cut) {
    const struct rows *in = &mixer->in;
    struct workload workload = mixer->workload;
    workload.max_rows = cut > 0 ? MIN(in->n_rows, cut * mixer->sequences.count) : in->n_rows;
    workload.max_spans = mixer->sequences.count;
    workload.max_context = sequences_longest(&mixer->sequences);
    workload.n_pages = count_cells(&mixer->sequences, true) + SPARE_CELLS;
    trial_prepare(trial, workload);

    struct run run = {.mixer = mixer, .cut = cut};
    run.out = rows_open(trial, mixer->out_type, in->n_rows, mixer->out_width, GUARD_BYTE);
    const struct holding *mark = trial->holdings;
    struct mixer_pass *pass = &run.largest;
    pass->states = cells_open(trial, &mixer->sequences, mixer->state_bytes, false);
    pass->pages = cells_open(trial, &mixer->sequences, mixer->page_bytes, true);
    pass->in = rows_open(trial, in->type, workload.max_rows, in->width, NAN_BYTE);
    pass->out = rows_open(trial, mixer->out_type, workload.max_rows, mixer->out_width, GUARD_BYTE);
    if (mixer->extra.width) pass->extra = rows_clone(trial, &mixer->extra, 0, workload.max_rows);
    run.tokens = trial_host(trial, (size_t)in->n_rows, sizeof *run.tokens);
    for (int round = 0; round < (cut == CUT_AT_RANDOM && mixer->restarts ? 2 : 1); round++) {
        memset(run.positions, 0, sizeof run.positions);
        int n_done = 0;
        do n_done += run_pass(trial, &run);
        while (n_done < in->n_rows);
    }
    if (mixer->finish) mixer->finish(trial, mixer, &pass->pages, &run.out);
    expect_others_untouched(trial, &pass->states);
    expect_others_untouched(trial, &pass->pages);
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
