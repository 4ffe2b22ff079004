/* UTF-8 and normalization. */
#ifndef IDEM_TEXT_TOKENIZER_UNICODE_H
#define IDEM_TEXT_TOKENIZER_UNICODE_H

#include "base/buffer.h"
#include "base/view.h"

enum { UTF8_INVALID = -1, UTF8_INCOMPLETE = -2 };

/* Reads the character at *at, which is inside the text, and steps past it. Where there is none it steps past
 * the longest start of one (at least a byte), which is what one U+FFFD replaces. */
int32_t utf8_next(struct view text, size_t *at);
/* Bytes up to the first that is not part of a whole character. */
size_t utf8_valid_prefix(struct view text);
/* The start of the character that holds byte `at` of valid UTF-8. */
size_t utf8_start(struct view text, size_t at);

/* Appends the NFC form of valid UTF-8. */
void nfc_append(struct buffer *out, struct view text);

#endif
