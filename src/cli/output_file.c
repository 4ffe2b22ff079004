#include "cli/output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json/reader.h"
#include "base/wrong_file.h"

static idem_status fail_io(const struct output_file *file, idem_error *err) {
    return FAIL(err, IDEM_ERR_IO, "%s: %s", file->path, strerror(errno));
}

idem_status output_file_open(struct output_file *file, const char *path, idem_error *err) {
    *file =
        (struct output_file){.path = path, .fd = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)};
    struct stat status;
    if (file->fd < 0 || fstat(file->fd, &status) != 0) return fail_io(file, err);
    if (!S_ISREG(status.st_mode))
        return FAIL(err, IDEM_ERR_IO, "%s: --output needs a regular file, which can be read back", path);
    /* Some network file systems have no locks, which is no reason to refuse them. */
    if (flock(file->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(err, IDEM_ERR_IO, "%s: another run is writing to it", path);
    file->old = fopen(path, "re");
    return file->old ? IDEM_OK : fail_io(file, err);
}

void output_file_close(struct output_file *file) {
    if (file->old) fclose(file->old);
    if (file->path && file->fd >= 0) close(file->fd);
    free(file->line);
}

/* It is empty at the end of the file. */
static idem_status read_old_line(struct output_file *file, struct view *line, idem_error *err) {
    ssize_t n_bytes = getline(&file->line, &file->capacity, file->old);
    if (n_bytes < 0 && !feof(file->old)) return fail_io(file, err);
    *line = n_bytes < 0 ? view_of("") : (struct view){file->line, (size_t)n_bytes};
    return IDEM_OK;
}

/* Shows both from the start of the field in which they part. */
static idem_status compare_head(const struct output_file *file, struct view line, struct view head,
                                idem_error *err) {
    size_t at = 0;
    while (at < line.size && at < head.size && line.data[at] == head.data[at]) at++;
    if (at == line.size || at == head.size) return IDEM_OK;
    while (at > 0 && !(head.data[at] == '"' && strchr("{,", head.data[at - 1]))) at--;
    return FAIL(
        err, IDEM_ERR_ARGUMENT,
        "%s is not the output of this input, model and options, and is left as it is: line %zu has '%s' "
        "in place of '%s'; remove it, or give another --output",
        file->path, file->n_kept + 1, excerpt(line.data + at, MIN(line.size - at, 64)).text,
        excerpt(head.data + at, MIN(head.size - at, 64)).text);
}

static idem_status read_outcome(const struct output_file *file, struct view line, bool *has_failed,
                                idem_error *err) {
    struct json_problem problem;
    json_t *json = json_read(line.data, line.size, JSON_ALLOW_NUL, JSON_NAN_AS_NULL, &problem);
    *has_failed = json_object_get(json, "error") != NULL;
    bool is_whole = *has_failed || json_object_get(json, "finish_reason");
    json_decref(json);
    if (is_whole) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: line %zu is damaged; remove it and those after it to go on from there", file->path,
                file->n_kept + 1);
}

idem_status output_file_keep(struct output_file *file, struct view head, bool *is_kept, bool *has_failed,
                             idem_error *err) {
    *is_kept = *has_failed = false;
    if (!file->old) return IDEM_OK;
    struct view line;
    TRY(read_old_line(file, &line, err));
    TRY(compare_head(file, line, head, err));
    *is_kept = line.size && line.data[line.size - 1] == '\n';
    if (*is_kept) {
        TRY(read_outcome(file, line, has_failed, err));
        file->size += (off_t)line.size;
        file->n_kept++;
        return IDEM_OK;
    }
    fclose(file->old);
    file->old = NULL;
    return !line.size || ftruncate(file->fd, file->size) == 0 ? IDEM_OK : fail_io(file, err);
}

idem_status output_file_append(struct output_file *file, struct buffer *line, idem_error *err) {
    buffer_append_text(line, "\n");
    if (line->failed) return FAIL_NO_MEMORY(err, "the output");
    for (size_t n_written = 0; n_written < line->size;) {
        ssize_t n_bytes = write(file->fd, line->data + n_written, line->size - n_written);
        if (n_bytes < 0) return fail_io(file, err);
        n_written += (size_t)n_bytes;
    }
    return IDEM_OK;
}

idem_status output_file_end(struct output_file *file, idem_error *err) {
    struct view line = {0};
    if (file->old) TRY(read_old_line(file, &line, err));
    if (line.size)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s has more lines than the input's %zu, and is left as it is",
                    file->path, file->n_kept);
    return fsync(file->fd) == 0 ? IDEM_OK : fail_io(file, err);
}
