/* The fields that mean the same in every protocol. Those that a protocol lacks are extensions of it. */
#ifndef IDEM_SERVER_GENERATE_SAMPLING_H
#define IDEM_SERVER_GENERATE_SAMPLING_H

#include "server/generate/generation.h"

/* Sampling, stop tokens, the salt and the constraints. Unless the model's own sampling is the default, its
 * distribution is left as it is. */
idem_status settings_read(struct generation *generation, const struct fields *body, bool uses_model_sampling);
idem_status settings_read_stops(struct generation *generation, const struct fields *body, const char *key);

/* These leave their output as it was if the field is absent. The first also reads llama.cpp's `n_predict`,
 * and -1 is no limit. */
idem_status settings_read_max_tokens(struct generation *generation, const struct fields *body,
                                     const char *key);

#endif
