#include "model/load/side_files.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "base/file_map.h"
#include "formats/json_file.h"

#define DECISION_HEAD_NAME "open_jev_export.json"

static idem_status refuse_file(const char *directory, const char *name, const char *reason, idem_error *err) {
    char *path = path_join(directory, name);
    if (!path) return FAIL_NO_MEMORY(err, "a path");
    idem_status status =
        path_exists(path) ? FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: %s", path, reason) : IDEM_OK;
    free(path);
    return status;
}

/* Sentence Transformers writes the name of a mode, or in older versions a flag for each. Its default is the
 * mean. */
static bool pools_last_token(json_t *settings) {
    static const char FLAG_PREFIX[] = "pooling_mode_", LAST_FLAG[] = "pooling_mode_lasttoken";
    const json_t *mode = json_object_get(settings, "pooling_mode"), *value;
    if (mode) return json_is_string(mode) && strcmp(json_string_value(mode), "lasttoken") == 0;
    const char *key;
    json_object_foreach(settings, key, value) {
        bool is_other_flag =
            strncmp(key, FLAG_PREFIX, strlen(FLAG_PREFIX)) == 0 && strcmp(key, LAST_FLAG) != 0;
        if (is_other_flag && !json_is_false(value)) return false;
    }
    return json_is_true(json_object_get(settings, LAST_FLAG));
}

static idem_status check_pooling(const char *path, idem_error *err) {
    if (!path_exists(path)) return IDEM_OK;
    json_t *settings;
    TRY(json_file_read(path, &settings, err));
    bool is_supported = pools_last_token(settings);
    json_decref(settings);
    if (is_supported) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: it asks for an embedding from other than the last token, which is not supported", path);
}

/* The modules that Sentence Transformers runs after the model lie in folders named by place and class. */
static idem_status refuse_embedding_modules(const char *directory, idem_error *err) {
    TRY(refuse_file(directory, "2_Dense/config.json",
                    "it asks for a dense layer after the embedding, which is not supported", err));
    char *path = path_join(directory, "1_Pooling/config.json");
    idem_status status = path ? check_pooling(path, err) : FAIL_NO_MEMORY(err, "a path");
    free(path);
    return status;
}

idem_status refuse_side_files(const char *directory, bool has_adapter, idem_error *err) {
    TRY(refuse_file(directory, "hadamard_packing.json",
                    "the weights are stored after a Hadamard rotation, which is not supported", err));
    TRY(refuse_embedding_modules(directory, err));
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
