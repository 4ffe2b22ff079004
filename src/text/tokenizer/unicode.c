#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/encoding.h"

int32_t utf8_next(struct view text, size_t *at) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    uint8_t lead = bytes[(*at)++];
    if (lead < 0x80) return lead;
    if (lead < 0xC2 || lead > 0xF4) return UTF8_INVALID;
    int n_more = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int32_t code = lead & (0x3F >> n_more);
    for (; n_more > 0; n_more--, low = 0x80, high = 0xBF) {
        if (*at == text.size) return UTF8_INCOMPLETE;
        if (bytes[*at] < low || bytes[*at] > high) return UTF8_INVALID;
        code = code << 6 | (bytes[(*at)++] & 0x3F);
    }
    return code;
}

size_t utf8_valid_prefix(struct view text) { return encoding_valid_utf8(text.data, text.size); }

size_t utf8_start(struct view text, size_t at) {
    while (at > 0 && (text.data[at] & 0xC0) == 0x80) at--;
    return at;
}

static int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/* A stable counting sort by class. utf8proc_map's own sort is quadratic in the length of a run of marks. */
static bool sort_marks(int32_t *marks, size_t n_marks) {
    int32_t *sorted = malloc(n_marks * sizeof *sorted);
    if (!sorted) return false;
    size_t next[UINT8_MAX + 2] = {0};
    for (size_t i = 0; i < n_marks; i++) next[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COUNT_OF(next); i++) next[i] += next[i - 1];
    for (size_t i = 0; i < n_marks; i++) sorted[next[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, n_marks * sizeof *sorted);
    free(sorted);
    return true;
}

static bool order_marks(int32_t *codes, size_t n_codes) {
    for (size_t start = 0, end = 0; start < n_codes; start = ++end) {
        bool ordered = true;
        for (int previous = 0; end < n_codes; end++) {
            int current = combining_class(codes[end]);
            if (current == 0) break;
            ordered = ordered && previous <= current;
            previous = current;
        }
        if (!ordered && !sort_marks(codes + start, end - start)) return false;
    }
    return true;
}

/* Decomposes into `codes` (int32_t) from *at up to a character that combines with nothing before it. */
static void decompose_segment(struct view text, size_t *at, struct buffer *codes) {
    /* utf8proc 2.8 takes this vowel for an empty final consonant, and drops it after a syllable. */
    enum { JUNGSEONG_O_YAE = 0x11A7 };
    buffer_clear(codes);
    for (size_t start = *at; *at < text.size;) {
        size_t next = *at;
        int32_t code = utf8_next(text, &next);
        if (*at > start && (code < 0x80 || code == JUNGSEONG_O_YAE)) return;
        int32_t parts[4]; /* the longest canonical decomposition */
        utf8proc_ssize_t n_parts =
            utf8proc_decompose_char(code, parts, COUNT_OF(parts), UTF8PROC_DECOMPOSE, NULL);
        buffer_append(codes, parts, (size_t)n_parts * sizeof *parts);
        *at = next;
    }
}

static void compose_segment(struct buffer *out, struct buffer *segment) {
    int32_t *codes = (int32_t *)segment->data;
    size_t n_codes = segment->size / sizeof *codes;
    if (segment->failed || !order_marks(codes, n_codes)) {
        out->failed = true;
        return;
    }
    /* In place. The NUL that it adds has room where the buffer keeps its own. */
    utf8proc_ssize_t n_bytes =
        utf8proc_reencode(codes, (utf8proc_ssize_t)n_codes, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    buffer_append(out, codes, (size_t)n_bytes);
}

void nfc_append(struct buffer *out, struct view text) {
    struct buffer segment = {0};
    for (size_t at = 0; at < text.size;) {
        size_t start = at;
        while (at < text.size && (uint8_t)text.data[at] < 0x80) at++;
        if (at > start && at < text.size) at--; /* marks may follow the last ASCII character */
        buffer_append(out, text.data + start, at - start);
        if (at == text.size) break;
        decompose_segment(text, &at, &segment);
        compose_segment(out, &segment);
    }
    buffer_free(&segment);
}
