/* Models by hub name, fetched into the Hugging Face cache, which huggingface_hub shares. */
#ifndef IDEM_HUB_HUB_H
#define IDEM_HUB_HUB_H

#include "base/error.h"

/* Is `text` spelled "owner/repo" or "owner/repo:TAG"? It does not look at the disk, and a relative path can
 * be spelled the same: let a file or directory that exists win. "owner/file.gguf" is a path. */
bool hub_is_name(const char *text);

/* Sets *path, which the caller frees, to a snapshot directory or to a GGUF file (the first part of a split
 * one). The files are symbolic links to blobs named by hash, so look for their neighbours beside *path
 * without resolving it. A model that is complete in the cache needs no network. `options` may be NULL. */
idem_status hub_fetch(const char *name, const idem_model_options *options, char **path, idem_error *err);

/* GGUF files that go with a model: its draft layer, and its vision tower. */
enum side_file { SIDE_DRAFT, SIDE_VISION, N_SIDE_FILES };

/* Sets *path, which the caller frees, to the side file of the GGUF model at model_path, or to NULL if it has
 * none. `name` is what hub_fetch was given, and the file is then fetched too; or NULL for a local model. */
idem_status hub_find_side(const char *name, const char *model_path, enum side_file kind,
                          const idem_model_options *options, char **path, idem_error *err);

#endif
