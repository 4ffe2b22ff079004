/* The encodings in which people save text. */
#ifndef IDEM_BASE_ENCODING_H
#define IDEM_BASE_ENCODING_H

#include "base/buffer.h"

enum encoding { ENCODING_UNKNOWN, ENCODING_UTF8, ENCODING_UTF16LE, ENCODING_UTF16BE };
enum { ENCODING_TELLING_BYTES = 4 };

/* From the start of a text, which is all of it or at least ENCODING_TELLING_BYTES. Sets *n_mark_bytes to the
 * length of its byte order mark. */
enum encoding encoding_detect(const char *bytes, size_t n_bytes, size_t *n_mark_bytes);

/* Appends the text as UTF-8, and returns how many bytes it used: the rest start a character, unless the text
 * has `ended`. Bad UTF-8 is passed on, and bad UTF-16 becomes bad UTF-8, for whoever uses it to refuse. */
size_t encoding_decode(enum encoding encoding, const char *bytes, size_t n_bytes, bool ended,
                       struct buffer *text);

/* Bytes up to the first that is not part of a whole character of UTF-8. */
size_t encoding_valid_utf8(const char *bytes, size_t n_bytes);

#endif
