/* Gathers the parts of a split GGUF model: STEM-00001-of-00003.gguf and so on. */
#include "formats/gguf.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PARTS = UINT16_MAX, SUFFIX_BYTES = sizeof "-00001-of-00003.gguf" - 1 };

struct split_keys {
    int64_t index; /* from 0 */
    int64_t n_parts, n_tensors;
};

static idem_status read_split(const struct gguf *gguf, struct split_keys *split, idem_error *err) {
    *split = (struct split_keys){.index = -1, .n_tensors = -1};
    TRY(gguf_get_int(gguf, "split.count", &split->n_parts, err));
    if (split->n_parts == 0 || split->n_parts == 1) return IDEM_OK; /* merging leaves 0 */
    TRY(gguf_get_int(gguf, "split.no", &split->index, err));
    TRY(gguf_get_int(gguf, "split.tensors.count", &split->n_tensors, err));
    if (split->n_parts > MAX_PARTS)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the model is over the limit of %d parts", gguf_path(gguf),
                    MAX_PARTS);
    if (split->index < 0 || split->index >= split->n_parts || split->n_tensors < 0)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: its split.* keys are missing or damaged; download it again",
                    gguf_path(gguf));
    return IDEM_OK;
}

static void write_suffix(char suffix[SUFFIX_BYTES + 1], int64_t index, int64_t n_parts) {
    snprintf(suffix, SUFFIX_BYTES + 1, "-%05d-of-%05d.gguf", (uint16_t)(index + 1), (uint16_t)n_parts);
}

static idem_status check_name(const char *path, const struct split_keys *split, idem_error *err) {
    char suffix[SUFFIX_BYTES + 1];
    write_suffix(suffix, split->index, split->n_parts);
    size_t size = strlen(path);
    if (size >= SUFFIX_BYTES && !strcmp(path + size - SUFFIX_BYTES, suffix)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: one part of a split model; its name must end in '%s', so that the others can be found",
                path, suffix);
}

static idem_status open_part(const char *path, const struct split_keys *expected, struct tensor_set *set,
                             struct gguf **out, idem_error *err) {
    if (!path_exists(path))
        return FAIL(err, IDEM_ERR_IO,
                    "%s: no such file; the model is split, and all %" PRId64 " parts must be in one folder",
                    path, expected->n_parts);
    struct split_keys split;
    TRY(gguf_open_part(path, set, out, err));
    TRY(read_split(*out, &split, err));
    if (split.index == expected->index && split.n_parts == expected->n_parts &&
        split.n_tensors == expected->n_tensors)
        return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: its split.* keys say that it is not part %" PRId64 " of this model; download it again",
                path, expected->index + 1);
}

/* *keys holds the part at `given_path`, and is replaced by the first part. */
static idem_status open_other_parts(const char *given_path, struct split_keys given, struct tensor_set *set,
                                    struct gguf **keys, idem_error *err) {
    TRY(check_name(given_path, &given, err));
    char *path = strdup(given_path);
    if (!path) return FAIL_NO_MEMORY(err, given_path);
    idem_status status = IDEM_OK;
    for (int64_t i = 0; i < given.n_parts && status == IDEM_OK; i++) {
        if (i == given.index) continue;
        write_suffix(path + strlen(path) - SUFFIX_BYTES, i, given.n_parts);
        struct gguf *part = NULL;
        status = open_part(path, &(struct split_keys){i, given.n_parts, given.n_tensors}, set, &part, err);
        gguf_close(i ? part : *keys);
        if (!i) *keys = part;
    }
    free(path);
    if (status == IDEM_OK && set->n_tensors != (uint64_t)given.n_tensors)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: the parts hold %zu tensors, not the %" PRId64
                    " that they state; download them again",
                    given_path, set->n_tensors, given.n_tensors);
    return status;
}

static idem_status open_all(const char *path, struct tensor_set *set, struct gguf **out, idem_error *err) {
    struct split_keys split;
    TRY(gguf_open_part(path, set, out, err));
    TRY(read_split(*out, &split, err));
    if (split.n_parts > 1) TRY(open_other_parts(path, split, set, out, err));
    return tensor_set_finish(set, err);
}

idem_status gguf_open(const char *path, struct tensor_set *set, struct gguf **out, idem_error *err) {
    idem_status status = open_all(path, set, out, err);
    if (status != IDEM_OK) {
        gguf_close(*out);
        *out = NULL;
    }
    return status;
}
