/* Choosing a token from logits.
 *
 * Tokens rank by logit, ties to the lower id. The first top_k stay, with the weights exp((logit - best) /
 * temperature); of those, the fewest that hold top_p of the weight. */
#ifndef IDEM_ENGINE_SAMPLE_SAMPLER_H
#define IDEM_ENGINE_SAMPLE_SAMPLER_H

#include "base/common.h"

struct sampler {
    float temperature; /* above 0 */
    float top_p;       /* in (0, 1] */
    int top_k;         /* below the number of ids; 0 keeps all */
    uint64_t key;
    float min_p;
};

struct candidate {
    int32_t id;
    float logit; /* finite */
    double weight;
};

enum { SAMPLER_BLOCK = 256 };

/* Room for a row of n_ids logits. */
struct sampler_scratch {
    struct candidate *candidates; /* [n_ids] */
    float *weights;               /* [n_ids rounded up to whole SAMPLER_BLOCKs] */
};

static inline bool candidate_outranks(const struct candidate *a, const struct candidate *b) {
    return a->logit > b->logit || (a->logit == b->logit && a->id < b->id);
}

/* Takes the values of an idem_request, for a choice among n_ids tokens. */
struct sampler sampler_make(float temperature, float top_p, int top_k, uint64_t seed, uint32_t choice,
                            int n_ids);

/* Draws the token at `position` from a row of finite logits. */
int32_t sampler_draw_row(const struct sampler *sampler, size_t position, const float *logits, int n_ids,
                         const struct sampler_scratch *scratch);
/* With a top_k, draws the same token from any set that holds the row's best top_k, which it reorders. Their
 * `weight` need not be set. */
int32_t sampler_draw_best(const struct sampler *sampler, size_t position, struct candidate *candidates,
                          int n_candidates);

#endif
