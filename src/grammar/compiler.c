#include "grammar/compiler.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "grammar/worker.h"
#include "model/model.h"

#define MAX_CACHED_BYTES ((size_t)256 << 20)

idem_status idem_grammar_compiler_open(const idem_model *model, idem_grammar_compiler **out,
                                       idem_error *err) {
    *out = malloc(sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the grammars");
    **out = (idem_grammar_compiler){.model = model, .lock = PTHREAD_MUTEX_INITIALIZER};
    return IDEM_OK;
}

static void lexicon_free(struct lexicon *lexicon) {
    free(lexicon->gap.ids);
    free(lexicon->ending.ids);
    buffer_free(&lexicon->stop_ids);
    buffer_free(&lexicon->line_breaks);
    buffer_free(&lexicon->overruns);
    *lexicon = (struct lexicon){0};
}

static void drop_oldest(idem_grammar_compiler *compiler) {
    struct cached_grammar *oldest = &compiler->cache[--compiler->n_cached];
    free(oldest->ebnf);
    xgrammar_grammar_close(oldest->grammar);
}

void idem_grammar_compiler_close(idem_grammar_compiler *compiler) {
    if (!compiler) return;
    while (compiler->n_cached) drop_oldest(compiler);
    xgrammar_vocabulary_close(compiler->vocabulary);
    lexicon_free(&compiler->lexicon);
    free(compiler);
}

/* ---- The vocabulary ---- */

size_t match_reasoning_end(const char *text, size_t n_bytes, size_t *n_matched) {
    static const char TAG[] = IDEM_REASONING_END;
    size_t n_read = 0;
    for (; n_read < n_bytes && TAG[*n_matched]; n_read++)
        *n_matched = text[n_read] == TAG[*n_matched] ? *n_matched + 1 : text[n_read] == TAG[0];
    return n_read;
}

static void classify_token(const idem_model *model, int32_t id, struct lexicon *lexicon) {
    size_t n_bytes;
    const char *text = idem_token_bytes(model, id, &n_bytes);
    if (model_is_stop_token(model, id)) buffer_append(&lexicon->stop_ids, &id, sizeof id);
    if (n_bytes && text[0] == '\n') buffer_append(&lexicon->line_breaks, &id, sizeof id);
    if (n_bytes < 2 || !memchr(text, '>', n_bytes - 1)) return;
    for (size_t n_before = 0; n_before < strlen(IDEM_REASONING_END); n_before++) {
        size_t n_matched = n_before;
        if (match_reasoning_end(text, n_bytes, &n_matched) < n_bytes)
            buffer_append(&lexicon->overruns, &(struct overrun){id, n_before}, sizeof(struct overrun));
    }
}

static idem_status tokenize(const idem_model *model, const char *text, struct token_list *list,
                            idem_error *err) {
    return idem_tokenize(model, text, strlen(text), &list->ids, &list->n_ids, err);
}

static idem_status find_tag(const idem_model *model, const char *tag, int32_t *id, idem_error *err) {
    struct token_list list;
    TRY(tokenize(model, tag, &list, err));
    *id = list.n_ids == 1 ? list.ids[0] : -1;
    free(list.ids);
    return IDEM_OK;
}

static idem_status read_lexicon(const idem_model *model, struct lexicon *lexicon, idem_error *err) {
    TRY(find_tag(model, IDEM_REASONING_START, &lexicon->reasoning_start, err));
    TRY(find_tag(model, IDEM_REASONING_END, &lexicon->reasoning_end, err));
    TRY(tokenize(model, "\n\n", &lexicon->gap, err));
    TRY(tokenize(model, "\n" IDEM_REASONING_END "\n\n", &lexicon->ending, err));
    for (int32_t id = 0; id < idem_model_describe(model)->n_vocab; id++) classify_token(model, id, lexicon);
    bool failed = lexicon->stop_ids.failed || lexicon->line_breaks.failed || lexicon->overruns.failed;
    return failed ? FAIL_NO_MEMORY(err, "the vocabulary") : IDEM_OK;
}

idem_status compiler_prepare_lexicon(idem_grammar_compiler *compiler, idem_error *err) {
    pthread_mutex_lock(&compiler->lock);
    idem_status status =
        compiler->has_lexicon ? IDEM_OK : read_lexicon(compiler->model, &compiler->lexicon, err);
    compiler->has_lexicon = status == IDEM_OK;
    if (status != IDEM_OK) lexicon_free(&compiler->lexicon);
    pthread_mutex_unlock(&compiler->lock);
    return status;
}

static bool is_control_token(const char *text, size_t n_bytes) {
    return n_bytes > 4 && memcmp(text, "<|", 2) == 0 && memcmp(text + n_bytes - 2, "|>", 2) == 0;
}

/* Stop tokens and control tokens get no text, so no grammar allows them. */
static idem_status open_vocabulary(const idem_model *model, struct xgrammar_vocabulary **out,
                                   idem_error *err) {
    int32_t n_vocab = idem_model_describe(model)->n_vocab;
    const char **texts = calloc((size_t)n_vocab, sizeof *texts);
    size_t *sizes = calloc((size_t)n_vocab, sizeof *sizes);
    for (int32_t id = 0; id < n_vocab && texts && sizes; id++) {
        texts[id] = idem_token_bytes(model, id, &sizes[id]);
        if (model_is_stop_token(model, id) || is_control_token(texts[id], sizes[id])) sizes[id] = 0;
    }
    idem_status status = texts && sizes ? xgrammar_vocabulary_open(texts, sizes, (size_t)n_vocab, out, err)
                                        : FAIL_NO_MEMORY(err, "the vocabulary");
    free((void *)texts);
    free(sizes);
    return status;
}

/* ---- Compiling ---- */

struct compilation {
    struct xgrammar_vocabulary *vocabulary;
    struct cached_grammar result;
    idem_error error;
};

static void compile(void *state) {
    struct compilation *compilation = state;
    xgrammar_compile(compilation->vocabulary, compilation->result.ebnf, &compilation->result.grammar,
                     &compilation->error);
}

static void release_compilation(void *state) {
    struct compilation *compilation = state;
    xgrammar_vocabulary_close(compilation->vocabulary);
    xgrammar_grammar_close(compilation->result.grammar);
    free(compilation->result.ebnf);
    free(compilation);
}

/* Under the lock. Returns whether the grammar is cached, in which case it is now the first. */
static bool bring_forward(idem_grammar_compiler *compiler, const char *ebnf) {
    for (size_t i = 0; i < compiler->n_cached; i++) {
        const struct cached_grammar found = compiler->cache[i];
        if (strcmp(found.ebnf, ebnf) != 0) continue;
        memmove(compiler->cache + 1, compiler->cache, i * sizeof found);
        compiler->cache[0] = found;
        return true;
    }
    return false;
}

/* Under the lock. Takes the grammar, and makes it the first. */
static void add_to_cache(idem_grammar_compiler *compiler, struct cached_grammar *added) {
    size_t n_kept = 0, n_bytes = 0;
    for (; n_kept < MIN(compiler->n_cached, MAX_CACHED_GRAMMARS - 1); n_kept++) {
        n_bytes +=
            strlen(compiler->cache[n_kept].ebnf) + xgrammar_grammar_bytes(compiler->cache[n_kept].grammar);
        if (n_bytes > MAX_CACHED_BYTES) break;
    }
    while (compiler->n_cached > n_kept) drop_oldest(compiler);
    memmove(compiler->cache + 1, compiler->cache, compiler->n_cached++ * sizeof *added);
    compiler->cache[0] = *added;
    *added = (struct cached_grammar){0};
}

/* If another request compiled the same grammar meanwhile, both use that one, and so share its masks. */
static idem_status run_compilation(idem_grammar_compiler *compiler, struct worker *worker,
                                   struct compilation *compilation, struct xgrammar_grammar **out,
                                   idem_error *err) {
    if (!compilation->result.ebnf) return FAIL_NO_MEMORY(err, "the grammar");
    TRY(xgrammar_vocabulary_share(compiler->vocabulary, &compilation->vocabulary, err));
    TRY(worker_start(worker, err));
    for (bool is_done = false; !is_done;) TRY(worker_wait(worker, clock_seconds() + 0.1, &is_done, err));
    TRY(error_pass_on(&compilation->error, err));
    pthread_mutex_lock(&compiler->lock);
    if (!bring_forward(compiler, compilation->result.ebnf)) add_to_cache(compiler, &compilation->result);
    idem_status status = xgrammar_grammar_share(compiler->cache[0].grammar, out, err);
    pthread_mutex_unlock(&compiler->lock);
    return status;
}

idem_status compiler_compile(idem_grammar_compiler *compiler, const char *ebnf, struct xgrammar_grammar **out,
                             idem_error *err) {
    *out = NULL;
    pthread_mutex_lock(&compiler->lock);
    idem_status status =
        compiler->vocabulary ? IDEM_OK : open_vocabulary(compiler->model, &compiler->vocabulary, err);
    if (bring_forward(compiler, ebnf)) status = xgrammar_grammar_share(compiler->cache[0].grammar, out, err);
    pthread_mutex_unlock(&compiler->lock);
    if (status != IDEM_OK || *out) return status;

    struct compilation *compilation = calloc(1, sizeof *compilation);
    if (!compilation) return FAIL_NO_MEMORY(err, "the grammar");
    compilation->result.ebnf = strdup(ebnf);
    struct worker *worker;
    TRY(worker_open(compile, release_compilation, compilation, &worker, err));
    status = run_compilation(compiler, worker, compilation, out, err);
    worker_close(worker);
    return status;
}
