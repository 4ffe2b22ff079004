/* Inside the tokenizer: what the readers of each format hand over, and the tables built from it. */
#ifndef IDEM_TEXT_TOKENIZER_VOCABULARY_H
#define IDEM_TEXT_TOKENIZER_VOCABULARY_H

#include "formats/diagnose.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/split.h"
#include "text/tokenizer/tags.h"
#include "text/tokenizer/tokenizer.h"

#define MAX_VOCABULARY (1 << 22) /* tokens, and merges */

static inline struct excerpt quote(struct view text) { return excerpt(text.data, text.size); }

enum token_kind {
    TOKEN_UNUSED,         /* no text */
    TOKEN_ORDINARY,       /* spelled in the byte alphabet; the others are plain UTF-8 */
    TOKEN_TAG,            /* cut out of the text as given */
    TOKEN_NORMALIZED_TAG, /* cut out of what is left, once that is normalized */
    TOKEN_OUTPUT_ONLY     /* decoded, but never the result of encoding */
};

struct source_token {
    struct view text;
    enum token_kind kind;
    bool is_special; /* the files flag it as a control token */
};

struct source_merge {
    struct view left, right;
};

/* The views point into the reader's own data. */
struct tokenizer_source {
    const char *path; /* for messages */
    enum split_kind split;
    bool nfc;
    struct source_token *tokens; /* by id */
    struct source_merge *merges; /* by rank */
    size_t n_tokens, n_merges;
    struct view notes[N_NOTES]; /* each may be empty */
};

/* Gives the source that many unused tokens and empty merges. Free it even if this fails. */
idem_status source_allocate(struct tokenizer_source *source, size_t n_tokens, size_t n_merges,
                            idem_error *err);
void source_free(struct tokenizer_source *source);
bool source_is_control(const struct tokenizer_source *source,
                       const struct source_token *token); /* of a tag */
/* Sets a merge from its "left right" spelling. */
idem_status source_set_merge(struct tokenizer_source *source, size_t rank, struct view text, idem_error *err);

/* The character that spells a byte in ordinary tokens and merges, as UTF-8 in `storage`. */
struct view alphabet_spell(uint8_t byte, char storage[2]);

idem_status tokenizer_build(const struct tokenizer_source *source, int n_vocab, struct tokenizer **out,
                            idem_error *err);

struct tokenizer {
    int n_vocab;         /* rows of the model's embedding */
    int n_tokens;        /* one past the last id that has text */
    struct buffer bytes; /* every token's, each followed by a NUL */
    size_t *offsets;     /* [n_tokens + 1], into bytes */
    size_t max_token_bytes;
    int32_t byte_ids[256]; /* -1 for a byte that the vocabulary lacks */
    int32_t stop_ids[3];   /* -1 where there is none */
    struct tag_set tags, normalized_tags;
    struct merge_table merges;
    struct splitter *splitter;
    bool nfc;
    char *notes[N_NOTES];
    uint64_t digest;
};

#endif
