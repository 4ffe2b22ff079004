/* A hash of all that decides how a tokenizer turns text into tokens and back, for the fingerprint. */
#ifndef IDEM_TEXT_TOKENIZER_DIGEST_H
#define IDEM_TEXT_TOKENIZER_DIGEST_H

#include "text/tokenizer/tokenizer.h"

struct tokenizer_source;

uint64_t source_digest(const struct tokenizer_source *source);
uint64_t tokenizer_digest(const struct tokenizer *tokenizer); /* that of its source */

#endif
