/* Loading the vision tower, once the model has its tokenizer. tower_weights.c lists its weights,
 * tower_tensors.c finds them in files, and tower_config.c reads what each format says of it. */
#ifndef IDEM_MODEL_LOAD_TOWER_H
#define IDEM_MODEL_LOAD_TOWER_H

#include "model/load/load.h"

enum { MAX_IMAGE_TOKENS = 65536, QWEN_PAD_ID = 248056 };
#define QWEN_IMAGE_LIMITS                                                                                    \
    { 64 * TOKEN_PIXELS, 16384 * TOKEN_PIXELS }

enum tower_part {
    PART_MIXER_NORM,
    PART_QKV,
    PART_MIXER_OUT,
    PART_FFN_NORM,
    PART_FFN_IN,
    PART_FFN_OUT,
    PART_PATCHES, /* from here on, outside the layers */
    PART_PLACES,
    PART_MERGER_NORM,
    PART_MERGER_IN,
    PART_MERGER_OUT,
    N_TOWER_PARTS
};

struct tower_weight {
    enum tower_part part;
    int layer;
    bool is_bias;
    int n_rows, n_cols;
};

struct tower_source {
    idem_status (*matrix)(void *context, struct tower_weight weight, struct tensor *out, idem_error *err);
    idem_status (*vector)(void *context, struct tower_weight weight, float *values, idem_error *err);
    void *context;
};

/* Gives the model a tower of these sizes, only on success. Its pad_id counts if the tokenizer has no pad.
 * `name` starts the messages. */
idem_status model_fill_tower(struct loader *loader, struct tower sizes, const char *name,
                             const struct tower_source *source, idem_error *err);
/* The same from a file's tensors. */
idem_status tower_from_tensors(struct loader *loader, struct tower sizes, struct tensor_set *set,
                               bool is_gguf, const char *name, idem_error *err);

static inline bool loader_wants_own_tower(const struct loader *loader) {
    return loader->architecture->is_hybrid && !loader->options->mmproj && !loader->options->no_vision;
}

/* A tower that nobody named must not keep its model from opening: these keep the cause instead. */
struct config_fields;
idem_status load_own_tower(struct loader *loader, const struct config_fields *root, const char *directory);
/* From the file that the options name, or one that goes with a GGUF model, if there is one. */
idem_status load_tower_file(struct loader *loader, idem_error *err);

#endif
