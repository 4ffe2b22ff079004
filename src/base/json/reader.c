#include "base/json/reader.h"

#include <errno.h>
#include <string.h>

/* One past the closing quote of the string that opens at `at`, or past its line if it has none. */
static size_t string_end(const char *text, size_t n_bytes, size_t at) {
    for (at++; at < n_bytes; at += 1 + (text[at] == '\\'))
        if (text[at] == '"' || text[at] == '\n') return at + 1;
    return n_bytes;
}

size_t json_value_bytes(struct view text) {
    size_t depth = 0, at = 0;
    while (at < text.size) {
        char c = text.data[at];
        if (at && !depth && c && strchr(",:]}\r\n", c)) break;
        at = c == '"' ? string_end(text.data, text.size, at) : at + 1;
        depth += c == '{' || c == '[';
        if (depth && (c == '}' || c == ']') && --depth == 0) break;
    }
    return at;
}

/* From `at`, steps over blanks and the marks that part keys and values. */
static size_t next_value(struct view text, size_t at) {
    while (at < text.size && (is_blank(text.data[at]) || text.data[at] == ',' || text.data[at] == ':')) at++;
    return at;
}

void json_copy_compact(struct buffer *out, struct view text) {
    for (size_t start = 0, next; start < text.size; start = next) {
        next = text.data[start] == '"' ? string_end(text.data, text.size, start) : start + 1;
        if (!is_blank(text.data[start])) buffer_append(out, text.data + start, next - start);
    }
}

void json_copy_member(struct buffer *out, struct view text, json_t *object, const char *key) {
    /* Jansson keeps the members in the order of the text. */
    size_t n_before = 1;
    void *wanted = json_object_iter_at(object, key);
    for (void *at = json_object_iter(object); at != wanted; at = json_object_iter_next(object, at))
        n_before += 2;
    size_t start = next_value(text, view_find(text, "{") + 1);
    for (; n_before; n_before--)
        start = next_value(text, start + json_value_bytes(view_slice(text, start, text.size)));
    json_copy_compact(out,
                      (struct view){text.data + start, json_value_bytes(view_slice(text, start, text.size))});
}

static size_t not_finite_length(const char *text, size_t n_bytes) {
    static const char *const WORDS[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < COUNT_OF(WORDS); i++)
        if (n_bytes >= strlen(WORDS[i]) && memcmp(text, WORDS[i], strlen(WORDS[i])) == 0)
            return strlen(WORDS[i]);
    return 0;
}

/* Counts the values. If any is not finite, `mended` gets the whole text with those replaced. */
static size_t scan(const char *text, size_t n_bytes, struct json_stand_ins stand_ins, struct buffer *mended) {
    size_t n_values = 1, n_copied = 0;
    for (size_t at = 0; at < n_bytes && n_values <= JSON_READ_MAX_VALUES;) {
        char c = text[at];
        size_t length = c == 'N' || c == 'I' || c == '-' ? not_finite_length(text + at, n_bytes - at) : 0;
        if (length) {
            buffer_append(mended, text + n_copied, at - n_copied);
            buffer_append_text(mended, c == 'N' ? stand_ins.nan : stand_ins.infinity);
            n_copied = at + length;
        }
        n_values += c == '[' || c == '{' || length ? 4 : c == ',' || c == ':';
        at = c == '"' ? string_end(text, n_bytes, at) : at + MAX(length, 1);
    }
    if (n_copied) buffer_append(mended, text + n_copied, n_bytes - n_copied);
    return n_values;
}

static void explain(const json_error_t *error, const char *text, size_t n_bytes,
                    struct json_problem *problem) {
    enum json_error_code code = json_error_code(error);
    problem->line = error->line;
    problem->column = MAX(error->column, 1);
    /* A cut inside a word or a number is reported as a bad token that reaches the end of the text. */
    problem->cut_short =
        code == json_error_premature_end_of_input ||
        (code == json_error_invalid_syntax && (size_t)error->position == n_bytes && text[n_bytes - 1] != '}');
    if (code == json_error_stack_overflow)
        error_set(&problem->error, IDEM_ERR_FORMAT, "it is nested more than %d levels deep",
                  JSON_PARSER_MAX_DEPTH);
    else
        error_set(&problem->error, IDEM_ERR_FORMAT, "%s%s", error->text,
                  code == json_error_invalid_utf8 ? "; save it as UTF-8" : "");
}

static json_t *parse(const char *text, size_t n_bytes, size_t flags, struct json_problem *problem) {
    json_error_t error;
    errno = 0;
    json_t *root = json_loadb(text, n_bytes, flags | JSON_DECODE_INT_AS_REAL, &error);
    /* Jansson reports most failed allocations with no message, or as bad syntax. */
    if (!root && (errno == ENOMEM || !error.text[0]))
        error_set(&problem->error, IDEM_ERR_MEMORY, "out of host memory for its JSON");
    else if (!root)
        explain(&error, text, n_bytes, problem);
    return root;
}

json_t *json_read(const char *text, size_t n_bytes, size_t flags, struct json_stand_ins stand_ins,
                  struct json_problem *problem) {
    *problem = (struct json_problem){0};
    struct buffer mended = {0};
    json_t *root = NULL;
    if (scan(text, n_bytes, stand_ins, &mended) > JSON_READ_MAX_VALUES)
        error_set(&problem->error, IDEM_ERR_FORMAT, "it is over the limit of %d JSON values",
                  JSON_READ_MAX_VALUES);
    else if (mended.failed)
        error_set(&problem->error, IDEM_ERR_MEMORY, "out of host memory for its JSON");
    else
        root = parse(mended.data ? mended.data : text, mended.data ? mended.size : n_bytes, flags, problem);
    buffer_free(&mended);
    return root;
}
