/* The safetensors files of a Hugging Face directory. */
#ifndef IDEM_FORMATS_SAFETENSORS_H
#define IDEM_FORMATS_SAFETENSORS_H

#include "formats/tensor_set.h"

#include <jansson.h>

/* Maps model.safetensors, or else the shards that model.safetensors.index.json names, into `set`, and
 * finishes it. The caller frees the set, after a failure too. */
idem_status safetensors_open(const char *directory, struct tensor_set *set, idem_error *err);
/* The same for one file. */
idem_status safetensors_open_file(const char *path, struct tensor_set *set, idem_error *err);
/* Gives the shards that an index names, as the keys of an object. None can lead out of the index's folder.
 * Release *shards with json_decref, after a failure too. */
idem_status safetensors_read_index(const char *index_path, json_t **shards, idem_error *err);

/* A tensor's name without the "model." and "language_model." that wrappers put before it, in any number. */
const char *safetensors_unwrap(const char *name);

#endif
