/* A model's text files, however they were saved. */
#ifndef IDEM_FORMATS_TEXT_FILE_H
#define IDEM_FORMATS_TEXT_FILE_H

#include "base/buffer.h"
#include "base/error.h"

/* Of a text file, and of the header of a file of tensors. It is safetensors' own limit. */
enum { MAX_METADATA_BYTES = 100 * 1000 * 1000 };

/* Fills an empty buffer as text_decode does. Fails for a Git LFS pointer, a web page or a binary file. */
idem_status text_file_read(const char *path, struct buffer *text, idem_error *err);

#endif
