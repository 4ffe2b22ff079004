#include <stdexcept>
#include <string>
#include <vector>
#include <xgrammar/xgrammar.h>

extern "C" {
#include "grammar/xgrammar.h"
}

struct xgrammar_vocabulary {
    xgrammar::GrammarCompiler compiler;
};

struct xgrammar_grammar {
    xgrammar::CompiledGrammar compiled;
};

struct xgrammar_matcher {
    xgrammar::GrammarMatcher matcher;
};

/* XGrammar is built to call these instead of printing. */
namespace xgrammar {
[[noreturn]] void LogFatalImpl(const std::string &, int, const std::string &message) {
    throw std::runtime_error(message);
}

void LogMessageImpl(const std::string &, int, int, const std::string &) {}
} // namespace xgrammar

/* A third of this holds the masks of rules that grammars have in common, such as that of a JSON string. */
constexpr int64_t CACHE_BYTES = 192 << 20;

template <typename Action> static idem_status without_exceptions(idem_error *err, Action action) {
    try {
        action();
        return IDEM_OK;
    } catch (const std::bad_alloc &) {
        return FAIL_NO_MEMORY(err, "the grammar");
    } catch (const std::exception &exception) {
        return FAIL(err, IDEM_ERR_ARGUMENT, "the grammar: %s", exception.what());
    }
}

const char *xgrammar_version(void) { return XGRAMMAR_VERSION; }

idem_status xgrammar_vocabulary_open(const char *const *tokens, const size_t *sizes, size_t n_tokens,
                                     xgrammar_vocabulary **out, idem_error *err) {
    *out = nullptr;
    return without_exceptions(err, [&] {
        std::vector<std::string> texts;
        for (size_t i = 0; i < n_tokens; i++) texts.emplace_back(tokens[i], sizes[i]);
        xgrammar::TokenizerInfo info(texts, xgrammar::VocabType::RAW, n_tokens, std::vector<int32_t>());
        /* Computing every mask ahead takes seconds for some schemas, so each is computed at its first use. */
        *out = new xgrammar_vocabulary{{info, /*max_threads=*/1, /*cache_enabled=*/true, CACHE_BYTES,
                                        /*enable_dynamic_compilation=*/true}};
    });
}

idem_status xgrammar_vocabulary_share(const xgrammar_vocabulary *vocabulary, xgrammar_vocabulary **out,
                                      idem_error *err) {
    *out = nullptr;
    return without_exceptions(err, [&] { *out = new xgrammar_vocabulary(*vocabulary); });
}

void xgrammar_vocabulary_close(xgrammar_vocabulary *vocabulary) { delete vocabulary; }

idem_status xgrammar_compile(xgrammar_vocabulary *vocabulary, const char *ebnf, xgrammar_grammar **out,
                             idem_error *err) {
    *out = nullptr;
    return without_exceptions(
        err, [&] { *out = new xgrammar_grammar{vocabulary->compiler.CompileGrammar(std::string(ebnf))}; });
}

idem_status xgrammar_grammar_share(const xgrammar_grammar *grammar, xgrammar_grammar **out, idem_error *err) {
    *out = nullptr;
    return without_exceptions(err, [&] { *out = new xgrammar_grammar(*grammar); });
}

size_t xgrammar_grammar_bytes(const xgrammar_grammar *grammar) { return grammar->compiled.MemorySizeBytes(); }

void xgrammar_grammar_close(xgrammar_grammar *grammar) { delete grammar; }

idem_status xgrammar_matcher_open(const xgrammar_grammar *grammar, xgrammar_matcher **out, idem_error *err) {
    *out = nullptr;
    return without_exceptions(
        err, [&] { *out = new xgrammar_matcher{xgrammar::GrammarMatcher(grammar->compiled)}; });
}

idem_status xgrammar_accept(xgrammar_matcher *matcher, const char *text, size_t n_bytes, idem_error *err) {
    return without_exceptions(err, [&] {
        if (!matcher->matcher.AcceptString(std::string(text, n_bytes)))
            throw std::runtime_error("it does not allow the text so far");
    });
}

idem_status xgrammar_fill(xgrammar_matcher *matcher, uint32_t *bits, size_t n_words, bool *may_end,
                          idem_error *err) {
    return without_exceptions(err, [&] {
        int64_t shape = static_cast<int64_t>(n_words);
        DLTensor tensor = {bits, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &shape, nullptr, 0};
        matcher->matcher.FillNextTokenBitmask(&tensor);
        *may_end = matcher->matcher.IsCompleted();
    });
}

void xgrammar_matcher_close(xgrammar_matcher *matcher) { delete matcher; }
