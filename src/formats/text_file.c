#include "formats/text_file.h"

#include "base/encoding.h"
#include "formats/diagnose.h"

static idem_status decode(const char *path, const struct file_map *map, struct buffer *text,
                          idem_error *err) {
    if (map->size > MAX_METADATA_BYTES)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: it has %zu bytes, and the limit is %d", path, map->size,
                    MAX_METADATA_BYTES);
    buffer_append_text(text, "");
    if (map->size) {
        TRY(diagnose_kind(path, map, "text", err));
        const char *bytes = (const char *)map->data;
        size_t n_mark_bytes;
        enum encoding encoding = encoding_detect(bytes, map->size, &n_mark_bytes);
        encoding_decode(encoding, bytes + n_mark_bytes, map->size - n_mark_bytes, true, text);
    }
    return text->failed ? FAIL_NO_MEMORY(err, path) : IDEM_OK;
}

idem_status text_file_read(const char *path, struct buffer *text, idem_error *err) {
    struct file_map map;
    TRY(file_map_open(path, &map, err));
    idem_status status = decode(path, &map, text, err);
    file_map_close(&map);
    return status;
}
