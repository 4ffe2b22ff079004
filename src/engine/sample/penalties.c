#include "engine/sample/penalties.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/model.h"

/* As in OpenAI's API. */
enum { MAX_BIAS = 100, MAX_PENALTY = 2 };

/* Why a token has an entry from the start. */
enum { IS_GIVEN = 1, IS_IN_PROMPT = 2, IS_STOP = 4 };

static idem_status check_size(const char *name, float value, int max, idem_error *err) {
    if (fabsf(value) <= (float)max) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "%s is %g, but must be between -%d and %d", name, value, max, max);
}

/* The index of the first entry from this id on. */
static int find(const struct biases *biases, int32_t id) {
    int low = 0, high = biases->count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (biases->entries[middle].id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static idem_status insert(struct biases *biases, int index, struct bias entry, idem_error *err) {
    if (biases->count == biases->capacity) {
        int capacity = MAX(2 * biases->capacity, 64);
        struct bias *entries = realloc(biases->entries, (size_t)capacity * sizeof *entries);
        if (!entries) return FAIL_NO_MEMORY(err, "a job's biases");
        biases->entries = entries;
        biases->capacity = capacity;
    }
    memmove(&biases->entries[index + 1], &biases->entries[index],
            (size_t)(biases->count - index) * sizeof entry);
    biases->entries[index] = entry;
    biases->count++;
    return IDEM_OK;
}

static idem_status flag_given(const idem_request *request, int n_vocab, uint8_t *flags, idem_error *err) {
    for (size_t i = 0; i < request->n_logit_bias; i++) {
        idem_bias given = request->logit_bias[i];
        if (given.id < 0 || given.id >= n_vocab)
            return FAIL(err, IDEM_ERR_ARGUMENT, "logit_bias: token id %d is outside the vocabulary (0 to %d)",
                        given.id, n_vocab - 1);
        TRY(check_size("a value of logit_bias", given.bias, MAX_BIAS, err));
        if (flags[given.id])
            return FAIL(err, IDEM_ERR_ARGUMENT, "logit_bias has token id %d twice", given.id);
        flags[given.id] = IS_GIVEN;
    }
    return IDEM_OK;
}

static void flag_stops(const idem_request *request, const idem_model *model, uint8_t *flags) {
    for (size_t i = 0; i < request->n_stop_token_ids; i++) flags[request->stop_token_ids[i]] |= IS_STOP;
    for (int id = 0; id < model->config.n_vocab && !request->ignore_eos; id++)
        if (model_is_stop_token(model, id)) flags[id] |= IS_STOP;
}

/* `flags` is [n_vocab] and zeroed. */
static idem_status list_entries(struct biases *biases, const idem_request *request, const idem_model *model,
                                uint8_t *flags, idem_error *err) {
    TRY(flag_given(request, model->config.n_vocab, flags, err));
    for (size_t i = 0; i < request->n_prompt && biases->repetition != 1; i++)
        flags[request->prompt[i]] |= IS_IN_PROMPT;
    if (request->min_tokens) flag_stops(request, model, flags);
    for (int id = 0; id < model->config.n_vocab; id++) {
        if (!flags[id]) continue;
        struct bias entry = {
            .id = id, .is_in_prompt = flags[id] & IS_IN_PROMPT, .is_stop = flags[id] & IS_STOP};
        TRY(insert(biases, biases->count, entry, err));
    }
    for (size_t i = 0; i < request->n_logit_bias; i++)
        biases->entries[find(biases, request->logit_bias[i].id)].given = request->logit_bias[i].bias;
    return IDEM_OK;
}

idem_status biases_open(struct biases *biases, const idem_request *request, const idem_model *model,
                        idem_error *err) {
    size_t n_vocab = (size_t)model->config.n_vocab;
    *biases =
        (struct biases){.presence = request->presence_penalty,
                        .frequency = request->frequency_penalty,
                        .repetition = request->repetition_penalty == 0 ? 1 : request->repetition_penalty};
    TRY(check_size("presence_penalty", biases->presence, MAX_PENALTY, err));
    TRY(check_size("frequency_penalty", biases->frequency, MAX_PENALTY, err));
    if (!(biases->repetition >= 0.01f && biases->repetition <= 100))
        return FAIL(err, IDEM_ERR_ARGUMENT, "repetition_penalty is %g, but must be between 0.01 and 100",
                    biases->repetition);
    if (request->n_logit_bias > (request->logit_bias ? n_vocab : 0))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "logit_bias is NULL, or has more entries (%zu) than there are tokens",
                    request->n_logit_bias);
    if (!request->n_logit_bias && biases->repetition == 1 && !request->min_tokens) return IDEM_OK;
    uint8_t *flags = calloc(n_vocab, 1);
    if (!flags) return FAIL_NO_MEMORY(err, "a job's biases");
    idem_status status = list_entries(biases, request, model, flags, err);
    free(flags);
    return status;
}

void biases_close(struct biases *biases) { free(biases->entries); }

idem_status biases_count(struct biases *biases, int32_t generated_id, idem_error *err) {
    if (!biases_penalize(biases)) return IDEM_OK;
    int index = find(biases, generated_id);
    if (index == biases->count || biases->entries[index].id != generated_id)
        TRY(insert(biases, index, (struct bias){.id = generated_id}, err));
    biases->entries[index].n_generated++;
    return IDEM_OK;
}

void biases_list(const struct biases *biases, bool bans_stops, struct adjustment *adjustments) {
    for (int i = 0; i < biases->count; i++) {
        struct bias entry = biases->entries[i];
        adjustments[i] = (struct adjustment){
            .id = entry.id,
            .bias = entry.is_stop && bans_stops ? -INFINITY : entry.given,
            .repetition = entry.is_in_prompt || entry.n_generated ? biases->repetition : 1,
            .penalty =
                entry.n_generated ? biases->presence + biases->frequency * (float)entry.n_generated : 0};
    }
}
