/* What a model's weights lie in: its mapped files, and memory of its own. */
#ifndef IDEM_MODEL_STORAGE_H
#define IDEM_MODEL_STORAGE_H

#include "formats/tensor_set.h"
#include "hub/hub.h"
#include "model/model.h"

struct owned_memory;

struct model_storage {
    struct tensor_set stored; /* once the model is open, only the files */
    struct tensor_set sides[N_SIDE_FILES];
    struct owned_memory *owned;
};

/* Zeroed memory that lives as long as the model; NULL if there is none. */
void *model_alloc(idem_model *model, size_t n_bytes);
const char *model_keep_text(idem_model *model, const char *text); /* a copy in such memory */
void model_storage_close(struct model_storage *storage);          /* accepts NULL */

#endif
