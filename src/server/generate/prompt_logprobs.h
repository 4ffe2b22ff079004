/* vLLM's `prompt_logprobs`: for each token of a prompt but the first, an object from token ids to their
 * `logprob`, `rank` and `decoded_token`. It holds that token, and as many of the best ones as the field says.
 */
#ifndef IDEM_SERVER_GENERATE_PROMPT_LOGPROBS_H
#define IDEM_SERVER_GENERATE_PROMPT_LOGPROBS_H

#include "server/generate/generation.h"

idem_status prompt_logprobs_read(struct generation *generation, const struct fields *body);
/* If they were asked for, writes those of a choice's prompt to the exchange's `out`. */
void prompt_logprobs_put(const struct generation *generation, size_t choice);

/* Appends a name for a token that no other byte string has: its text, or "bytes:\xe2\x80" if that is not
 * whole UTF-8 or holds NUL, or "token_id:N" if it has no text. */
void token_name_append(const idem_model *model, int32_t id, struct buffer *name);

#endif
