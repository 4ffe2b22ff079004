#include "model/load/side_files.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "base/file_map.h"

#define DECISION_HEAD_NAME "open_jev_export.json"

static idem_status refuse_file(const char *directory, const char *name, const char *reason, idem_error *err) {
    char *path = path_join(directory, name);
    if (!path) return FAIL_NO_MEMORY(err, "a path");
    idem_status status =
        path_exists(path) ? FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: %s", path, reason) : IDEM_OK;
    free(path);
    return status;
}

idem_status refuse_side_files(const char *directory, bool has_adapter, idem_error *err) {
    TRY(refuse_file(directory, "hadamard_packing.json",
                    "the weights are stored after a Hadamard rotation, which is not supported", err));
    if (has_adapter) return IDEM_OK;
    /* transformers applies such an adapter and other engines do not, and no file says which is meant. */
    return refuse_file(directory, "adapter_config.json",
                       "an adapter lies beside whole weights; give this directory as --lora too to apply it, "
                       "or move this file away if the weights are already merged",
                       err);
}

static idem_status hash_file(const char *path, uint64_t *hash, idem_error *err) {
    struct file_map map;
    TRY(file_map_open(path, &map, err));
    *hash = XXH3_64bits(map.data, map.size);
    idem_status status = file_map_check(&map, err);
    file_map_close(&map);
    return status;
}

idem_status hash_decision_head(const char *model_path, uint64_t *hash, idem_error *err) {
    *hash = 0;
    struct buffer path = {0};
    const char *slash = strrchr(model_path, '/');
    if (path_is_directory(model_path))
        buffer_printf(&path, "%s/" DECISION_HEAD_NAME, model_path);
    else
        buffer_printf(&path, "%.*s" DECISION_HEAD_NAME, slash ? (int)(slash + 1 - model_path) : 0,
                      model_path);
    idem_status status = path.failed ? FAIL_NO_MEMORY(err, "a path") : IDEM_OK;
    if (status == IDEM_OK && path_exists(path.data)) status = hash_file(path.data, hash, err);
    buffer_free(&path);
    return status;
}
