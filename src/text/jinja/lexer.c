#include "text/jinja/lexer.h"

#include <errno.h>
#include <stdlib.h>

/* The source ends in a NUL, so a look at the bytes ahead stops there. */
static const char *ahead(const struct lexer *lexer) { return lexer->source.data + lexer->at; }

static bool starts_with(const char *bytes, const char *start) {
    return strncmp(bytes, start, strlen(start)) == 0;
}

static bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

static bool is_name_start(char byte) {
    return byte == '_' || (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z');
}

static struct text source_text(const struct lexer *lexer, size_t start, size_t end) {
    return (struct text){view_slice(lexer->source, start, end), NULL};
}

static void skip_spaces(struct lexer *lexer) {
    struct text rest = source_text(lexer, lexer->at, lexer->source.size);
    lexer->at = lexer->source.size - text_strip(lexer->run, rest, SIDE_START, NULL).view.size;
}

static void count_lines(struct lexer *lexer) {
    for (; lexer->n_counted < lexer->at; lexer->n_counted++)
        lexer->run->line += lexer->source.data[lexer->n_counted] == '\n';
}

static struct lexeme take_bytes(struct lexer *lexer, enum lexeme_kind kind, size_t n_bytes) {
    struct lexeme lexeme = {kind, .spelling = {ahead(lexer), n_bytes}};
    lexer->at += n_bytes;
    return lexeme;
}

/* ---- Inside a tag ---- */

static int32_t read_digits(struct lexer *lexer, int base, size_t fewest, size_t most) {
    char digits[9] = "";
    size_t n_digits = MIN(strspn(ahead(lexer), base == 8 ? "01234567" : "0123456789abcdefABCDEF"), most);
    memcpy(digits, ahead(lexer), n_digits);
    lexer->at += n_digits;
    long code = strtol(digits, NULL, base);
    if (n_digits < fewest || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
        RUN_REFUSE(lexer->run, "a string has an escape that is no character");
    return (int32_t)code;
}

/* After a backslash. As in Python, one that starts no escape stands for itself. */
static void read_escape(struct lexer *lexer, struct text *text) {
    static const char LETTERS[] = "\\'\"abfnrtv", MEANINGS[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = *ahead(lexer);
    const char *simple = memchr(LETTERS, letter, sizeof LETTERS - 1);
    size_t n_hex = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (letter == 'N') RUN_REFUSE(lexer->run, "the escape '\\N' is not supported");
    if (simple || n_hex || letter == '\n') lexer->at++;
    if (simple)
        text_append_code(lexer->run, text, MEANINGS[simple - LETTERS], 0);
    else if (n_hex)
        text_append_code(lexer->run, text, read_digits(lexer, 16, n_hex, n_hex), 0);
    else if (letter >= '0' && letter <= '7')
        text_append_code(lexer->run, text, read_digits(lexer, 8, 1, 3), 0);
    else if (letter != '\n')
        text_append_own(lexer->run, text, "\\");
}

static struct lexeme read_string(struct lexer *lexer) {
    size_t start = lexer->at;
    const char stops[] = {lexer->source.data[lexer->at++], '\\', '\0'};
    struct text text = text_of("");
    for (;;) {
        size_t n_plain = strcspn(ahead(lexer), stops);
        text_append(lexer->run, &text, source_text(lexer, lexer->at, lexer->at + n_plain));
        lexer->at += n_plain;
        if (!*ahead(lexer)) RUN_REFUSE(lexer->run, "a string is not closed");
        if (lexer->source.data[lexer->at++] != '\\') break;
        read_escape(lexer, &text);
    }
    text.store = NULL; /* every thread's runs share it, so none may grow it in place */
    return (struct lexeme){LEXEME_CONSTANT, view_slice(lexer->source, start, lexer->at), value_text(text)};
}

/* After a dot, digits are an index: `pairs.0.1`. */
static struct lexeme read_number(struct lexer *lexer) {
    const char *start = ahead(lexer);
    char *end;
    errno = 0;
    struct value value = value_int(strtoll(start, &end, 10));
    bool is_float = (*end == '.' && is_digit(end[1])) || *end == 'e' || *end == 'E';
    if (is_float && start[-1] != '.') value = value_float(strtod(start, &end));
    if (errno || is_name_start(*end)) RUN_REFUSE(lexer->run, "the number '%.20s' is not supported", start);
    struct lexeme lexeme = take_bytes(lexer, LEXEME_CONSTANT, (size_t)(end - start));
    lexeme.value = value;
    return lexeme;
}

static struct lexeme read_sign(struct lexer *lexer) {
    static const char *const PAIRS[] = {"==", "!=", "<=", ">=", "//", "**"};
    for (size_t i = 0; i < COUNT_OF(PAIRS); i++)
        if (starts_with(ahead(lexer), PAIRS[i])) return take_bytes(lexer, LEXEME_SIGN, 2);
    if (strchr("([{", *ahead(lexer))) lexer->n_brackets++;
    if (strchr(")]}", *ahead(lexer)) && lexer->n_brackets) lexer->n_brackets--;
    size_t end = lexer->at;
    utf8_next(lexer->source, &end);
    return take_bytes(lexer, LEXEME_SIGN, end - lexer->at);
}

/* After a tag's end, whose first byte was `control`. */
static void trim_after_tag(struct lexer *lexer, char control, bool is_block) {
    if (control == '-')
        skip_spaces(lexer);
    else if (is_block && control != '+' && *ahead(lexer) == '\n')
        lexer->at++;
}

static struct lexeme read_in_tag(struct lexer *lexer) {
    skip_spaces(lexer);
    count_lines(lexer);
    const char *bytes = ahead(lexer);
    if (!*bytes) return take_bytes(lexer, LEXEME_END, 0);
    bool is_block = *lexer->tag_end == '%', has_control = *bytes == '-' || (is_block && *bytes == '+');
    if (lexer->n_brackets == 0 && starts_with(bytes + has_control, lexer->tag_end)) {
        lexer->at += has_control;
        struct lexeme end = take_bytes(lexer, LEXEME_SIGN, 2);
        lexer->tag_end = NULL;
        trim_after_tag(lexer, *bytes, is_block);
        return end;
    }
    if (*bytes == '"' || *bytes == '\'') return read_string(lexer);
    if (is_digit(*bytes)) return read_number(lexer);
    if (!is_name_start(*bytes)) return read_sign(lexer);
    size_t n_bytes = 1;
    while (is_name_start(bytes[n_bytes]) || is_digit(bytes[n_bytes])) n_bytes++;
    return take_bytes(lexer, LEXEME_NAME, n_bytes);
}

/* ---- Between tags ---- */

static bool is_tag_start(const char *bytes) { return bytes[0] == '{' && bytes[1] && strchr("{%#", bytes[1]); }

/* Up to the next tag, less the white space that the tag takes. */
static struct text read_data(struct lexer *lexer) {
    size_t start = lexer->at;
    while (*ahead(lexer) && !is_tag_start(ahead(lexer))) lexer->at++;
    struct text data = source_text(lexer, start, lexer->at);
    const char *tag = ahead(lexer);
    if (!*tag) return data;
    struct text stripped = text_strip(lexer->run, data, SIDE_END, NULL);
    if (tag[2] == '-') return stripped;
    if (tag[2] == '+' || tag[1] == '{') return data;
    const char *line_end = memrchr(data.view.data, '\n', data.view.size);
    size_t line_start = line_end ? (size_t)(line_end + 1 - data.view.data) : 0;
    bool starts_line = line_end || start == 0 || data.view.data[-1] == '\n';
    return starts_line && stripped.view.size <= line_start ? text_slice(data, 0, line_start) : data;
}

static void skip_comment(struct lexer *lexer) {
    const char *body = ahead(lexer), *end = strstr(body, "#}");
    if (!end) RUN_REFUSE(lexer->run, "a comment is not closed");
    lexer->at += (size_t)(end - body) + 2;
    trim_after_tag(lexer, end[end > body ? -1 : 0], true);
}

static struct lexeme read_between_tags(struct lexer *lexer) {
    for (;;) {
        count_lines(lexer);
        if (!*ahead(lexer)) return take_bytes(lexer, LEXEME_END, 0);
        if (!is_tag_start(ahead(lexer))) {
            struct text data = read_data(lexer);
            if (data.view.size) return (struct lexeme){LEXEME_DATA, data.view, value_text(data)};
            continue;
        }
        struct lexeme opening = take_bytes(lexer, LEXEME_SIGN, 2);
        lexer->at += *ahead(lexer) == '-' || *ahead(lexer) == '+';
        if (opening.spelling.data[1] != '#') {
            lexer->tag_end = opening.spelling.data[1] == '{' ? "}}" : "%}";
            return opening;
        }
        skip_comment(lexer);
    }
}

struct lexeme lexer_take(struct lexer *lexer) {
    struct lexeme taken = lexer->next;
    lexer->next = lexer->tag_end ? read_in_tag(lexer) : read_between_tags(lexer);
    return taken;
}

/* Every line end becomes LF, and the last one is dropped. */
void lexer_start(struct lexer *lexer, struct run *run, struct view source) {
    size_t n_valid = strnlen(source.data, utf8_valid_prefix(source)), size = 0;
    if (n_valid < source.size) RUN_REFUSE(run, "it is not UTF-8 text at byte offset %zu", n_valid);
    char *copy = run_alloc(run, source.size + 1);
    for (size_t i = 0; i < source.size; i++) {
        if (source.data[i] == '\r')
            copy[size++] = '\n';
        else if (source.data[i] != '\n' || i == 0 || source.data[i - 1] != '\r')
            copy[size++] = source.data[i];
    }
    if (size && copy[size - 1] == '\n') size--;
    copy[size] = '\0';
    *lexer = (struct lexer){.run = run, .source = {copy, size}};
    run->line = 1;
    lexer_take(lexer);
}
