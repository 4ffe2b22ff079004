/* What a job generated, as the fields that end a line of `run --json`. */
#ifndef IDEM_CLI_OUTCOME_H
#define IDEM_CLI_OUTCOME_H

#include "base/buffer.h"
#include "base/error.h"

/* Appends the text of the generated tokens. A final stop token has none. */
idem_status outcome_decode(const idem_model *model, const idem_result *result, struct buffer *text,
                           idem_error *err);
/* "stop", "length" at max_tokens, or "context". */
const char *outcome_finish_reason(const idem_result *result, int32_t max_tokens);
idem_status outcome_put(struct buffer *out, const idem_model *model, const idem_result *result,
                        int32_t max_tokens, idem_error *err);

#endif
