/* The text is mended for Jansson, with every line and nearly every column in its place. A long number gives
 * way to a placeholder: FIRST_PLACEHOLDER plus its offset in the text. So does any integer of that size, and
 * so none can pass for a placeholder. */
#include "base/json/exact.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"

#define FIRST_PLACEHOLDER 1000000000000000000LL
enum { PLACEHOLDER_DIGITS = 19, ESCAPE_BYTES = 6 };

struct mender {
    struct view text;
    struct buffer mended; /* stays empty if nothing needs mending */
    size_t n_copied;
    bool has_placeholders;
};

static void copy_up_to(struct mender *mender, size_t end) {
    buffer_append(&mender->mended, mender->text.data + mender->n_copied, end - mender->n_copied);
    mender->n_copied = end;
}

/* ---- Strings ---- */

/* The code unit of an escape such as \u00e9 at this place, or -1. */
static long escaped_unit(struct view text, size_t at) {
    char digits[5] = "";
    if (text.size - at < ESCAPE_BYTES || text.data[at] != '\\' || text.data[at + 1] != 'u') return -1;
    memcpy(digits, text.data + at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

static bool is_low_surrogate(long unit) { return unit >= 0xDC00 && unit <= 0xDFFF; }

/* Returns the end of the string that opens at `start`. */
static size_t mend_string(struct mender *mender, size_t start) {
    struct view text = mender->text;
    size_t end = start + 1;
    while (end < text.size && text.data[end] != '"') end += text.data[end] == '\\' ? 2 : 1;
    end = MIN(end + 1, text.size);
    size_t next = end;
    while (next < text.size && is_blank(text.data[next])) next++;
    bool is_key = next < text.size && text.data[next] == ':';
    for (size_t at = start; at < end;) {
        long unit = escaped_unit(text, at);
        bool is_high = unit >= 0xD800 && unit <= 0xDBFF;
        if (is_high && is_low_surrogate(escaped_unit(text, at + ESCAPE_BYTES))) {
            at += 2 * ESCAPE_BYTES;
        } else if (is_high || is_low_surrogate(unit) || (unit == 0 && is_key)) {
            copy_up_to(mender, at);
            buffer_append_text(&mender->mended, "\\ufffd");
            at += ESCAPE_BYTES;
            mender->n_copied = at;
        } else {
            at += text.data[at] == '\\' ? 2 : 1;
        }
    }
    return end;
}

/* ---- Numbers ---- */

/* A number or a literal, or nothing. */
static struct view word_at(struct view text, size_t start) {
    size_t end = start;
    while (end < text.size && !is_blank(text.data[end]) && !strchr(",:[]{}\"", text.data[end])) end++;
    return view_slice(text, start, end);
}

static bool needs_placeholder(struct view word) {
    if (view_equal(word, view_of("NaN")) || view_equal(word, view_of("Infinity")) ||
        view_equal(word, view_of("-Infinity")))
        return true;
    bool is_number = word.data[0] == '-' || (word.data[0] >= '0' && word.data[0] <= '9');
    bool has_exponent = memchr(word.data, 'e', word.size) || memchr(word.data, 'E', word.size);
    if (!is_number || (word.size < PLACEHOLDER_DIGITS && !has_exponent)) return false;
    json_error_t error;
    json_t *number = json_loadb(word.data, word.size, JSON_DECODE_ANY, &error);
    bool needs = number ? json_integer_value(number) >= FIRST_PLACEHOLDER
                        : json_error_code(&error) == json_error_numeric_overflow &&
                              (size_t)error.position == word.size;
    json_decref(number);
    return needs;
}

static void mend(struct mender *mender) {
    for (size_t at = 0; at < mender->text.size;) {
        if (mender->text.data[at] == '"') {
            at = mend_string(mender, at);
            continue;
        }
        struct view word = word_at(mender->text, at);
        if (word.size && needs_placeholder(word)) {
            copy_up_to(mender, at);
            buffer_printf(&mender->mended, "%*lld", (int)word.size, FIRST_PLACEHOLDER + (long long)at);
            mender->n_copied = at + word.size;
            mender->has_placeholders = true;
        }
        at += MAX(word.size, 1);
    }
    if (mender->n_copied) copy_up_to(mender, mender->text.size);
}

struct address {
    char text[24];
};

static struct address address_of(const json_t *number) {
    struct address address;
    snprintf(address.text, sizeof address.text, "%p", (const void *)number);
    return address;
}

const char *json_spelling(const json_t *spellings, const json_t *number) {
    if (!spellings) return NULL;
    return json_string_value(json_array_get(json_object_get(spellings, address_of(number).text), 0));
}

/* The note keeps the number alive, so that no other gets its address. NULL if there is no memory. */
static json_t *make_number(struct view word, json_t **spellings) {
    json_t *whole = json_loadb(word.data, word.size, JSON_DECODE_ANY, NULL);
    if (whole) return whole;
    json_t *spelling = json_stringn(word.data, word.size);
    if (!spelling) return NULL;
    double real = strtod(json_string_value(spelling), NULL);
    json_t *number = json_real(fmax(fmin(real, DBL_MAX), -DBL_MAX));
    if (!*spellings) *spellings = json_object();
    json_t *note = json_pack("[o, O]", spelling, number);
    if (json_object_set_new(*spellings, address_of(number).text, note) == 0) return number;
    json_decref(number);
    return NULL;
}

/* A new reference to the value with numbers for its placeholders, or NULL if there is no memory. */
static json_t *restore(json_t *value, struct view text, json_t **spellings) {
    if (json_integer_value(value) >= FIRST_PLACEHOLDER)
        return make_number(word_at(text, (size_t)(json_integer_value(value) - FIRST_PLACEHOLDER)), spellings);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_array_set_new(value, i, restore(json_array_get(value, i), text, spellings)) != 0)
            return NULL;
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        if (json_object_iter_set_new(value, at, restore(json_object_iter_value(at), text, spellings)) != 0)
            return NULL;
    return json_incref(value);
}

static json_t *fail_for_memory(json_error_t *error) {
    if (!error) return NULL;
    *error = (json_error_t){.text = "out of host memory"};
    error->text[JSON_ERROR_TEXT_LENGTH - 1] = json_error_out_of_memory; /* where json_error_code looks */
    return NULL;
}

json_t *json_read_exact(struct view text, size_t flags, json_t **spellings, json_error_t *error) {
    struct mender mender = {.text = text};
    mend(&mender);
    struct view mended = mender.n_copied ? (struct view){mender.mended.data, mender.mended.size} : text;
    json_t *root = mender.mended.failed ? fail_for_memory(error)
                                        : json_loadb(mended.data, mended.size, flags | JSON_ALLOW_NUL, error);
    buffer_free(&mender.mended);
    if (!root || !mender.has_placeholders) return root;
    json_t *restored = restore(root, text, spellings);
    json_decref(root);
    return restored ? restored : fail_for_memory(error);
}
