#include "text/jinja/builtins.h"
#include "text/jinja/parser.h"

/* ---- Lexemes and nodes ---- */

bool parser_sees(const struct parser *parser, const char *spelling) {
    const struct lexeme *next = &parser->lexer.next;
    return (next->kind == LEXEME_SIGN || next->kind == LEXEME_NAME) &&
           view_equal(next->spelling, view_of(spelling));
}

bool parser_accept(struct parser *parser, const char *spelling) {
    bool seen = parser_sees(parser, spelling);
    if (seen) lexer_take(&parser->lexer);
    return seen;
}

static _Noreturn void fail_expecting(struct parser *parser, const char *quote, const char *wanted) {
    struct view found = parser->lexer.next.spelling;
    if (parser->lexer.next.kind == LEXEME_END)
        RUN_REFUSE(parser->run, "it ends where %s%s%s should follow", quote, wanted, quote);
    RUN_REFUSE(parser->run, "'%.*s' stands where %s%s%s should", (int)MIN(found.size, 40), found.data, quote,
               wanted, quote);
}

void parser_expect(struct parser *parser, const char *spelling) {
    if (!parser_accept(parser, spelling)) fail_expecting(parser, "'", spelling);
}

struct view parser_expect_name(struct parser *parser) {
    if (parser->lexer.next.kind != LEXEME_NAME) fail_expecting(parser, "", "a name");
    return lexer_take(&parser->lexer).spelling;
}

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *left, struct node *right) {
    struct node *node = run_alloc(parser->run, sizeof *node);
    *node = (struct node){.kind = kind, .line = parser->run->line, .left = left, .right = right};
    return node;
}

static struct node *constant_node(struct parser *parser, struct value value) {
    struct node *node = parser_node(parser, NODE_CONSTANT, NULL, NULL);
    node->constant = value;
    return node;
}

static struct value name_value(struct view name) { return value_text((struct text){name, NULL}); }

size_t parser_symbol(struct parser *parser, struct view name) {
    const struct value *known = dict_find(parser->run, parser->symbols, name_value(name));
    if (known) return (size_t)known->integer;
    size_t symbol = parser->symbols->keys.size;
    dict_set(parser->run, parser->symbols, name_value(name), value_int((int64_t)symbol));
    return symbol;
}

static bool is_among(struct view name, const char *const *names) {
    while (*names && !view_equal(name, view_of(*names))) names++;
    return *names != NULL;
}

/* ---- Primaries ---- */

struct node *parse_name(struct parser *parser) {
    static const char *const UNSUPPORTED[] = {"caller", "varargs", "kwargs", "cycler",
                                              "joiner", "lipsum",  NULL};
    if (parser_sees(parser, "strftime_now"))
        RUN_REFUSE(parser->run, "'strftime_now' is not supported, as a prompt would depend on the clock");
    struct view name = parser_expect_name(parser);
    if (is_among(name, UNSUPPORTED))
        RUN_REFUSE(parser->run, "'%.*s' is not supported", (int)name.size, name.data);
    struct node *node = parser_node(parser, NODE_NAME, NULL, NULL);
    node->constant = name_value(name);
    node->symbol = parser_symbol(parser, name);
    return node;
}

static bool sees_string(const struct parser *parser) {
    return parser->lexer.next.kind == LEXEME_CONSTANT && parser->lexer.next.value.kind == VALUE_TEXT;
}

/* Strings that stand side by side are one. */
static struct node *parse_constant(struct parser *parser) {
    struct value value = lexer_take(&parser->lexer).value;
    if (value.kind != VALUE_TEXT) return constant_node(parser, value);
    while (sees_string(parser)) text_append(parser->run, &value.text, lexer_take(&parser->lexer).value.text);
    value.text.store = NULL; /* as in the lexer */
    return constant_node(parser, value);
}

/* Items up to a closing bracket, with commas between them and perhaps after the last. */
static struct node *parse_items(struct parser *parser, struct node *(*parse_item)(struct parser *parser),
                                const char *closing) {
    struct node *items = NULL, **link = &items;
    while (!parser_sees(parser, closing)) {
        *link = parse_item(parser);
        while (*link) link = &(*link)->next;
        if (!parser_accept(parser, ",")) break;
    }
    parser_expect(parser, closing);
    return items;
}

static struct node *parse_pair(struct parser *parser) {
    struct node *key = parse_expression(parser);
    parser_expect(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static struct node *collection(struct parser *parser, enum node_kind kind, struct node *items) {
    struct node *node = parser_node(parser, kind, NULL, NULL);
    node->items = items;
    return node;
}

struct node *parse_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *parser)) {
    struct node *first = parse_item(parser), *last = first;
    if (!parser_sees(parser, ",")) return first;
    while (parser_accept(parser, ",") && !parser_sees(parser, ")") && !parser_sees(parser, "%}") &&
           !parser_sees(parser, "}}")) {
        last->next = parse_item(parser);
        last = last->next;
    }
    return collection(parser, NODE_TUPLE, first);
}

static struct node *parse_primary(struct parser *parser) {
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return constant_node(parser, value_bool(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return constant_node(parser, value_bool(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return constant_node(parser, value_none());
    if (parser->lexer.next.kind == LEXEME_NAME) return parse_name(parser);
    if (parser->lexer.next.kind == LEXEME_CONSTANT) return parse_constant(parser);
    if (parser_accept(parser, "["))
        return collection(parser, NODE_LIST, parse_items(parser, parse_expression, "]"));
    if (parser_accept(parser, "{"))
        return collection(parser, NODE_DICT, parse_items(parser, parse_pair, "}"));
    if (!parser_accept(parser, "(")) fail_expecting(parser, "", "a value");
    struct node *inner = parser_sees(parser, ")") ? collection(parser, NODE_TUPLE, NULL)
                                                  : parse_tuple(parser, parse_expression);
    parser_expect(parser, ")");
    return inner;
}

/* ---- Dots, brackets and calls ---- */

static struct node *parse_argument(struct parser *parser) {
    if (parser_sees(parser, "*")) RUN_REFUSE(parser->run, "'*' before an argument is not supported");
    if (parser_accept(parser, "**")) return parser_node(parser, NODE_KEYWORD, parse_expression(parser), NULL);
    struct node *argument = parse_expression(parser);
    if (argument->kind != NODE_NAME || !parser_accept(parser, "=")) return argument;
    struct node *keyword = parser_node(parser, NODE_KEYWORD, parse_expression(parser), NULL);
    keyword->constant = argument->constant;
    return keyword;
}

static bool is_string_constant(const struct node *node) {
    return node && node->kind == NODE_CONSTANT && node->constant.kind == VALUE_TEXT;
}

/* `map` and its like take the name of another builtin. */
static void check_named_builtin(struct parser *parser, const struct node *call) {
    const char *name = call->builtin->name;
    const struct node *argument = call->items;
    if (argument && strstr(name, "attr")) argument = argument->next;
    if (argument && is_string_constant(argument))
        builtin_need(parser->run, strcmp(name, "map") == 0 ? JINJA_FILTERS : JINJA_TESTS,
                     argument->constant.text.view);
}

/* So that a template is refused when it opens, and not by the first conversation that reaches the call. */
static void check_arguments(struct parser *parser, const struct node *call) {
    struct run *run = parser->run;
    struct dict keywords = {0};
    struct call shape = {run, .keywords = &keywords};
    for (const struct node *item = call->items; item; item = item->next) {
        if (item->kind != NODE_KEYWORD)
            shape.n_args++;
        else if (item->constant.kind != VALUE_ABSENT)
            dict_set(run, &keywords, item->constant, value_none());
    }
    builtin_check(call->builtin, &shape);
}

static struct node *parse_builtin(struct parser *parser, const struct builtin *table, struct view name,
                                  struct node *self) {
    struct node *node = parser_node(parser, NODE_BUILTIN, self, NULL);
    node->builtin = builtin_need(parser->run, table, name);
    if (parser_accept(parser, "(")) node->items = parse_items(parser, parse_argument, ")");
    if (node->builtin->takes_any)
        check_named_builtin(parser, node);
    else
        check_arguments(parser, node);
    return node;
}

static void note_lookahead(struct parser *parser, struct view attribute) {
    static const char *const LOOKAHEADS[] = {"last", "length", "nextitem", "revindex", "revindex0", NULL};
    parser->n_lookaheads += is_among(attribute, LOOKAHEADS);
}

struct node *parse_attribute(struct parser *parser, struct node *owner) {
    if (parser->lexer.next.kind == LEXEME_CONSTANT && !sees_string(parser))
        return parser_node(parser, NODE_ITEM, owner, parse_constant(parser));
    struct view name = parser_expect_name(parser);
    if (parser_sees(parser, "(")) return parse_builtin(parser, JINJA_METHODS, name, owner);
    note_lookahead(parser, name);
    struct node *node = parser_node(parser, NODE_ATTRIBUTE, owner, NULL);
    node->constant = name_value(name);
    return node;
}

static struct node *parse_bound(struct parser *parser) {
    bool is_left_out = parser_sees(parser, ":") || parser_sees(parser, "]");
    return is_left_out ? constant_node(parser, value_none()) : parse_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *owner) {
    struct node *node = parser_node(parser, NODE_ITEM, owner, parse_bound(parser));
    if (is_string_constant(node->right)) note_lookahead(parser, node->right->constant.text.view);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->items = node->right;
        node->items->next = parse_bound(parser);
        parser_accept(parser, ":");
        node->items->next->next = parse_bound(parser);
    }
    parser_expect(parser, "]");
    return node;
}

static struct node *parse_postfix(struct parser *parser, struct node *node) {
    for (;;) {
        if (parser_accept(parser, ".")) {
            node = parse_attribute(parser, node);
        } else if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parser_node(parser, NODE_CALL, node, NULL);
            node->items = parse_items(parser, parse_argument, ")");
        } else {
            return node;
        }
    }
}

/* ---- Filters and tests ---- */

struct node *parse_filter(struct parser *parser, struct node *filtered) {
    return parse_builtin(parser, JINJA_FILTERS, parser_expect_name(parser), filtered);
}

/* One argument needs no parentheses: `is sameas false`. */
static struct node *parse_test(struct parser *parser, struct node *tested) {
    bool is_negated = parser_accept(parser, "not");
    struct node *node = parse_builtin(parser, JINJA_TESTS, parser_expect_name(parser), tested);
    if (node->builtin->parameters[0] && !node->items) {
        run_enter(parser->run);
        node->items = parse_postfix(parser, parse_primary(parser));
        run_leave(parser->run);
    }
    return is_negated ? parser_node(parser, NODE_NOT, node, NULL) : node;
}

/* ---- Operators, from the tightest ---- */

static struct node *parse_signed(struct parser *parser) {
    run_enter(parser->run);
    struct node *node = parser_accept(parser, "-")
                            ? parser_node(parser, NODE_NEGATIVE, parse_signed(parser), NULL)
                            : parse_postfix(parser, parse_primary(parser));
    run_leave(parser->run);
    return node;
}

static struct node *parse_filtered(struct parser *parser) {
    struct node *node = parse_signed(parser);
    for (;;) {
        if (parser_accept(parser, "|"))
            node = parse_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_sees(parser, "**"))
            RUN_REFUSE(parser->run, "the operator '**' is not supported");
        else
            return node;
    }
}

enum precedence { COMPARISONS, SUMS, CONCATENATIONS, PRODUCTS, N_PRECEDENCES };

static bool accept_operator(struct parser *parser, enum precedence precedence, enum operation *operation) {
    static const struct {
        const char *spelling;
        enum precedence precedence;
    } OPERATORS[] = {
        [OP_ADD] = {"+", SUMS},
        [OP_SUBTRACT] = {"-", SUMS},
        [OP_MULTIPLY] = {"*", PRODUCTS},
        [OP_DIVIDE] = {"/", PRODUCTS},
        [OP_FLOOR_DIVIDE] = {"//", PRODUCTS},
        [OP_MODULO] = {"%", PRODUCTS},
        [OP_CONCATENATE] = {"~", CONCATENATIONS},
        [OP_EQUAL] = {"==", COMPARISONS},
        [OP_UNEQUAL] = {"!=", COMPARISONS},
        [OP_LESS] = {"<", COMPARISONS},
        [OP_AT_MOST] = {"<=", COMPARISONS},
        [OP_GREATER] = {">", COMPARISONS},
        [OP_AT_LEAST] = {">=", COMPARISONS},
        [OP_IN] = {"in", COMPARISONS},
        [OP_NOT_IN] = {"not", COMPARISONS},
    };
    for (size_t i = 0; i < COUNT_OF(OPERATORS); i++) {
        if (OPERATORS[i].precedence != precedence || !parser_accept(parser, OPERATORS[i].spelling)) continue;
        *operation = (enum operation)i;
        if (*operation == OP_NOT_IN) parser_expect(parser, "in");
        return true;
    }
    return false;
}

/* Comparisons chain: `a < b < c` is `a < b and b < c`. */
static struct node *parse_operations(struct parser *parser, enum precedence precedence) {
    if (precedence == N_PRECEDENCES) return parse_filtered(parser);
    struct node *node = parse_operations(parser, precedence + 1), *compared = NULL;
    for (enum operation operation; accept_operator(parser, precedence, &operation);) {
        if (operation == OP_MODULO && is_string_constant(node)) refuse_formatting(parser->run);
        struct node *right = parse_operations(parser, precedence + 1);
        struct node *step = parser_node(parser, NODE_OPERATION, compared ? compared : node, right);
        step->operation = operation;
        node = compared ? parser_node(parser, NODE_AND, node, step) : step;
        if (precedence == COMPARISONS) compared = right;
    }
    return node;
}

static struct node *parse_negation(struct parser *parser) {
    run_enter(parser->run);
    struct node *node = parser_accept(parser, "not")
                            ? parser_node(parser, NODE_NOT, parse_negation(parser), NULL)
                            : parse_operations(parser, COMPARISONS);
    run_leave(parser->run);
    return node;
}

static struct node *parse_conjunction(struct parser *parser) {
    struct node *node = parse_negation(parser);
    while (parser_accept(parser, "and")) node = parser_node(parser, NODE_AND, node, parse_negation(parser));
    return node;
}

struct node *parse_disjunction(struct parser *parser) {
    struct node *node = parse_conjunction(parser);
    while (parser_accept(parser, "or")) node = parser_node(parser, NODE_OR, node, parse_conjunction(parser));
    return node;
}

struct node *parse_expression(struct parser *parser) {
    run_enter(parser->run);
    struct node *node = parse_disjunction(parser);
    while (parser_accept(parser, "if")) {
        node = parser_node(parser, NODE_CONDITIONAL, node, NULL);
        node->condition = parse_disjunction(parser);
        if (parser_accept(parser, "else")) node->right = parse_expression(parser);
    }
    run_leave(parser->run);
    return node;
}
