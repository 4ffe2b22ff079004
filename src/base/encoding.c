#include "base/encoding.h"

#include <errno.h>
#include <iconv.h>
#include <utf8proc.h>

enum { MAX_MARK_BYTES = 4 };

/* Sets the charset, and drops its byte order mark. */
static void take_mark(struct text_source *source) {
    static const struct {
        struct view mark;
        const char *charset;
    } MARKS[] = {{{UTF8_MARK, 3}, "UTF-8"},
                 {{"\xFF\xFE\0\0", 4}, "UTF-32LE"},
                 {{"\0\0\xFE\xFF", 4}, "UTF-32BE"},
                 {{"\xFF\xFE", 2}, "UTF-16LE"},
                 {{"\xFE\xFF", 2}, "UTF-16BE"}};
    struct view bytes = source->bytes;
    for (size_t i = 0; i < COUNT_OF(MARKS); i++) {
        if (!view_starts_with(bytes, MARKS[i].mark)) continue;
        source->bytes = view_slice(bytes, MARKS[i].mark.size, bytes.size);
        source->charset = MARKS[i].charset;
        return;
    }
    /* UTF-16 without a mark has a zero in each of its first two characters. */
    unsigned zeros = 0;
    for (size_t i = 0; i < MIN(bytes.size, 4); i++) zeros |= (unsigned)!bytes.data[i] << i;
    source->charset = zeros == 0xA ? "UTF-16LE" : zeros == 0x5 ? "UTF-16BE" : "UTF-8";
}

static idem_status convert(struct text_source *source, struct buffer *text, idem_error *err) {
    iconv_t converter = iconv_open("UTF-8", source->charset);
    if ((intptr_t)converter == -1)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: this system's iconv lacks %s; save it as UTF-8",
                    source->name, source->charset);
    char *next = (char *)source->bytes.data;
    int problem;
    do {
        char block[1 << 14], *end = block;
        size_t room = sizeof block;
        problem = iconv(converter, &next, &source->bytes.size, &end, &room) == (size_t)-1 ? errno : 0;
        buffer_append(text, block, sizeof block - room);
    } while (problem == E2BIG);
    iconv_close(converter);
    source->bytes.data = next;
    if (!problem || (problem == EINVAL && source->has_more)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: it starts as %s, but is %s; save it as UTF-8", source->name,
                source->charset, problem == EINVAL ? "cut short inside a character" : "not valid in that");
}

idem_status text_decode(struct text_source *source, struct buffer *text, idem_error *err) {
    if (!source->charset && source->has_more && source->bytes.size < MAX_MARK_BYTES) return IDEM_OK;
    if (!source->charset) take_mark(source);
    if (strcmp(source->charset, "UTF-8") == 0) {
        buffer_append(text, source->bytes.data, source->bytes.size);
        source->bytes.size = 0;
    } else {
        TRY(convert(source, text, err));
    }
    return text->failed ? FAIL_NO_MEMORY(err, source->name) : IDEM_OK;
}

size_t encoding_valid_utf8(const char *bytes, size_t n_bytes) {
    size_t at = 0;
    while (at < n_bytes) {
        const uint8_t *next = (const uint8_t *)bytes + at;
        utf8proc_int32_t code;
        utf8proc_ssize_t length =
            *next < 0x80 ? 1 : utf8proc_iterate(next, (utf8proc_ssize_t)(n_bytes - at), &code);
        if (length < 1) break;
        at += (size_t)length;
    }
    return at;
}
