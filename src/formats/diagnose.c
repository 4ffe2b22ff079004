#include "formats/diagnose.h"

#include <stdio.h>

#include "base/file_kind.h"

idem_status diagnose_empty(const char *path, size_t n_bytes, idem_error *err) {
    return n_bytes ? IDEM_OK : FAIL(err, IDEM_ERR_FORMAT, "%s: the file is empty; download it again", path);
}

idem_status diagnose_kind(const char *path, const struct file_map *map, const char *needed, idem_error *err) {
    const struct file_kind *kind = file_kind_of(map->data, map->size);
    if (!kind) return IDEM_OK;
    if (kind->class == FILE_POINTER || kind->class == FILE_RESPONSE)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: %s", path, kind->description);
    return FAIL(err, IDEM_ERR_FORMAT, "%s: not %s, but %s", path, needed, kind->description);
}

struct excerpt excerpt(const char *bytes, size_t n_bytes) {
    struct excerpt out = {{0}};
    size_t size = 0, i = 0;
    for (; i < n_bytes && size + sizeof "\\xNN..." <= sizeof out.text; i++) {
        uint8_t byte = (uint8_t)bytes[i];
        const char *format = byte >= ' ' && byte <= '~' ? "%c" : "\\x%02x";
        size += (size_t)snprintf(out.text + size, sizeof out.text - size, format, byte);
    }
    if (i < n_bytes) memcpy(out.text + size, "...", sizeof "...");
    return out;
}
