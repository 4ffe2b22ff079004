/* What the checks of `sample` share: running it, and its definition in f64. */
#ifndef IDEM_CHECK_OPS_SAMPLING_H
#define IDEM_CHECK_OPS_SAMPLING_H

#include "check/harness/rows.h"

/* What is asked of one row. The row's offsets are set when it is run. */
struct question {
    struct sample_row row;
    const uint32_t *mask;
    const struct adjustment *adjustments;
};

/* Runs the operation with a question for each row, and checks that it leaves the logits as it found them, if
 * they have a copy on the host. */
void sampling_run(struct trial *trial, const struct rows *logits, int n_ids, const struct question *questions,
                  struct logit_summary *summaries);

struct ranked_token {
    int32_t id;
    float logit; /* adjusted */
    double weight;
};

/* The allowed tokens, best first. Rounding may move top_p's cut: the first n_sure are kept, and the first
 * n_possible may be. */
struct ranking {
    struct ranked_token *tokens; /* [n_ids], the caller's */
    int n_sure, n_possible;
};

void sampling_rank(const float *logits, int n_ids, const struct question *question, struct ranking *ranking);
double sampling_score(const struct sample_row *row, struct ranked_token token);

#endif
