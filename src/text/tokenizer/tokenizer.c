/* Encoding: cut out the tags, normalize, split, merge. */
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "text/tokenizer/vocabulary.h"

/* NFC makes text at most three times as long, and positions within a piece take 31 bits. */
#define MAX_TEXT_BYTES ((size_t)512 << 20)

struct encoder {
    const struct tokenizer *tokenizer;
    struct split_cursor *cursor;
    struct merge_scratch scratch;
    struct buffer normalized, normalized_marks;
    int32_t *ids;
    size_t n_ids, capacity;
};

static idem_status reserve_ids(struct encoder *encoder, size_t n_more, idem_error *err) {
    if (n_more <= encoder->capacity - encoder->n_ids) return IDEM_OK;
    size_t capacity = MAX(encoder->n_ids + n_more, 2 * encoder->capacity);
    int32_t *ids = realloc(encoder->ids, capacity * sizeof *ids);
    if (!ids) return FAIL_NO_MEMORY(err, "token ids");
    encoder->ids = ids;
    encoder->capacity = capacity;
    return IDEM_OK;
}

/* The reference drops such a byte without a word, and the model would then read another text. */
static idem_status fail_missing_byte(struct view piece, size_t at, idem_error *err) {
    size_t start = utf8_start(piece, at);
    int32_t code = utf8_next(piece, &start);
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "the text holds U+%04X, and this model has no token for byte 0x%02X; remove that character",
                (unsigned)code, (uint8_t)piece.data[at]);
}

static idem_status encode_piece(struct encoder *encoder, struct view piece, idem_error *err) {
    TRY(reserve_ids(encoder, piece.size, err));
    int32_t *ids = encoder->ids + encoder->n_ids;
    for (size_t i = 0; i < piece.size; i++) {
        ids[i] = encoder->tokenizer->byte_ids[(uint8_t)piece.data[i]];
        if (ids[i] < 0) return fail_missing_byte(piece, i, err);
    }
    size_t n_ids = piece.size;
    TRY(merge_ids(&encoder->tokenizer->merges, &encoder->scratch, ids, &n_ids, err));
    encoder->n_ids += n_ids;
    return IDEM_OK;
}

static idem_status encode_pieces(struct encoder *encoder, struct marked_text untagged, idem_error *err) {
    struct view text = untagged.bytes;
    while (text.size > 0) {
        size_t n_bytes;
        TRY(split_first(encoder->cursor, text, &n_bytes, err));
        TRY(encode_piece(encoder, view_slice(text, 0, n_bytes), err));
        text = view_slice(text, n_bytes, text.size);
    }
    return IDEM_OK;
}

static idem_status
encode_around_tags(struct encoder *encoder, struct marked_text text, const struct tag_set *tags,
                   idem_status (*encode_rest)(struct encoder *, struct marked_text, idem_error *),
                   idem_error *err) {
    while (text.bytes.size > 0) {
        struct tag_match tag = tag_set_find(tags, text);
        TRY(encode_rest(encoder, marked_slice(text, 0, tag.start), err));
        if (tag.id < 0) break;
        TRY(reserve_ids(encoder, 1, err));
        encoder->ids[encoder->n_ids++] = tag.id;
        text = marked_slice(text, tag.end, text.bytes.size);
    }
    return IDEM_OK;
}

/* Nothing combines with an ASCII character that follows it, so the text is normalized from one to the next.
 * A segment that changes gets the strictest of its marks throughout. */
static void normalize_with_marks(struct buffer *bytes, struct buffer *marks, struct marked_text text) {
    for (size_t start = 0, end = 0; start < text.bytes.size; start = end) {
        uint8_t strictest = text.marks[end++];
        for (; end < text.bytes.size && (uint8_t)text.bytes.data[end] >= 0x80; end++)
            strictest = MAX(strictest, text.marks[end]);
        struct view segment = view_slice(text.bytes, start, end);
        nfc_append(bytes, segment);
        if (bytes->failed || marks->failed) return;
        if (view_equal(segment, (struct view){bytes->data + marks->size, bytes->size - marks->size}))
            buffer_append(marks, text.marks + start, segment.size);
        while (marks->size < bytes->size && !marks->failed) buffer_append(marks, &strictest, 1);
    }
}

static idem_status encode_stretch(struct encoder *encoder, struct marked_text text, idem_error *err) {
    const struct tag_set *tags = &encoder->tokenizer->normalized_tags;
    if (encoder->tokenizer->nfc) {
        struct buffer *bytes = &encoder->normalized, *marks = &encoder->normalized_marks;
        buffer_clear(bytes);
        buffer_clear(marks);
        if (text.marks && tags->nodes.size)
            normalize_with_marks(bytes, marks, text);
        else
            nfc_append(bytes, text.bytes);
        if (bytes->failed || marks->failed) return FAIL_NO_MEMORY(err, "tokenizing");
        text = (struct marked_text){{bytes->data, bytes->size}, (const uint8_t *)marks->data};
    }
    return encode_around_tags(encoder, text, tags, encode_pieces, err);
}

static idem_status check_ids(const struct encoder *encoder, idem_error *err) {
    const struct tokenizer *tokenizer = encoder->tokenizer;
    for (size_t i = 0; i < encoder->n_ids; i++) {
        if (encoder->ids[i] < tokenizer->n_vocab) continue;
        struct view token;
        token.data = tokenizer_token_bytes(tokenizer, encoder->ids[i], &token.size);
        return FAIL(err, IDEM_ERR_FORMAT,
                    "the text needs token %d ('%s'), but the model's embedding has only %d rows; "
                    "use the tokenizer that was saved with these weights",
                    encoder->ids[i], quote(token).text, tokenizer->n_vocab);
    }
    return IDEM_OK;
}

static idem_status encode_text(struct encoder *encoder, struct marked_text marked, idem_error *err) {
    struct view text = marked.bytes;
    if (text.size > MAX_TEXT_BYTES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the text has %zu bytes, and the limit is %zu; split it",
                    text.size, MAX_TEXT_BYTES);
    size_t n_valid = utf8_valid_prefix(text);
    if (n_valid < text.size)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the text is not valid UTF-8 at byte offset %zu (0x%02X); convert it to UTF-8", n_valid,
                    (uint8_t)text.data[n_valid]);
    TRY(reserve_ids(encoder, text.size / 4 + 1, err));
    TRY(split_cursor_open(encoder->tokenizer->splitter, &encoder->cursor, err));
    TRY(encode_around_tags(encoder, marked, &encoder->tokenizer->tags, encode_stretch, err));
    return check_ids(encoder, err);
}

idem_status tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t n_bytes,
                             int32_t **ids, size_t *n_ids, idem_error *err) {
    return tokenizer_encode_marked(tokenizer, (struct marked_text){{text, n_bytes}, NULL}, ids, n_ids, err);
}

idem_status tokenizer_encode_marked(const struct tokenizer *tokenizer, struct marked_text text, int32_t **ids,
                                    size_t *n_ids, idem_error *err) {
    struct encoder encoder = {.tokenizer = tokenizer};
    idem_status status = encode_text(&encoder, text, err);
    split_cursor_close(encoder.cursor);
    free(encoder.scratch.words);
    buffer_free(&encoder.normalized);
    buffer_free(&encoder.normalized_marks);
    if (status != IDEM_OK) free(encoder.ids);
    *ids = status == IDEM_OK ? encoder.ids : NULL;
    *n_ids = status == IDEM_OK ? encoder.n_ids : 0;
    return status;
}

const char *tokenizer_token_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *n_bytes) {
    *n_bytes = 0;
    if (id < 0 || id >= tokenizer->n_tokens) return "";
    *n_bytes = tokenizer->offsets[id + 1] - tokenizer->offsets[id] - 1;
    return tokenizer->bytes.data + tokenizer->offsets[id];
}

size_t tokenizer_max_token_bytes(const struct tokenizer *tokenizer) { return tokenizer->max_token_bytes; }

int tokenizer_sampled_ids(const struct tokenizer *tokenizer) {
    return MIN(tokenizer->n_tokens, tokenizer->n_vocab);
}

bool tokenizer_is_stop_token(const struct tokenizer *tokenizer, int32_t id) {
    for (size_t i = 0; i < COUNT_OF(tokenizer->stop_ids); i++)
        if (id >= 0 && id == tokenizer->stop_ids[i]) return true;
    return false;
}

bool tokenizer_is_tag(const struct tokenizer *tokenizer, int32_t id) {
    struct marked_text text = {0};
    text.bytes.data = tokenizer_token_bytes(tokenizer, id, &text.bytes.size);
    return tag_set_find(&tokenizer->tags, text).id == id ||
           tag_set_find(&tokenizer->normalized_tags, text).id == id;
}

bool tokenizer_has_byte(const struct tokenizer *tokenizer, uint8_t byte) {
    return tokenizer->byte_ids[byte] >= 0;
}

const char *tokenizer_note(const struct tokenizer *tokenizer, enum tokenizer_note note) {
    return tokenizer->notes[note];
}
