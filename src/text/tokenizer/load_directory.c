/* The tokenizer in a Hugging Face directory. */
#include <stdlib.h>

#include "formats/json_file.h"
#include "formats/text_file.h"
#include "text/tokenizer/pipeline.h"

struct files {
    char *tokenizer_path, *config_path, *template_path;
    json_t *tokenizer, *config; /* config may be NULL */
    struct buffer template_text;
};

static idem_status check_id(const char *path, struct view text, bool valid, idem_error *err) {
    if (valid) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: the id of token '%s' is not a whole number below %d", path,
                quote(text).text, MAX_VOCABULARY);
}

/* Ids come in any order, so the list grows by doubling. */
static idem_status reach_id(struct tokenizer_source *source, size_t id, idem_error *err) {
    if (id < source->n_tokens) return IDEM_OK;
    size_t n_tokens = MAX(id + 1, 2 * source->n_tokens);
    struct source_token *tokens = realloc(source->tokens, n_tokens * sizeof *tokens);
    if (!tokens) return FAIL_NO_MEMORY(err, "the vocabulary");
    memset(tokens + source->n_tokens, 0, (n_tokens - source->n_tokens) * sizeof *tokens);
    source->tokens = tokens;
    source->n_tokens = n_tokens;
    return IDEM_OK;
}

/* An added token may repeat an entry of the vocabulary, or of the other file, but not contradict it. */
static idem_status set_token(struct tokenizer_source *source, const char *path, size_t id,
                             struct source_token token, idem_error *err) {
    TRY(reach_id(source, id, err));
    struct source_token *slot = &source->tokens[id];
    if (slot->kind != TOKEN_UNUSED && !view_equal(slot->text, token.text))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: id %zu is given to both '%s' and '%s'", path, id,
                    quote(slot->text).text, quote(token.text).text);
    *slot = token;
    return IDEM_OK;
}

static idem_status read_vocab(json_t *vocab, struct tokenizer_source *source, idem_error *err) {
    for (void *entry = json_object_iter(vocab); entry; entry = json_object_iter_next(vocab, entry)) {
        struct view text = view_of(json_object_iter_key(entry));
        int64_t id = 0;
        bool valid = json_whole_number(json_object_iter_value(entry), 0, MAX_VOCABULARY - 1, &id);
        TRY(check_id(source->path, text, valid, err));
        TRY(set_token(source, source->path, (size_t)id, (struct source_token){text, .kind = TOKEN_ORDINARY},
                      err));
    }
    return IDEM_OK;
}

static idem_status read_added_token(const json_t *token, const char *path, int64_t id,
                                    struct tokenizer_source *source, idem_error *err) {
    static const char *const settings[] = {"lstrip", "rstrip", "single_word"};
    struct view text = view_of_json(json_object_get(token, "content"));
    TRY(check_id(path, text, id >= 0 && id < MAX_VOCABULARY, err));
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (json_is_true(json_object_get(token, settings[i])))
            return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: added token '%s' sets %s, which is not supported",
                        path, quote(text).text, settings[i]);
    enum token_kind kind =
        json_is_true(json_object_get(token, "normalized")) ? TOKEN_NORMALIZED_TAG : TOKEN_TAG;
    bool is_special = json_is_true(json_object_get(token, "special"));
    return set_token(source, path, (size_t)id, (struct source_token){text, kind, is_special}, err);
}

static idem_status read_added_tokens(const struct files *files, struct tokenizer_source *source,
                                     idem_error *err) {
    const json_t *list = json_object_get(files->tokenizer, "added_tokens");
    json_t *by_id = json_object_get(files->config, "added_tokens_decoder");
    if (list && !json_is_array(list))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: added_tokens is not a list", files->tokenizer_path);
    if (by_id && !json_is_object(by_id))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: added_tokens_decoder is not an object", files->config_path);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *token = json_array_get(list, i);
        int64_t id;
        if (!json_whole_number(json_object_get(token, "id"), 0, MAX_VOCABULARY, &id)) id = -1;
        TRY(read_added_token(token, files->tokenizer_path, id, source, err));
    }
    for (void *entry = json_object_iter(by_id); entry; entry = json_object_iter_next(by_id, entry)) {
        const char *key = json_object_iter_key(entry);
        char *end;
        int64_t id = strtoll(key, &end, 10);
        if (end == key || *end) id = -1;
        TRY(read_added_token(json_object_iter_value(entry), files->config_path, id, source, err));
    }
    return IDEM_OK;
}

static idem_status read_merges(const json_t *merges, struct tokenizer_source *source, idem_error *err) {
    for (size_t rank = 0; rank < source->n_merges; rank++) {
        const json_t *merge = json_array_get(merges, rank);
        const json_t *left = json_array_get(merge, 0), *right = json_array_get(merge, 1);
        if (json_is_string(merge))
            TRY(source_set_merge(source, rank, view_of_json(merge), err));
        else if (json_array_size(merge) == 2 && json_is_string(left) && json_is_string(right))
            source->merges[rank] = (struct source_merge){view_of_json(left), view_of_json(right)};
        else
            return FAIL(err, IDEM_ERR_FORMAT, "%s: merge %zu is neither a string nor a pair of strings",
                        source->path, rank);
    }
    return IDEM_OK;
}

/* A string, or a list of named templates, of which a conversation without tools takes "default". */
static struct view template_in_config(const json_t *config) {
    const json_t *templates = json_object_get(config, "chat_template");
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        if (view_equal(view_of_json(json_object_get(entry, "name")), view_of("default")))
            return view_of_json(json_object_get(entry, "template"));
    }
    return view_of_json(templates);
}

/* A failed download leaves a line such as "Entry not found", with neither Jinja nor a tag in it. It would be
 * the prompt of every chat. */
static idem_status check_template(const char *path, struct view text, idem_error *err) {
    if (!text.size || view_find(text, "{") < text.size || view_find(text, "<|") < text.size) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: not a Jinja template (it starts with '%s'); download it again",
                path, excerpt_start(text).text);
}

/* The token that a post-processor, or one of a sequence of them, puts after a text. NULL if there is none. */
static const json_t *find_closing_token(const json_t *processor) {
    const json_t *steps = json_object_get(processor, "processors"),
                 *items = json_object_get(processor, "single");
    for (size_t i = 0; i < json_array_size(steps) && !items; i++)
        items = json_object_get(json_array_get(steps, i), "single");
    const json_t *last = json_array_get(items, json_array_size(items) - 1);
    return json_object_get(json_object_get(last, "SpecialToken"), "id");
}

static idem_status read_notes(struct files *files, struct tokenizer_source *source, idem_error *err) {
    static const char *const keys[] = {
        [NOTE_EOS] = "eos_token", [NOTE_BOS] = "bos_token", [NOTE_PAD] = "pad_token"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *token = json_object_get(files->config, keys[i]);
        source->notes[i] = view_of_json(json_is_object(token) ? json_object_get(token, "content") : token);
    }
    source->notes[NOTE_CLOSING] =
        view_of_json(find_closing_token(json_object_get(files->tokenizer, "post_processor")));
    source->notes[NOTE_TEMPLATE] = template_in_config(files->config);
    if (path_exists(files->template_path)) {
        TRY(text_file_read(files->template_path, &files->template_text, err));
        source->notes[NOTE_TEMPLATE] = (struct view){files->template_text.data, files->template_text.size};
        TRY(check_template(files->template_path, source->notes[NOTE_TEMPLATE], err));
    }
    return IDEM_OK;
}

static idem_status read_source(struct files *files, struct tokenizer_source *source, idem_error *err) {
    TRY(json_file_read(files->tokenizer_path, &files->tokenizer, err));
    if (path_exists(files->config_path)) TRY(json_file_read(files->config_path, &files->config, err));
    const json_t *model = json_object_get(files->tokenizer, "model");
    if (!json_is_object(model))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: has no \"model\" object, so it is no tokenizer", source->path);
    TRY(pipeline_read(files->tokenizer, source, err));
    json_t *vocab = json_object_get(model, "vocab"), *merges = json_object_get(model, "merges");
    if (!json_is_object(vocab) || !json_is_array(merges))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: model.vocab must be an object, and model.merges a list",
                    source->path);
    TRY(source_allocate(source, 0, json_array_size(merges), err));
    TRY(read_vocab(vocab, source, err));
    TRY(read_added_tokens(files, source, err));
    TRY(read_merges(merges, source, err));
    return read_notes(files, source, err);
}

idem_status tokenizer_open_directory(const char *directory, int n_vocab, struct tokenizer **out,
                                     idem_error *err) {
    *out = NULL;
    struct files files = {.tokenizer_path = path_join(directory, "tokenizer.json"),
                          .config_path = path_join(directory, "tokenizer_config.json"),
                          .template_path = path_join(directory, "chat_template.jinja")};
    struct tokenizer_source source = {.path = files.tokenizer_path};
    idem_status status = IDEM_OK;
    if (!files.tokenizer_path || !files.config_path || !files.template_path) {
        status = FAIL_NO_MEMORY(err, "the tokenizer");
    } else if (path_exists(files.tokenizer_path)) {
        status = read_source(&files, &source, err);
        if (status == IDEM_OK) status = tokenizer_build(&source, n_vocab, out, err);
    }
    source_free(&source);
    json_decref(files.tokenizer);
    json_decref(files.config);
    buffer_free(&files.template_text);
    free(files.tokenizer_path);
    free(files.config_path);
    free(files.template_path);
    return status;
}
