#include "base/encoding.h"

#include <string.h>
#include <utf8proc.h>

static bool starts_with(const char *bytes, size_t n_bytes, const char *mark) {
    return n_bytes >= strlen(mark) && memcmp(bytes, mark, strlen(mark)) == 0;
}

/* Without a mark, UTF-16 shows by the zero half of its first two characters. */
enum encoding encoding_detect(const char *bytes, size_t n_bytes, size_t *n_mark_bytes) {
    unsigned zeros = 0;
    for (size_t i = 0; i < MIN(n_bytes, ENCODING_TELLING_BYTES); i++) zeros |= (unsigned)!bytes[i] << i;
    bool little = starts_with(bytes, n_bytes, "\xFF\xFE"), big = starts_with(bytes, n_bytes, "\xFE\xFF");
    *n_mark_bytes = little || big ? 2 : starts_with(bytes, n_bytes, "\xEF\xBB\xBF") ? 3 : 0;
    return little || zeros == 0xA ? ENCODING_UTF16LE : big || zeros == 0x5 ? ENCODING_UTF16BE : ENCODING_UTF8;
}

static int32_t utf16_unit(enum encoding encoding, const char *at) {
    const uint8_t *bytes = (const uint8_t *)at;
    return encoding == ENCODING_UTF16LE ? bytes[0] | bytes[1] << 8 : bytes[0] << 8 | bytes[1];
}

size_t encoding_decode(enum encoding encoding, const char *bytes, size_t n_bytes, bool ended,
                       struct buffer *text) {
    if (encoding == ENCODING_UTF8) {
        buffer_append(text, bytes, n_bytes);
        return n_bytes;
    }
    size_t at = 0;
    for (; n_bytes - at >= 2; at += 2) {
        int32_t code = utf16_unit(encoding, bytes + at);
        if ((code & 0xFC00) == 0xD800) {
            if (n_bytes - at < 4) break;
            int32_t low = utf16_unit(encoding, bytes + at + 2);
            if ((low & 0xFC00) == 0xDC00) {
                code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
                at += 2;
            }
        }
        uint8_t character[4];
        buffer_append(text, character, (size_t)utf8proc_encode_char(code, character));
    }
    if (ended && at < n_bytes) buffer_append_text(text, "\xFF");
    return ended ? n_bytes : at;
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
