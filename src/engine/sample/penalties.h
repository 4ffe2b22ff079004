/* What a request adds to logits before it samples: its logit_bias, less the penalties for generated tokens.
 */
#ifndef IDEM_ENGINE_SAMPLE_PENALTIES_H
#define IDEM_ENGINE_SAMPLE_PENALTIES_H

#include "base/error.h"
#include "engine/sample/sampler.h"

struct bias {
    int32_t id, n_generated;
    float given;
    bool is_in_prompt; /* set only with a repetition penalty */
    bool is_stop;      /* set only with min_tokens */
};

struct biases {
    struct bias *entries; /* by id */
    int count;
    float presence, frequency, repetition;
};

/* Checks those fields of the request. Close the biases after a failure too. */
idem_status biases_open(struct biases *biases, const idem_request *request, const idem_model *model,
                        size_t max_generated, idem_error *err);
void biases_close(struct biases *biases);
void biases_count(struct biases *biases, int32_t generated_id);

void biases_apply_to_row(const struct biases *biases, bool bans_stops, float *logits, int n_ids);
/* Applies them to the best candidates of a row, and returns how many are sure to be still the best: those
 * that reach `last`, which outranked every other token. */
int biases_apply_to_best(const struct biases *biases, struct candidate *candidates, int n_candidates,
                         struct candidate last);

#endif
