#include "text/jinja/text.h"

#include <utf8proc.h>

/* Texts are views of a store, whose used bytes never change. So the text that ends where they do can grow in
 * place, whoever else sees its start. */
struct text_store {
    size_t n_used, capacity;
    char bytes[]; /* [capacity], and then as many marks */
};

static uint8_t *marks_of(struct text text) { return (uint8_t *)text.view.data + text.store->capacity; }

uint8_t text_mark(struct text text, size_t at) { return text.store ? marks_of(text)[at] : 0; }

static struct text new_store(struct run *run, size_t capacity) {
    struct text_store *store = run_alloc(run, sizeof *store + 2 * capacity);
    *store = (struct text_store){.capacity = capacity};
    return (struct text){{store->bytes, 0}, store};
}

/* The text ends at its store's last used byte, and there is room. */
static void put(struct run *run, struct text *text, struct text more, uint8_t mark_if_none) {
    run_step_over(run, more.view.size);
    if (more.view.size == 0) return;
    memcpy(text->store->bytes + text->store->n_used, more.view.data, more.view.size);
    uint8_t *marks = marks_of(*text) + text->view.size;
    if (more.store)
        memcpy(marks, marks_of(more), more.view.size);
    else
        memset(marks, mark_if_none, more.view.size);
    text->store->n_used += more.view.size;
    text->view.size += more.view.size;
}

static void make_room(struct run *run, struct text *text, size_t n_more) {
    size_t size = text->view.size + n_more;
    if (run->max_text_bytes && size > run->max_text_bytes)
        RUN_REFUSE(run, "it was stopped at its limit of %zu bytes in a text", run->max_text_bytes);
    const struct text_store *store = text->store;
    bool is_last = store && text->view.data + text->view.size == store->bytes + store->n_used;
    if (is_last && n_more <= store->capacity - store->n_used) return;
    struct text moved = new_store(run, size + MAX(size / 2, 32));
    put(run, &moved, *text, 0);
    *text = moved;
}

struct text text_copy(struct run *run, struct view bytes, uint8_t mark) {
    struct text text = new_store(run, bytes.size);
    put(run, &text, (struct text){bytes, NULL}, mark);
    return text;
}

void text_append(struct run *run, struct text *text, struct text more) {
    if (text->view.size == 0) {
        *text = more;
    } else if (more.view.size) {
        make_room(run, text, more.view.size);
        put(run, text, more, 0);
    }
}

void text_append_marked(struct run *run, struct text *text, struct view bytes, uint8_t mark) {
    make_room(run, text, bytes.size);
    put(run, text, (struct text){bytes, NULL}, mark);
}

void text_append_own(struct run *run, struct text *text, const char *bytes) {
    text_append_marked(run, text, view_of(bytes), 0);
}

void text_append_code(struct run *run, struct text *text, int32_t code, uint8_t mark) {
    uint8_t bytes[4];
    size_t n_bytes = (size_t)utf8proc_encode_char(code, bytes);
    text_append_marked(run, text, (struct view){(const char *)bytes, n_bytes}, mark);
}

size_t text_find(struct run *run, struct text text, size_t start, struct view needle) {
    const char *found = memmem(text.view.data + start, text.view.size - start, needle.data, needle.size);
    size_t end = found ? (size_t)(found - text.view.data) : text.view.size;
    run_step_over(run, end - start + needle.size);
    return found ? end : SIZE_MAX;
}

size_t text_count_codes(struct run *run, struct text text) {
    run_step_over(run, text.view.size);
    size_t n_codes = 0;
    for (size_t i = 0; i < text.view.size; i++) n_codes += (text.view.data[i] & 0xC0) != 0x80;
    return n_codes;
}

bool is_python_space(int32_t code) {
    if ((code >= '\t' && code <= '\r') || (code >= 0x1C && code <= 0x1F) || code == 0x85) return true;
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
           category == UTF8PROC_CATEGORY_ZP;
}

/* The length of the character at `start` if it is to be stripped, or else 0. */
static size_t stripped_length(struct run *run, struct view text, size_t start, const struct view *set) {
    size_t end = start;
    int32_t code = utf8_next(text, &end);
    run_step_over(run, set ? set->size : 0);
    bool is_stripped =
        set ? memmem(set->data, set->size, text.data + start, end - start) != NULL : is_python_space(code);
    return is_stripped ? end - start : 0;
}

struct text text_strip(struct run *run, struct text text, enum text_side side, const struct view *set) {
    while ((side & SIDE_START) && text.view.size) {
        size_t n_bytes = stripped_length(run, text.view, 0, set);
        if (n_bytes == 0) break;
        text = text_rest(text, n_bytes);
    }
    while ((side & SIDE_END) && text.view.size) {
        size_t n_bytes = stripped_length(run, text.view, utf8_start(text.view, text.view.size - 1), set);
        if (n_bytes == 0) break;
        text.view.size -= n_bytes;
    }
    return text;
}

/* One character for one. Of Python's longer mappings there is only that of the German sharp s. */
struct text text_change_case(struct run *run, struct text text, enum text_case wanted) {
    enum { SHARP_S = 0xDF };
    struct text changed = text_of("");
    for (size_t at = 0; at < text.view.size;) {
        bool to_upper = wanted == CASE_UPPER || (wanted == CASE_CAPITALIZED && at == 0);
        uint8_t mark = text_mark(text, at);
        int32_t code = utf8_next(text.view, &at);
        if (to_upper && code == SHARP_S)
            text_append_marked(run, &changed, view_of(wanted == CASE_UPPER ? "SS" : "Ss"), mark);
        else
            text_append_code(run, &changed, to_upper ? utf8proc_toupper(code) : utf8proc_tolower(code), mark);
    }
    return changed;
}

/* An empty `old` is found before each character and at the end. */
struct text text_replace(struct run *run, struct text text, struct view old, struct text with,
                         int64_t count) {
    struct text changed = text_of("");
    size_t n_copied = 0;
    for (size_t from = 0; count != 0; count -= count > 0) {
        size_t found = text_find(run, text, from, old);
        if (found == SIZE_MAX) break;
        text_append(run, &changed, text_slice(text, n_copied, found));
        text_append(run, &changed, with);
        n_copied = found + old.size;
        from = n_copied;
        if (from == text.view.size) break;
        if (old.size == 0) utf8_next(text.view, &from);
    }
    text_append(run, &changed, text_rest(text, n_copied));
    return changed;
}
