/* How a model answers a yes-or-no question: the text around the question, and the readout at its end. */
#ifndef IDEM_SERVER_API_DECISIONS_DECIDER_H
#define IDEM_SERVER_API_DECISIONS_DECIDER_H

#include "base/error.h"

struct decider {
    idem_error unusable; /* unless its status is IDEM_OK, the model cannot decide, and this says why */
    char *prefix, *suffix;
    size_t max_length; /* of a prompt, in tokens */
    double temperature;
    size_t
        n_weights; /* the hidden size with a trained head; without one 0, and the score is Yes against No */
    double *weights, bias;
    int32_t yes_no[2];
};

/* Reads open_jev_export.json if it lies beside the weights. It fails only if that file is damaged. */
idem_status decider_open(const idem_model *model, struct decider **out, idem_error *err);
void decider_close(struct decider *decider); /* accepts NULL */
/* A request that reads a prompt, which the caller sets, and the score from what it gives at the last token.
 */
idem_request decider_request(const struct decider *decider);
double decider_score(const struct decider *decider, const float *last);

#endif
