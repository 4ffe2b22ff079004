#include "formats/text_file.h"

#include "base/encoding.h"
#include "formats/diagnose.h"

static idem_status decode(const char *path, const struct file_map *map, struct buffer *text,
                          idem_error *err) {
    if (map->size > MAX_METADATA_BYTES)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: it has %zu bytes, and the limit is %d", path, map->size,
                    MAX_METADATA_BYTES);
    struct text_source source = {.name = path, .bytes = {(const char *)map->data, map->size}};
    TRY(text_decode(&source, text, err));
    const struct view content = {text->data, text->size};
    TRY(refuse_lfs_pointer(path, content, err));
    TRY(refuse_web_page(path, content, err));
    return refuse_binary(path, content, err);
}

idem_status text_file_read(const char *path, struct buffer *text, idem_error *err) {
    struct file_map map;
    TRY(file_map_open(path, &map, err));
    idem_status status = decode(path, &map, text, err);
    if (file_map_check(&map, err) != IDEM_OK) status = IDEM_ERR_IO;
    file_map_close(&map);
    return status;
}
