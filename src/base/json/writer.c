#include "base/json/writer.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* Terminals obey these, or readers end lines at them. */
static bool is_unsafe(int32_t code) {
    return (code >= 0x7F && code <= 0x9F) || code == 0x2028 || code == 0x2029;
}

void json_append_escaped(struct buffer *out, struct view text, enum json_spelling spelling) {
    static const char SPECIAL[] = "\"\\\b\f\n\r\t", ESCAPES[] = "\"\\bfnrt";
    for (size_t at = 0; at < text.size;) {
        const uint8_t *next = (const uint8_t *)text.data + at;
        utf8proc_int32_t code = *next;
        utf8proc_ssize_t length = 1;
        if (spelling == JSON_SAFE) length = utf8proc_iterate(next, (utf8proc_ssize_t)(text.size - at), &code);
        const char *special = memchr(SPECIAL, *next, sizeof SPECIAL - 1);
        if (length < 1)
            buffer_append_text(out, "\xEF\xBF\xBD");
        else if (special)
            buffer_printf(out, "\\%c", ESCAPES[special - SPECIAL]);
        else if (code < 0x20 || (spelling == JSON_SAFE && is_unsafe(code)))
            buffer_printf(out, "\\u%04x", (unsigned)code);
        else
            buffer_append(out, next, (size_t)length);
        at += (size_t)MAX(length, 1);
    }
}

static void put_string(struct buffer *out, const char *bytes, size_t n_bytes) {
    buffer_append_text(out, "\"");
    json_append_escaped(out, (struct view){bytes, n_bytes}, JSON_SAFE);
    buffer_append_text(out, "\"");
}

static void start_value(struct buffer *out, const char *key) {
    if (out->size && !strchr("{[\n", out->data[out->size - 1])) buffer_append_text(out, ",");
    if (!key) return;
    put_string(out, key, strlen(key));
    buffer_append_text(out, ":");
}

void json_begin(struct buffer *out, const char *key, char bracket) {
    start_value(out, key);
    buffer_append(out, &bracket, 1);
}

void json_end(struct buffer *out, char bracket) { buffer_append(out, &bracket, 1); }

void json_put_null(struct buffer *out, const char *key) {
    start_value(out, key);
    buffer_append_text(out, "null");
}

void json_put_bool(struct buffer *out, const char *key, bool value) {
    start_value(out, key);
    buffer_append_text(out, value ? "true" : "false");
}

void json_put_int(struct buffer *out, const char *key, int64_t value) {
    start_value(out, key);
    buffer_printf(out, "%" PRId64, value);
}

void json_put_float(struct buffer *out, const char *key, float value) {
    if (!isfinite(value)) {
        json_put_null(out, key);
        return;
    }
    start_value(out, key);
    char text[32];
    for (int n_digits = FLT_DIG; n_digits <= FLT_DECIMAL_DIG; n_digits++) {
        snprintf(text, sizeof text, "%.*g", n_digits, value);
        if (strtof(text, NULL) == value && (float)strtod(text, NULL) == value) break;
    }
    buffer_append_text(out, text);
    /* Read as an integer, -0 would lose its sign. */
    if (!strpbrk(text, ".e")) buffer_append_text(out, ".0");
}

/* A positive number, which is digits * 10^exponent. */
struct decimal {
    uint64_t digits;
    int exponent;
};

static bool reads_back(struct decimal decimal, double value) {
    char text[40];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", decimal.digits, decimal.exponent);
    return strtod(text, NULL) == value;
}

/* Every decimal of DBL_DIG digits survives a normal double, so shorter ones show up as trailing zeros. */
static struct decimal shortest_decimal(double value) {
    for (int n_digits = value < DBL_MIN ? 1 : DBL_DIG;; n_digits++) {
        char text[40];
        snprintf(text, sizeof text, "%.*e", n_digits - 1, value);
        struct decimal decimal = {0};
        const char *at = text;
        for (; *at != 'e'; at++)
            if (*at != '.') decimal.digits = decimal.digits * 10 + (uint64_t)(*at - '0');
        decimal.exponent = (int)strtol(at + 1, NULL, 10) - (n_digits - 1);
        if (reads_back(decimal, value)) return decimal;
        /* Above a power of two the doubles are twice as far apart as below it. */
        decimal.digits++;
        if (reads_back(decimal, value)) return decimal;
    }
}

void json_append_double(struct buffer *out, double value) {
    static const char ZEROS[] = "0000000000000000";
    if (signbit(value)) buffer_append_text(out, "-");
    struct decimal decimal = shortest_decimal(fabs(value));
    for (; decimal.digits && decimal.digits % 10 == 0; decimal.exponent++) decimal.digits /= 10;
    char digits[24];
    int n_digits = snprintf(digits, sizeof digits, "%" PRIu64, decimal.digits);
    int n_whole = n_digits + decimal.exponent; /* digits before the point */
    if (n_whole < -3 || n_whole > 16)
        buffer_printf(out, "%c%s%se%+03d", digits[0], n_digits > 1 ? "." : "", digits + 1, n_whole - 1);
    else if (n_whole <= 0)
        buffer_printf(out, "0.%.*s%s", -n_whole, ZEROS, digits);
    else if (n_whole >= n_digits)
        buffer_printf(out, "%s%.*s.0", digits, n_whole - n_digits, ZEROS);
    else
        buffer_printf(out, "%.*s.%s", n_whole, digits, digits + n_whole);
}

void json_put_double(struct buffer *out, const char *key, double value) {
    start_value(out, key);
    if (isfinite(value))
        json_append_double(out, value);
    else
        buffer_append_text(out, "null");
}

void json_put_json(struct buffer *out, const char *key, const char *json) {
    start_value(out, key);
    buffer_append_text(out, json);
}

void json_put_bytes(struct buffer *out, const char *key, const char *bytes, size_t n_bytes) {
    start_value(out, key);
    put_string(out, bytes, n_bytes);
}

void json_put_text(struct buffer *out, const char *key, const char *text) {
    json_put_bytes(out, key, text, strlen(text));
}

void json_put_ints(struct buffer *out, const char *key, const int32_t *values, size_t n_values) {
    json_begin(out, key, '[');
    for (size_t i = 0; i < n_values; i++) json_put_int(out, NULL, values[i]);
    json_end(out, ']');
}

void json_put_floats(struct buffer *out, const char *key, const float *values, size_t n_values) {
    json_begin(out, key, '[');
    for (size_t i = 0; i < n_values; i++) json_put_float(out, NULL, values[i]);
    json_end(out, ']');
}
