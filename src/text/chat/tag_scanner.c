#include "text/chat/tag_scanner.h"

#include "text/chat/tools.h"

enum { MAX_GAP_BYTES = 64, MAX_REPEATS = 4 };

/* A spelling that ends in '=' is followed by a name. None is the start of another. */
static const struct {
    const char *spelling;
    enum tag_kind kind;
} TAGS[] = {{IDEM_REASONING_START, TAG_THINK},
            {IDEM_REASONING_END, TAG_THINK_END},
            {CALL_START, TAG_CALL},
            {CALL_END, TAG_CALL_END},
            {"</tool_calls>", TAG_CALL_END},
            {"</function_call>", TAG_CALL_END},
            {"<function=", TAG_FUNCTION},
            {"<function name=", TAG_FUNCTION},
            {"<invoke name=", TAG_FUNCTION},
            {"</function>", TAG_FUNCTION_END},
            {"</function\n", TAG_FUNCTION_END},
            {"</function=", TAG_FUNCTION_END},
            {"</invoke>", TAG_FUNCTION_END},
            {"<parameter=", TAG_PARAMETER},
            {"<parameter name=", TAG_PARAMETER},
            {"</parameter>", TAG_PARAMETER_END},
            {"</parameter\n", TAG_ODD_PARAMETER_END},
            {"</parameter=", TAG_ODD_PARAMETER_END},
            {"</parameters>", TAG_ODD_PARAMETER_END},
            {"</param>", TAG_ODD_PARAMETER_END}};

/* Steps past the word if it is there. MATCH_WAIT means that the text ends inside it. */
static enum match match_word(struct view text, size_t *at, const char *word) {
    struct view rest = view_slice(text, *at, text.size);
    if (!view_starts_with(rest, view_of(word)))
        return view_starts_with(view_of(word), rest) ? MATCH_WAIT : MATCH_NO;
    *at += strlen(word);
    return MATCH_YES;
}

static struct view unwrap(struct view name) {
    while (name.size && name.data[0] == ' ') name = view_slice(name, 1, name.size);
    while (name.size && name.data[name.size - 1] == ' ') name.size--;
    bool is_quoted = name.size > 2 && (name.data[0] == '"' || name.data[0] == '\'') &&
                     name.data[name.size - 1] == name.data[0];
    return is_quoted ? view_slice(name, 1, name.size - 1) : name;
}

/* The end of its line will do for a '>' that is missing. */
static enum match match_name(struct view text, struct tag *tag) {
    size_t end = tag->end;
    while (end < text.size && end - tag->end < IDEM_MAX_NAME && is_name_byte(text.data[end])) end++;
    if (end == text.size) return MATCH_WAIT;
    tag->name = unwrap(view_slice(text, tag->end, end));
    tag->end = end + (text.data[end] == '>');
    return tag->name.size && (text.data[end] == '>' || text.data[end] == '\n') ? MATCH_YES : MATCH_NO;
}

static enum match match_own_closing(const struct scanner *scanner, size_t *at) {
    const char *const words[] = {"</", scanner->key, ">"};
    enum match match = *scanner->key ? MATCH_YES : MATCH_NO;
    for (size_t i = 0; i < COUNT_OF(words) && match == MATCH_YES; i++)
        match = match_word(scanner->text, at, words[i]);
    return match;
}

struct tag scan_tag(const struct scanner *scanner, size_t at) {
    struct view text = scanner->text;
    struct tag tag = {TAG_NONE, at, at, view_of("")};
    if (at < text.size && text.data[at] != '<') {
        if (text.data[at] == '{') tag.kind = TAG_BRACE;
        return tag;
    }
    bool is_cut = at == text.size;
    for (size_t i = 0; i <= COUNT_OF(TAGS) && at < text.size; i++) {
        bool is_listed = i < COUNT_OF(TAGS);
        tag = (struct tag){is_listed ? TAGS[i].kind : TAG_ODD_PARAMETER_END, at, at, view_of("")};
        enum match match =
            is_listed ? match_word(text, &tag.end, TAGS[i].spelling) : match_own_closing(scanner, &tag.end);
        if (match == MATCH_YES && text.data[tag.end - 1] == '=') match = match_name(text, &tag);
        if (match == MATCH_YES && !is_cut) return tag;
        is_cut |= match == MATCH_WAIT;
    }
    if (!is_cut) return (struct tag){TAG_NONE, at, at, view_of("")};
    return (struct tag){scanner->ended ? TAG_REPLY_END : TAG_WAIT, at, text.size,
                        view_slice(text, at, text.size)};
}

struct tag scan_next_tag(const struct scanner *scanner, size_t at) {
    size_t most = MIN(scanner->text.size, at + MAX_GAP_BYTES);
    while (at < most && is_blank(scanner->text.data[at])) at++;
    return scan_tag(scanner, at);
}

/* ---- Several tags ---- */

static struct tag skip_repeats(const struct scanner *scanner, struct tag tag) {
    struct tag next = scan_next_tag(scanner, tag.end);
    for (int i = 1; i < MAX_REPEATS && next.kind == tag.kind && view_equal(next.name, tag.name); i++)
        next = scan_next_tag(scanner, next.end);
    return next;
}

static bool is_defined(const struct scanner *scanner, struct view name) {
    char key[IDEM_MAX_NAME + 1] = "";
    if (name.size >= sizeof key) return false;
    memcpy(key, name.data, name.size);
    return json_object_get(scanner->schemas, key) != NULL;
}

struct opening scan_opening(const struct scanner *scanner, size_t at, bool may_be_bare) {
    struct opening opening = {MATCH_NO, at, view_of(""), false};
    struct tag tag = scan_tag(scanner, at);
    bool is_wrapped = tag.kind == TAG_CALL;
    if (is_wrapped) tag = skip_repeats(scanner, tag);
    if (tag.kind == TAG_FUNCTION) {
        /* Qwen's system prompt shows the form of a call under this name. */
        bool is_example = view_equal(tag.name, view_of("example_function_name"));
        if (is_defined(scanner, tag.name) ? !is_wrapped && !may_be_bare : !is_wrapped || is_example)
            return opening;
        opening.name = tag.name;
        tag = skip_repeats(scanner, tag);
    }
    bool has_name = opening.name.size > 0;
    opening.end = tag.start;
    opening.is_json = tag.kind == TAG_BRACE;
    if (tag.kind == TAG_WAIT)
        opening.match = MATCH_WAIT;
    else if (opening.is_json ? is_wrapped || has_name
                             : has_name && (tag.kind == TAG_PARAMETER || is_closing_tag(tag)))
        opening.match = MATCH_YES;
    return opening;
}

enum match scan_sequel(const struct scanner *scanner, size_t at) {
    struct tag tag = scan_next_tag(scanner, at);
    switch (tag.kind) {
    case TAG_WAIT: return MATCH_WAIT;
    case TAG_PARAMETER:
    case TAG_FUNCTION_END:
    case TAG_CALL_END:
    case TAG_REPLY_END: return MATCH_YES;
    default: return scan_opening(scanner, tag.start, true).match;
    }
}

enum match scan_next_call(const struct scanner *scanner, size_t at) {
    struct tag tag = scan_next_tag(scanner, at);
    if (tag.kind == TAG_CALL_END) tag = skip_repeats(scanner, tag);
    if (tag.kind == TAG_CALL) tag = skip_repeats(scanner, tag);
    if (tag.kind == TAG_WAIT) return MATCH_WAIT;
    return tag.kind == TAG_FUNCTION && is_defined(scanner, tag.name) ? MATCH_YES : MATCH_NO;
}
