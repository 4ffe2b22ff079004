/* What a device makes of one row of logits, in the form that both back ends write. */
#ifndef IDEM_KERNELS_ARGS_SUMMARY_H
#define IDEM_KERNELS_ARGS_SUMMARY_H

#include <stdint.h>

enum { SUMMARY_MAX_TOP = 64 };

/* One row of logits, reduced. The logprob of a token is (logit - max) - log(sum). */
struct logit_summary {
    float max, sum;     /* sum of exp(logit - max), in a fixed order; NaN if any logit is not finite */
    float target_logit; /* of the row's target, if it has one */
    int32_t top_ids[SUMMARY_MAX_TOP]; /* the first n_top: best first, ties (and -0 with +0) to the lower id */
    float top_logits[SUMMARY_MAX_TOP];
};

#endif
