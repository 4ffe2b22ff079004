/* The draft layer from a side file, mtp-*.gguf. Its own embedding and head are the model's, and are not used.
 */
#include <stdlib.h>

#include "formats/gguf.h"
#include "model/load/load.h"

static idem_status read_file(struct loader *loader, const char *path, idem_error *err) {
    if (!loader->architecture->is_hybrid)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: a %s model has no draft layer", path,
                    loader->architecture->name);
    struct tensor_set *set = &loader->model->storage->sides[SIDE_DRAFT];
    struct gguf *gguf;
    idem_status status = gguf_open(path, set, &gguf, err);
    if (status == IDEM_OK) {
        gguf_close(gguf);
        status = draft_from_gguf(loader, set, path, err);
    }
    if (status != IDEM_OK) tensor_set_free(set);
    return status;
}

idem_status load_draft_file(struct loader *loader, idem_error *err) {
    if (loader->options->mtp) return read_file(loader, loader->options->mtp, err);
    if (!loader->is_gguf || !loader->architecture->is_hybrid) return IDEM_OK;
    char *path;
    idem_error cause;
    idem_status status =
        hub_find_side(loader->hub_name, loader->model->info.path, SIDE_DRAFT, loader->options, &path, &cause);
    if (path) status = read_file(loader, path, &cause);
    free(path);
    return status == IDEM_OK ? IDEM_OK : model_excuse_draft(loader->model, &cause, err);
}
