/* What a parser has accepted must then work. */
#ifndef IDEM_TESTS_FUZZ_USE_H
#define IDEM_TESTS_FUZZ_USE_H

#include "fuzz.h"
#include "text/tokenizer/tokenizer.h"

/* Opens a model in the harness's folder, with the adapter there if `adapted`, and runs a short job on it.
 * Returns whether it opened. */
bool use_model(const char *name, bool adapted);
/* Appends what the ids decode to, which must be valid UTF-8. */
void use_decoder(const struct tokenizer *tokenizer, const int32_t *ids, size_t n_ids, struct buffer *text);
/* Encodes the text, and decodes the ids into `decoded`. Returns whether it could be encoded. */
bool use_tokenizer(const struct tokenizer *tokenizer, int n_vocab, struct view text, struct buffer *decoded);

#endif
