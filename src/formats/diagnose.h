/* Help with messages about files that are not what they should be. */
#ifndef IDEM_FORMATS_DIAGNOSE_H
#define IDEM_FORMATS_DIAGNOSE_H

#include "base/file_map.h"
#include "base/wrong_file.h"

idem_status diagnose_empty(const char *path, size_t n_bytes, idem_error *err); /* fails for 0 bytes */
/* Always fails, for a file that is not in the format `needed`, as "a GGUF file". It names a Git LFS pointer
 * or a web page, and quotes the start of anything else. */
idem_status diagnose_kind(const char *path, const struct file_map *map, const char *needed, idem_error *err);

#endif
