/* A PEFT LoRA adapter, which is merged into each matrix as the model takes it from its source. */
#ifndef IDEM_MODEL_LOAD_LORA_H
#define IDEM_MODEL_LOAD_LORA_H

#include "model/load/load.h"

/* What an adapter adds to one matrix: scale * b * a. Rows and columns are in the order of safetensors. */
struct lora_update {
    const struct stored_tensor *stored; /* a's, for messages; NULL if the adapter leaves the matrix alone */
    struct tensor a, b;                 /* [rank][n_cols] and [n_rows][rank] */
    float scale;
};

idem_status adapter_open(const char *directory, struct adapter **out, idem_error *err);
void adapter_close(struct adapter *adapter); /* accepts NULL */
idem_status adapter_find(struct adapter *adapter, struct weight weight, struct lora_update *update,
                         idem_error *err);
idem_status adapter_check_file(const struct adapter *adapter, idem_error *err); /* as file_map_check */
/* Fails if the adapter has a tensor that adapter_find never returned. */
idem_status adapter_refuse_leftovers(const struct adapter *adapter, idem_error *err);

/* If the loader's adapter changes this weight, points `tensor` at a merged copy, of a float type. */
idem_status adapter_merge(struct loader *loader, struct weight weight, struct tensor *tensor,
                          idem_error *err);

#endif
