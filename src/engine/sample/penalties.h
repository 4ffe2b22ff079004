/* The tokens whose logits a request changes before it draws: by its logit_bias, its penalties and its
 * min_tokens. */
#ifndef IDEM_ENGINE_SAMPLE_PENALTIES_H
#define IDEM_ENGINE_SAMPLE_PENALTIES_H

#include "backend/backend.h"

struct bias {
    int32_t id, n_generated;
    float given;
    bool is_in_prompt; /* set only with a repetition penalty */
    bool is_stop;      /* set only with min_tokens */
};

struct biases {
    struct bias *entries; /* in rising order of id */
    int count, capacity;
    float presence, frequency, repetition;
};

/* Checks logit_bias and the penalties; the request's other ids must have been checked. Close the biases after
 * a failure too. */
idem_status biases_open(struct biases *biases, const idem_request *request, const idem_model *model,
                        idem_error *err);
void biases_close(struct biases *biases);

/* Do they change with each generated token? */
static inline bool biases_penalize(const struct biases *biases) {
    return biases->presence != 0 || biases->frequency != 0 || biases->repetition != 1;
}

idem_status biases_count(struct biases *biases, int32_t generated_id, idem_error *err);
/* Writes an adjustment for each entry. */
void biases_list(const struct biases *biases, bool bans_stops, struct adjustment *adjustments);

#endif
