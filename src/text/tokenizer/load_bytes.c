/* The tokenizer of random models. */
#include "text/tokenizer/vocabulary.h"

static const char *const tags[] = {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"};

static void list_tokens(struct tokenizer_source *source, char spellings[256][2]) {
    for (size_t id = 0; id < source->n_tokens; id++) {
        struct source_token *token = &source->tokens[id];
        if (id < 256)
            *token = (struct source_token){alphabet_spell((uint8_t)id, spellings[id]), TOKEN_ORDINARY};
        else if (id < 256 + COUNT_OF(tags))
            *token = (struct source_token){view_of(tags[id - 256]), TOKEN_TAG};
        else
            *token = (struct source_token){source->tokens['a' + id % 26].text, TOKEN_OUTPUT_ONLY};
    }
}

idem_status tokenizer_open_bytes(int n_vocab, struct tokenizer **out, idem_error *err) {
    *out = NULL;
    struct tokenizer_source source = {
        .path = "random model", .split = SPLIT_QWEN35, .chat_style = CHAT_STYLE_QWEN35_SMALL};
    source.notes[NOTE_EOS] = view_of("<|im_end|>");
    char spellings[256][2];
    idem_status status = source_allocate(&source, MAX((size_t)n_vocab, 256 + COUNT_OF(tags)), 0, err);
    if (status == IDEM_OK) {
        list_tokens(&source, spellings);
        status = tokenizer_build(&source, n_vocab, out, err);
    }
    source_free(&source);
    return status;
}
