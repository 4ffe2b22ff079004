/* The named tensors of one model, over any number of mapped files of either format. */
#ifndef IDEM_FORMATS_TENSOR_SET_H
#define IDEM_FORMATS_TENSOR_SET_H

#include <string.h>

#include "base/file_map.h"
#include "formats/quant/fp8.h"
#include "formats/quant/types.h"

enum { STORED_MAX_DIMS = 8 };

struct stored_tensor {
    char *name;
    const char *path; /* of its file */
    /* NULL if idem cannot run its type, which is no fault until the model needs this tensor. */
    const uint8_t *data;
    enum tensor_type type; /* only with data */
    char type_name[32];    /* only without: "F8_E4M3", "TQ1_0 (id 34)" */
    /* Only without data: its bytes, whose number has not been checked. In GGUF only F8_E4M3 has them. */
    const uint8_t *raw;
    uint64_t n_raw_bytes;
    int n_dims;
    uint64_t dims[STORED_MAX_DIMS]; /* outermost first */
    bool taken;                     /* the model has asked for it */
};

static inline bool stored_is_fp8(const struct stored_tensor *tensor) {
    return tensor->raw && !strcmp(tensor->type_name, FP8_NAME);
}

struct stored_file {
    char *path;
    struct file_map map;
};

/* A zeroed one is empty. Paths and mapped bytes keep their addresses until it is freed. */
struct tensor_set {
    struct stored_file *files;
    struct stored_tensor *tensors;
    size_t n_files, n_tensors, tensor_capacity;
};

/* Maps a file for as long as the set lives. *file is a view of it. */
idem_status tensor_set_map(struct tensor_set *set, const char *path, struct stored_file *file,
                           idem_error *err);
/* Appends a zeroed tensor with a copy of this name. *out is valid until the next call. */
idem_status tensor_set_add(struct tensor_set *set, const struct stored_file *file, const char *name,
                           size_t name_bytes, struct stored_tensor **out, idem_error *err);
/* The bytes that the tensor's dimensions and type call for. Fails if no file could hold them. */
idem_status stored_tensor_bytes(const struct stored_tensor *tensor, uint64_t *n_bytes, idem_error *err);
/* The product of its dimensions, which fails likewise. */
idem_status stored_tensor_values(const struct stored_tensor *tensor, uint64_t *n_values, idem_error *err);
/* Points the tensor at n_bytes that start `offset` after `base` in its file, if the file has them. */
idem_status stored_tensor_place(struct stored_tensor *tensor, const struct stored_file *file, uint64_t base,
                                uint64_t offset, uint64_t n_bytes, idem_error *err);
/* Ends the adding: sorts by name, and refuses a name that occurs twice or tensors that share bytes. */
idem_status tensor_set_finish(struct tensor_set *set, idem_error *err);
struct stored_tensor *tensor_set_find(const struct tensor_set *set, const char *name); /* NULL if absent */
/* Frees the tensors' names and places, and keeps the files mapped. */
void tensor_set_forget_tensors(struct tensor_set *set);
/* As file_map_check, for every file. */
idem_status tensor_set_check_files(const struct tensor_set *set, idem_error *err);
/* The file in whose mapping the address lies; NULL if there is none. */
const struct stored_file *tensor_set_file_at(const struct tensor_set *set, const void *address);
void tensor_set_free(struct tensor_set *set);

#endif
