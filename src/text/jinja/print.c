#include "text/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

#include "base/json/writer.h"

/* ---- Escapes ---- */

struct escape {
    char text[16]; /* empty if the character stands for itself */
};

static void append_escaped(struct run *run, struct text *out, struct text text,
                           struct escape (*escape_of)(int32_t code, int setting), int setting) {
    size_t n_copied = 0;
    run_step(run, text.view.size / 4);
    for (size_t start = 0, end = 0; start < text.view.size; start = end) {
        struct escape escape = escape_of(utf8_next(text.view, &end), setting);
        if (!escape.text[0]) continue;
        text_append(run, out, text_slice(text, n_copied, start));
        text_append_marked(run, out, view_of(escape.text), text_mark(text, start));
        n_copied = end;
    }
    text_append(run, out, text_rest(text, n_copied));
}

static struct escape escape_for_json(int32_t code, int ascii_only) {
    static const char SPECIAL[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt";
    struct escape escape = {""};
    const char *special = code < 0x80 ? memchr(SPECIAL, code, sizeof SPECIAL - 1) : NULL;
    unsigned beyond = (unsigned)code - 0x10000;
    if (special)
        snprintf(escape.text, sizeof escape.text, "\\%c", LETTERS[special - SPECIAL]);
    else if (ascii_only && code > 0xFFFF)
        snprintf(escape.text, sizeof escape.text, "\\u%04x\\u%04x", 0xD800 + (beyond >> 10 & 0x3FF),
                 0xDC00 + (beyond & 0x3FF));
    else if (code < 0x20 || (ascii_only && code >= 0x7F))
        snprintf(escape.text, sizeof escape.text, "\\u%04x", (unsigned)code);
    return escape;
}

static bool is_printable(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static struct escape escape_for_python(int32_t code, int quote) {
    struct escape escape = {""};
    if (code == quote || code == '\\')
        snprintf(escape.text, sizeof escape.text, "\\%c", (char)code);
    else if (code == '\n' || code == '\r' || code == '\t')
        snprintf(escape.text, sizeof escape.text, "\\%c", code == '\n' ? 'n' : code == '\r' ? 'r' : 't');
    else if (!is_printable(code))
        snprintf(escape.text, sizeof escape.text,
                 code <= 0xFF     ? "\\x%02x"
                 : code <= 0xFFFF ? "\\u%04x"
                                  : "\\U%08x",
                 (unsigned)code);
    return escape;
}

static struct escape escape_for_html(int32_t code, int unused) {
    (void)unused;
    switch (code) {
    case '&': return (struct escape){"&amp;"};
    case '<': return (struct escape){"&lt;"};
    case '>': return (struct escape){"&gt;"};
    case '"': return (struct escape){"&#34;"};
    case '\'': return (struct escape){"&#39;"};
    default: return (struct escape){""};
    }
}

struct text text_escape_html(struct run *run, struct text text) {
    struct text escaped = text_of("");
    append_escaped(run, &escaped, text, escape_for_html, 0);
    return escaped;
}

/* ---- As Python ---- */

static void append_number(struct run *run, struct text *out, struct value number) {
    enum { STEPS_PER_NUMBER = 16 };
    run_step(run, STEPS_PER_NUMBER);
    buffer_clear(&run->scratch);
    if (number.kind == VALUE_INT)
        buffer_printf(&run->scratch, "%" PRId64, number.integer);
    else if (number.spelling.size)
        buffer_append(&run->scratch, number.spelling.data, number.spelling.size);
    else if (isfinite(number.real))
        json_append_double(&run->scratch, number.real);
    else
        RUN_REFUSE(run, "a number that is not finite is not supported");
    if (run->scratch.failed) run_fail(run, IDEM_ERR_MEMORY, "out of host memory");
    text_append_own(run, out, run->scratch.data);
}

static void append_quoted(struct run *run, struct text *out, struct text text) {
    bool has_single = memchr(text.view.data, '\'', text.view.size);
    const char *quote = has_single && !memchr(text.view.data, '"', text.view.size) ? "\"" : "'";
    text_append_own(run, out, quote);
    append_escaped(run, out, text, escape_for_python, *quote);
    text_append_own(run, out, quote);
}

static void append_repr(struct run *run, struct text *out, struct value value);

/* The keys are empty unless the items are a dict's. */
static void append_items(struct run *run, struct text *out, const char *opening, struct list keys,
                         struct list items, const char *closing) {
    text_append_own(run, out, opening);
    for (size_t i = 0; i < items.size; i++) {
        if (i) text_append_own(run, out, ", ");
        if (keys.size) {
            append_repr(run, out, keys.items[i]);
            text_append_own(run, out, ": ");
        }
        append_repr(run, out, items.items[i]);
    }
    text_append_own(run, out, closing);
}

static void append_repr(struct run *run, struct text *out, struct value value) {
    const struct list no_keys = {0};
    run_enter(run);
    switch (value.kind) {
    case VALUE_UNDEFINED: text_append_own(run, out, "Undefined"); break;
    case VALUE_NONE: text_append_own(run, out, "None"); break;
    case VALUE_BOOL: text_append_own(run, out, value.integer ? "True" : "False"); break;
    case VALUE_INT:
    case VALUE_FLOAT: append_number(run, out, value); break;
    case VALUE_TEXT:
        if (value.is_markup) text_append_own(run, out, "Markup(");
        append_quoted(run, out, value.text);
        if (value.is_markup) text_append_own(run, out, ")");
        break;
    case VALUE_LIST: append_items(run, out, "[", no_keys, value.list, "]"); break;
    case VALUE_TUPLE:
        append_items(run, out, "(", no_keys, value.list, value.list.size == 1 ? ",)" : ")");
        break;
    case VALUE_DICT: append_items(run, out, "{", value.dict->keys, value.dict->values, "}"); break;
    default: value_fail(run, "print", value);
    }
    run_leave(run);
}

struct text value_to_text(struct run *run, struct value value) {
    if (value.kind == VALUE_TEXT) return value.text;
    struct text out = text_of("");
    if (value.kind != VALUE_UNDEFINED) append_repr(run, &out, value);
    return out;
}

/* ---- As JSON ---- */

struct json_printer {
    struct run *run;
    const struct json_style *style;
    struct text out;
    int level;
};

static void append_json(struct json_printer *printer, struct value value);

static void break_line(struct json_printer *printer) {
    if (!printer->style->indents) return;
    text_append_own(printer->run, &printer->out, "\n");
    run_step(printer->run, (size_t)printer->level);
    for (int i = 0; i < printer->level; i++) text_append(printer->run, &printer->out, printer->style->indent);
}

static void append_json_key(struct json_printer *printer, struct value key) {
    if (key.kind != VALUE_TEXT && key.kind != VALUE_NONE && !value_is_number(key))
        value_fail(printer->run, "make a JSON key of", key);
    if (key.kind != VALUE_TEXT) key = value_text(value_to_json(printer->run, key, printer->style));
    append_json(printer, key);
    text_append(printer->run, &printer->out, printer->style->colon);
}

static void append_json_items(struct json_printer *printer, const char *opening, struct list keys,
                              struct list items, const char *closing) {
    if (keys.size && printer->style->sorts_keys) {
        items = list_sort(printer->run, items, keys, false);
        keys = list_sort(printer->run, keys, keys, false);
    }
    text_append_own(printer->run, &printer->out, opening);
    printer->level++;
    for (size_t i = 0; i < items.size; i++) {
        if (i) text_append(printer->run, &printer->out, printer->style->comma);
        break_line(printer);
        if (keys.size) append_json_key(printer, keys.items[i]);
        append_json(printer, items.items[i]);
    }
    printer->level--;
    if (items.size) break_line(printer);
    text_append_own(printer->run, &printer->out, closing);
}

static void append_json(struct json_printer *printer, struct value value) {
    struct run *run = printer->run;
    run_enter(run);
    switch (value.kind) {
    case VALUE_NONE: text_append_own(run, &printer->out, "null"); break;
    case VALUE_BOOL: text_append_own(run, &printer->out, value.integer ? "true" : "false"); break;
    case VALUE_INT:
    case VALUE_FLOAT: append_number(run, &printer->out, value); break;
    case VALUE_TEXT:
        text_append_own(run, &printer->out, "\"");
        append_escaped(run, &printer->out, value.text, escape_for_json, printer->style->ascii_only);
        text_append_own(run, &printer->out, "\"");
        break;
    case VALUE_LIST:
    case VALUE_TUPLE: append_json_items(printer, "[", (struct list){0}, value.list, "]"); break;
    case VALUE_DICT: append_json_items(printer, "{", value.dict->keys, value.dict->values, "}"); break;
    default: value_fail(run, "make JSON of", value);
    }
    run_leave(run);
}

struct text value_to_json(struct run *run, struct value value, const struct json_style *style) {
    struct json_printer printer = {run, style, text_of(""), 0};
    append_json(&printer, value);
    return printer.out;
}
