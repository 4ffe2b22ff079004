/* What the grammars of one model share: its vocabulary, and the grammars that were compiled last. */
#ifndef IDEM_GRAMMAR_COMPILER_H
#define IDEM_GRAMMAR_COMPILER_H

#include <pthread.h>

#include "base/buffer.h"
#include "grammar/xgrammar.h"

enum { MAX_CACHED_GRAMMARS = 64 };

struct token_list {
    int32_t *ids;
    size_t n_ids;
};

/* A token that would end the reasoning before its last byte, once n_matched bytes of the tag have been
 * written. */
struct overrun {
    int32_t id;
    size_t n_matched;
};

/* Read-only once a grammar has been opened. */
struct lexicon {
    int32_t reasoning_start, reasoning_end; /* -1 unless the tag is one token */
    struct token_list gap;                  /* that templates put after the reasoning */
    struct token_list ending;               /* of reasoning that is cut off, with the gap */
    struct buffer stop_ids;                 /* of int32_t */
    struct buffer line_breaks;              /* of int32_t: the tokens that start with one */
    struct buffer overruns;                 /* of struct overrun */
};

struct cached_grammar {
    char *ebnf;
    struct xgrammar_grammar *grammar;
};

struct idem_grammar_compiler {
    const idem_model *model;
    pthread_mutex_t lock; /* of the rest, which is set up at its first use */
    bool has_lexicon;
    struct lexicon lexicon;
    struct xgrammar_vocabulary *vocabulary;
    struct cached_grammar cache[MAX_CACHED_GRAMMARS]; /* the latest first */
    size_t n_cached;
};

idem_status compiler_prepare_lexicon(idem_grammar_compiler *compiler, idem_error *err);
idem_status compiler_compile(idem_grammar_compiler *compiler, const char *ebnf, struct xgrammar_grammar **out,
                             idem_error *err);

/* Looks for IDEM_REASONING_END in a text, of which *n_matched bytes came before. Returns how many bytes are
 * read: all of them, or those up to the end of the tag. */
size_t match_reasoning_end(const char *text, size_t n_bytes, size_t *n_matched);

#endif
