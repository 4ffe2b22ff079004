/* The pre-tokenizer: cuts text into the pieces that merges stay within. */
#ifndef IDEM_TEXT_TOKENIZER_SPLIT_H
#define IDEM_TEXT_TOKENIZER_SPLIT_H

#include "base/error.h"
#include "text/tokenizer/unicode.h"

enum split_kind { SPLIT_QWEN35, SPLIT_QWEN2, SPLIT_SMOLLM };

struct splitter;     /* read-only once open */
struct split_cursor; /* one thread's scratch */

idem_status splitter_open(enum split_kind kind, struct splitter **out, idem_error *err);
void splitter_close(struct splitter *splitter);

idem_status split_cursor_open(const struct splitter *splitter, struct split_cursor **out, idem_error *err);
void split_cursor_close(struct split_cursor *cursor);
/* Measures the first piece of `text`, which is valid UTF-8 and not empty. */
idem_status split_first(struct split_cursor *cursor, struct view text, size_t *n_bytes, idem_error *err);

#endif
