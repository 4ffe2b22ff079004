/* Yes-or-no questions in Open-Jev's form, one prompt for each, scored together. The engine reads what they
 * have in common once. */
#ifndef IDEM_SERVER_API_DECISIONS_DECISION_H
#define IDEM_SERVER_API_DECISIONS_DECISION_H

#include "server/engine/jobs.h"
#include "server/images/album.h"

struct decision {
    struct jobs jobs;
    idem_request request;
    struct album album; /* of the state */
    int32_t *head;      /* the tokens that the current state's prompts start with */
    size_t n_head;
    int32_t **prompts;
    size_t n_prompts;
    double *scores; /* in the order added, over the temperature */
    size_t n_input_tokens;
};

/* Close it after a failure too; a zeroed one can be closed. */
idem_status decision_open(struct decision *decision, struct exchange *exchange, size_t n_prompts,
                          idem_error *err);
void decision_close(struct decision *decision);
/* Moves the images in a state to the album, and leaves "Picture 1" and so on in their places. */
idem_status decision_take_images(struct decision *decision, json_t *owner, const char *key, idem_error *err);
/* Sets the context of the questions that follow. */
idem_status decision_set_state(struct decision *decision, const struct buffer *state, idem_error *err);
/* Asks whether `option` answers the question, or, if it is NULL, whether the answer is yes. */
idem_status decision_ask(struct decision *decision, const struct buffer *question,
                         const struct buffer *option, idem_error *err);
idem_status decision_run(struct decision *decision, idem_error *err);
/* The probability of yes, for a score. */
double decision_probability(double score);

#endif
