/* The text is rewritten as strict JSON, which Jansson then reads. */
#include "text/chat/near_json.h"

#include <strings.h>

#include "base/buffer.h"
#include "base/json/exact.h"

struct rewriter {
    struct view rest;
    struct buffer out;
};

static bool is_one_of(char byte, const char *set) { return byte && strchr(set, byte); }

static bool sees(const struct rewriter *rewriter, const char *set) {
    return rewriter->rest.size && is_one_of(rewriter->rest.data[0], set);
}

static struct view take(struct rewriter *rewriter, size_t n_bytes) {
    struct view taken = view_slice(rewriter->rest, 0, MIN(n_bytes, rewriter->rest.size));
    rewriter->rest = view_slice(rewriter->rest, taken.size, rewriter->rest.size);
    return taken;
}

static void copy(struct rewriter *rewriter, size_t n_bytes) {
    struct view taken = take(rewriter, n_bytes);
    buffer_append(&rewriter->out, taken.data, taken.size);
}

static size_t count_run(struct view text, size_t start, const char *set) {
    size_t end = start;
    while (end < text.size && is_one_of(text.data[end], set)) end++;
    return end - start;
}

/* Skips white space and comments. Returns whether a line ended in them. */
static bool skip_blanks(struct rewriter *rewriter) {
    bool line_ended = false;
    for (;;) {
        if (sees(rewriter, " \t\r\n"))
            line_ended |= take(rewriter, 1).data[0] == '\n';
        else if (view_starts_with(rewriter->rest, view_of("//")))
            take(rewriter, view_find(rewriter->rest, "\n"));
        else if (view_starts_with(rewriter->rest, view_of("/*")))
            take(rewriter, view_find(rewriter->rest, "*/") + 2);
        else
            return line_ended;
    }
}

/* ---- Scalars ---- */

#define DIGITS "0123456789"
#define WORD_BYTES DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_$+-."

static void rewrite_escape(struct rewriter *rewriter) {
    struct view escape = view_slice(rewriter->rest, 0, MIN(rewriter->rest.size, 6));
    char letter = escape.data[escape.size > 1];
    if (is_one_of(letter, "\"\\/bfnrt") ||
        (letter == 'u' && count_run(escape, 2, DIGITS "abcdefABCDEF") == 4)) {
        copy(rewriter, 2);
        return;
    }
    take(rewriter, letter == '\'' ? 2 : 1);
    buffer_append_text(&rewriter->out, letter == '\'' ? "'" : "\\\\");
}

static bool rewrite_string(struct rewriter *rewriter) {
    char quote = take(rewriter, 1).data[0];
    buffer_append_text(&rewriter->out, "\"");
    while (rewriter->rest.size && rewriter->rest.data[0] != quote) {
        uint8_t byte = (uint8_t)rewriter->rest.data[0];
        if (byte == '\\') {
            rewrite_escape(rewriter);
        } else if (byte < ' ' || byte == '"') {
            take(rewriter, 1);
            buffer_printf(&rewriter->out, "\\u%04x", byte);
        } else {
            copy(rewriter, 1);
        }
    }
    buffer_append_text(&rewriter->out, "\"");
    return take(rewriter, 1).size == 1;
}

/* It must be finite as a double, or most clients could not read it. */
static bool rewrite_number(struct rewriter *rewriter, struct view word) {
    size_t start = rewriter->out.size;
    size_t first = is_one_of(word.data[0], "+-");
    size_t point = first + count_run(word, first, DIGITS);
    size_t n_decimals = point < word.size && word.data[point] == '.' ? count_run(word, point + 1, DIGITS) : 0;
    if (point == first && n_decimals == 0) return false;
    first += count_run(word, first, "0");
    if (word.data[0] == '-') buffer_append_text(&rewriter->out, "-");
    if (first == point) buffer_append_text(&rewriter->out, "0");
    if (point + 1 == word.size && word.data[point] == '.') word.size--;
    buffer_append(&rewriter->out, word.data + first, word.size - first);
    if (rewriter->out.failed) return false;
    json_t *number = json_loads(rewriter->out.data + start, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    bool is_number = number != NULL;
    json_decref(number);
    return is_number;
}

static bool rewrite_word(struct rewriter *rewriter) {
    static const char *const LITERALS[][2] = {
        {"true", "true"}, {"false", "false"}, {"null", "null"}, {"none", "null"}};
    struct view word = take(rewriter, count_run(rewriter->rest, 0, WORD_BYTES));
    for (size_t i = 0; i < COUNT_OF(LITERALS); i++) {
        if (word.size != strlen(LITERALS[i][0]) || strncasecmp(word.data, LITERALS[i][0], word.size) != 0)
            continue;
        buffer_append_text(&rewriter->out, LITERALS[i][1]);
        return true;
    }
    return word.size && rewrite_number(rewriter, word);
}

/* ---- Objects and arrays ---- */

static bool rewrite_key(struct rewriter *rewriter) {
    if (sees(rewriter, "\"'")) {
        if (!rewrite_string(rewriter)) return false;
    } else {
        struct view word = take(rewriter, count_run(rewriter->rest, 0, WORD_BYTES));
        if (word.size == 0) return false;
        buffer_printf(&rewriter->out, "\"%.*s\"", (int)word.size, word.data);
    }
    skip_blanks(rewriter);
    if (!sees(rewriter, ":")) return false;
    copy(rewriter, 1);
    return true;
}

static bool rewrite_value(struct rewriter *rewriter, int depth);

/* One that ends after its opening or a comma has lost more than its bracket. */
static bool rewrite_items(struct rewriter *rewriter, int depth) {
    char opening = take(rewriter, 1).data[0];
    bool is_object = opening == '{';
    const char *closing = is_object ? "}" : opening == '[' ? "]" : ")";
    buffer_append_text(&rewriter->out, is_object ? "{" : "[");
    skip_blanks(rewriter);
    for (bool is_first = true; !sees(rewriter, closing); is_first = false) {
        if (!is_first) buffer_append_text(&rewriter->out, ",");
        if ((is_object && !rewrite_key(rewriter)) || !rewrite_value(rewriter, depth + 1)) return false;
        bool line_ended = skip_blanks(rewriter);
        if (rewriter->rest.size == 0) break;
        if (sees(rewriter, ","))
            take(rewriter, 1);
        else if (!line_ended && !sees(rewriter, closing))
            return false;
        skip_blanks(rewriter);
    }
    take(rewriter, 1);
    buffer_append_text(&rewriter->out, is_object ? "}" : "]");
    return true;
}

/* Stops right after the value, unless its closing bracket is missing. */
static bool rewrite_value(struct rewriter *rewriter, int depth) {
    skip_blanks(rewriter);
    if (sees(rewriter, "{[(")) return depth < NEAR_JSON_MAX_DEPTH && rewrite_items(rewriter, depth);
    return sees(rewriter, "\"'") ? rewrite_string(rewriter) : rewrite_word(rewriter);
}

json_t *near_json_read(struct view text, json_t **spellings) {
    struct rewriter rewriter = {.rest = text};
    skip_blanks(&rewriter);
    bool is_fenced = view_starts_with(rewriter.rest, view_of("```"));
    if (is_fenced) take(&rewriter, view_find(rewriter.rest, "\n"));
    bool is_read = rewrite_value(&rewriter, 0);
    for (skip_blanks(&rewriter); sees(&rewriter, is_fenced ? "]}`" : "]}"); skip_blanks(&rewriter))
        take(&rewriter, 1);
    json_t *value = NULL;
    if (is_read && rewriter.rest.size == 0 && !rewriter.out.failed)
        value = json_read_exact((struct view){rewriter.out.data, rewriter.out.size}, JSON_DECODE_ANY,
                                spellings, NULL);
    buffer_free(&rewriter.out);
    return value;
}
