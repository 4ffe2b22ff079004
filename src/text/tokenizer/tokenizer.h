/* A byte-level BPE tokenizer. Read-only once open, so threads may share one.
 *
 * Each _open takes the rows of the model's embedding as `n_vocab`. A file may define ids beyond them: text
 * that encodes to such an id is an error. */
#ifndef IDEM_TEXT_TOKENIZER_TOKENIZER_H
#define IDEM_TEXT_TOKENIZER_TOKENIZER_H

#include "text/tokenizer/tags.h"

struct gguf;
struct tokenizer;

/* Texts that the files carry besides the vocabulary. */
enum tokenizer_note { NOTE_EOS, NOTE_BOS, NOTE_PAD, NOTE_CLOSING, NOTE_TEMPLATE, N_NOTES };

/* Reads tokenizer.json, and tokenizer_config.json and chat_template.jinja if they are there. Without a
 * tokenizer.json it succeeds and *out is NULL. */
idem_status tokenizer_open_directory(const char *directory, int n_vocab, struct tokenizer **out,
                                     idem_error *err);
/* Copies what it needs of the metadata. If that has no tokenizer it succeeds and *out is NULL. */
idem_status tokenizer_open_gguf(const struct gguf *gguf, int n_vocab, struct tokenizer **out,
                                idem_error *err);
/* For random models. Ids 0 to 255 are the bytes, the next five are <|endoftext|>, <|im_start|>, <|im_end|>,
 * <think> and </think>, the last three are the tags of an image, and each other id decodes to a printable
 * ASCII character. */
idem_status tokenizer_open_bytes(int n_vocab, struct tokenizer **out, idem_error *err);
void tokenizer_close(struct tokenizer *tokenizer);

/* Ids from this one up are padding with no text. At most n_vocab. */
int tokenizer_sampled_ids(const struct tokenizer *tokenizer);
/* True for <|im_end|>, <|endoftext|> and the token that the files name as the end of a sequence. */
bool tokenizer_is_stop_token(const struct tokenizer *tokenizer, int32_t id);
bool tokenizer_is_tag(const struct tokenizer *tokenizer, int32_t id);
bool tokenizer_has_byte(const struct tokenizer *tokenizer, uint8_t byte); /* as a token of its own */
const char *tokenizer_note(const struct tokenizer *tokenizer, enum tokenizer_note note); /* NULL if absent */

/* As idem_tokenize and idem_token_bytes. */
idem_status tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t n_bytes,
                             int32_t **ids, size_t *n_ids, idem_error *err);
idem_status tokenizer_encode_marked(const struct tokenizer *tokenizer, struct marked_text text, int32_t **ids,
                                    size_t *n_ids, idem_error *err);
const char *tokenizer_token_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *n_bytes);
size_t tokenizer_max_token_bytes(const struct tokenizer *tokenizer);

#endif
