/* Help with messages about files that are not what they should be. */
#ifndef IDEM_FORMATS_DIAGNOSE_H
#define IDEM_FORMATS_DIAGNOSE_H

#include "base/file_map.h"

#include <string.h>

idem_status diagnose_empty(const char *path, size_t n_bytes, idem_error *err); /* fails for 0 bytes */
/* Fails if the file is something known: a Git LFS pointer, a web page, an archive or another format. A length
 * can look like any of those, so a binary format tests for itself first. `needed` is as "a GGUF file". */
idem_status diagnose_kind(const char *path, const struct file_map *map, const char *needed, idem_error *err);

struct excerpt {
    char text[136];
};

/* Bytes from a file made fit for a message: cut short, and with all but printable ASCII as \xNN.
 * Pass `excerpt(...).text` straight to FAIL. */
struct excerpt excerpt(const char *bytes, size_t n_bytes);

static inline struct excerpt excerpt_text(const char *text) { return excerpt(text, strlen(text)); }

#endif
