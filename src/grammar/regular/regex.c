#include "grammar/regular/regex.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_PATTERN_BYTES = 32 << 10, MAX_NESTING = 64, MAX_COUNT = 1000 * 1000, MAX_PROPERTIES = 64 };

enum kind { NODE_SET, NODE_GROUP, NODE_BRANCH, NODE_START, NODE_END, NODE_AHEAD, NODE_NOT_AHEAD };

/* The syntax tree. A group lists its branches, and a branch its items, from the last to the first: a term is
 * built from the end, since an assertion restricts all that follows it. */
struct node {
    enum kind kind;
    term set;
    const struct node *last_child, *previous;
    int32_t min, max;
    bool asserts;        /* it is, or holds, an anchor or a look ahead */
    bool follows_a_text; /* within its branch */
};

struct parser {
    struct terms *terms;
    struct view pattern;
    size_t at;
    struct node *nodes; /* [2 * pattern.size + 2] */
    size_t n_nodes;
    int n_properties;
    const char *problem; /* the first */
    size_t problem_at;
};

static void complain(struct parser *parser, const char *problem) {
    if (parser->problem) return;
    parser->problem = problem;
    parser->problem_at = parser->at;
    parser->at = parser->pattern.size;
}

static bool at_end(const struct parser *parser) { return parser->at == parser->pattern.size; }

static uint8_t peek(const struct parser *parser) {
    return at_end(parser) ? 0 : (uint8_t)parser->pattern.data[parser->at];
}

static bool take(struct parser *parser, const char *text) {
    size_t n_bytes = strlen(text);
    bool is_there = n_bytes <= parser->pattern.size - parser->at &&
                    memcmp(parser->pattern.data + parser->at, text, n_bytes) == 0;
    if (is_there) parser->at += n_bytes;
    return is_there;
}

static int32_t take_character(struct parser *parser) {
    int32_t character = 0;
    ssize_t n_bytes = utf8proc_iterate((const uint8_t *)parser->pattern.data + parser->at,
                                       (ssize_t)(parser->pattern.size - parser->at), &character);
    if (n_bytes > 0) {
        parser->at += (size_t)n_bytes;
        return character;
    }
    complain(parser, at_end(parser) ? "it ends too early" : "it is not UTF-8");
    return 0;
}

/* Returns -1 if there are fewer than min_digits. A large number is clamped. */
static int32_t take_number(struct parser *parser, int base, int min_digits, int max_digits) {
    int32_t number = 0, n_digits = 0;
    for (; n_digits < max_digits && (base == 16 ? isxdigit(peek(parser)) : isdigit(peek(parser)));
         n_digits++) {
        int digit = isdigit(peek(parser)) ? peek(parser) - '0' : (peek(parser) | 0x20) - 'a' + 10;
        number = MIN(number * base + digit, 1 << 24);
        parser->at++;
    }
    return n_digits >= min_digits ? number : -1;
}

/* ---- Characters ---- */

static int32_t read_code(struct parser *parser, int n_digits) {
    bool has_braces = take(parser, "{");
    int32_t code = take_number(parser, 16, has_braces ? 1 : n_digits, has_braces ? 6 : n_digits);
    if (code >= 0xD800 && code < 0xDC00 && take(parser, "\\u")) {
        int32_t low = take_number(parser, 16, 4, 4);
        code = low >= 0xDC00 && low < 0xE000 ? 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00) : -1;
    }
    if (code >= 0 && code <= LAST_CODE_POINT && (!has_braces || take(parser, "}"))) return code;
    complain(parser, "a character's code is malformed");
    return 0;
}

/* After a backslash. */
static int32_t read_escaped_character(struct parser *parser) {
    static const char LETTERS[] = "fnrtv0", CONTROLS[] = "\f\n\r\t\v";
    int32_t character = take_character(parser);
    if (character == 'x') return read_code(parser, 2);
    if (character == 'u') return read_code(parser, 4);
    if (character >= 0x80 || !isalnum(character)) return character;
    const char *letter = strchr(LETTERS, character);
    if (letter && !(character == '0' && isdigit(peek(parser)))) return CONTROLS[letter - LETTERS];
    complain(parser, isdigit(character) || character == 'k' ? "back-references are not supported"
                     : character == 'b' || character == 'B' ? "\\b and \\B are not supported"
                                                            : "this escape is not supported");
    return 0;
}

/* After \p: a general category, as {L} or {Nd}. */
static void read_property(struct parser *parser, struct buffer *ranges) {
    char name[2] = {0};
    bool has_braces = take(parser, "{");
    size_t n_letters = 0;
    while (n_letters < (has_braces ? 2 : 1) && isalpha(peek(parser)))
        name[n_letters++] = (char)take_character(parser);
    if (++parser->n_properties > MAX_PROPERTIES) complain(parser, "it has too many \\p");
    for (int32_t first = 0, next = 0; next <= LAST_CODE_POINT + 1 && n_letters && !parser->problem; next++) {
        if (next <= LAST_CODE_POINT && memcmp(utf8proc_category_string(next), name, n_letters) == 0) continue;
        ranges_add(ranges, first, next - 1);
        first = next + 1;
    }
    if (ranges->size == 0 || (has_braces && !take(parser, "}")))
        complain(parser, "\\p takes a general category only, such as L or Nd");
}

/* After a backslash. Adds \d, \s, \w, \p or one of their opposites, if that is what comes. */
static bool read_named_class(struct parser *parser, struct buffer *out) {
    static const struct range DIGITS[] = {{'0', '9'}},
                              WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const struct range SPACES[] = {
        {'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
        {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    /* Python and Rust count these as white space too, so a reply never has them for a \S. */
    static const struct range DISPUTED_SPACES[] = {{0x1C, 0x1F}, {0x85, 0x85}};
    uint8_t letter = peek(parser);
    if (!letter || !strchr("dDsSwWpP", letter)) return false;
    parser->at++;
    struct buffer ranges = {0};
    if (tolower(letter) == 'd') buffer_append(&ranges, DIGITS, sizeof DIGITS);
    if (tolower(letter) == 'w') buffer_append(&ranges, WORD, sizeof WORD);
    if (tolower(letter) == 's') buffer_append(&ranges, SPACES, sizeof SPACES);
    if (letter == 'S') buffer_append(&ranges, DISPUTED_SPACES, sizeof DISPUTED_SPACES);
    if (tolower(letter) == 'p') read_property(parser, &ranges);
    ranges_normalize(&ranges);
    if (isupper(letter))
        ranges_add_complement(out, &ranges);
    else if (ranges.size)
        buffer_append(out, ranges.data, ranges.size);
    out->failed |= ranges.failed;
    buffer_free(&ranges);
    return true;
}

/* Returns a character of a class in brackets, or else adds a named class and returns -1. */
static int32_t read_member(struct parser *parser, struct buffer *ranges) {
    if (take(parser, "[:")) complain(parser, "classes such as [:alpha:] are not supported");
    if (!take(parser, "\\")) return take_character(parser);
    if (take(parser, "b")) return '\b';
    return read_named_class(parser, ranges) ? -1 : read_escaped_character(parser);
}

static void read_brackets(struct parser *parser, struct buffer *out) {
    struct buffer listed = {0};
    bool is_negated = take(parser, "^");
    while (!take(parser, "]") && !parser->problem) {
        int32_t first = read_member(parser, &listed), last = first;
        if (first >= 0 && take(parser, "-")) {
            last = peek(parser) == ']' ? -1 : read_member(parser, &listed);
            if (last < 0) ranges_add(&listed, '-', '-');
            if (last < 0) last = first;
        }
        if (last < first) complain(parser, "a range of characters runs backwards");
        if (first >= 0) ranges_add(&listed, first, last);
    }
    ranges_normalize(&listed);
    if (!is_negated) {
        *out = listed;
        return;
    }
    ranges_add_complement(out, &listed);
    buffer_free(&listed);
}

static term read_set(struct parser *parser) {
    static const struct range NO_LINE_END[] = {{0, 9}, {11, 12}, {14, 0x2027}, {0x202A, LAST_CODE_POINT}};
    struct buffer ranges = {0};
    bool is_escaped = take(parser, "\\");
    if (!is_escaped && take(parser, "[")) {
        read_brackets(parser, &ranges);
    } else if (!is_escaped && take(parser, ".")) {
        buffer_append(&ranges, NO_LINE_END, sizeof NO_LINE_END);
    } else if (!is_escaped || !read_named_class(parser, &ranges)) {
        int32_t character = is_escaped ? read_escaped_character(parser) : take_character(parser);
        ranges_add(&ranges, character, character);
    }
    term set = term_set(parser->terms, &ranges);
    buffer_free(&ranges);
    return set;
}

/* ---- Groups and repeats ---- */

static struct node *new_node(struct parser *parser, enum kind kind) {
    struct node *node = &parser->nodes[parser->n_nodes++];
    *node = (struct node){.kind = kind, .min = 1, .max = 1, .asserts = kind >= NODE_START};
    return node;
}

/* A brace that starts no count is an ordinary character. */
static bool read_count(struct parser *parser, struct node *node) {
    size_t start = parser->at;
    if (!take(parser, "{")) return false;
    int32_t min = take_number(parser, 10, 1, INT32_MAX);
    int32_t max = take(parser, ",") ? take_number(parser, 10, 1, INT32_MAX) : min;
    if ((min < 0 && max < 0) || !take(parser, "}")) {
        parser->at = start;
        return false;
    }
    node->min = MAX(min, 0);
    node->max = max < 0 ? UNBOUNDED : max;
    if (node->min > node->max || MAX(min, max) > MAX_COUNT) complain(parser, "a count is out of range");
    return true;
}

static void read_repeat(struct parser *parser, struct node *node) {
    uint8_t sign = peek(parser);
    if (take(parser, "*") || take(parser, "+") || take(parser, "?")) {
        node->min = sign == '+';
        node->max = sign == '?' ? 1 : UNBOUNDED;
    } else if (!read_count(parser, node)) {
        return;
    }
    take(parser, "?"); /* a lazy repeat matches the same texts */
    if (node->asserts && node->max != 1)
        complain(parser, "an anchor or a look ahead inside a repeat is not supported");
}

static struct node *read_branches(struct parser *parser, enum kind kind, int depth);

/* After the parenthesis. */
static struct node *read_group(struct parser *parser, int depth) {
    enum kind kind = take(parser, "?=") ? NODE_AHEAD : take(parser, "?!") ? NODE_NOT_AHEAD : NODE_GROUP;
    if (depth == MAX_NESTING) complain(parser, "its groups are nested too deeply");
    if (take(parser, "?<=") || take(parser, "?<!")) complain(parser, "looking behind is not supported");
    if (take(parser, "?<") || take(parser, "?P<"))
        while (!parser->problem && !take(parser, ">")) take_character(parser);
    else if (!take(parser, "?:") && take(parser, "?"))
        complain(parser, "flags and special groups are not supported");
    struct node *group = read_branches(parser, kind, depth + 1);
    if (!take(parser, ")")) complain(parser, "a group is not closed");
    return group;
}

static struct node *read_item(struct parser *parser, int depth) {
    if (take(parser, "(")) return read_group(parser, depth);
    if (take(parser, "^") || take(parser, "\\A")) return new_node(parser, NODE_START);
    if (take(parser, "$") || take(parser, "\\Z") || take(parser, "\\z")) return new_node(parser, NODE_END);
    struct node *node = new_node(parser, NODE_SET);
    if (take(parser, "*") || take(parser, "+") || take(parser, "?") || read_count(parser, node))
        complain(parser, "there is nothing to repeat");
    node->set = read_set(parser);
    return node;
}

static void add_child(struct node *parent, struct node *child) {
    child->previous = parent->last_child;
    parent->last_child = child;
    parent->asserts |= child->asserts;
}

static struct node *read_branches(struct parser *parser, enum kind kind, int depth) {
    struct node *group = new_node(parser, kind);
    do {
        struct node *branch = new_node(parser, NODE_BRANCH);
        bool has_text = false;
        while (!at_end(parser) && peek(parser) != '|' && peek(parser) != ')') {
            struct node *item = read_item(parser, depth);
            read_repeat(parser, item);
            item->follows_a_text = has_text;
            has_text |= item->kind < NODE_START;
            add_child(branch, item);
        }
        add_child(group, branch);
    } while (take(parser, "|"));
    return group;
}

/* ---- From the tree to a term ---- */

static term build(struct terms *terms, const struct node *node, term rest, bool at_start);

/* Once of the node, and then `rest`. */
static term build_once(struct terms *terms, const struct node *node, term rest, bool at_start) {
    if (node->kind == NODE_SET) return term_then(terms, node->set, rest);
    if (node->kind == NODE_START) return at_start ? rest : TERM_NOTHING;
    if (node->kind == NODE_END) return term_and(terms, TERM_EMPTY, rest);
    if (node->kind == NODE_BRANCH) {
        for (const struct node *item = node->last_child; item; item = item->previous)
            rest = build(terms, item, rest, at_start && !item->follows_a_text);
        return rest;
    }
    term any = TERM_NOTHING;
    for (const struct node *branch = node->last_child; branch; branch = branch->previous)
        any = term_or(terms, any,
                      build_once(terms, branch, node->kind == NODE_GROUP ? rest : TERM_ANYTHING, at_start));
    if (node->kind == NODE_GROUP) return any;
    return term_and(terms, node->kind == NODE_AHEAD ? any : term_not(terms, any), rest);
}

static term build(struct terms *terms, const struct node *node, term rest, bool at_start) {
    if (node->asserts)
        return term_or(terms, node->min ? TERM_NOTHING : rest, build_once(terms, node, rest, at_start));
    return term_then(
        terms, term_repeat(terms, build_once(terms, node, TERM_EMPTY, false), node->min, node->max), rest);
}

static term build_whole(struct terms *terms, const struct node *root, enum regex_extent extent) {
    if (extent == REGEX_WHOLE) return build(terms, root, TERM_EMPTY, true);
    term from_start = build(terms, root, TERM_ANYTHING, true),
         later = build(terms, root, TERM_ANYTHING, false);
    return term_or(terms, from_start, term_then(terms, TERM_ANYTHING, later));
}

idem_status regex_read(struct terms *terms, struct view pattern, enum regex_extent extent, term *out,
                       idem_error *err) {
    *out = TERM_NOTHING;
    if (pattern.size > MAX_PATTERN_BYTES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "a regular expression must have at most %d bytes",
                    MAX_PATTERN_BYTES);
    int32_t known = extent == REGEX_ANYWHERE ? intern(&terms->patterns, pattern.data, pattern.size) : -1;
    if (known >= 0 && terms->patterns.entries[known].value >= 0) {
        *out = terms->patterns.entries[known].value;
        return IDEM_OK;
    }
    struct parser parser = {terms, pattern, .nodes = malloc((2 * pattern.size + 2) * sizeof *parser.nodes)};
    if (!parser.nodes) return FAIL_NO_MEMORY(err, "a regular expression");
    const struct node *root = read_branches(&parser, NODE_GROUP, 0);
    if (!at_end(&parser)) complain(&parser, "a parenthesis closes no group");
    if (!parser.problem) *out = build_whole(terms, root, extent);
    if (!parser.problem && known >= 0) terms->patterns.entries[known].value = *out;
    free(parser.nodes);
    if (!parser.problem) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "the regular expression '%.*s', at byte %zu: %s",
                (int)MIN(pattern.size, 200), pattern.data, parser.problem_at, parser.problem);
}

term regex_term(struct terms *terms, struct view pattern, enum regex_extent extent) {
    term language;
    terms->failed |= regex_read(terms, pattern, extent, &language, NULL) != IDEM_OK;
    return language;
}
