#include "formats/gguf.h"

#include "formats/diagnose.h"
#include "formats/text_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum value_type {
    VALUE_U8,
    VALUE_I8,
    VALUE_U16,
    VALUE_I16,
    VALUE_U32,
    VALUE_I32,
    VALUE_F32,
    VALUE_BOOL,
    VALUE_STRING,
    VALUE_ARRAY,
    VALUE_U64,
    VALUE_I64,
    VALUE_F64,
    N_VALUE_TYPES
};

/* For a string, the bytes of its length. */
static const uint8_t VALUE_BYTES[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

enum { GGUF_MAX_DIMS = 4, DEFAULT_ALIGNMENT = 32, MAX_KEYS = 1 << 16, MAX_TENSORS = 1 << 20 };
enum { GGML_TYPE_F8_E4M3 = 43 }; /* a byte a value, with no blocks */

/* ggml's names for its type ids, for refusing by name those that idem does not run. */
static const char *const GGML_TYPE_NAMES[GGUF_TYPE_LIMIT] = {
    "F32",   "F16",    "Q4_0",  "Q4_1", NULL,   NULL,      "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",   "Q2_K",
    "Q3_K",  "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
    "IQ2_S", "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  NULL,     NULL,
    NULL,    "TQ1_0",  "TQ2_0", NULL,   NULL,   NULL,      "MXFP4",  "NVFP4",   "Q1_0",  "Q2_0"};

struct gguf_key {
    struct gguf_string name;
    enum value_type type; /* of its elements */
    bool is_array;
    size_t count;
    const uint8_t *values; /* checked to lie in key_bytes */
    bool is_read;
};

struct gguf {
    const char *path;
    uint8_t *key_bytes;    /* a copy of the file's start, which cannot change after it has been checked */
    struct gguf_key *keys; /* sorted by name */
    size_t n_keys;
};

/* ---- Parsing ---- */

struct header_cursor {
    const struct stored_file *file;
    const uint8_t *bytes; /* the file, or a copy of its start */
    size_t n_bytes, offset;
    idem_error *err;
};

static uint64_t load_unsigned(const uint8_t *bytes, size_t n_bytes) {
    uint64_t value = 0;
    for (size_t i = 0; i < n_bytes; i++) value |= (uint64_t)bytes[i] << 8 * i;
    return value;
}

static idem_status damaged(const struct header_cursor *cursor, const char *what, uint64_t value) {
    return FAIL(cursor->err, IDEM_ERR_FORMAT,
                "%s: the header is damaged near byte %zu (%s is %" PRIu64 "); download it again",
                cursor->file->path, cursor->offset, what, value);
}

static idem_status check_limit(const struct header_cursor *cursor, uint64_t count, int limit,
                               const char *what) {
    if (count <= (uint64_t)limit) return IDEM_OK;
    return FAIL(cursor->err, IDEM_ERR_FORMAT,
                "%s: the header is over the limit of %d %s; if it is damaged, download it again",
                cursor->file->path, limit, what);
}

static idem_status skip(struct header_cursor *cursor, uint64_t count, size_t item_bytes) {
    if (count > (cursor->n_bytes - cursor->offset) / item_bytes)
        return FAIL(cursor->err, IDEM_ERR_FORMAT,
                    "%s: the file is cut short: its header runs past its end (%zu bytes); download it again",
                    cursor->file->path, cursor->file->map.size);
    cursor->offset += count * item_bytes;
    return check_limit(cursor, cursor->offset, MAX_METADATA_BYTES, "bytes");
}

static idem_status read_unsigned(struct header_cursor *cursor, size_t n_bytes, uint64_t *value) {
    const uint8_t *bytes = cursor->bytes + cursor->offset;
    TRY(skip(cursor, 1, n_bytes));
    *value = load_unsigned(bytes, n_bytes);
    return IDEM_OK;
}

static idem_status read_string(struct header_cursor *cursor, struct gguf_string *string) {
    uint64_t size;
    TRY(read_unsigned(cursor, 8, &size));
    *string = (struct gguf_string){(const char *)cursor->bytes + cursor->offset, size};
    return skip(cursor, size, 1);
}

static idem_status read_key(struct header_cursor *cursor, struct gguf_key *key) {
    uint64_t type, count = 1;
    TRY(read_string(cursor, &key->name));
    TRY(read_unsigned(cursor, 4, &type));
    key->is_array = type == VALUE_ARRAY;
    if (key->is_array) {
        TRY(read_unsigned(cursor, 4, &type));
        TRY(read_unsigned(cursor, 8, &count));
    }
    if (type >= N_VALUE_TYPES || type == VALUE_ARRAY) return damaged(cursor, "a value's type", type);
    key->type = (enum value_type)type;
    key->count = count;
    key->values = cursor->bytes + cursor->offset;
    if (type != VALUE_STRING) return skip(cursor, count, VALUE_BYTES[type]);
    struct gguf_string string;
    for (uint64_t i = 0; i < count; i++) TRY(read_string(cursor, &string));
    return IDEM_OK;
}

static int compare_keys(const void *a, const void *b) {
    struct gguf_string left = ((const struct gguf_key *)a)->name, right = ((const struct gguf_key *)b)->name;
    if (left.size != right.size) return left.size < right.size ? -1 : 1;
    return memcmp(left.data, right.data, left.size);
}

/* Reads the keys once to find their end, and again from a copy. */
static idem_status read_keys(struct header_cursor *cursor, uint64_t n_keys, struct gguf *gguf) {
    TRY(check_limit(cursor, n_keys, MAX_KEYS, "keys"));
    gguf->keys = calloc(n_keys + 1, sizeof *gguf->keys);
    if (!gguf->keys) return FAIL_NO_MEMORY(cursor->err, gguf->path);
    gguf->n_keys = n_keys;
    struct header_cursor in_copy = *cursor;
    for (size_t i = 0; i < n_keys; i++) TRY(read_key(cursor, &gguf->keys[i]));
    gguf->key_bytes = malloc(cursor->offset);
    if (!gguf->key_bytes) return FAIL_NO_MEMORY(cursor->err, gguf->path);
    in_copy.bytes = memcpy(gguf->key_bytes, cursor->bytes, cursor->offset);
    in_copy.n_bytes = cursor->offset;
    for (size_t i = 0; i < n_keys; i++) TRY(read_key(&in_copy, &gguf->keys[i]));
    qsort(gguf->keys, n_keys, sizeof *gguf->keys, compare_keys);
    for (size_t i = 1; i < n_keys; i++)
        if (!compare_keys(&gguf->keys[i - 1], &gguf->keys[i]))
            return FAIL(cursor->err, IDEM_ERR_FORMAT, "%s: key '%s' occurs twice; the file is damaged",
                        gguf->path, excerpt(gguf->keys[i].name.data, gguf->keys[i].name.size).text);
    return IDEM_OK;
}

struct tensor_entry {
    struct gguf_string name;
    uint64_t n_dims, dims[GGUF_MAX_DIMS]; /* innermost first */
    uint64_t type, offset;
};

static idem_status read_entry(struct header_cursor *cursor, struct tensor_entry *entry) {
    TRY(read_string(cursor, &entry->name));
    TRY(read_unsigned(cursor, 4, &entry->n_dims));
    if (entry->n_dims > GGUF_MAX_DIMS) return damaged(cursor, "a tensor's dimension count", entry->n_dims);
    for (uint64_t i = 0; i < entry->n_dims; i++) TRY(read_unsigned(cursor, 8, &entry->dims[i]));
    TRY(read_unsigned(cursor, 4, &entry->type));
    return read_unsigned(cursor, 8, &entry->offset);
}

static idem_status add_tensor(const struct stored_file *file, const struct tensor_entry *entry,
                              uint64_t data_start, struct tensor_set *set, idem_error *err) {
    struct stored_tensor *tensor;
    TRY(tensor_set_add(set, file, entry->name.data, entry->name.size, &tensor, err));
    tensor->n_dims = (int)entry->n_dims;
    for (int i = 0; i < tensor->n_dims; i++) tensor->dims[i] = entry->dims[tensor->n_dims - 1 - i];
    uint32_t id = (uint32_t)entry->type;
    if (id == GGML_TYPE_F8_E4M3) {
        TRY(stored_tensor_values(tensor, &tensor->n_raw_bytes, err));
        TRY(stored_tensor_place(tensor, file, data_start, entry->offset, tensor->n_raw_bytes, err));
        tensor->raw = tensor->data;
        tensor->data = NULL;
        memcpy(tensor->type_name, FP8_NAME, sizeof FP8_NAME);
        return IDEM_OK;
    }
    if (id >= GGUF_TYPE_LIMIT || !type_info(id)) {
        const char *name = id < GGUF_TYPE_LIMIT && GGML_TYPE_NAMES[id] ? GGML_TYPE_NAMES[id] : "unknown";
        snprintf(tensor->type_name, sizeof tensor->type_name, "%s (id %" PRIu32 ")", name, id);
        return IDEM_OK;
    }
    tensor->type = (enum tensor_type)id;
    uint64_t n_bytes;
    TRY(stored_tensor_bytes(tensor, &n_bytes, err));
    return stored_tensor_place(tensor, file, data_start, entry->offset, n_bytes, err);
}

static idem_status read_tensors(struct header_cursor *cursor, uint64_t n_tensors, const struct gguf *gguf,
                                struct tensor_set *set) {
    int64_t alignment = DEFAULT_ALIGNMENT;
    TRY(gguf_get_int(gguf, "general.alignment", &alignment, cursor->err));
    if (alignment < 1 || alignment > UINT32_MAX || (alignment & (alignment - 1)))
        return damaged(cursor, "general.alignment", (uint64_t)alignment);
    TRY(check_limit(cursor, n_tensors, MAX_TENSORS, "tensors"));

    /* Offsets count from after the last entry, so the entries are read twice. */
    struct header_cursor ahead = *cursor;
    struct tensor_entry entry;
    for (uint64_t i = 0; i < n_tensors; i++) TRY(read_entry(&ahead, &entry));
    uint64_t data_start = ROUND_UP(ahead.offset, (uint64_t)alignment);
    for (uint64_t i = 0; i < n_tensors; i++) {
        TRY(read_entry(cursor, &entry));
        if (entry.offset % (uint64_t)alignment) return damaged(cursor, "an unaligned offset", entry.offset);
        TRY(add_tensor(cursor->file, &entry, data_start, set, cursor->err));
    }
    return IDEM_OK;
}

static idem_status read_header(struct header_cursor *cursor, struct gguf *gguf, struct tensor_set *set) {
    const struct file_map *map = &cursor->file->map;
    if (memcmp(map->data, "GGUF", MIN(map->size, 4)) != 0)
        return diagnose_kind(gguf->path, map, "a GGUF file", cursor->err);
    uint64_t version, n_tensors, n_keys;
    TRY(skip(cursor, 4, 1));
    TRY(read_unsigned(cursor, 4, &version));
    if (version == 3 << 24)
        return FAIL(cursor->err, IDEM_ERR_UNSUPPORTED, "%s: a big-endian GGUF file; use a little-endian one",
                    gguf->path);
    if (version != 2 && version != 3)
        return FAIL(cursor->err, IDEM_ERR_UNSUPPORTED, "%s: GGUF version %" PRIu64 "; idem reads 2 and 3",
                    gguf->path, version);
    TRY(read_unsigned(cursor, 8, &n_tensors));
    TRY(read_unsigned(cursor, 8, &n_keys));
    TRY(read_keys(cursor, n_keys, gguf));
    return read_tensors(cursor, n_tensors, gguf, set);
}

idem_status gguf_open_part(const char *path, struct tensor_set *set, struct gguf **out, idem_error *err) {
    *out = NULL;
    struct stored_file file;
    TRY(tensor_set_map(set, path, &file, err));
    struct gguf *gguf = calloc(1, sizeof *gguf);
    if (!gguf) return FAIL_NO_MEMORY(err, path);
    gguf->path = file.path;
    idem_status status =
        read_header(&(struct header_cursor){&file, file.map.data, file.map.size, 0, err}, gguf, set);
    if (status == IDEM_OK)
        *out = gguf;
    else
        gguf_close(gguf);
    return status;
}

void gguf_close(struct gguf *gguf) {
    if (!gguf) return;
    free(gguf->keys);
    free(gguf->key_bytes);
    free(gguf);
}

/* ---- Looking keys up ---- */

static const struct gguf_key *find(const struct gguf *gguf, const char *name) {
    struct gguf_key wanted = {.name = {name, strlen(name)}};
    struct gguf_key *found = bsearch(&wanted, gguf->keys, gguf->n_keys, sizeof wanted, compare_keys);
    if (found) found->is_read = true;
    return found;
}

static idem_status wrong_kind(const struct gguf *gguf, const char *key, const char *kind, idem_error *err) {
    return FAIL(err, IDEM_ERR_FORMAT, "%s: key '%s' is not %s", gguf->path, key, kind);
}

/* False unless the element is an integer that fits. */
static bool load_int(const struct gguf_key *key, size_t index, int64_t *value) {
    if (key->type == VALUE_F32 || key->type == VALUE_F64 || key->type == VALUE_STRING) return false;
    uint64_t bits = load_unsigned(key->values + index * VALUE_BYTES[key->type], VALUE_BYTES[key->type]);
    switch (key->type) {
    case VALUE_I8: *value = (int64_t)(bits ^ 0x80) - 0x80; break;
    case VALUE_I16: *value = (int16_t)bits; break;
    case VALUE_I32: *value = (int32_t)bits; break;
    default: *value = (int64_t)bits;
    }
    return key->type != VALUE_U64 || bits <= INT64_MAX;
}

static struct gguf_string load_string(const uint8_t *bytes) {
    return (struct gguf_string){(const char *)bytes + 8, load_unsigned(bytes, 8)};
}

const char *gguf_path(const struct gguf *gguf) { return gguf->path; }

bool gguf_next_unread(const struct gguf *gguf, size_t *place, struct gguf_string *name) {
    while (*place < gguf->n_keys) {
        const struct gguf_key *key = &gguf->keys[(*place)++];
        *name = key->name;
        if (!key->is_read) return true;
    }
    return false;
}

bool gguf_has(const struct gguf *gguf, const char *key) { return find(gguf, key) != NULL; }

idem_status gguf_require(const struct gguf *gguf, const char *key, idem_error *err) {
    if (find(gguf, key)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: key '%s' is missing", gguf->path, key);
}

idem_status gguf_get_int(const struct gguf *gguf, const char *key, int64_t *value, idem_error *err) {
    const struct gguf_key *found = find(gguf, key);
    if (found && (found->is_array || !load_int(found, 0, value)))
        return wrong_kind(gguf, key, "an integer below 2^63", err);
    return IDEM_OK;
}

idem_status gguf_get_float(const struct gguf *gguf, const char *key, double *value, idem_error *err) {
    const struct gguf_key *found = find(gguf, key);
    if (!found) return IDEM_OK;
    if (found->is_array) return wrong_kind(gguf, key, "a number", err);
    int64_t integer;
    if (found->type == VALUE_F64) {
        memcpy(value, found->values, sizeof *value);
    } else if (found->type == VALUE_F32) {
        float single;
        memcpy(&single, found->values, sizeof single);
        *value = single;
    } else if (load_int(found, 0, &integer)) {
        *value = (double)integer;
    } else {
        return wrong_kind(gguf, key, "a number", err);
    }
    return IDEM_OK;
}

idem_status gguf_get_string(const struct gguf *gguf, const char *key, struct gguf_string *value,
                            idem_error *err) {
    const struct gguf_key *found = find(gguf, key);
    if (!found) return IDEM_OK;
    if (found->is_array || found->type != VALUE_STRING) return wrong_kind(gguf, key, "a string", err);
    *value = load_string(found->values);
    return IDEM_OK;
}

idem_status gguf_get_ints(const struct gguf *gguf, const char *key, int64_t **values, size_t *n_values,
                          idem_error *err) {
    *values = NULL;
    *n_values = 0;
    const struct gguf_key *found = find(gguf, key);
    if (!found || !found->count) return IDEM_OK;
    int64_t *list = calloc(found->count, sizeof *list);
    if (!list) return FAIL_NO_MEMORY(err, key);
    for (size_t i = 0; i < found->count; i++) {
        if (load_int(found, i, &list[i])) continue;
        free(list);
        return wrong_kind(gguf, key, "a list of integers below 2^63", err);
    }
    *values = list;
    *n_values = found->count;
    return IDEM_OK;
}

idem_status gguf_get_strings(const struct gguf *gguf, const char *key, struct gguf_string **values,
                             size_t *n_values, idem_error *err) {
    *values = NULL;
    *n_values = 0;
    const struct gguf_key *found = find(gguf, key);
    if (!found || !found->count) return IDEM_OK;
    if (found->type != VALUE_STRING) return wrong_kind(gguf, key, "a list of strings", err);
    struct gguf_string *list = calloc(found->count, sizeof *list);
    if (!list) return FAIL_NO_MEMORY(err, key);
    const uint8_t *next = found->values;
    for (size_t i = 0; i < found->count; i++) {
        list[i] = load_string(next);
        next += 8 + list[i].size;
    }
    *values = list;
    *n_values = found->count;
    return IDEM_OK;
}

bool gguf_string_is(struct gguf_string string, const char *text) {
    return string.size == strlen(text) && (!string.size || !memcmp(string.data, text, string.size));
}
