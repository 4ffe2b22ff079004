#include "engine/sample/penalties.h"

#include <math.h>
#include <stdlib.h>

#include "model/model.h"

/* As in OpenAI's API. */
enum { MAX_BIAS = 100, MAX_PENALTY = 2 };

static int compare_ids(const void *a, const void *b) {
    return ((const struct bias *)a)->id - ((const struct bias *)b)->id;
}

static idem_status check_size(const char *name, float value, int max, idem_error *err) {
    if (fabsf(value) <= (float)max) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "%s is %g, but must be between -%d and %d", name, value, max, max);
}

static idem_status copy_given(struct biases *biases, const idem_request *request, int n_vocab,
                              idem_error *err) {
    for (size_t i = 0; i < request->n_logit_bias; i++) {
        idem_bias given = request->logit_bias[i];
        if (given.id < 0 || given.id >= n_vocab)
            return FAIL(err, IDEM_ERR_ARGUMENT, "logit_bias: token id %d is outside the vocabulary (0 to %d)",
                        given.id, n_vocab - 1);
        TRY(check_size("a value of logit_bias", given.bias, MAX_BIAS, err));
        biases->entries[biases->count++] = (struct bias){.id = given.id, .given = given.bias};
    }
    qsort(biases->entries, (size_t)biases->count, sizeof *biases->entries, compare_ids);
    for (int i = 1; i < biases->count; i++)
        if (biases->entries[i].id == biases->entries[i - 1].id)
            return FAIL(err, IDEM_ERR_ARGUMENT, "logit_bias has token id %d twice", biases->entries[i].id);
    return IDEM_OK;
}

static bool penalizes(const struct biases *biases) {
    return biases->presence != 0 || biases->frequency != 0 || biases->repetition != 1;
}

static struct bias *find(const struct biases *biases, int32_t id) {
    if (biases->count == 0) return NULL;
    return bsearch(&(struct bias){.id = id}, biases->entries, (size_t)biases->count, sizeof *biases->entries,
                   compare_ids);
}

static struct bias *find_or_add(struct biases *biases, int32_t id) {
    struct bias *entry = find(biases, id);
    if (entry) return entry;
    entry = &biases->entries[biases->count++];
    for (; entry > biases->entries && entry[-1].id > id; entry--) *entry = entry[-1];
    *entry = (struct bias){.id = id};
    return entry;
}

idem_status biases_open(struct biases *biases, const idem_request *request, const idem_model *model,
                        size_t max_generated, idem_error *err) {
    int n_vocab = model->config.n_vocab;
    *biases =
        (struct biases){.presence = request->presence_penalty,
                        .frequency = request->frequency_penalty,
                        .repetition = request->repetition_penalty == 0 ? 1 : request->repetition_penalty};
    TRY(check_size("presence_penalty", biases->presence, MAX_PENALTY, err));
    TRY(check_size("frequency_penalty", biases->frequency, MAX_PENALTY, err));
    if (!(biases->repetition >= 0.01f && biases->repetition <= 100))
        return FAIL(err, IDEM_ERR_ARGUMENT, "repetition_penalty is %g, but must be between 0.01 and 100",
                    biases->repetition);
    if (request->n_logit_bias > (request->logit_bias ? (size_t)n_vocab : 0))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "logit_bias is NULL, or has more entries (%zu) than there are tokens",
                    request->n_logit_bias);
    size_t capacity = MIN(request->n_logit_bias + (penalizes(biases) ? max_generated : 0), (size_t)n_vocab);
    if (biases->repetition != 1 || request->min_tokens) capacity = (size_t)n_vocab;
    if (capacity == 0) return IDEM_OK;
    biases->entries = malloc(capacity * sizeof *biases->entries);
    if (!biases->entries) return FAIL_NO_MEMORY(err, "a job's biases");
    TRY(copy_given(biases, request, n_vocab, err));
    for (size_t i = 0; i < request->n_prompt && biases->repetition != 1; i++)
        find_or_add(biases, request->prompt[i])->is_in_prompt = true;
    if (!request->min_tokens) return IDEM_OK;
    for (size_t i = 0; i < request->n_stop_token_ids; i++)
        find_or_add(biases, request->stop_token_ids[i])->is_stop = true;
    for (int id = 0; id < n_vocab && !request->ignore_eos; id++)
        if (model_is_stop_token(model, id)) find_or_add(biases, id)->is_stop = true;
    return IDEM_OK;
}

void biases_close(struct biases *biases) { free(biases->entries); }

void biases_count(struct biases *biases, int32_t generated_id) {
    if (penalizes(biases)) find_or_add(biases, generated_id)->n_generated++;
}

static float total(const struct biases *biases, const struct bias *entry) {
    if (!entry->n_generated) return entry->given;
    return entry->given - (biases->presence + biases->frequency * (float)entry->n_generated);
}

void biases_apply_to_row(const struct biases *biases, bool bans_stops, float *logits, int n_ids) {
    for (int i = 0; i < biases->count && biases->entries[i].id < n_ids; i++) {
        struct bias entry = biases->entries[i];
        float logit = logits[entry.id];
        if (biases->repetition != 1 && (entry.is_in_prompt || entry.n_generated)) {
            logit += entry.given;
            logit = logit > 0 ? logit / biases->repetition : logit * biases->repetition;
            entry.given = 0;
        }
        logits[entry.id] = entry.is_stop && bans_stops ? -INFINITY : logit + total(biases, &entry);
    }
}

int biases_apply_to_best(const struct biases *biases, struct candidate *candidates, int n_candidates,
                         struct candidate last) {
    int n_raised_elsewhere = 0, n_sure = 0;
    for (int i = 0; i < biases->count; i++) n_raised_elsewhere += total(biases, &biases->entries[i]) > 0;
    for (int i = 0; i < n_candidates; i++) {
        const struct bias *entry = find(biases, candidates[i].id);
        if (entry) {
            candidates[i].logit += total(biases, entry);
            n_raised_elsewhere -= total(biases, entry) > 0;
        }
        n_sure += !candidate_outranks(&last, &candidates[i]);
    }
    return n_raised_elsewhere ? 0 : n_sure;
}
