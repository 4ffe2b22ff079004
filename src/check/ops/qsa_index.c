/* Checks of the indexer's queries and block keys. An output row here is the row's queries and then, if it
 * completes a block, that block's key as the pages hold it after the last pass. */
#include <math.h>

#include "check/harness/reference.h"
#include "check/ops/mixer.h"
#include "check/suites.h"

struct index_case {
    const char *name;
    int rope_size;
    struct sequences sequences;
    bool every_chunk;
    struct index_shape shape;
};

/* Some runs of rows are dominated by epsilon. */
static void shape_input(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width && row / 8 % 5 == 1; i++) values[i] *= 1e-3f;
}

struct index_judging {
    const struct mixer *mixer;
    struct attention_shape shape; /* of the indexer's heads */
    struct attention_layer layer; /* on the host */
    double roundoff;
};

/* The mean and the normed values may each be rounded, and turning mixes the errors of a pair. The last term
 * is for a mean that cancels. */
static void judge_head(const struct index_judging *j, int row, int head, int position, const float *in,
                       struct verdict *verdict) {
    double want[MAX_INDEX_HEAD_SIZE];
    const struct index_shape *index = &j->mixer->workload.index;
    int size = index->head_size;
    int half = j->shape.rope_size / 2;
    reference_norm_and_turn(&j->shape, &j->layer, head < index->n_heads ? j->layer.q_norm : j->layer.k_norm,
                            position, in, want);
    for (int i = 0; i < size; i++) {
        double partner = i < half ? want[i + half] : i < 2 * half ? want[i - half] : 0;
        verdict_add(verdict, row, head * size + i, want[i],
                    2 * j->roundoff * hypot(want[i], partner) + 32 * unit_roundoff(TYPE_F32));
    }
}

static void judge_row(const void *context, int row, float *in, struct verdict *verdict) {
    const struct index_judging *j = context;
    const struct index_shape *index = &j->mixer->workload.index;
    int size = index->head_size, query_width = index_query_width(index);
    int position = sequences_position(&j->mixer->sequences, row);
    rows_read(&j->mixer->in, row, 0, query_width, in);
    for (int head = 0; head < index->n_heads; head++)
        judge_head(j, row, head, position, in + head * size, verdict);
    if ((position + 1) % QSA_BLOCK) return;
    for (int i = 0; i < size; i++) {
        double sum = 0;
        for (int back = 0; back < QSA_BLOCK; back++)
            sum += rows_at(&j->mixer->in, row - back, query_width + i);
        in[i] = (float)(sum / QSA_BLOCK);
    }
    judge_head(j, row, index->n_heads, position + 1 - QSA_BLOCK, in, verdict);
}

static void call_index(struct trial *trial, const struct mixer *mixer, const struct mixer_pass *pass) {
    struct index_layer layer = *(const struct index_layer *)mixer->layer;
    layer.keys = pass->pages.device;
    layer.page_bytes = pass->pages.stride;
    layer.states = pass->states.device;
    layer.slot_bytes = pass->states.stride;
    rows_copy(trial, &pass->out, &pass->in);
    trial->backend->ops->index(trial->backend, &layer, pass->out.device);
}

static void collect_keys(struct trial *trial, const struct mixer *mixer, const struct cells *pages,
                         const struct rows *out) {
    size_t key_bytes = activation_row_bytes(trial->backend, mixer->workload.index.head_size);
    for (int s = 0; s < mixer->sequences.count; s++)
        for (int block = 0; block < mixer->sequences.lengths[s] / QSA_BLOCK; block++) {
            size_t end_row = (size_t)sequences_start(&mixer->sequences, s) + (size_t)(block + 1) * QSA_BLOCK;
            trial->backend->ops->copy(trial->backend, out->device + end_row * out->row_bytes - key_bytes,
                                      pages->device + cells_key_offset(pages, s, block), key_bytes);
        }
}

static void run_case(struct trial *trial, const void *parameters) {
    const struct index_case *c = parameters;
    const struct backend *backend = trial->backend;
    int n_rows = sequences_start(&c->sequences, c->sequences.count);
    int size = c->shape.head_size, query_width = index_query_width(&c->shape),
        input_width = index_input_width(&c->shape);
    size_t key_bytes = activation_row_bytes(backend, size);
    struct rows q_norm = rows_uniform(trial, size, 1, 3), k_norm = rows_uniform(trial, size, 0.5, 1.5);
    struct rows rope = rows_rope(trial, sequences_longest(&c->sequences), c->rope_size);
    struct index_layer layer = {device_floats(&q_norm), device_floats(&k_norm), 1e-6f,
                                .rope = device_floats(&rope)};
    struct mixer mixer = {.workload = {.attention = {2, 1, 256, c->rope_size, true, 4}, .index = c->shape},
                          .layer = &layer,
                          .state_bytes = (QSA_BLOCK + MAX_TENTATIVE_ROWS) * key_bytes,
                          .page_bytes = PAGE_TOKENS / QSA_BLOCK * key_bytes,
                          .call = call_index,
                          .finish = collect_keys,
                          .sequences = c->sequences,
                          .out_type = backend->activation_type,
                          .out_width = input_width,
                          .restarts = true};
    mixer.in = rows_input(trial, backend->activation_type, n_rows, input_width, shape_input, NULL);

    struct index_judging judging = {
        &mixer,
        {.head_size = size, .rope_size = c->rope_size},
        {host_floats(&q_norm), host_floats(&k_norm), layer.epsilon, .rope = host_floats(&rope)},
        mixer_roundoff(backend)};
    struct rows whole = mixer_run_whole(trial, &mixer);
    expect_near(trial, "whole", &whole, (struct judging){judge_row, &judging, n_rows, (size_t)query_width});
    mixer_expect_same(trial, &mixer, &whole, c->every_chunk);

    mixer.in = rows_spoil(trial, &mixer.in, input_width);
    struct rows queries = mixer_run_whole(trial, &mixer);
    queries.width = query_width;
    expect_spoilt(trial, "with inputs that are not finite", &queries, &whole, 0);
}

static const struct index_case SMALL[] = {
    {"chunks", 64, {1, {135}}, true, {4, 128, QSA_BLOCK}},
    {"batch", 64, {6, {70, 1, 4, 3, 64, 13}}, false, {4, 128, QSA_BLOCK}},
    {"rope-128", 128, {1, {30}}, false, {4, 128, QSA_BLOCK}},
    {"3-heads", 64, {2, {21, 6}}, false, {3, 128, QSA_BLOCK}},
    {"16-heads-of-256", 256, {2, {21, 6}}, false, {16, 256, QSA_BLOCK}},
};

static const struct index_case FULL[] = {
    {"chunks", 64, {2, {1100, 135}}, true, {4, 128, QSA_BLOCK}},
    {"batch", 64, {6, {4200, 1, 4, 3, 64, 129}}, false, {4, 128, QSA_BLOCK}},
    {"rope-128", 128, {1, {300}}, false, {4, 128, QSA_BLOCK}},
    {"3-heads", 64, {2, {300, 6}}, true, {3, 128, QSA_BLOCK}},
    {"4-heads-of-256", 64, {2, {300, 6}}, true, {4, 256, QSA_BLOCK}},
    {"16-heads-of-256", 256, {2, {300, 6}}, true, {16, 256, QSA_BLOCK}},
};

void check_index(struct harness *harness) {
    const struct index_case *cases = harness->full ? FULL : SMALL;
    size_t n_cases = harness->full ? COUNT_OF(FULL) : COUNT_OF(SMALL);
    for (size_t i = 0; i < n_cases; i++)
        trial_run(harness, run_case, &cases[i], "qsa/index/%s", cases[i].name);
}
