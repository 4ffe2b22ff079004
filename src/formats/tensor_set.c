#include "formats/tensor_set.h"

#include "formats/diagnose.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_TENSOR_VALUES ((uint64_t)1 << 52) /* so that byte counts cannot overflow */

idem_status tensor_set_map(struct tensor_set *set, const char *path, struct stored_file *file,
                           idem_error *err) {
    struct stored_file *files = realloc(set->files, (set->n_files + 1) * sizeof *files);
    if (!files) return FAIL_NO_MEMORY(err, path);
    set->files = files;
    struct stored_file *added = &files[set->n_files++];
    *added = (struct stored_file){.path = strdup(path)};
    if (!added->path) return FAIL_NO_MEMORY(err, path);
    TRY(file_map_open(path, &added->map, err));
    *file = *added;
    return diagnose_empty(path, file->map.size, err);
}

idem_status tensor_set_add(struct tensor_set *set, const struct stored_file *file, const char *name,
                           size_t name_bytes, struct stored_tensor **out, idem_error *err) {
    struct excerpt shown = excerpt(name, name_bytes);
    if (set->n_tensors == set->tensor_capacity) {
        size_t capacity = MAX(2 * set->tensor_capacity, 256);
        struct stored_tensor *tensors = realloc(set->tensors, capacity * sizeof *tensors);
        if (!tensors) return FAIL_NO_MEMORY(err, "the list of tensors");
        set->tensors = tensors;
        set->tensor_capacity = capacity;
    }
    /* The names that idem looks for are short and printable, and so equal their excerpts. */
    char *copy = strdup(shown.text);
    if (!copy) return FAIL_NO_MEMORY(err, "the list of tensors");
    *out = &set->tensors[set->n_tensors++];
    **out = (struct stored_tensor){.name = copy, .path = file->path};
    return IDEM_OK;
}

idem_status stored_tensor_values(const struct stored_tensor *tensor, uint64_t *n_values, idem_error *err) {
    bool overflows = false;
    *n_values = 1;
    for (int i = 0; i < tensor->n_dims; i++)
        overflows |= __builtin_mul_overflow(*n_values, tensor->dims[i], n_values);
    if (!overflows && *n_values <= MAX_TENSOR_VALUES) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' has an impossible size; the file is damaged",
                tensor->path, tensor->name);
}

idem_status stored_tensor_bytes(const struct stored_tensor *tensor, uint64_t *n_bytes, idem_error *err) {
    const struct type_info *info = type_info(tensor->type);
    uint64_t n_values, n_cols = tensor->n_dims ? tensor->dims[tensor->n_dims - 1] : 1;
    TRY(stored_tensor_values(tensor, &n_values, err));
    if (n_cols % (uint64_t)info->block_values)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: tensor '%s' has rows of %" PRIu64 " values, but %s needs a multiple of %d; the file "
                    "is damaged",
                    tensor->path, tensor->name, n_cols, info->name, info->block_values);
    *n_bytes = type_bytes(tensor->type, n_values);
    return IDEM_OK;
}

idem_status stored_tensor_place(struct stored_tensor *tensor, const struct stored_file *file, uint64_t base,
                                uint64_t offset, uint64_t n_bytes, idem_error *err) {
    size_t size = file->map.size;
    if (base > size || offset > size - base || n_bytes > size - base - offset)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: the file is cut short: tensor '%s' runs past its end (%zu bytes); download it again",
                    file->path, tensor->name, size);
    tensor->data = file->map.data + base + offset;
    return IDEM_OK;
}

static int compare_addresses(const void *a, const void *b) {
    uintptr_t left = (uintptr_t)((const struct stored_tensor *)a)->data;
    uintptr_t right = (uintptr_t)((const struct stored_tensor *)b)->data;
    return (left > right) - (left < right);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const struct stored_tensor *)a)->name, ((const struct stored_tensor *)b)->name);
}

static idem_status refuse_overlaps(struct tensor_set *set, idem_error *err) {
    qsort(set->tensors, set->n_tensors, sizeof *set->tensors, compare_addresses);
    const char *previous = "";
    uintptr_t end = 0;
    for (size_t i = 0; i < set->n_tensors; i++) {
        const struct stored_tensor *tensor = &set->tensors[i];
        uint64_t n_bytes = 0;
        if (tensor->data) TRY(stored_tensor_bytes(tensor, &n_bytes, err));
        if (!n_bytes) continue;
        if ((uintptr_t)tensor->data < end)
            return FAIL(err, IDEM_ERR_FORMAT, "%s: tensors '%s' and '%s' overlap; the file is damaged",
                        tensor->path, previous, tensor->name);
        end = (uintptr_t)tensor->data + n_bytes;
        previous = tensor->name;
    }
    return IDEM_OK;
}

idem_status tensor_set_finish(struct tensor_set *set, idem_error *err) {
    if (!set->n_tensors) return IDEM_OK;
    TRY(refuse_overlaps(set, err));
    qsort(set->tensors, set->n_tensors, sizeof *set->tensors, compare_names);
    for (size_t i = 1; i < set->n_tensors; i++)
        if (!compare_names(&set->tensors[i - 1], &set->tensors[i]))
            return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' occurs twice in the model's files",
                        set->tensors[i].path, set->tensors[i].name);
    return IDEM_OK;
}

struct stored_tensor *tensor_set_find(const struct tensor_set *set, const char *name) {
    if (!set->n_tensors) return NULL;
    struct stored_tensor key = {.name = (char *)name};
    return bsearch(&key, set->tensors, set->n_tensors, sizeof key, compare_names);
}

void tensor_set_forget_tensors(struct tensor_set *set) {
    for (size_t i = 0; i < set->n_tensors; i++) free(set->tensors[i].name);
    free(set->tensors);
    *set = (struct tensor_set){.files = set->files, .n_files = set->n_files};
}

idem_status tensor_set_check_files(const struct tensor_set *set, idem_error *err) {
    for (size_t i = 0; i < set->n_files; i++) TRY(file_map_check(&set->files[i].map, err));
    return IDEM_OK;
}

const struct stored_file *tensor_set_file_at(const struct tensor_set *set, const void *address) {
    for (size_t i = 0; i < set->n_files; i++) {
        const struct stored_file *file = &set->files[i];
        if (file->map.data && (uintptr_t)address - (uintptr_t)file->map.data < file->map.size) return file;
    }
    return NULL;
}

void tensor_set_free(struct tensor_set *set) {
    tensor_set_forget_tensors(set);
    for (size_t i = 0; i < set->n_files; i++) {
        file_map_close(&set->files[i].map);
        free(set->files[i].path);
    }
    free(set->files);
    *set = (struct tensor_set){0};
}
