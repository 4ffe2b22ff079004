/* What a file is, by its first bytes, for saying so when it is not what is needed. */
#ifndef IDEM_BASE_FILE_KIND_H
#define IDEM_BASE_FILE_KIND_H

#include "base/common.h"

enum file_class {
    FILE_BINARY,   /* no text starts like this */
    FILE_POINTER,  /* text that stands in for a file */
    FILE_RESPONSE, /* text that a server sends in place of a file */
    FILE_GUESS     /* neither certain enough nor likely enough to refuse a text for */
};

struct file_kind {
    enum file_class class;
    const char *description; /* with any advice: "compressed with gzip; unpack it first" */
};

/* NULL if it is nothing known. */
const struct file_kind *file_kind_of(const void *bytes, size_t n_bytes);

#endif
