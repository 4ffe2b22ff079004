/* What the parsers of expressions and of statements share. Both descend recursively, by Jinja's grammar. */
#ifndef IDEM_TEXT_JINJA_PARSER_H
#define IDEM_TEXT_JINJA_PARSER_H

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

struct parser {
    struct run *run;
    struct lexer lexer;
    struct dict *symbols;
    size_t n_lookaheads; /* attributes so far that would ask a loop about later items */
    bool in_scope;       /* of a loop, a macro or a captured block */
    bool in_loop;        /* and directly so, such that it can be left */
};

/* Is the next lexeme this sign or name? `accept` and `expect` take it if so. */
bool parser_sees(const struct parser *parser, const char *spelling);
bool parser_accept(struct parser *parser, const char *spelling);
void parser_expect(struct parser *parser, const char *spelling);
struct view parser_expect_name(struct parser *parser);

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *left, struct node *right);
size_t parser_symbol(struct parser *parser, struct view name);

struct node *parse_name(struct parser *parser);
struct node *parse_attribute(struct parser *parser, struct node *owner); /* after the dot */
struct node *parse_expression(struct parser *parser);
struct node *parse_disjunction(struct parser *parser); /* an expression that stops before `if` */
/* One item, or a tuple of them if there is a comma. */
struct node *parse_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *parser));
struct node *parse_filter(struct parser *parser, struct node *filtered); /* after the bar */

#endif
