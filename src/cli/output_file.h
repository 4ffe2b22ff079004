/* The file that a batch writes, whose lines a later run keeps. Lines are only ever appended, and the one
 * thing that is removed is a last line without its end, once it is known to be ours. */
#ifndef IDEM_CLI_OUTPUT_FILE_H
#define IDEM_CLI_OUTPUT_FILE_H

#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/view.h"

struct output_file {
    const char *path;
    FILE *old;  /* NULL once all that was there has been read */
    int fd;     /* locked */
    off_t size; /* of the lines that have been kept */
    size_t n_kept;
    char *line;
    size_t capacity;
};

/* Close it after a failure too. */
idem_status output_file_open(struct output_file *file, const char *path, idem_error *err);
void output_file_close(struct output_file *file);

/* Looks at the next old line, which must start with `head`. *is_kept says if there was a whole one; if so,
 * *has_failed says if it holds an error. */
idem_status output_file_keep(struct output_file *file, struct view head, bool *is_kept, bool *has_failed,
                             idem_error *err);
/* Writes the buffer and a newline, once no old line is left. */
idem_status output_file_append(struct output_file *file, struct buffer *line, idem_error *err);
/* After the input's last line: fails if there are old lines left, or if what was written is not on the disk.
 */
idem_status output_file_end(struct output_file *file, idem_error *err);

#endif
