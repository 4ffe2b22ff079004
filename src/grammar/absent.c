/* Stands in for xgrammar.cc in a build without XGrammar. Nothing opens, so the other calls are never reached.
 */
#include "grammar/xgrammar.h"

#ifndef IDEM_HAS_XGRAMMAR
#pragma GCC diagnostic ignored "-Wunused-parameter"

static idem_status refuse(idem_error *err) {
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "this build of idem has no structured output, since XGrammar was left out of it");
}

const char *xgrammar_version(void) { return NULL; }

idem_status xgrammar_vocabulary_open(const char *const *tokens, const size_t *sizes, size_t n_tokens,
                                     struct xgrammar_vocabulary **out, idem_error *err) {
    return refuse(err);
}

idem_status xgrammar_vocabulary_share(const struct xgrammar_vocabulary *vocabulary,
                                      struct xgrammar_vocabulary **out, idem_error *err) {
    return refuse(err);
}

void xgrammar_vocabulary_close(struct xgrammar_vocabulary *vocabulary) {}

idem_status xgrammar_compile(struct xgrammar_vocabulary *vocabulary, const char *ebnf,
                             struct xgrammar_grammar **out, idem_error *err) {
    return refuse(err);
}

idem_status xgrammar_grammar_share(const struct xgrammar_grammar *grammar, struct xgrammar_grammar **out,
                                   idem_error *err) {
    return refuse(err);
}

size_t xgrammar_grammar_bytes(const struct xgrammar_grammar *grammar) { return 0; }

void xgrammar_grammar_close(struct xgrammar_grammar *grammar) {}

idem_status xgrammar_matcher_open(const struct xgrammar_grammar *grammar, struct xgrammar_matcher **out,
                                  idem_error *err) {
    return refuse(err);
}

idem_status xgrammar_accept(struct xgrammar_matcher *matcher, const char *text, size_t n_bytes,
                            idem_error *err) {
    return refuse(err);
}

/* NOLINTNEXTLINE(readability-non-const-parameter) */
idem_status xgrammar_fill(struct xgrammar_matcher *matcher, uint32_t *bits, size_t n_words, bool *may_end,
                          idem_error *err) {
    return refuse(err);
}

void xgrammar_matcher_close(struct xgrammar_matcher *matcher) {}
#endif
