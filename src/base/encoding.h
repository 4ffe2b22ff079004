/* Turning bytes into text. */
#ifndef IDEM_BASE_ENCODING_H
#define IDEM_BASE_ENCODING_H

#include "base/buffer.h"
#include "base/error.h"
#include "base/view.h"

#define UTF8_MARK "\xEF\xBB\xBF"

struct text_source {
    const char *name;    /* starts error messages */
    struct view bytes;   /* not yet decoded */
    bool has_more;       /* more bytes will follow these */
    const char *charset; /* NULL until the first bytes have shown it */
};

/* Moves source->bytes to the end of `text`, as UTF-8 without a byte order mark. With `has_more`, the start of
 * a character may stay behind. UTF-8 is not checked here, so that one bad line need not spoil the others. */
idem_status text_decode(struct text_source *source, struct buffer *text, idem_error *err);

/* Bytes up to the first that is not part of a whole character of UTF-8. */
size_t encoding_valid_utf8(const char *bytes, size_t n_bytes);

#endif
