#include "grammar/regular/term.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_KEPT_DERIVATIVES = 1 << 18, MAX_DEPTH = 2000, MAX_STEPS = 30 * 1000 * 1000 };

enum kind { KIND_EMPTY, KIND_SET, KIND_THEN, KIND_OR, KIND_AND, KIND_NOT, KIND_REPEAT, KIND_MULTIPLE };

/* THEN, OR and AND are lists that go on in `right`. OR and AND are sorted, with the highest term first. */
struct node {
    int32_t kind, takes_empty;
    term left, right;
    int32_t min, max; /* of a REPEAT; for a MULTIPLE, the remainder so far and the divisor */
    int32_t n_ranges;
    struct range ranges[];
};

static const struct node *node_of(const struct terms *terms, term a) {
    static const struct node NOTHING = {.kind = KIND_SET};
    return a < terms->nodes.n_entries ? terms->nodes.entries[a].key : &NOTHING;
}

static term add_node(struct terms *terms, const struct node *node) {
    term added = intern(&terms->nodes, node, sizeof *node + (size_t)node->n_ranges * sizeof(struct range));
    terms->failed |= added < 0;
    return MAX(added, TERM_NOTHING);
}

bool terms_enter(struct terms *terms) {
    terms->failed |= terms->depth == MAX_DEPTH || ++terms->n_steps > MAX_STEPS;
    terms->depth += !terms->failed;
    return !terms->failed;
}

void terms_leave(struct terms *terms) { terms->depth--; }

static term leave(struct terms *terms, term result) {
    terms_leave(terms);
    return result;
}

void terms_open(struct terms *terms) {
    *terms = (struct terms){0};
    add_node(terms, &(struct node){.kind = KIND_SET});
    add_node(terms, &(struct node){.kind = KIND_EMPTY, .takes_empty = true});
    term_range(terms, 0, LAST_CODE_POINT);
    term_repeat(terms, TERM_CHARACTER, 0, UNBOUNDED);
}

void terms_close(struct terms *terms) {
    intern_free(&terms->nodes);
    intern_free(&terms->derivatives);
    intern_free(&terms->patterns);
}

/* ---- Sets of characters ---- */

static int compare_ranges(const void *a, const void *b) {
    return ((const struct range *)a)->first - ((const struct range *)b)->first;
}

void ranges_normalize(struct buffer *ranges) {
    struct range *list = (struct range *)ranges->data;
    size_t n_ranges = ranges->size / sizeof *list, last = 0;
    if (n_ranges == 0) return;
    qsort(list, n_ranges, sizeof *list, compare_ranges);
    for (size_t i = 1; i < n_ranges; i++) {
        if (list[i].first <= list[last].last + 1)
            list[last].last = MAX(list[last].last, list[i].last);
        else
            list[++last] = list[i];
    }
    ranges->size = (last + 1) * sizeof *list;
}

void ranges_add(struct buffer *ranges, int32_t first, int32_t last) {
    if (first <= last) buffer_append(ranges, &(struct range){first, last}, sizeof(struct range));
}

void ranges_add_complement(struct buffer *out, const struct buffer *ranges) {
    const struct range *list = (const struct range *)ranges->data;
    int32_t next = 0;
    for (size_t i = 0; i < ranges->size / sizeof *list; i++) {
        ranges_add(out, next, list[i].first - 1);
        next = list[i].last + 1;
    }
    ranges_add(out, next, LAST_CODE_POINT);
    out->failed |= ranges->failed;
}

static bool set_has(const struct node *set, int32_t character) {
    int32_t low = 0, high = set->n_ranges;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (set->ranges[middle].last < character)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set->n_ranges && set->ranges[low].first <= character;
}

static term add_set(struct terms *terms, const void *ranges, size_t n_bytes) {
    struct node *node = calloc(1, sizeof *node + n_bytes);
    terms->failed |= !node;
    if (!node) return TERM_NOTHING;
    node->kind = KIND_SET;
    node->n_ranges = (int32_t)(n_bytes / sizeof(struct range));
    if (n_bytes) memcpy(node->ranges, ranges, n_bytes);
    term set = add_node(terms, node);
    free(node);
    return set;
}

term term_set(struct terms *terms, struct buffer *ranges) {
    terms->failed |= ranges->failed;
    ranges_normalize(ranges);
    return add_set(terms, ranges->data, ranges->size);
}

term term_range(struct terms *terms, int32_t first, int32_t last) {
    return first <= last ? add_set(terms, &(struct range){first, last}, sizeof(struct range)) : TERM_NOTHING;
}

/* ---- Building terms ---- */

bool term_takes_empty(const struct terms *terms, term a) { return node_of(terms, a)->takes_empty; }

static term add_pair(struct terms *terms, enum kind kind, term left, term right) {
    bool left_takes = term_takes_empty(terms, left), right_takes = term_takes_empty(terms, right);
    bool takes_empty = kind == KIND_OR ? left_takes || right_takes : left_takes && right_takes;
    return add_node(terms,
                    &(struct node){.kind = kind, .takes_empty = takes_empty, .left = left, .right = right});
}

term term_then(struct terms *terms, term first, term second) {
    if (first == TERM_NOTHING || second == TERM_NOTHING) return TERM_NOTHING;
    if (first == TERM_EMPTY) return second;
    if (second == TERM_EMPTY) return first;
    if (second == TERM_ANYTHING && term_takes_empty(terms, first)) return TERM_ANYTHING;
    const struct node *list = node_of(terms, first);
    if (list->kind != KIND_THEN) return add_pair(terms, KIND_THEN, first, second);
    if (!terms_enter(terms)) return TERM_NOTHING;
    return leave(terms, term_then(terms, list->left, term_then(terms, list->right, second)));
}

term term_text(struct terms *terms, struct view text) {
    term rest = TERM_EMPTY;
    for (size_t at = text.size; at-- > 0;) {
        int32_t character;
        if (utf8proc_iterate((const uint8_t *)text.data + at, (ssize_t)(text.size - at), &character) > 0)
            rest = term_then(terms, term_range(terms, character, character), rest);
    }
    return rest;
}

/* Merges two sorted lists. `neutral` is the empty list, and `absorbing` the term that decides the whole. */
static term merge(struct terms *terms, enum kind kind, term neutral, term absorbing, term a, term b) {
    if (a == absorbing || b == absorbing) return absorbing;
    if (a == neutral || a == b) return b;
    if (b == neutral) return a;
    if (!terms_enter(terms)) return TERM_NOTHING;
    const struct node *list_a = node_of(terms, a), *list_b = node_of(terms, b);
    bool a_is_list = list_a->kind == (int32_t)kind, b_is_list = list_b->kind == (int32_t)kind;
    term head_a = a_is_list ? list_a->left : a, head_b = b_is_list ? list_b->left : b;
    if (head_a >= head_b) a = a_is_list ? list_a->right : neutral;
    if (head_b >= head_a) b = b_is_list ? list_b->right : neutral;
    term rest = merge(terms, kind, neutral, absorbing, a, b), head = MAX(head_a, head_b);
    return leave(terms, rest == neutral ? head : add_pair(terms, kind, head, rest));
}

term term_or(struct terms *terms, term a, term b) {
    return merge(terms, KIND_OR, TERM_NOTHING, TERM_ANYTHING, a, b);
}

term term_and(struct terms *terms, term a, term b) {
    if (a == TERM_EMPTY || b == TERM_EMPTY)
        return term_takes_empty(terms, a) && term_takes_empty(terms, b) ? TERM_EMPTY : TERM_NOTHING;
    return merge(terms, KIND_AND, TERM_ANYTHING, TERM_NOTHING, a, b);
}

term term_not(struct terms *terms, term a) {
    if (a == TERM_NOTHING) return TERM_ANYTHING;
    if (a == TERM_ANYTHING) return TERM_NOTHING;
    const struct node *node = node_of(terms, a);
    if (node->kind == KIND_NOT) return node->left;
    return add_node(terms, &(struct node){.kind = KIND_NOT, .takes_empty = !node->takes_empty, .left = a});
}

term term_repeat(struct terms *terms, term a, int32_t min, int32_t max) {
    if (min > max) return TERM_NOTHING;
    if (term_takes_empty(terms, a)) min = 0;
    if (max == 0 || a == TERM_EMPTY) return TERM_EMPTY;
    if (a == TERM_NOTHING) return min ? TERM_NOTHING : TERM_EMPTY;
    if (min == 1 && max == 1) return a;
    return add_node(
        terms,
        &(struct node){.kind = KIND_REPEAT, .takes_empty = min == 0, .left = a, .min = min, .max = max});
}

static term add_multiple(struct terms *terms, int32_t remainder, int32_t divisor) {
    return add_node(
        terms, &(struct node){
                   .kind = KIND_MULTIPLE, .takes_empty = remainder == 0, .min = remainder, .max = divisor});
}

term term_multiple(struct terms *terms, int32_t divisor) {
    return divisor == 1 ? TERM_ANYTHING : add_multiple(terms, 0, divisor);
}

/* ---- Derivatives ---- */

static term derive_composite(struct terms *terms, const struct node *node, int32_t character) {
    term left = term_derive(terms, node->left, character);
    switch (node->kind) {
    case KIND_OR: return term_or(terms, left, term_derive(terms, node->right, character));
    case KIND_AND:
        return left == TERM_NOTHING ? left
                                    : term_and(terms, left, term_derive(terms, node->right, character));
    case KIND_NOT: return term_not(terms, left);
    case KIND_REPEAT: {
        int32_t max = node->max == UNBOUNDED ? UNBOUNDED : node->max - 1;
        return term_then(terms, left, term_repeat(terms, node->left, MAX(node->min - 1, 0), max));
    }
    default: {
        term within_left = term_then(terms, left, node->right);
        if (!term_takes_empty(terms, node->left)) return within_left;
        return term_or(terms, within_left, term_derive(terms, node->right, character));
    }
    }
}

term term_derive(struct terms *terms, term a, int32_t character) {
    const struct node *node = node_of(terms, a);
    if (a == TERM_ANYTHING) return a;
    if (node->kind == KIND_EMPTY) return TERM_NOTHING;
    if (node->kind == KIND_SET) return set_has(node, character) ? TERM_EMPTY : TERM_NOTHING;
    if (node->kind == KIND_MULTIPLE) {
        if (character < '0' || character > '9') return a;
        return add_multiple(terms, (int32_t)((node->min * INT64_C(10) + character - '0') % node->max),
                            node->max);
    }
    if (!terms_enter(terms)) return TERM_NOTHING;
    /* Most terms start with a set, and are derived faster than they are looked up. */
    if (node_of(terms, node->left)->kind == KIND_SET)
        return leave(terms, derive_composite(terms, node, character));
    const int32_t key[] = {a, character};
    if (terms->derivatives.n_entries >= MAX_KEPT_DERIVATIVES && terms->depth == 1)
        intern_free(&terms->derivatives);
    int32_t known = intern(&terms->derivatives, key, sizeof key);
    if (known >= 0 && terms->derivatives.entries[known].value >= 0)
        return leave(terms, terms->derivatives.entries[known].value);
    term derivative = derive_composite(terms, node, character);
    if (known >= 0) terms->derivatives.entries[known].value = derivative;
    return leave(terms, derivative);
}

bool term_matches(struct terms *terms, term a, struct view text) {
    for (size_t at = 0; at < text.size && a != TERM_NOTHING && a != TERM_ANYTHING;) {
        int32_t character;
        ssize_t n_bytes =
            utf8proc_iterate((const uint8_t *)text.data + at, (ssize_t)(text.size - at), &character);
        if (n_bytes <= 0) return false;
        a = term_derive(terms, a, character);
        at += (size_t)n_bytes;
    }
    return term_takes_empty(terms, a);
}

/* ---- Classes of characters ---- */

/* Lists the terms within `a`, each once. */
static void list_parts(struct terms *terms, term a, struct intern_table *parts) {
    terms->failed |= intern(parts, &a, sizeof a) < 0;
    for (int32_t i = 0; i < parts->n_entries && !terms->failed; i++) {
        const struct node *node = node_of(terms, *(const term *)parts->entries[i].key);
        terms->failed |=
            intern(parts, &node->left, sizeof a) < 0 || intern(parts, &node->right, sizeof a) < 0;
        for (int32_t digit = '0'; digit <= '9' && node->kind == KIND_MULTIPLE; digit++)
            terms->failed |= intern(parts, &(term){term_range(terms, digit, digit)}, sizeof a) < 0;
    }
}

/* Gives the sets within `a`, and in rising order each character at which one of them starts or stops. */
static void find_cuts(struct terms *terms, term a, struct buffer *sets, struct buffer *cuts) {
    struct intern_table parts = {0};
    list_parts(terms, a, &parts);
    ranges_add(cuts, 0, 0);
    for (int32_t i = 0; i < parts.n_entries; i++) {
        const struct node *node = node_of(terms, *(const term *)parts.entries[i].key);
        if (node->n_ranges) buffer_append(sets, parts.entries[i].key, sizeof a);
        for (const struct range *range = node->ranges; range < node->ranges + node->n_ranges; range++) {
            ranges_add(cuts, range->first, LAST_CODE_POINT);
            ranges_add(cuts, range->last + 1, LAST_CODE_POINT);
        }
    }
    intern_free(&parts);
    terms->failed |= sets->failed || cuts->failed;
    if (!terms->failed)
        qsort(cuts->data, cuts->size / sizeof(struct range), sizeof(struct range), compare_ranges);
}

int32_t term_classes(struct terms *terms, term a, struct buffer *spans) {
    struct buffer sets = {0}, cuts = {0}, membership = {0};
    struct intern_table classes = {0};
    find_cuts(terms, a, &sets, &cuts);
    const struct range *cut = (const struct range *)cuts.data;
    size_t n_cuts = cuts.size / sizeof *cut, n_sets = sets.size / sizeof a;
    for (size_t i = 0; i < n_cuts && !terms->failed; i++) {
        struct range range = {cut[i].first, i + 1 < n_cuts ? cut[i + 1].first - 1 : LAST_CODE_POINT};
        if (range.last < range.first) continue;
        buffer_clear(&membership);
        buffer_append(&membership, "", 1);
        for (size_t j = 0; j < n_sets; j++)
            if (set_has(node_of(terms, ((const term *)sets.data)[j]), range.first))
                buffer_append(&membership, &j, sizeof j);
        int32_t class = membership.failed ? -1 : intern(&classes, membership.data, membership.size);
        buffer_append(spans, &(struct class_span){range, class}, sizeof(struct class_span));
        terms->n_steps += n_sets;
        terms->failed |= class < 0 || spans->failed || terms->n_steps > MAX_STEPS;
    }
    int32_t n_classes = classes.n_entries;
    intern_free(&classes);
    buffer_free(&membership);
    buffer_free(&cuts);
    buffer_free(&sets);
    return n_classes;
}
