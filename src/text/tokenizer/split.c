#include "text/tokenizer/split.h"

#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Unicode's White_Space, inside a class. PCRE2's own \s also takes U+180E. */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
#define CONTRACTIONS "'s|'t|'re|'ve|'m|'ll|'d"
#define QWEN_SPACES "[" SPACE "]*[\\r\\n]+|[" SPACE "]+(?![^" SPACE "])|[" SPACE "]+"

/* Every character matches one alternative, and only single characters repeat, so matching needs no stack. */
static const char *const patterns[] = {
    [SPLIT_QWEN35] = "(?i:" CONTRACTIONS ")|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}"
                     "| ?[^" SPACE "\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" QWEN_SPACES,
    [SPLIT_QWEN2] = "(?i:" CONTRACTIONS ")|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}"
                    "| ?[^" SPACE "\\p{L}\\p{N}]+[\\r\\n]*|" QWEN_SPACES,
    /* GPT-2's pattern after each digit has been cut out: to spaces, a digit looks like the end. */
    [SPLIT_SMOLLM] = CONTRACTIONS "| ?\\p{L}+|\\p{N}| ?[^" SPACE "\\p{L}\\p{N}]+"
                                  "|[" SPACE "]+(?![^" SPACE "\\p{N}])|[" SPACE "]+",
};

struct splitter {
    pcre2_code *code;
    pcre2_match_context *context;
};

struct split_cursor {
    const struct splitter *splitter;
    pcre2_match_data *match;
};

static idem_status fail_pcre2(int code, idem_error *err) {
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(code, reason, sizeof reason);
    bool no_memory = code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED;
    return FAIL(err, no_memory ? IDEM_ERR_MEMORY : IDEM_ERR_UNSUPPORTED,
                "PCRE2 cannot run the tokenizer's pattern: %s", (const char *)reason);
}

static idem_status compile(struct splitter *splitter, enum split_kind kind, idem_error *err) {
    int code;
    PCRE2_SIZE offset;
    splitter->code = pcre2_compile((PCRE2_SPTR)patterns[kind], PCRE2_ZERO_TERMINATED,
                                   PCRE2_UTF | PCRE2_ANCHORED, &code, &offset, NULL);
    if (!splitter->code) return fail_pcre2(code, err);
    /* Where executable memory is forbidden this fails, and the interpreter finds the same pieces. */
    pcre2_jit_compile(splitter->code, PCRE2_JIT_COMPLETE);
    splitter->context = pcre2_match_context_create(NULL);
    if (!splitter->context) return FAIL_NO_MEMORY(err, "the tokenizer");
    /* Stepping back over a run of spaces counts once a character against this limit. */
    pcre2_set_match_limit(splitter->context, UINT32_MAX);
    return IDEM_OK;
}

idem_status splitter_open(enum split_kind kind, struct splitter **out, idem_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the tokenizer");
    idem_status status = compile(*out, kind, err);
    if (status != IDEM_OK) {
        splitter_close(*out);
        *out = NULL;
    }
    return status;
}

void splitter_close(struct splitter *splitter) {
    if (!splitter) return;
    pcre2_match_context_free(splitter->context);
    pcre2_code_free(splitter->code);
    free(splitter);
}

idem_status split_cursor_open(const struct splitter *splitter, struct split_cursor **out, idem_error *err) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    *out = match ? malloc(sizeof **out) : NULL;
    if (!*out) {
        pcre2_match_data_free(match);
        return FAIL_NO_MEMORY(err, "tokenizing");
    }
    **out = (struct split_cursor){splitter, match};
    return IDEM_OK;
}

void split_cursor_close(struct split_cursor *cursor) {
    if (!cursor) return;
    pcre2_match_data_free(cursor->match);
    free(cursor);
}

idem_status split_first(struct split_cursor *cursor, struct view text, size_t *n_bytes, idem_error *err) {
    /* PCRE2's check would read all the remaining text again for each piece. */
    int code = pcre2_match(cursor->splitter->code, (PCRE2_SPTR)text.data, text.size, 0, PCRE2_NO_UTF_CHECK,
                           cursor->match, cursor->splitter->context);
    if (code < 0) return fail_pcre2(code, err);
    *n_bytes = pcre2_get_ovector_pointer(cursor->match)[1];
    return IDEM_OK;
}
