/* Streaming decoding. idem.h declares the other calls on a decoder. */
#ifndef IDEM_TEXT_TOKENIZER_DECODER_H
#define IDEM_TEXT_TOKENIZER_DECODER_H

#include "text/tokenizer/tokenizer.h"

idem_status decoder_open(const struct tokenizer *tokenizer, idem_decoder **out, idem_error *err);

#endif
