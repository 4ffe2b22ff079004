#include "formats/safetensors.h"

#include "base/json/reader.h"
#include "formats/diagnose.h"
#include "formats/json_file.h"
#include "formats/text_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SINGLE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"
#define MAX_EXACT ((int64_t)1 << 53)

enum { LENGTH_BYTES = 8, MAX_SHARDS = 1000 };

static bool read_dims(const json_t *shape, struct stored_tensor *tensor) {
    if (!json_is_array(shape) || json_array_size(shape) > STORED_MAX_DIMS) return false;
    tensor->n_dims = (int)json_array_size(shape);
    for (int i = 0; i < tensor->n_dims; i++) {
        int64_t dim;
        if (!json_whole_number(json_array_get(shape, (size_t)i), 0, MAX_EXACT, &dim)) return false;
        tensor->dims[i] = (uint64_t)dim;
    }
    return true;
}

/* The float types have the same names here as in GGUF. */
static bool find_float_type(const char *name, enum tensor_type *type) {
    static const enum tensor_type FLOATS[] = {TYPE_F32, TYPE_F16, TYPE_BF16};
    for (size_t i = 0; i < COUNT_OF(FLOATS); i++) {
        *type = FLOATS[i];
        if (!strcmp(name, type_info(*type)->name)) return true;
    }
    return false;
}

static idem_status add_tensor(const struct stored_file *file, uint64_t data_start, const char *name,
                              const json_t *entry, struct tensor_set *set, idem_error *err) {
    struct stored_tensor *tensor;
    TRY(tensor_set_add(set, file, name, strlen(name), &tensor, err));
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t begin, end;
    if (!dtype || !read_dims(json_object_get(entry, "shape"), tensor) || json_array_size(offsets) != 2 ||
        !json_whole_number(json_array_get(offsets, 0), 0, MAX_EXACT, &begin) ||
        !json_whole_number(json_array_get(offsets, 1), begin, MAX_EXACT, &end))
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: tensor '%s' lacks a sound dtype, shape or data_offsets; the file is damaged",
                    file->path, tensor->name);
    uint64_t n_stored = (uint64_t)(end - begin), n_bytes;
    TRY(stored_tensor_place(tensor, file, data_start, (uint64_t)begin, n_stored, err));
    if (!find_float_type(dtype, &tensor->type)) {
        tensor->raw = tensor->data;
        tensor->n_raw_bytes = n_stored;
        tensor->data = NULL;
        snprintf(tensor->type_name, sizeof tensor->type_name, "%.31s", excerpt_text(dtype).text);
        return IDEM_OK;
    }
    TRY(stored_tensor_bytes(tensor, &n_bytes, err));
    if (n_bytes == n_stored) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: tensor '%s' has %" PRIu64 " bytes, but its shape needs %" PRIu64 "; the file is damaged",
                file->path, tensor->name, n_stored, n_bytes);
}

static idem_status parse_header(const struct stored_file *file, json_t **header, uint64_t *data_start,
                                idem_error *err) {
    uint64_t n_bytes = 0;
    if (file->map.size >= LENGTH_BYTES) memcpy(&n_bytes, file->map.data, LENGTH_BYTES);
    bool opens_well = file->map.size > LENGTH_BYTES && file->map.data[LENGTH_BYTES] == '{';
    if (!opens_well && n_bytes > MAX_METADATA_BYTES)
        return diagnose_kind(file->path, &file->map, "a safetensors file", err);
    if (n_bytes > MAX_METADATA_BYTES)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: the header is over the limit of %d bytes; if it is damaged, download it again",
                    file->path, MAX_METADATA_BYTES);
    *data_start = LENGTH_BYTES + n_bytes;
    if (*data_start > file->map.size)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: the file is cut short: its header runs past its end (%zu bytes); download it again",
                    file->path, file->map.size);
    /* The parser reads its text more than once, so it gets a copy that cannot change. */
    char *text = malloc(n_bytes + 1);
    if (!text) return FAIL_NO_MEMORY(err, file->path);
    memcpy(text, file->map.data + LENGTH_BYTES, n_bytes);
    struct json_problem problem;
    *header = json_read(text, n_bytes, JSON_REJECT_DUPLICATES, JSON_NAN_AS_NULL, &problem);
    free(text);
    if (json_is_object(*header)) return IDEM_OK;
    if (problem.error.status == IDEM_ERR_MEMORY) return FAIL_NO_MEMORY(err, file->path);
    return FAIL(err, IDEM_ERR_FORMAT, "%s: the header is damaged (%s); download it again", file->path,
                *header ? "it is not a JSON object" : excerpt_text(problem.error.message).text);
}

static idem_status add_file(const char *path, struct tensor_set *set, idem_error *err) {
    struct stored_file file;
    TRY(tensor_set_map(set, path, &file, err));
    json_t *header = NULL, *entry;
    uint64_t data_start = 0;
    idem_status status = parse_header(&file, &header, &data_start, err);
    const char *name;
    json_object_foreach(header, name, entry) {
        if (status == IDEM_OK && strcmp(name, "__metadata__") != 0)
            status = add_tensor(&file, data_start, name, entry, set, err);
    }
    json_decref(header);
    return status;
}

static bool is_plain_name(const json_t *value) {
    const char *name = json_string_value(value);
    if (!name || !*name || !strcmp(name, "..")) return false;
    for (size_t i = 0; i < json_string_length(value); i++)
        if (name[i] == '/' || (uint8_t)name[i] < ' ') return false;
    return true;
}

static idem_status list_shards(const char *index_path, json_t *index, json_t *shards, idem_error *err) {
    json_t *weight_map = json_object_get(index, "weight_map"), *name;
    if (!json_object_size(weight_map))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: it has no weight_map; download it again", index_path);
    const char *tensor;
    json_object_foreach(weight_map, tensor, name) {
        if (!is_plain_name(name))
            return FAIL(err, IDEM_ERR_FORMAT,
                        "%s: the shard '%s' of tensor '%s' is not a file name in the model's folder",
                        index_path, excerpt(json_string_value(name), json_string_length(name)).text,
                        excerpt_text(tensor).text);
        if (json_object_set_new(shards, json_string_value(name), json_null()))
            return FAIL_NO_MEMORY(err, index_path);
        if (json_object_size(shards) > MAX_SHARDS)
            return FAIL(err, IDEM_ERR_FORMAT, "%s: it is over the limit of %d shards", index_path,
                        MAX_SHARDS);
    }
    return IDEM_OK;
}

idem_status safetensors_read_index(const char *index_path, json_t **shards, idem_error *err) {
    json_t *index;
    *shards = NULL;
    TRY(json_file_read(index_path, &index, err));
    *shards = json_object();
    idem_status status = list_shards(index_path, index, *shards, err);
    json_decref(index);
    return status;
}

static idem_status add_shard(const char *directory, const char *name, struct tensor_set *set,
                             idem_error *err) {
    char *path = path_join(directory, name);
    if (!path) return FAIL_NO_MEMORY(err, "a shard's path");
    idem_status status =
        path_exists(path)
            ? add_file(path, set, err)
            : FAIL(err, IDEM_ERR_IO, "%s: no such file, though " INDEX_NAME " lists this shard; download it",
                   path);
    free(path);
    return status;
}

static idem_status add_shards(const char *directory, const char *index_path, struct tensor_set *set,
                              idem_error *err) {
    if (!path_exists(index_path))
        return FAIL(err, IDEM_ERR_IO,
                    "%s: no weights: it has neither " SINGLE_NAME " nor " INDEX_NAME
                    ", which shards need (PyTorch .bin files are not read)",
                    directory);
    json_t *shards;
    idem_status status = safetensors_read_index(index_path, &shards, err);
    for (void *at = json_object_iter(shards); at && status == IDEM_OK; at = json_object_iter_next(shards, at))
        status = add_shard(directory, json_object_iter_key(at), set, err);
    json_decref(shards);
    return status;
}

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

const char *safetensors_unwrap(const char *name) {
    while (starts_with(name, "model.") || starts_with(name, "language_model.")) name = strchr(name, '.') + 1;
    return name;
}

static idem_status refuse_side_checkpoints(const char *directory, const struct tensor_set *set,
                                           idem_error *err) {
    size_t n_draft = 0, n_vision = 0;
    for (size_t i = 0; i < set->n_tensors; i++) {
        const char *name = safetensors_unwrap(set->tensors[i].name);
        n_draft += starts_with(name, "mtp.");
        n_vision += starts_with(name, "visual.");
    }
    if (!set->n_tensors || n_draft + n_vision < set->n_tensors) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: only %s, not a model; give the main model's directory", directory,
                n_draft ? "a draft layer (mtp)" : "a vision tower");
}

idem_status safetensors_open(const char *directory, struct tensor_set *set, idem_error *err) {
    char *single = path_join(directory, SINGLE_NAME), *index = path_join(directory, INDEX_NAME);
    idem_status status = !single || !index     ? FAIL_NO_MEMORY(err, "a path")
                         : path_exists(single) ? add_file(single, set, err)
                                               : add_shards(directory, index, set, err);
    free(single);
    free(index);
    TRY(status);
    TRY(tensor_set_finish(set, err));
    return refuse_side_checkpoints(directory, set, err);
}

idem_status safetensors_open_file(const char *path, struct tensor_set *set, idem_error *err) {
    TRY(add_file(path, set, err));
    return tensor_set_finish(set, err);
}
