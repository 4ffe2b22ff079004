#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

/* The bytes of the character that starts the text; 0 if there is none, or if a terminal would obey it. */
static size_t printable_length(const char *text, size_t n_bytes) {
    utf8proc_int32_t code;
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)n_bytes, &code);
    return length < 1 || code < ' ' || (code >= 0x7F && code <= 0x9F) ? 0 : (size_t)length;
}

void error_set(idem_error *err, idem_status status, const char *format, ...) {
    if (!err) return;
    char text[sizeof err->message + 4]; /* so that a character that is cut here lies past what is kept */
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    size_t n_written = 0;
    for (size_t at = 0, n_bytes = strlen(text); at < n_bytes;) {
        size_t length = printable_length(text + at, n_bytes - at),
               n_needed = length ? length : strlen("\\xNN");
        if (n_written + n_needed >= sizeof err->message) break;
        if (length)
            memcpy(err->message + n_written, text + at, length);
        else
            snprintf(err->message + n_written, n_needed + 1, "\\x%02x", (uint8_t)text[at]);
        n_written += n_needed;
        at += MAX(length, 1);
    }
    err->message[n_written] = '\0';
    err->status = status;
}
