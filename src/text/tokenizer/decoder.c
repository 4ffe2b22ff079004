#include "text/tokenizer/decoder.h"

#include <stdlib.h>

#include "text/tokenizer/unicode.h"

#define REPLACEMENT "\xEF\xBF\xBD"
#define MAX_HELD_BYTES 3

struct idem_decoder {
    const struct tokenizer *tokenizer;
    size_t n_held;
    char *output; /* room for every byte of the input to be replaced, and a NUL */
    char input[]; /* the start of a character that was held back, then the new token */
};

idem_status decoder_open(const struct tokenizer *tokenizer, idem_decoder **out, idem_error *err) {
    size_t input_bytes = MAX_HELD_BYTES + tokenizer_max_token_bytes(tokenizer);
    idem_decoder *decoder = calloc(1, sizeof *decoder + input_bytes * (1 + strlen(REPLACEMENT)) + 1);
    *out = decoder;
    if (!decoder) return FAIL_NO_MEMORY(err, "a decoder");
    decoder->tokenizer = tokenizer;
    decoder->output = decoder->input + input_bytes;
    return IDEM_OK;
}

const char *idem_decoder_push(idem_decoder *decoder, int32_t id, size_t *n_bytes) {
    struct view token;
    token.data = tokenizer_token_bytes(decoder->tokenizer, id, &token.size);
    memcpy(decoder->input + decoder->n_held, token.data, token.size);
    struct view input = {decoder->input, decoder->n_held + token.size};
    decoder->n_held = 0;
    *n_bytes = 0;
    for (size_t at = 0; at < input.size;) {
        size_t start = at;
        int32_t code = utf8_next(input, &at);
        struct view character = code == UTF8_INVALID ? view_of(REPLACEMENT) : view_slice(input, start, at);
        if (code == UTF8_INCOMPLETE) {
            memmove(decoder->input, character.data, character.size);
            decoder->n_held = character.size;
        } else {
            memcpy(decoder->output + *n_bytes, character.data, character.size);
            *n_bytes += character.size;
        }
    }
    decoder->output[*n_bytes] = '\0';
    return decoder->output;
}

const char *idem_decoder_flush(idem_decoder *decoder, size_t *n_bytes) {
    const char *text = decoder->n_held ? REPLACEMENT : "";
    decoder->n_held = 0;
    *n_bytes = strlen(text);
    return text;
}

void idem_decoder_close(idem_decoder *decoder) { free(decoder); }
