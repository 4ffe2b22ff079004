/* Making folders and writing files. On failure these return false, and errno has the cause. */
#ifndef IDEM_BASE_WRITING_H
#define IDEM_BASE_WRITING_H

#include "base/common.h"

/* A failure leaves `path` cut short, to the folder that could not be made. */
bool make_parent_folders(char *path);
bool write_whole(int fd, const void *bytes, size_t n_bytes);

#endif
