#include "formats/diagnose.h"

idem_status diagnose_empty(const char *path, size_t n_bytes, idem_error *err) {
    return n_bytes ? IDEM_OK : FAIL(err, IDEM_ERR_FORMAT, "%s: the file is empty; download it again", path);
}

idem_status diagnose_kind(const char *path, const struct file_map *map, const char *needed, idem_error *err) {
    const struct view content = {(const char *)map->data, map->size};
    TRY(refuse_lfs_pointer(path, content, err));
    TRY(refuse_web_page(path, content, err));
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: not %s (it starts with '%s'); a model is a GGUF file or a directory of safetensors, and "
                "if this should be one, download it again",
                path, needed, excerpt_start(content).text);
}
