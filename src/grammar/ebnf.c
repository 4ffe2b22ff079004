#include "grammar/ebnf.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_RULES = 50 * 1000, MAX_TEXT_BYTES = 8 << 20 };

struct rule_info {
    int32_t max_characters; /* 0 if there is no limit */
    const char *follower;
    int32_t first, last; /* of its alternatives; -1 if it has none */
    int32_t first_use;
    bool can_end, is_written;
};

struct alternative {
    rule owner;
    int32_t next;   /* of the same rule */
    size_t start;   /* in the text, where it ends in a NUL */
    int32_t n_open; /* of the rules that it names, those not yet known to end */
};

/* A place where an alternative names a rule. */
struct use {
    int32_t alternative, next;
};

static size_t count_rules(const struct ebnf *ebnf) { return ebnf->rules.size / sizeof(struct rule_info); }

static struct rule_info *info_of(const struct ebnf *ebnf, rule number) {
    return (struct rule_info *)ebnf->rules.data + number;
}

static int32_t count_alternatives(const struct ebnf *ebnf) {
    return (int32_t)(ebnf->alternatives.size / sizeof(struct alternative));
}

static struct alternative *alternative_at(const struct ebnf *ebnf, int32_t index) {
    return (struct alternative *)ebnf->alternatives.data + index;
}

void ebnf_open(struct ebnf *ebnf) {
    *ebnf = (struct ebnf){0};
    terms_open(&ebnf->terms);
}

void ebnf_close(struct ebnf *ebnf) {
    terms_close(&ebnf->terms);
    buffer_free(&ebnf->rules);
    buffer_free(&ebnf->alternatives);
    buffer_free(&ebnf->text);
    intern_free(&ebnf->shared);
}

bool ebnf_has_failed(const struct ebnf *ebnf) {
    return ebnf->failed || ebnf->terms.failed || ebnf->rules.failed || ebnf->alternatives.failed ||
           ebnf->text.failed || ebnf->text.size > MAX_TEXT_BYTES;
}

/* ---- Adding ---- */

rule ebnf_new_rules(struct ebnf *ebnf, size_t n_rules) {
    rule first = (rule)count_rules(ebnf);
    ebnf->failed |= n_rules > (size_t)(MAX_RULES - first);
    for (size_t i = 0; i < n_rules && !ebnf->failed; i++)
        buffer_append(&ebnf->rules, &(struct rule_info){.first = -1, .last = -1}, sizeof(struct rule_info));
    return first;
}

bool ebnf_share(struct ebnf *ebnf, const void *key, size_t n_bytes, rule *out) {
    int32_t entry = intern(&ebnf->shared, key, n_bytes);
    ebnf->failed |= entry < 0;
    *out = 0;
    if (ebnf_has_failed(ebnf)) return false;
    int32_t *known = &ebnf->shared.entries[entry].value;
    bool is_new = *known < 0;
    if (is_new) *known = ebnf_new_rules(ebnf, 1);
    *out = *known;
    return is_new;
}

void ebnf_limit(struct ebnf *ebnf, rule limited, int32_t max_characters) {
    ebnf->has_limits = true;
    if (!ebnf_has_failed(ebnf)) info_of(ebnf, limited)->max_characters = max_characters;
}

void ebnf_promise(struct ebnf *ebnf, rule followed, const char *expression) {
    if (!ebnf_has_failed(ebnf)) info_of(ebnf, followed)->follower = expression;
}

static void append_formatted(struct ebnf *ebnf, const char *format, va_list arguments) {
    char text[400]; /* formats take numbers and short static texts only */
    vsnprintf(text, sizeof text, format, arguments);
    if (!ebnf_has_failed(ebnf)) buffer_printf(&ebnf->text, " %s", text);
}

void ebnf_add(struct ebnf *ebnf, rule owner, const char *format, ...) {
    if (ebnf_has_failed(ebnf)) return;
    buffer_append(&ebnf->text, "", 1);
    int32_t index = count_alternatives(ebnf);
    buffer_append(&ebnf->alternatives, &(struct alternative){owner, -1, ebnf->text.size, 0},
                  sizeof(struct alternative));
    if (ebnf_has_failed(ebnf)) return;
    struct rule_info *info = info_of(ebnf, owner);
    *(info->last < 0 ? &info->first : &alternative_at(ebnf, info->last)->next) = index;
    info->last = index;
    va_list arguments;
    va_start(arguments, format);
    append_formatted(ebnf, format, arguments);
    va_end(arguments);
}

void ebnf_append(struct ebnf *ebnf, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_formatted(ebnf, format, arguments);
    va_end(arguments);
}

void ebnf_append_text(struct ebnf *ebnf, struct view text) {
    ebnf->failed |= text.size > MAX_TEXT_BYTES;
    if (ebnf_has_failed(ebnf)) return;
    buffer_append_text(&ebnf->text, " \"");
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = (uint8_t)text.data[i];
        if (byte < ' ' || strchr("\"\\@", byte))
            buffer_printf(&ebnf->text, "\\u%04x", byte);
        else
            buffer_append(&ebnf->text, &byte, 1);
    }
    buffer_append_text(&ebnf->text, "\"");
}

static void append_code(struct ebnf *ebnf, int32_t code) {
    buffer_printf(&ebnf->text, code > 0xFFFF ? "\\U%08x" : "\\u%04x", (unsigned)code);
}

void ebnf_append_class(struct ebnf *ebnf, const struct buffer *ranges) {
    const struct range *list = (const struct range *)ranges->data;
    ebnf->failed |= ranges->failed;
    if (ebnf_has_failed(ebnf)) return;
    buffer_append_text(&ebnf->text, " [");
    for (size_t i = 0; i < ranges->size / sizeof *list; i++) {
        append_code(ebnf, list[i].first);
        if (list[i].last == list[i].first) continue;
        buffer_append_text(&ebnf->text, "-");
        append_code(ebnf, list[i].last);
    }
    buffer_append_text(&ebnf->text, "]");
}

/* ---- Dropping dead ends, and writing ---- */

/* Moves *at past the next rule that the text names, and returns that, or -1. */
static rule next_named(const char **at) {
    const char *mark = strchr(*at, '@');
    if (!mark) return -1;
    *at = mark + 1;
    return (rule)strtol(*at, NULL, 10);
}

static void list_uses(struct ebnf *ebnf, struct buffer *uses) {
    for (rule i = 0; i < (rule)count_rules(ebnf); i++) {
        info_of(ebnf, i)->first_use = -1;
        info_of(ebnf, i)->can_end = false;
    }
    for (int32_t i = 0; i < count_alternatives(ebnf); i++) {
        struct alternative *alternative = alternative_at(ebnf, i);
        const char *at = ebnf->text.data + alternative->start;
        alternative->n_open = 0;
        for (rule named; (named = next_named(&at)) >= 0; alternative->n_open++) {
            const struct use use = {i, info_of(ebnf, named)->first_use};
            info_of(ebnf, named)->first_use = (int32_t)(uses->size / sizeof use);
            buffer_append(uses, &use, sizeof use);
        }
    }
}

static void find_endings(struct ebnf *ebnf) {
    struct buffer uses = {0}, ended = {0};
    list_uses(ebnf, &uses);
    for (int32_t i = 0; i < count_alternatives(ebnf); i++)
        if (alternative_at(ebnf, i)->n_open == 0)
            buffer_append(&ended, &alternative_at(ebnf, i)->owner, sizeof(rule));
    for (size_t i = 0; i < ended.size / sizeof(rule) && !uses.failed; i++) {
        struct rule_info *info = info_of(ebnf, ((const rule *)ended.data)[i]);
        for (int32_t at = info->can_end ? -1 : info->first_use; uses.data && at >= 0;) {
            const struct use *use = (const struct use *)uses.data + at;
            struct alternative *user = alternative_at(ebnf, use->alternative);
            if (--user->n_open == 0) buffer_append(&ended, &user->owner, sizeof(rule));
            at = use->next;
        }
        info->can_end = true;
    }
    ebnf->failed |= uses.failed || ended.failed;
    buffer_free(&uses);
    buffer_free(&ended);
}

bool ebnf_is_satisfiable(struct ebnf *ebnf, rule asked) {
    size_t size = ebnf->rules.size + ebnf->text.size;
    if (!ebnf_has_failed(ebnf) && size != ebnf->analyzed_size) find_endings(ebnf);
    ebnf->analyzed_size = size;
    return !ebnf_has_failed(ebnf) && info_of(ebnf, asked)->can_end;
}

/* Adds the rules that it names to `wanted`. */
static void write_rule(struct ebnf *ebnf, rule number, struct buffer *wanted, struct buffer *out) {
    struct rule_info *info = info_of(ebnf, number);
    if (info->is_written) return;
    info->is_written = true;
    buffer_printf(out, "\n@%d", number);
    if (info->max_characters) buffer_printf(out, "[max_chars=%d]", info->max_characters);
    const char *sign = "::=";
    for (int32_t i = info->first; i >= 0; i = alternative_at(ebnf, i)->next) {
        if (alternative_at(ebnf, i)->n_open) continue;
        const char *at = ebnf->text.data + alternative_at(ebnf, i)->start;
        buffer_printf(out, " %s%s", sign, at);
        sign = "|";
        for (rule named; (named = next_named(&at)) >= 0;) buffer_append(wanted, &named, sizeof named);
    }
    if (info->follower) buffer_printf(out, " (= %s)", info->follower);
}

idem_status ebnf_write(struct ebnf *ebnf, rule root, struct buffer *out, idem_error *err) {
    bool is_satisfiable = ebnf_is_satisfiable(ebnf, root);
    if (ebnf_has_failed(ebnf))
        return FAIL(
            err, IDEM_ERR_ARGUMENT,
            "the format is too complex: its grammar must have at most %d rules, one for each state of a "
            "pattern and for each item of a bounded array",
            MAX_RULES);
    if (!is_satisfiable) return FAIL(err, IDEM_ERR_ARGUMENT, "no reply can satisfy the format");
    struct buffer wanted = {0};
    buffer_printf(out, "root ::= @%d", root);
    buffer_append(&wanted, &root, sizeof root);
    for (size_t i = 0; i < wanted.size / sizeof root; i++)
        write_rule(ebnf, ((const rule *)wanted.data)[i], &wanted, out);
    out->failed |= wanted.failed;
    buffer_free(&wanted);
    if (out->failed) return FAIL_NO_MEMORY(err, "the grammar");
    for (char *mark = out->data; (mark = strchr(mark, '@'));) *mark = 'r';
    return IDEM_OK;
}
