#include "base/wrong_file.h"

#include <stdio.h>

enum { START_BYTES = 256 };

idem_status refuse_lfs_pointer(const char *name, struct view content, idem_error *err) {
    if (!view_starts_with(content, view_of("version https://git-lfs"))) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: a Git LFS pointer, not the file itself; run `git lfs pull` in its repository", name);
}

idem_status refuse_web_page(const char *name, struct view content, idem_error *err) {
    char start[START_BYTES + 1] = "";
    if (content.size) memcpy(start, content.data, MIN(content.size, START_BYTES));
    bool opens_tag = start[strspn(start, " \t\r\n")] == '<';
    if (!opens_tag || !(strcasestr(start, "<!doctype html") || strcasestr(start, "<html"))) return IDEM_OK;
    return FAIL(
        err, IDEM_ERR_FORMAT,
        "%s: an HTML page, not the file itself; download it from the link that has /resolve/ in place "
        "of /blob/, or give a model by its hub name",
        name);
}

idem_status refuse_binary(const char *name, struct view content, idem_error *err) {
    if (!content.size || !memchr(content.data, '\0', MIN(content.size, START_BYTES))) return IDEM_OK;
    return FAIL(
        err, IDEM_ERR_FORMAT,
        "%s: a binary file, not text (it starts with '%s'); unpack or export it, or download it again", name,
        excerpt(content.data, MIN(content.size, 8)).text);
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
