#include "grammar/gbnf.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_GBNF_BYTES = 256 << 10, MAX_REPEATS = 2000 };

static const char NAME_BYTES[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";

/* Each of these copies one item, and returns its end. */

/* A string or a class. GBNF's \x has two digits, and XGrammar's as many as follow. */
static const char *copy_quoted(const char *at, char closer, struct buffer *out) {
    buffer_append(out, at++, 1);
    while (*at && *at != closer) {
        size_t n_bytes = at[0] == '\\' && at[1] ? 2 : 1;
        if (n_bytes == 2 && at[1] == 'x')
            buffer_append_text(out, "\\u00");
        else if (n_bytes == 2 && at[1] == '[' && closer == '"')
            buffer_append_text(out, "[");
        else if (n_bytes == 2 && at[1] == ']' && closer == '"')
            buffer_append_text(out, "]");
        else
            buffer_append(out, at, n_bytes);
        at += n_bytes;
    }
    buffer_append(out, at, *at != '\0');
    return at + (*at != '\0');
}

/* The prefix and the space keep a name from being one of XGrammar's macros, and from having attributes. */
static const char *copy_name(const char *at, struct buffer *out) {
    int n_bytes = (int)strspn(at, NAME_BYTES);
    bool is_root = n_bytes == 4 && memcmp(at, "root", 4) == 0;
    buffer_printf(out, "%s%.*s ", is_root ? "" : "_", n_bytes, at);
    return at + n_bytes;
}

/* Returns NULL if a count is too large. */
static const char *copy_counts(const char *at, struct buffer *out) {
    size_t n_bytes = 1 + strspn(at + 1, "0123456789, \t");
    for (size_t i = 1; i < n_bytes; i++)
        if (strtoul(at + i, NULL, 10) > MAX_REPEATS || i > 32) return NULL;
    buffer_append(out, at, n_bytes);
    return at + n_bytes;
}

static const char *copy_item(const char *at, struct buffer *out) {
    if (*at == '"' || *at == '[') return copy_quoted(at, *at == '"' ? '"' : ']', out);
    if (*at == '#') return at + strcspn(at, "\r\n");
    if (*at == '{') return copy_counts(at, out);
    if (strchr(NAME_BYTES, *at)) return copy_name(at, out);
    if (strncmp(at, "::=", 3) == 0) {
        buffer_append_text(out, "::= \"\" "); /* an alternative may be empty in GBNF only */
        return at + 3;
    }
    if (*at == '.')
        buffer_append_text(out, " [^\\u0000] ");
    else
        buffer_append(out, at, 1);
    if (*at == '|' || *at == '(') buffer_append_text(out, " \"\" ");
    return at + 1;
}

idem_status gbnf_rewrite(const char *gbnf, struct buffer *out, idem_error *err) {
    if (strlen(gbnf) > MAX_GBNF_BYTES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "a grammar must have at most %d bytes", MAX_GBNF_BYTES);
    buffer_append_text(out, "");
    while (*gbnf) {
        gbnf = copy_item(gbnf, out);
        if (!gbnf)
            return FAIL(err, IDEM_ERR_ARGUMENT, "a count in a grammar must be at most %d", MAX_REPEATS);
    }
    return out->failed ? FAIL_NO_MEMORY(err, "the grammar") : IDEM_OK;
}
