/* The keys of a GGUF file that did not go into the model's configuration. */
#ifndef IDEM_MODEL_LOAD_GGUF_KEYS_H
#define IDEM_MODEL_LOAD_GGUF_KEYS_H

#include "formats/gguf.h"

/* Fails, naming the key, if one that has not been looked up may change what the model computes. `prefix` is
 * the architecture's name. */
idem_status refuse_unread_keys(const struct gguf *gguf, const char *prefix, idem_error *err);

#endif
