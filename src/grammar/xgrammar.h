/* XGrammar, seen from C. It is given grammars in EBNF and nothing else: schemas and regular expressions are
 * translated here, since its own translations let values through that do not validate.
 *
 * Threads may share a vocabulary and a grammar. Each object keeps alive what it was made from, so they may be
 * closed in any order. No call can be interrupted, and some may be slow: see worker.h. */
#ifndef IDEM_GRAMMAR_XGRAMMAR_H
#define IDEM_GRAMMAR_XGRAMMAR_H

#include "base/error.h"

struct xgrammar_vocabulary;
struct xgrammar_grammar;
struct xgrammar_matcher;

const char *xgrammar_version(void); /* NULL if the build left it out: whatever opens then fails */

/* A token with no text is never allowed. */
idem_status xgrammar_vocabulary_open(const char *const *tokens, const size_t *sizes, size_t n_tokens,
                                     struct xgrammar_vocabulary **out, idem_error *err);
idem_status xgrammar_vocabulary_share(const struct xgrammar_vocabulary *vocabulary,
                                      struct xgrammar_vocabulary **out, idem_error *err);
void xgrammar_vocabulary_close(struct xgrammar_vocabulary *vocabulary);

/* The first rule to match is `root`. */
idem_status xgrammar_compile(struct xgrammar_vocabulary *vocabulary, const char *ebnf,
                             struct xgrammar_grammar **out, idem_error *err);
idem_status xgrammar_grammar_share(const struct xgrammar_grammar *grammar, struct xgrammar_grammar **out,
                                   idem_error *err);
size_t
xgrammar_grammar_bytes(const struct xgrammar_grammar *grammar); /* it grows as masks are computed and kept */
void xgrammar_grammar_close(struct xgrammar_grammar *grammar);

idem_status xgrammar_matcher_open(const struct xgrammar_grammar *grammar, struct xgrammar_matcher **out,
                                  idem_error *err);
/* Fails if the grammar does not allow the text. */
idem_status xgrammar_accept(struct xgrammar_matcher *matcher, const char *text, size_t n_bytes,
                            idem_error *err);
/* Sets a bit for each token that may come next, and says whether the text may end here. */
idem_status xgrammar_fill(struct xgrammar_matcher *matcher, uint32_t *bits, size_t n_words, bool *may_end,
                          idem_error *err);
void xgrammar_matcher_close(struct xgrammar_matcher *matcher);

#endif
