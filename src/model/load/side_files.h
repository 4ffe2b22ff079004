/* Files beside a model's weights that change what the model does. */
#ifndef IDEM_MODEL_LOAD_SIDE_FILES_H
#define IDEM_MODEL_LOAD_SIDE_FILES_H

#include "base/error.h"

/* Fails if the directory holds a file that calls for more than its weights and config.json say. An adapter
 * in it passes if `has_adapter`, since the caller has then chosen what to merge. */
idem_status refuse_side_files(const char *directory, bool has_adapter, idem_error *err);

/* Hashes the decision head in a model's directory, or beside its GGUF file. *hash is 0 without one. */
idem_status hash_decision_head(const char *model_path, uint64_t *hash, idem_error *err);

#endif
