/* Any bytes as a text, under each pattern. Valid UTF-8 must decode to itself, or to its NFC form. */
#include <stdlib.h>
#include <utf8proc.h>

#include "text/tokenizer/vocabulary.h"
#include "use.h"

static const struct {
    enum split_kind split;
    bool nfc;
} PIPELINES[] = {{SPLIT_QWEN35, true}, {SPLIT_QWEN2, true}, {SPLIT_SMOLLM, false}};

static const char *const TAGS[] = {"<|im_end|>", "<|im", "<think>"};
/* What each makes, and its two halves. */
static const char *const MERGES[][3] = {{"aa", "a", "a"},     {"ab", "a", "b"}, {"aaaa", "aa", "aa"},
                                        {"aab", "aa", "b"},   {"ĠĠ", "Ġ", "Ġ"}, {"Ġab", "Ġ", "ab"},
                                        {"abab", "ab", "ab"}, {"Ã©", "Ã", "©"}};

enum { N_VOCAB = 256 + COUNT_OF(MERGES) + COUNT_OF(TAGS) };

static struct tokenizer *tokenizers[COUNT_OF(PIPELINES)];

static void open_tokenizers(void) {
    struct tokenizer_source source = {.path = "the test's vocabulary"};
    char spellings[256][2];
    REQUIRE(source_allocate(&source, N_VOCAB, COUNT_OF(MERGES), NULL) == IDEM_OK);
    struct source_token *token = source.tokens;
    for (int byte = 0; byte < 256; byte++)
        *token++ =
            (struct source_token){alphabet_spell((uint8_t)byte, spellings[byte]), .kind = TOKEN_ORDINARY};
    for (size_t i = 0; i < COUNT_OF(MERGES); i++) {
        *token++ = (struct source_token){view_of(MERGES[i][0]), .kind = TOKEN_ORDINARY};
        source.merges[i] = (struct source_merge){view_of(MERGES[i][1]), view_of(MERGES[i][2])};
    }
    for (size_t i = 0; i < COUNT_OF(TAGS); i++)
        *token++ = (struct source_token){view_of(TAGS[i]), .kind = TOKEN_NORMALIZED_TAG};
    for (size_t i = 0; i < COUNT_OF(PIPELINES); i++) {
        source.split = PIPELINES[i].split;
        source.nfc = PIPELINES[i].nfc;
        REQUIRE(tokenizer_build(&source, N_VOCAB, &tokenizers[i], NULL) == IDEM_OK);
    }
    source_free(&source);
}

bool fuzz_one(struct view input) {
    if (!tokenizers[0]) open_tokenizers();
    uint8_t *composed;
    utf8proc_ssize_t n_composed = utf8proc_map((const uint8_t *)input.data, (utf8proc_ssize_t)input.size,
                                               &composed, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    bool valid = n_composed >= 0;
    bool oracle_is_right = view_find(input, "\xE1\x86\xA7") == input.size; /* utf8proc 2.8 may drop U+11A7 */
    struct buffer decoded = {0};
    for (size_t i = 0; i < COUNT_OF(PIPELINES); i++) {
        buffer_clear(&decoded);
        REQUIRE(use_tokenizer(tokenizers[i], N_VOCAB, input, &decoded) == valid);
        if (!valid || (PIPELINES[i].nfc && !oracle_is_right)) continue;
        struct view wanted = PIPELINES[i].nfc ? (struct view){(char *)composed, (size_t)n_composed} : input;
        REQUIRE(view_equal((struct view){decoded.data, decoded.size}, wanted));
    }
    for (size_t at = 0; !valid && at < input.size; at += 64) {
        int32_t ids[64];
        size_t n_ids = MIN(COUNT_OF(ids), input.size - at);
        for (size_t i = 0; i < n_ids; i++) ids[i] = (uint8_t)input.data[at + i];
        use_decoder(tokenizers[0], ids, n_ids, &decoded);
    }
    buffer_free(&decoded);
    free(composed);
    return valid;
}

void fuzz_seeds(void) {
    static const char *const TEXTS[] = {
        "", "It's aaaaab  abab,\r\n\n  12<|im_end|><|im<think>\u0338",
        "cafe\u0301 \u212B d\u0307\u0323 \u0344 \u0958 \U0001D15E",
        "\u1112\u1161\u11AB \uAC00\u11A7 \u0B47\u0B3E \u180E\u3000\U0001F355"};
    for (size_t i = 0; i < COUNT_OF(TEXTS); i++) fuzz_seed(view_of(TEXTS[i]));
}
