#include "check/ops/sampling.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "check/harness/expect.h"

/* Of a sum of weights, relative: a few hundred f32 roundings in a chain, and the error of exp's argument. */
static const double WEIGHT_TOLERANCE = 2e-5;

/* Returns the bytes that the lists take, and writes them unless `lists` is NULL. */
static size_t write_lists(const struct question *questions, int n_rows, int n_vocab, uint8_t *lists) {
    size_t n_bytes = (size_t)n_rows * sizeof(struct sample_row);
    for (int i = 0; i < n_rows; i++) {
        struct sample_row row = questions[i].row;
        size_t mask_bytes = questions[i].mask ? mask_words(n_vocab) * sizeof(uint32_t) : 0;
        size_t adjustment_bytes = (size_t)row.n_adjustments * sizeof(struct adjustment);
        row.mask_offset = mask_bytes ? (uint32_t)n_bytes : 0;
        row.adjustments_offset = (uint32_t)(n_bytes + mask_bytes);
        n_bytes += mask_bytes + adjustment_bytes;
        if (!lists) continue;
        memcpy(lists + (size_t)i * sizeof row, &row, sizeof row);
        if (mask_bytes) memcpy(lists + row.mask_offset, questions[i].mask, mask_bytes);
        if (adjustment_bytes)
            memcpy(lists + row.adjustments_offset, questions[i].adjustments, adjustment_bytes);
    }
    return n_bytes;
}

void sampling_run(struct trial *trial, const struct rows *logits, int n_ids, const struct question *questions,
                  struct logit_summary *summaries) {
    struct backend *backend = trial->backend;
    const struct holding *mark = trial->holdings;
    size_t n_rows = (size_t)logits->n_rows,
           list_bytes = write_lists(questions, logits->n_rows, logits->width, NULL);
    uint8_t *lists = trial_host(trial, list_bytes, 1);
    int32_t *drawn = trial_host(trial, n_rows, sizeof *drawn);
    write_lists(questions, logits->n_rows, logits->width, lists);
    struct sample_batch batch = {.logits = device_floats(logits),
                                 .lists = trial_device(trial, list_bytes, GUARD_BYTE),
                                 .summaries = trial_device(trial, n_rows * sizeof *summaries, GUARD_BYTE),
                                 .drawn = trial_device(trial, n_rows * sizeof *drawn, GUARD_BYTE),
                                 .n_rows = logits->n_rows,
                                 .stride = row_stride(logits->width),
                                 .n_vocab = logits->width,
                                 .n_ids = n_ids};
    bool has_top = false;
    for (size_t i = 0; i < n_rows; i++) has_top |= questions[i].row.n_top > 0;
    backend->ops->upload(backend, batch.lists, lists, list_bytes);
    backend->ops->sample(backend, &batch, has_top);
    backend->ops->download(backend, summaries, batch.summaries, n_rows * sizeof *summaries);
    backend->ops->download(backend, drawn, batch.drawn, n_rows * sizeof *drawn);
    trial_sync(trial);
    for (size_t i = 0; i < n_rows; i++)
        if (drawn[i] != summaries[i].drawn_id || drawn[i] < 0 || drawn[i] >= n_ids)
            trial_fail(trial, "row %zu: id %d is left for the next pass, and %d is reported, of %d", i,
                       drawn[i], summaries[i].drawn_id, n_ids);
    if (logits->host) expect_same(trial, "the logits afterwards", logits, logits, 0);
    trial_release(trial, mark);
}

static int compare_tokens(const void *a, const void *b) {
    const struct ranked_token *x = a, *y = b;
    if (x->logit != y->logit) return x->logit > y->logit ? -1 : 1;
    return x->id - y->id;
}

/* In f32, since the ranking follows from the rounded value. */
static float adjust(float logit, struct adjustment adjustment) {
    if (isinf(adjustment.bias)) return -INFINITY;
    float biased = logit + adjustment.bias;
    float repeated = biased < 0 ? biased * adjustment.repetition : biased / adjustment.repetition;
    return fmaxf(fminf(repeated - adjustment.penalty, FLT_MAX), -FLT_MAX);
}

/* The fewest tokens that weigh `wanted`, and at least one. */
static int count_reaching(const struct ranked_token *tokens, int n_tokens, double wanted) {
    int count = 0;
    for (double sum = 0; count < n_tokens && sum < wanted; count++) sum += tokens[count].weight;
    return count;
}

void sampling_rank(const float *logits, int n_ids, const struct question *question, struct ranking *ranking) {
    const struct sample_row *row = &question->row;
    struct ranked_token *tokens = ranking->tokens;
    for (int id = 0; id < n_ids; id++) tokens[id] = (struct ranked_token){id, logits[id], 0};
    for (int i = 0; i < row->n_adjustments; i++) {
        int id = question->adjustments[i].id;
        if (id < n_ids) tokens[id].logit = adjust(logits[id], question->adjustments[i]);
    }
    int count = 0;
    for (int id = 0; id < n_ids; id++)
        if (isfinite(tokens[id].logit) && (!question->mask || question->mask[id / 32] >> id % 32 & 1))
            tokens[count++] = tokens[id];
    qsort(tokens, (size_t)count, sizeof *tokens, compare_tokens);
    if (row->temperature == 0) count = MIN(count, 1);
    if (row->top_k) count = MIN(count, row->top_k);

    double total = 0;
    int n_near = 0;
    for (int i = 0; i < count; i++) {
        tokens[i].weight = i ? exp(((double)tokens[i].logit - tokens[0].logit) / row->temperature) : 1;
        total += tokens[i].weight;
        n_near += tokens[i].logit >= tokens[0].logit + row->min_gap;
    }
    ranking->n_sure = ranking->n_possible = n_near;
    if (row->top_p == 1) return;
    ranking->n_sure = count_reaching(tokens, n_near, total * row->top_p * (1 - WEIGHT_TOLERANCE));
    ranking->n_possible = count_reaching(tokens, n_near, total * row->top_p * (1 + WEIGHT_TOLERANCE));
}

double sampling_score(const struct sample_row *row, struct ranked_token token) {
    double unit = noise_unit(noise_bits(row->key[0], row->key[1], token.id));
    return token.logit - row->temperature * log(-log1p(-unit));
}
