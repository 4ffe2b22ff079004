/* The tokenizer in a GGUF file's keys. */
#include <stdlib.h>

#include "formats/gguf.h"
#include "text/tokenizer/vocabulary.h"

enum { TYPE_NORMAL = 1, TYPE_UNKNOWN, TYPE_CONTROL, TYPE_USER_DEFINED, TYPE_UNUSED };

struct arrays {
    struct gguf_string *tokens, *merges;
    int64_t *types;
    size_t n_tokens, n_merges, n_types;
};

static struct view view_of_string(struct gguf_string string) {
    return (struct view){string.data, string.size};
}

static idem_status read_pipeline(const struct gguf *gguf, struct tokenizer_source *source, idem_error *err) {
    /* GGUF records no normalizer, so the name of the pattern stands for that too. */
    static const struct {
        const char *name;
        enum split_kind split;
        bool nfc;
    } pipelines[] = {
        {"qwen35", SPLIT_QWEN35, true}, {"qwen2", SPLIT_QWEN2, true}, {"smollm", SPLIT_SMOLLM, false}};
    struct gguf_string pre = {"", 0};
    TRY(gguf_require(gguf, "tokenizer.ggml.pre", err));
    TRY(gguf_get_string(gguf, "tokenizer.ggml.pre", &pre, err));
    for (size_t i = 0; i < COUNT_OF(pipelines); i++) {
        if (!gguf_string_is(pre, pipelines[i].name)) continue;
        source->split = pipelines[i].split;
        source->nfc = pipelines[i].nfc;
        return IDEM_OK;
    }
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: tokenizer.ggml.pre is '%s'; only qwen35, qwen2 and smollm are supported", source->path,
                excerpt(pre.data, pre.size).text);
}

static idem_status read_arrays(const struct gguf *gguf, struct arrays *arrays, idem_error *err) {
    TRY(gguf_require(gguf, "tokenizer.ggml.tokens", err));
    TRY(gguf_require(gguf, "tokenizer.ggml.token_type", err));
    TRY(gguf_require(gguf, "tokenizer.ggml.merges", err));
    TRY(gguf_get_strings(gguf, "tokenizer.ggml.tokens", &arrays->tokens, &arrays->n_tokens, err));
    TRY(gguf_get_ints(gguf, "tokenizer.ggml.token_type", &arrays->types, &arrays->n_types, err));
    TRY(gguf_get_strings(gguf, "tokenizer.ggml.merges", &arrays->merges, &arrays->n_merges, err));
    if (arrays->n_types != arrays->n_tokens)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: tokenizer.ggml.token_type has %zu entries for %zu tokens",
                    gguf_path(gguf), arrays->n_types, arrays->n_tokens);
    return IDEM_OK;
}

static idem_status list_tokens(const struct arrays *arrays, struct tokenizer_source *source,
                               idem_error *err) {
    for (size_t id = 0; id < arrays->n_tokens; id++) {
        int64_t type = arrays->types[id];
        if (type < TYPE_NORMAL || type > TYPE_UNUSED)
            return FAIL(
                err, IDEM_ERR_FORMAT,
                "%s: tokenizer.ggml.token_type gives token %zu the type %lld; byte-level BPE has 1 to 5",
                source->path, id, (long long)type);
        if (type != TYPE_UNUSED)
            source->tokens[id] = (struct source_token){view_of_string(arrays->tokens[id]),
                                                       type == TYPE_NORMAL ? TOKEN_ORDINARY : TOKEN_TAG,
                                                       type != TYPE_NORMAL && type != TYPE_USER_DEFINED};
    }
    return IDEM_OK;
}

static idem_status read_notes(const struct gguf *gguf, struct tokenizer_source *source, idem_error *err) {
    static const char *const keys[] = {[NOTE_EOS] = "tokenizer.ggml.eos_token_id",
                                       [NOTE_BOS] = "tokenizer.ggml.bos_token_id",
                                       [NOTE_PAD] = "tokenizer.ggml.padding_token_id"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        int64_t id = -1;
        TRY(gguf_get_int(gguf, keys[i], &id, err));
        if (id >= 0 && (uint64_t)id < source->n_tokens) source->notes[i] = source->tokens[id].text;
    }
    int64_t adds_eos = 0;
    TRY(gguf_get_int(gguf, "tokenizer.ggml.add_eos_token", &adds_eos, err));
    if (adds_eos) source->notes[NOTE_CLOSING] = source->notes[NOTE_EOS];
    struct gguf_string template_text = {"", 0};
    TRY(gguf_get_string(gguf, "tokenizer.chat_template", &template_text, err));
    source->notes[NOTE_TEMPLATE] = view_of_string(template_text);
    return IDEM_OK;
}

static idem_status read_source(const struct gguf *gguf, struct arrays *arrays,
                               struct tokenizer_source *source, idem_error *err) {
    TRY(read_pipeline(gguf, source, err));
    TRY(read_arrays(gguf, arrays, err));
    TRY(source_allocate(source, arrays->n_tokens, arrays->n_merges, err));
    TRY(list_tokens(arrays, source, err));
    for (size_t rank = 0; rank < arrays->n_merges; rank++)
        TRY(source_set_merge(source, rank, view_of_string(arrays->merges[rank]), err));
    return read_notes(gguf, source, err);
}

idem_status tokenizer_open_gguf(const struct gguf *gguf, int n_vocab, struct tokenizer **out,
                                idem_error *err) {
    *out = NULL;
    struct gguf_string kind = {"none", strlen("none")};
    TRY(gguf_get_string(gguf, "tokenizer.ggml.model", &kind, err));
    if (gguf_string_is(kind, "none") || gguf_string_is(kind, "no_vocab")) return IDEM_OK;
    if (!gguf_string_is(kind, "gpt2"))
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: tokenizer.ggml.model is '%s'; only gpt2 (byte-level BPE) is supported",
                    gguf_path(gguf), excerpt(kind.data, kind.size).text);
    struct arrays arrays = {0};
    struct tokenizer_source source = {.path = gguf_path(gguf)};
    idem_status status = read_source(gguf, &arrays, &source, err);
    if (status == IDEM_OK) status = tokenizer_build(&source, n_vocab, out, err);
    source_free(&source);
    free(arrays.tokens);
    free(arrays.merges);
    free(arrays.types);
    return status;
}
