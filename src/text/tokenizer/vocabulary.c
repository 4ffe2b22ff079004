/* Checks a vocabulary and builds a tokenizer's tables from it. */
#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <xxhash.h>

#include "text/tokenizer/digest.h"

idem_status source_allocate(struct tokenizer_source *source, size_t n_tokens, size_t n_merges,
                            idem_error *err) {
    if (n_tokens > MAX_VOCABULARY || n_merges > MAX_VOCABULARY)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: the tokenizer has %zu ids and %zu merges; the limit is %d of each", source->path,
                    n_tokens, n_merges, MAX_VOCABULARY);
    source->tokens = calloc(n_tokens + 1, sizeof *source->tokens);
    source->merges = calloc(n_merges + 1, sizeof *source->merges);
    if (!source->tokens || !source->merges) return FAIL_NO_MEMORY(err, "the vocabulary");
    source->n_tokens = n_tokens;
    source->n_merges = n_merges;
    return IDEM_OK;
}

void source_free(struct tokenizer_source *source) {
    free(source->tokens);
    free(source->merges);
}

idem_status source_set_merge(struct tokenizer_source *source, size_t rank, struct view text,
                             idem_error *err) {
    size_t space = view_find(text, " ");
    if (space == text.size)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: merge %zu ('%s') is not two tokens with a space between",
                    source->path, rank, quote(text).text);
    source->merges[rank] =
        (struct source_merge){view_slice(text, 0, space), view_slice(text, space + 1, text.size)};
    return IDEM_OK;
}

/* In the byte alphabet, visible Latin-1 characters stand for themselves. The other 68 bytes (0 to 32, 127 to
 * 160, and 173) are U+0100 to U+0143. */
static bool stands_for_itself(int32_t code) {
    return (code >= 33 && code <= 126) || (code >= 161 && code <= 255 && code != 173);
}

struct view alphabet_spell(uint8_t byte, char storage[2]) {
    int code = stands_for_itself(byte) ? byte : 0x100 + (byte <= 32 ? byte : byte <= 160 ? byte - 94 : 67);
    storage[0] = (char)(code < 0x80 ? code : 0xC0 | code >> 6);
    storage[1] = (char)(0x80 | (code & 0x3F));
    return (struct view){storage, code < 0x80 ? 1 : 2};
}

/* The byte that a character spells, or -1. */
static int alphabet_byte(int32_t code) {
    if (stands_for_itself(code)) return code;
    int index = code - 0x100;
    if (index < 0 || index > 67) return -1;
    return index <= 32 ? index : index < 67 ? index + 94 : 173;
}

/* As in the reference, a token with a character outside the alphabet decodes to its own text. */
static void append_ordinary(struct buffer *bytes, struct view text) {
    size_t start = bytes->size;
    for (size_t at = 0; at < text.size;) {
        int byte = alphabet_byte(utf8_next(text, &at));
        if (byte < 0) {
            bytes->size = start;
            buffer_append(bytes, text.data, text.size);
            return;
        }
        buffer_append(bytes, &(uint8_t){(uint8_t)byte}, 1);
    }
}

static idem_status build_bytes(struct tokenizer *tokenizer, const struct tokenizer_source *source,
                               idem_error *err) {
    size_t n_tokens = source->n_tokens;
    while (n_tokens > 0 && source->tokens[n_tokens - 1].kind == TOKEN_UNUSED) n_tokens--;
    if (n_tokens == 0) return FAIL(err, IDEM_ERR_FORMAT, "%s: the vocabulary is empty", source->path);
    tokenizer->n_tokens = (int)n_tokens;
    tokenizer->offsets = calloc(n_tokens + 1, sizeof *tokenizer->offsets);
    if (!tokenizer->offsets) return FAIL_NO_MEMORY(err, "the vocabulary");
    struct buffer *bytes = &tokenizer->bytes;
    for (size_t id = 0; id < n_tokens; id++) {
        const struct source_token *token = &source->tokens[id];
        if (token->kind == TOKEN_ORDINARY)
            append_ordinary(bytes, token->text);
        else if (token->kind != TOKEN_UNUSED)
            buffer_append(bytes, token->text.data, token->text.size);
        tokenizer->max_token_bytes = MAX(tokenizer->max_token_bytes, bytes->size - tokenizer->offsets[id]);
        buffer_append(bytes, "", 1);
        tokenizer->offsets[id + 1] = bytes->size;
    }
    return bytes->failed ? FAIL_NO_MEMORY(err, "the vocabulary") : IDEM_OK;
}

/* Files are careless with the flag, so a spelling such as <|im_start|> or DeepSeek's, with full-width bars,
 * counts too. */
bool source_is_control(const struct tokenizer_source *source, const struct source_token *token) {
    const struct view eos = source->notes[NOTE_EOS];
    return token->is_special || view_starts_with(token->text, view_of("<|")) ||
           view_starts_with(token->text, view_of("<\xEF\xBD\x9C")) ||
           (eos.size && view_equal(token->text, eos));
}

static idem_status build_tags(struct tokenizer *tokenizer, const struct tokenizer_source *source,
                              idem_error *err) {
    bool failed = false;
    for (int32_t id = 0; id < tokenizer->n_tokens; id++) {
        enum token_kind kind = source->tokens[id].kind;
        struct view text = source->tokens[id].text;
        if (kind != TOKEN_TAG && kind != TOKEN_NORMALIZED_TAG) continue;
        /* Valid UTF-8 can only match whole characters, so what lies between tags stays valid. */
        if (text.size == 0 || text.size > MAX_TAG_BYTES || utf8_valid_prefix(text) != text.size)
            return FAIL(err, IDEM_ERR_FORMAT, "%s: added token %d ('%s') is not 1 to %d bytes of UTF-8",
                        source->path, id, quote(text).text, MAX_TAG_BYTES);
        struct buffer normalized = {0};
        if (kind == TOKEN_NORMALIZED_TAG && source->nfc) {
            nfc_append(&normalized, text);
            text = (struct view){normalized.data, normalized.size};
        }
        struct tag_set *tags = kind == TOKEN_TAG ? &tokenizer->tags : &tokenizer->normalized_tags;
        if (!normalized.failed) tag_set_add(tags, text, id, source_is_control(source, &source->tokens[id]));
        failed = failed || normalized.failed || tags->nodes.failed;
        buffer_free(&normalized);
    }
    return failed ? FAIL_NO_MEMORY(err, "the added tokens") : IDEM_OK;
}

/* Ids by their text in the source, which only building needs. */
struct token_index {
    const struct source_token *tokens;
    int32_t *slots; /* open addressing, at most half full; -1 is empty */
    size_t slot_mask;
    struct buffer joined; /* scratch for the text that a merge makes */
};

static int32_t *index_slot(const struct token_index *index, struct view text) {
    for (size_t i = XXH3_64bits(text.data, text.size);; i++) {
        int32_t *slot = &index->slots[i & index->slot_mask];
        if (*slot < 0 || view_equal(index->tokens[*slot].text, text)) return slot;
    }
}

static idem_status build_index(struct token_index *index, const struct tokenizer_source *source,
                               idem_error *err) {
    size_t n_slots = 2;
    while (n_slots < 2 * source->n_tokens) n_slots *= 2;
    *index = (struct token_index){
        .tokens = source->tokens, .slots = malloc(n_slots * sizeof *index->slots), .slot_mask = n_slots - 1};
    if (!index->slots) return FAIL_NO_MEMORY(err, "the vocabulary");
    memset(index->slots, 0xFF, n_slots * sizeof *index->slots);
    for (size_t id = 0; id < source->n_tokens; id++) {
        const struct source_token *token = &source->tokens[id];
        if (token->kind == TOKEN_UNUSED || token->kind == TOKEN_OUTPUT_ONLY) continue;
        int32_t *slot = index_slot(index, token->text);
        if (*slot >= 0)
            return FAIL(err, IDEM_ERR_FORMAT, "%s: tokens %d and %zu are both '%s'", source->path, *slot, id,
                        quote(token->text).text);
        *slot = (int32_t)id;
    }
    return IDEM_OK;
}

static idem_status build_merges(struct merge_table *merges, const struct tokenizer_source *source,
                                struct token_index *index, idem_error *err) {
    TRY(merge_table_init(merges, source->n_merges, err));
    for (size_t rank = 0; rank < source->n_merges; rank++) {
        const struct source_merge *merge = &source->merges[rank];
        buffer_clear(&index->joined);
        buffer_append(&index->joined, merge->left.data, merge->left.size);
        buffer_append(&index->joined, merge->right.data, merge->right.size);
        if (index->joined.failed) return FAIL_NO_MEMORY(err, "the tokenizer's merges");
        struct view texts[] = {merge->left, merge->right, {index->joined.data, index->joined.size}};
        int32_t ids[COUNT_OF(texts)];
        for (size_t i = 0; i < COUNT_OF(texts); i++) {
            ids[i] = *index_slot(index, texts[i]);
            if (ids[i] < 0)
                return FAIL(err, IDEM_ERR_FORMAT, "%s: merge %zu needs '%s', which is not in the vocabulary",
                            source->path, rank, quote(texts[i]).text);
        }
        merge_table_add(merges, ids[0], ids[1], ids[2]);
    }
    return IDEM_OK;
}

static void find_ids(struct tokenizer *tokenizer, const struct tokenizer_source *source,
                     const struct token_index *index) {
    for (int byte = 0; byte < 256; byte++) {
        char storage[2];
        tokenizer->byte_ids[byte] = *index_slot(index, alphabet_spell((uint8_t)byte, storage));
    }
    tokenizer->stop_ids[0] = *index_slot(index, view_of("<|im_end|>"));
    tokenizer->stop_ids[1] = *index_slot(index, view_of("<|endoftext|>"));
    tokenizer->stop_ids[2] = source->notes[NOTE_EOS].size ? *index_slot(index, source->notes[NOTE_EOS]) : -1;
}

static idem_status copy_notes(struct tokenizer *tokenizer, const struct tokenizer_source *source,
                              idem_error *err) {
    for (int i = 0; i < N_NOTES; i++) {
        if (source->notes[i].size == 0) continue;
        tokenizer->notes[i] = strndup(source->notes[i].data, source->notes[i].size);
        if (!tokenizer->notes[i]) return FAIL_NO_MEMORY(err, "the tokenizer");
    }
    return IDEM_OK;
}

static idem_status build_tables(struct tokenizer *tokenizer, const struct tokenizer_source *source,
                                struct token_index *index, idem_error *err) {
    TRY(build_bytes(tokenizer, source, err));
    TRY(build_tags(tokenizer, source, err));
    TRY(build_index(index, source, err));
    TRY(build_merges(&tokenizer->merges, source, index, err));
    find_ids(tokenizer, source, index);
    TRY(copy_notes(tokenizer, source, err));
    return splitter_open(source->split, &tokenizer->splitter, err);
}

idem_status tokenizer_build(const struct tokenizer_source *source, int n_vocab, struct tokenizer **out,
                            idem_error *err) {
    *out = malloc(sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the tokenizer");
    **out = (struct tokenizer){.n_vocab = n_vocab, .nfc = source->nfc};
    (*out)->digest = source_digest(source);
    struct token_index index = {0};
    idem_status status = build_tables(*out, source, &index, err);
    free(index.slots);
    buffer_free(&index.joined);
    if (status != IDEM_OK) {
        tokenizer_close(*out);
        *out = NULL;
    }
    return status;
}

void tokenizer_close(struct tokenizer *tokenizer) {
    if (!tokenizer) return;
    buffer_free(&tokenizer->bytes);
    free(tokenizer->offsets);
    buffer_free(&tokenizer->tags.nodes);
    buffer_free(&tokenizer->normalized_tags.nodes);
    merge_table_free(&tokenizer->merges);
    splitter_close(tokenizer->splitter);
    for (int i = 0; i < N_NOTES; i++) free(tokenizer->notes[i]);
    free(tokenizer);
}
