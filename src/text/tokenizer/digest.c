#include "text/tokenizer/digest.h"

#include <utf8proc.h>
#include <xxhash.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/tokenizer/vocabulary.h"

static void add_view(uint64_t *hash, struct view text) {
    *hash = XXH3_64bits_withSeed(text.data, text.size, *hash);
}

static void add_number(uint64_t *hash, uint64_t number) {
    *hash = XXH3_64bits_withSeed(&number, sizeof number, *hash);
}

/* The libraries' tables decide what a letter is, and how text is normalized. */
static void add_unicode_versions(uint64_t *hash) {
    char version[32] = ""; /* PCRE2 asks for 24 bytes */
    pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, version);
    add_view(hash, view_of(version));
    add_view(hash, view_of(utf8proc_unicode_version()));
}

uint64_t source_digest(const struct tokenizer_source *source) {
    uint64_t hash = 0;
    add_unicode_versions(&hash);
    add_number(&hash, source->split);
    add_number(&hash, source->nfc);
    for (size_t id = 0; id < source->n_tokens; id++) {
        if (source->tokens[id].kind == TOKEN_UNUSED) continue;
        add_number(&hash, id);
        add_number(&hash, source->tokens[id].kind);
        add_number(&hash, source_is_control(source, &source->tokens[id]));
        add_view(&hash, source->tokens[id].text);
    }
    for (size_t rank = 0; rank < source->n_merges; rank++) {
        add_view(&hash, source->merges[rank].left);
        add_view(&hash, source->merges[rank].right);
    }
    return hash;
}

uint64_t tokenizer_digest(const struct tokenizer *tokenizer) { return tokenizer->digest; }
