/* Checking one line of `run --json` against what the model gives for its tokens. */
#ifndef IDEM_CLI_CLAIM_H
#define IDEM_CLI_CLAIM_H

#include "cli/settings.h"

/* What a line says, besides its settings. A zeroed one is empty. */
struct claim {
    char fingerprint[IDEM_FINGERPRINT_SIZE]; /* empty if it names none */
    char finish_reason[16];                  /* the same */
    struct buffer prompt, ids;               /* int32_t */
    struct buffer logprobs;                  /* float, for each of `ids` */
    struct buffer text;                      /* without data if it has none */
};

bool claim_reads_field(const char *key);
/* Fills an empty claim, and updates the settings. Free both after a failure too. */
idem_status claim_read(struct claim *claim, struct settings *settings, const struct record *record,
                       const idem_model *model, idem_error *err);
void claim_free(struct claim *claim);

/* The request that replays it. */
idem_request claim_request(const struct claim *claim, const struct settings *settings);

/* How a claim differs from its replay. */
struct verdict {
    size_t n_tokens;        /* that were compared */
    size_t first_different; /* its index in the reply; n_tokens if there is none */
    size_t n_other_draws, n_other_logprobs;
    double max_distance, mean_distance; /* of the logprobs */
    unsigned other_parts;               /* of the fingerprint: a bit for each of FINGERPRINT_PARTS */
};

extern const char *const FINGERPRINT_PARTS[]; /* their names, then NULL */

/* Fails with IDEM_ERR_CHECK, naming the first difference, unless the claim holds. */
idem_status claim_judge(const struct claim *claim, const struct settings *settings, const idem_model *model,
                        const char *fingerprint, const idem_result *replay, struct verdict *verdict,
                        idem_error *err);

#endif
