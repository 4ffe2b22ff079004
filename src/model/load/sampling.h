/* How a model's files say that it should generate: the recommended sampling, and tokens that end a reply.
 * A setting that would change replies is either kept in the model or refused by name. */
#ifndef IDEM_MODEL_LOAD_SAMPLING_H
#define IDEM_MODEL_LOAD_SAMPLING_H

#include "formats/gguf.h"
#include "formats/json_file.h"
#include "model/model.h"

/* Both replace only what the file states. */
idem_status sampling_from_gguf(const struct gguf *gguf, idem_model *model, idem_error *err);
/* `fields` holds the fields of a generation_config.json, and `path` starts the messages. */
idem_status sampling_from_json(const json_t *fields, const char *path, idem_model *model, idem_error *err);

#endif
