#include <stdlib.h>

#include "text/jinja/jinja.h"
#include "text/jinja/parser.h"

static struct node *parse_block(struct parser *parser);

/* Takes the end of a block's opening tag, and then the block, up to the name in the tag that ends it. */
static struct node *parse_body(struct parser *parser) {
    parser_accept(parser, ":");
    parser_expect(parser, "%}");
    return parse_block(parser);
}

static struct node *parse_scope(struct parser *parser, bool is_loop) {
    bool was_in_scope = parser->in_scope, was_in_loop = parser->in_loop;
    parser->in_scope = true;
    parser->in_loop = is_loop;
    struct node *body = parse_body(parser);
    parser->in_scope = was_in_scope;
    parser->in_loop = was_in_loop;
    return body;
}

/* Each of these starts after its tag's name, and stops before the end of its last tag. */

static struct node *parse_if(struct parser *parser) {
    struct node *first = NULL;
    struct node **link = &first;
    do {
        struct node *node = parser_node(parser, NODE_IF, NULL, NULL);
        node->condition = parse_tuple(parser, parse_disjunction);
        node->body = parse_body(parser);
        *link = node;
        link = &node->otherwise;
    } while (parser_accept(parser, "elif"));
    if (parser_accept(parser, "else")) *link = parse_body(parser);
    parser_expect(parser, "endif");
    return first;
}

static struct node *parse_target(struct parser *parser) {
    if (!parser_accept(parser, "(")) return parse_name(parser);
    run_enter(parser->run);
    struct node *names = parse_tuple(parser, parse_target);
    run_leave(parser->run);
    parser_expect(parser, ")");
    return names;
}

static struct node *parse_for(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_FOR, parse_tuple(parser, parse_target), NULL);
    parser_expect(parser, "in");
    node->right = parse_tuple(parser, parse_disjunction);
    if (parser_accept(parser, "if")) node->condition = parse_expression(parser);
    if (parser_sees(parser, "recursive")) RUN_REFUSE(parser->run, "a 'recursive' loop is not supported");
    size_t n_lookaheads = parser->n_lookaheads;
    node->body = parse_scope(parser, true);
    node->looks_ahead = parser->n_lookaheads > n_lookaheads;
    if (parser_accept(parser, "else")) node->otherwise = parse_scope(parser, false);
    parser_expect(parser, "endfor");
    return node;
}

/* Any filters, and the block whose text goes through them. */
static struct node *parse_capture(struct parser *parser, bool starts_with_filter, const char *end) {
    struct node *capture = parser_node(parser, NODE_CAPTURE, NULL, NULL);
    struct node *filtered = starts_with_filter ? parse_filter(parser, capture) : capture;
    while (parser_accept(parser, "|")) filtered = parse_filter(parser, filtered);
    capture->body = parse_scope(parser, false);
    parser_expect(parser, end);
    return filtered;
}

static struct node *parse_set(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_SET, parse_tuple(parser, parse_target), NULL);
    if (parser_accept(parser, ".")) {
        node->left = parse_attribute(parser, node->left);
        if (node->left->kind != NODE_ATTRIBUTE)
            RUN_REFUSE(parser->run, "only a name can follow 'set' and a dot");
    }
    node->right = parser_accept(parser, "=") ? parse_tuple(parser, parse_expression)
                                             : parse_capture(parser, false, "endset");
    return node;
}

/* A macro sees only its own variables and the template's outermost ones, so it must be defined among those.
 */
static struct node *parse_macro(struct parser *parser) {
    if (parser->in_scope) RUN_REFUSE(parser->run, "a 'macro' inside a loop or a macro is not supported");
    struct node *node = parser_node(parser, NODE_MACRO, parse_name(parser), NULL);
    parser_expect(parser, "(");
    struct node *last = NULL;
    while (!parser_sees(parser, ")")) {
        if (last) parser_expect(parser, ",");
        struct node *parameter = parse_name(parser);
        if (parser_accept(parser, "=")) parameter->right = parse_expression(parser);
        if (last)
            last->next = parameter;
        else
            node->items = parameter;
        last = parameter;
    }
    parser_expect(parser, ")");
    node->body = parse_scope(parser, false);
    parser_expect(parser, "endmacro");
    return node;
}

static struct node *parse_statement(struct parser *parser) {
    if (parser_accept(parser, "if")) return parse_if(parser);
    if (parser_accept(parser, "for")) return parse_for(parser);
    if (parser_accept(parser, "set")) return parse_set(parser);
    if (parser_accept(parser, "macro")) return parse_macro(parser);
    if (parser_accept(parser, "filter"))
        return parser_node(parser, NODE_WRITE, parse_capture(parser, true, "endfilter"), NULL);
    /* transformers' mark of what a model is trained to write. */
    if (parser_accept(parser, "generation"))
        return parser_node(parser, NODE_WRITE, parse_capture(parser, false, "endgeneration"), NULL);
    if (parser->in_loop && parser_accept(parser, "break")) return parser_node(parser, NODE_BREAK, NULL, NULL);
    if (parser->in_loop && parser_accept(parser, "continue"))
        return parser_node(parser, NODE_CONTINUE, NULL, NULL);
    struct view name = parser->lexer.next.spelling;
    RUN_REFUSE(parser->run, "the tag '%.*s' is not supported here", (int)MIN(name.size, 40), name.data);
}

static bool sees_block_end(const struct parser *parser) {
    struct view name = parser->lexer.next.spelling;
    return parser_sees(parser, "elif") || parser_sees(parser, "else") ||
           (name.size >= 3 && memcmp(name.data, "end", 3) == 0);
}

static struct node *parse_block(struct parser *parser) {
    struct node *statements = NULL;
    run_enter(parser->run);
    for (struct node **link = &statements; parser->lexer.next.kind != LEXEME_END; link = &(*link)->next) {
        if (parser->lexer.next.kind == LEXEME_DATA) {
            *link = parser_node(parser, NODE_WRITE, parser_node(parser, NODE_CONSTANT, NULL, NULL), NULL);
            (*link)->left->constant = lexer_take(&parser->lexer).value;
        } else if (parser_accept(parser, "{{")) {
            *link = parser_node(parser, NODE_WRITE, parse_tuple(parser, parse_expression), NULL);
            parser_expect(parser, "}}");
        } else {
            parser_expect(parser, "{%");
            if (parser->lexer.next.kind == LEXEME_END) parser_expect_name(parser);
            if (sees_block_end(parser)) break;
            *link = parse_statement(parser);
            parser_expect(parser, "%}");
        }
    }
    run_leave(parser->run);
    return statements;
}

struct compilation {
    struct jinja_template *template;
    struct view source;
};

static void compile(struct run *run, void *user) {
    const struct compilation *compilation = user;
    struct jinja_template *template = compilation->template;
    if (compilation->source.size > JINJA_MAX_SOURCE_BYTES)
        RUN_REFUSE(run, "it has %zu bytes, and the limit is %d", compilation->source.size,
                   JINJA_MAX_SOURCE_BYTES);
    run_limit(run);
    struct parser parser = {.run = run, .symbols = &template->symbols};
    template->loop_symbol = parser_symbol(&parser, view_of("loop"));
    lexer_start(&parser.lexer, run, compilation->source);
    template->statements = parse_block(&parser);
    struct view rest = parser.lexer.next.spelling;
    if (parser.lexer.next.kind != LEXEME_END)
        RUN_REFUSE(run, "'%.*s' has no block to end", (int)MIN(rest.size, 40), rest.data);
}

idem_status jinja_open(struct view source, struct jinja_template **out, idem_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the chat template");
    idem_status status = run_protect(&(*out)->memory, compile, &(struct compilation){*out, source}, err);
    if (status != IDEM_OK) {
        jinja_close(*out);
        *out = NULL;
    }
    return status;
}

void jinja_close(struct jinja_template *template) {
    if (!template) return;
    run_free(&template->memory);
    free(template);
}
