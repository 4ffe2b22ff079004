/* Appends compact JSON to a buffer, putting in the commas. Each value takes the `key` that it has in an
 * object, or NULL in an array or at the top. Top-level values are separated by newlines, which the caller
 * writes. */
#ifndef IDEM_BASE_JSON_WRITER_H
#define IDEM_BASE_JSON_WRITER_H

#include "base/buffer.h"
#include "base/view.h"

void json_begin(struct buffer *out, const char *key, char bracket); /* '{' or '[' */
void json_end(struct buffer *out, char bracket);                    /* '}' or ']' */

void json_put_null(struct buffer *out, const char *key);
void json_put_bool(struct buffer *out, const char *key, bool value);
void json_put_int(struct buffer *out, const char *key, int64_t value);
/* Few digits that read back to the same f32, also by way of a double; null if it is not finite. */
void json_put_float(struct buffer *out, const char *key, float value);
/* As Python spells it: the fewest digits that read back to the same double; null if it is not finite. */
void json_put_double(struct buffer *out, const char *key, double value);
void json_put_json(struct buffer *out, const char *key, const char *json); /* a value that is JSON already */
/* Bytes that are not UTF-8 become U+FFFD. */
void json_put_bytes(struct buffer *out, const char *key, const char *bytes, size_t n_bytes);
void json_put_text(struct buffer *out, const char *key, const char *text);
void json_put_ints(struct buffer *out, const char *key, const int32_t *values, size_t n_values);
void json_put_floats(struct buffer *out, const char *key, const float *values, size_t n_values);

/* ---- Spellings, for those who put in the commas themselves ---- */

enum json_spelling {
    JSON_SAFE,  /* valid UTF-8 on one line, with nothing that a terminal obeys; the calls above use it */
    JSON_PYTHON /* json.dumps with ensure_ascii=False; the text may start or end inside a character */
};

/* What stands between the quotes of a string. */
void json_append_escaped(struct buffer *out, struct view text, enum json_spelling spelling);
void json_append_double(struct buffer *out, double value); /* a finite one, as json_put_double spells it */

#endif
