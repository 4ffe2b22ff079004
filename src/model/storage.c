#include "model/storage.h"

#include <stdlib.h>
#include <string.h>

struct owned_memory {
    struct owned_memory *next;
    max_align_t bytes[];
};

void *model_alloc(idem_model *model, size_t n_bytes) {
    struct owned_memory *memory = calloc(1, sizeof *memory + n_bytes);
    if (!memory) return NULL;
    memory->next = model->storage->owned;
    model->storage->owned = memory;
    return memory->bytes;
}

const char *model_keep_text(idem_model *model, const char *text) {
    char *copy = model_alloc(model, strlen(text) + 1);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

idem_status model_check_files(const idem_model *model, idem_error *err) {
    for (int i = 0; i < N_SIDE_FILES; i++) TRY(tensor_set_check_files(&model->storage->sides[i], err));
    return tensor_set_check_files(&model->storage->stored, err);
}

void model_storage_close(struct model_storage *storage) {
    if (!storage) return;
    tensor_set_free(&storage->stored);
    for (int i = 0; i < N_SIDE_FILES; i++) tensor_set_free(&storage->sides[i]);
    while (storage->owned) {
        struct owned_memory *next = storage->owned->next;
        free(storage->owned);
        storage->owned = next;
    }
    free(storage);
}
