/* Prompts that are taken as they are, without a chat template. */
#ifndef IDEM_SERVER_GENERATE_RAW_PROMPTS_H
#define IDEM_SERVER_GENERATE_RAW_PROMPTS_H

#include "server/generate/generation.h"

/* The field is text, token ids, or a list of either. Unless it is NULL, `closing_tag` follows each text. */
idem_status raw_prompts_read(struct generation *generation, const struct fields *body, const char *key,
                             const char *closing_tag);

#endif
